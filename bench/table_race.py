"""Races a recommender's step in aiops against TorchRec over Gloo, and checks the losses.

Two trainers look up and pool 26 features, and train their tables with Adagrad. TorchRec shards the
tables over the trainers, and aiops has two servers beside them. Needs unshare and iproute2.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import logging
import os
import statistics
import time
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import aiops
from aiops.spawn import ServerProcess
from bench import isolation, network, recommenders, record, steps, trainers, turns
from bench.recommenders import Step
from bench.turns import Plan, planned

WAYS = "torchrec", "aiops", "prefetching", "one-table", "tcp", "replicated"
PEER, OURS, PREFETCHING, ONE_TABLE, OVER_TCP, REPLICATED = WAYS
TRAINERS, BATCHES = 2, 10
# glibc would else give each step's large tensors back to the system, which slows both sides.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


@dataclass
class Race:
    """What both trainers are told."""

    ways: list[str]
    samples: int
    is_dlrm: bool
    has_hosts: bool
    plan: Plan
    servers: str
    server_pids: list[int]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.table_race", description=__doc__)
    add = parser.add_argument
    add("ways", nargs="*", metavar="WAY", help=f"any of {', '.join(WAYS)}; default: the first two")
    add("--samples", type=int, default=1024, help="for each trainer; default: 1024")
    add("--servers", type=int, default=2, help="the way replicated needs 3; default: 2")
    add("--dlrm", action="store_true", help="add DLRM's dense layers")
    add("--mbit", type=float, help="use a host for each server, whose link has this rate")
    add("--turns", type=int, default=32, help="of 2 untimed and 8 timed steps; default: 32")
    add("--json", type=Path, help="merge the results into this file")
    add("--name", default="tables", help="of the section in that file; default: tables")
    add("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := [way for way in args.ways if way not in WAYS]:
        parser.error(f"there is no way {unknown[0]!r}; choose from {', '.join(WAYS)}")
    servers = 3 if REPLICATED in args.ways else TRAINERS
    for name, least in ("samples", 1), ("servers", servers), ("mbit", 1), ("turns", 2):
        if (value := getattr(args, name)) is not None and not value >= least:
            parser.error(f"--{name} must be at least {least}, got {value}")
    if problem := args.json and record.unfit(args.json):
        parser.error(problem)
    return args


def measure(args: argparse.Namespace) -> dict[str, Any]:
    ways, hosts = (
        list(dict.fromkeys(args.ways or WAYS[:2])),
        range(args.servers if args.mbit else 0),
    )
    if PEER in ways and importlib.util.find_spec("torchrec") is None:
        print("TorchRec is not installed, and is left out", flush=True)
        ways.remove(PEER)
    network.build(hosts)
    network.slow_down(hosts, (args.mbit or 0) * 1e6)
    for host in hosts:
        network.set_congestion_control(host, "reno")
    with contextlib.ExitStack() as stack:
        servers = []
        for host in range(args.servers):
            with network.entered(host) if hosts else contextlib.nullcontext():
                flags = ["--host", network.address(host), "--insecure"] if hosts else []
                servers.append(stack.enter_context(ServerProcess([*flags, "--log-level", "error"])))
        addresses = ",".join(server.wait_until_ready() for server in servers)
        plan, pids = planned(Plan(args.turns, 2, BATCHES - 2)), [s.process.pid for s in servers]
        race = Race(ways, args.samples, args.dlrm, bool(hosts), plan, addresses, pids)
        found = trainers.run(partial(_train, race), TRAINERS)
    return {name: getattr(args, name) for name in ("samples", "servers", "dlrm", "mbit")} | found


def _train(race: Race, rank: int) -> dict[str, dict[str, list[float]]]:
    """Returns each way's turns: a step's time by this trainer's clock, and everybody's CPU time."""
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0" if race.has_hosts else "lo"
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # TorchRec's planner has much to say.
    warnings.simplefilter("ignore", FutureWarning)
    with contextlib.ExitStack() as stack:
        if race.has_hosts:
            stack.enter_context(network.entered(rank))
        dist.init_process_group("gloo", "file:///run/meeting", world_size=TRAINERS, rank=rank)
        field = {name: _way(race, rank, name, stack) for name in race.ways}
        found: dict[str, dict[str, list[float]]] = {
            key: {name: [] for name in field} for key in ("step_ms", "cpu_ms", "losses")
        }
        for name in turns.order(race.ways, 1 + race.plan.turns):
            dist.barrier()
            for count in race.plan.warm_up, race.plan.timed:
                start, cpu, losses = time.perf_counter(), _cpu_seconds(race, rank), found["losses"]
                for _ in range(count):
                    losses[name].append(field[name](len(losses[name]) % BATCHES))
            seconds, spent = (
                time.perf_counter() - start,
                torch.tensor(_cpu_seconds(race, rank) - cpu),
            )
            dist.all_reduce(spent)
            for key, value in ("step_ms", seconds), ("cpu_ms", float(spent)):
                found[key][name].append(round(1e3 * value / race.plan.timed, 2))
    dist.destroy_process_group()
    losses = found.pop("losses")
    if rank == 0:
        _check(race, losses)
    return {key: {name: each[1:] for name, each in ways.items()} for key, ways in found.items()}


def _model(race: Race) -> recommenders.Model:
    return recommenders.Dlrm if race.is_dlrm else recommenders.Regression


def _way(race: Race, rank: int, name: str, stack: contextlib.ExitStack) -> Step:
    data = recommenders.batches(rank, race.samples, BATCHES)
    if name == PEER:
        return recommenders.in_torchrec(_model(race), data)
    client = aiops.connect_blocking(
        race.servers,
        job=name,
        rank=rank,
        world_size=TRAINERS,
        transport="tcp" if name == OVER_TCP else "auto",
        replicas=2 if name == REPLICATED else 1,
    )
    options = {"prefetch": name == PREFETCHING, "one_table": name == ONE_TABLE}
    return recommenders.on_servers(_model(race), data, stack.enter_context(client), **options)


def _cpu_seconds(race: Race, rank: int) -> float:
    """Returns this trainer's, and that of its share of the servers."""
    paths = (Path(f"/proc/{pid}/schedstat") for pid in race.server_pids[rank::TRAINERS])
    return time.process_time() + sum(int(path.read_text().split()[0]) for path in paths) / 1e9


