"""Races a training step of aiops against DDP over Gloo, on slow links, and checks the weights.

Each host is a network namespace with a link of its own, and the layers sleep instead of computing.
Needs unshare and iproute2.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
from functools import partial
from pathlib import Path
from typing import Any

from aiops.spawn import ServerProcess
from bench import delay, isolation, network, race_trainer, record, sleeping, steps, trainers
from bench.neighbours import Gauge
from bench.race_trainer import DDP, REPLICATED, WAYS, Race
from bench.turns import Plan, planned


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.race", description=__doc__)
    add, ways = parser.add_argument, ", ".join([*WAYS, *REPLICATED])
    add("ways", nargs="*", metavar="WAY", help=f"any of {ways}; default: all without replicas")
    add("--trainers", type=int, default=4, help="and as many servers; default: 4")
    add("--colocated", action="store_true", help="put the servers on the trainers' hosts")
    add("--model", choices=sleeping.MODELS, default="even", help="default: 16 layers of 1 MiB")
    add("--shrink", type=int, default=1, metavar="N", help="make each tensor N times smaller")
    add("--mbit", type=float, default=280, help="each link's rate, each way; default: 280")
    add("--load", type=float, default=1, help="the model's time on a link over a step's compute")
    add("--round-trip-ms", type=float, default=0, help="added between any two hosts")
    add("--congestion-control", metavar="NAME", help="in place of the system's, such as cubic")
    add("--ddp-buckets", type=float, nargs="+", default=[1], metavar="MIB", help="default: 1")
    add("--turns", type=int, default=3, help="of 3 untimed and 3 timed steps; default: 3")
    add(
        "--patience", type=float, default=15, metavar="S", help="for undisturbed steps; default: 15"
    )
    add("--json", type=Path, help="merge the results into this file")
    add("--name", default="race", help="of the section in that file; default: race")
    add("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := [way for way in args.ways if way not in (*WAYS, *REPLICATED)]:
        parser.error(f"there is no way {unknown[0]!r}; choose from {ways}")
    if args.trainers < 3 and REPLICATED.keys() & args.ways:
        parser.error(f"replicas need 3 servers, and so --trainers 3 or more, got {args.trainers}")
    for name in ("trainers", "shrink", "mbit", "load", "turns"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name} must be above 0, got {getattr(args, name)}")
    if problem := args.json and record.unfit(args.json):
        parser.error(problem)
    return args


def measure(args: argparse.Namespace) -> dict[str, Any]:
    hosts = range(args.trainers * (1 if args.colocated else 2))
    control = args.congestion_control or isolation.CONGESTION_CONTROL_FILE.read_text().strip()
    layers = sleeping.outline(args.model, args.shrink)
    race_trainer.Shared.gauge = Gauge()
    network.build(hosts)
    network.slow_down(hosts, args.mbit * 1e6, burst="128k", queue="50ms")
    for host in hosts:
        network.set_congestion_control(host, control)
    with contextlib.ExitStack() as stack:
        if args.round_trip_ms:
            stack.enter_context(delay.round_trip(hosts, args.round_trip_ms / 1e3))
        servers = []
        for host in hosts[-args.trainers :]:
            with network.entered(host):
                flags = ["--host", network.address(host), "--insecure", "--log-level", "error"]
                servers.append(stack.enter_context(ServerProcess(flags)))
        race = Race(
            ways=list(dict.fromkeys(args.ways or WAYS)),
            ddp_buckets_mib=args.ddp_buckets,
            trainers=args.trainers,
            layers=layers,
            compute_seconds=8 * sleeping.nbytes(layers) / (args.mbit * 1e6) / args.load,
            congestion_control=control,
            plan=planned(Plan(args.turns, warm_up=3, timed=3)),
            patience_seconds=args.patience,
            servers=",".join(server.wait_until_ready() for server in servers),
        )
        taken = trainers.run(partial(race_trainer.train, race), race.trainers)
    shown = "trainers", "colocated", "model", "shrink", "mbit", "load", "round_trip_ms"
    setting = {name: getattr(args, name) for name in shown} | {"congestion_control": control}
    return setting | {
        key: {name: [turn[at] for turn in turns] for name, turns in taken.items()}
        for at, key in enumerate(("step_ms", "slowdown", "all_steps_ms"))
    }


def show(times: dict[str, list[float]], slowdowns: dict[str, list[float]]) -> None:
    medians = {name: statistics.median(turns) for name, turns in times.items()}
    rivals = [name for name in times if name.startswith(DDP)]
    best = min(rivals, key=medians.__getitem__, default=None)
    for name, turns in times.items():
        ratio = f"{steps.ratio(times, best, name):5.2f}x the best DDP" if best else ""
        details = f"turns: {turns}, with the cores slowed {slowdowns[name]} times"
        print(f"{name:28}{medians[name]:7.0f} ms  {ratio}  {details}")


def main() -> None:
    args = arguments()
    isolation.enter("bench.race", args.inside)
    results = measure(args)
    show(results["step_ms"], results["slowdown"])
    if args.json:
        record.merge(args.json, {args.name: record.section(results)})


if __name__ == "__main__":
    main()