def _check(race: Race, losses: dict[str, list[float]]) -> None:
    """Compares the first steps with one process. TorchRec's fused kernels differ a little."""
    everyones = [recommenders.batches(rank, race.samples, BATCHES) for rank in range(TRAINERS)]
    step = recommenders.in_one_process(_model(race), everyones)
    steps_checked = min(BATCHES + 2, *map(len, losses.values()))
    expected = [step(number % BATCHES) for number in range(steps_checked)]
    for name, found in losses.items():
        tolerance = 1e-2 if name == PEER else 5e-4 if race.is_dlrm else 1e-5
        np.testing.assert_allclose(found[:steps_checked], expected, rtol=tolerance, err_msg=name)
    assert min(expected) < expected[0], "nothing was learned"


def show(times: dict[str, list[float]], cpu: dict[str, list[float]]) -> None:
    for name, own in times.items():
        ratio = f"{steps.ratio(times, PEER, name):5.2f}x TorchRec" if PEER in times else ""
        medians = f"{statistics.median(own):7.1f} ms, {statistics.median(cpu[name]):6.1f} of CPU"
        print(f"{name:12}{medians}  {ratio}  turns: {own}")


def main() -> None:
    args = arguments()
    # aiops chooses Reno for itself, so the peer gets it too.
    environment = {**_ALLOCATOR, isolation.CONGESTION_CONTROL: "reno"}
    isolation.enter("bench.table_race", args.inside, environment)
    results = measure(args)
    show(results["step_ms"], results["cpu_ms"])
    if args.json:
        record.merge(args.json, {args.name: record.section(results)})


if __name__ == "__main__":
    main()
