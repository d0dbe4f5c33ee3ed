"""Measures how long training pauses when a server of a replicated job is killed, frozen or cut off.

The pause is the time lost in the steps after the fault that take over twice as long as usual. Each
server has a network namespace of its own, and the result is compared with an unbroken run. Needs
unshare and iproute2.
"""

from __future__ import annotations

import argparse
import random
import statistics
import time
from pathlib import Path
from typing import Any

from bench import isolation, record, seeded_job
from bench.fleet import FAULTS
from bench.seeded_job import NAME, Stage

VICTIMS = "arbiter", "other"
_STEPS_AROUND = 30
_SETTLE_SECONDS = 2.0


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.failover", description=__doc__)
    add = parser.add_argument
    add("faults", nargs="*", metavar="FAULT", help=f"any of {', '.join(FAULTS)}; default: all")
    add("--times", type=int, default=4, help="for each fault and kind of victim; default: 4")
    add("--servers", type=int, default=4, help="default: 4")
    add("--mib", type=int, default=16, help="the size of the dense parameter; default: 16")
    add("--json", type=Path, help="merge the results into this file")
    add("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := [fault for fault in args.faults if fault not in FAULTS]:
        parser.error(f"there is no fault {unknown[0]!r}; choose from {', '.join(FAULTS)}")
    for name, least in ("times", 1), ("servers", 3), ("mib", 1):
        if getattr(args, name) < least:
            parser.error(f"--{name} must be at least {least}, got {getattr(args, name)}")
    if problem := args.json and record.unfit(args.json):
        parser.error(problem)
    return args


def measure(args: argparse.Namespace) -> dict[str, Any]:
    faults, rng = list(dict.fromkeys(args.faults or FAULTS)), random.Random(0)
    pauses = {fault: {victim: list[float]() for victim in VICTIMS} for fault in faults}
    with seeded_job.staged(args.servers, args.mib << 18, pause_seconds=0.01) as stage:
        for _ in range(args.times):
            for fault in faults:
                for victim in VICTIMS:
                    pauses[fault][victim].append(pause := _pause(stage, fault, victim, rng))
                    print(f"{fault:7}{victim:8}{pause:6.2f} s", flush=True)
    usual = statistics.median(stage.job.step_seconds[: stage.job.steps])
    print(f"{stage.job.steps} steps of {1e3 * usual:.0f} ms equal an unbroken run")
    setting = {"servers": args.servers, "mib": args.mib, "step_ms": round(1e3 * usual, 1)}
    return {**setting, "pause_seconds": pauses}


def _pause(stage: Stage, fault: str, victim: str, rng: random.Random) -> float:
    fleet, job = stage.fleet, stage.job
    standing = _settled(stage)
    index = arbiter = fleet.holder(standing, 0)
    if victim != "arbiter":
        primaries = {fleet.holder(standing, shard) for shard in range(len(standing["shards"]))}
        index = rng.choice(sorted(primaries - {arbiter}))
    first = job.steps
    usual = statistics.median(job.step_seconds[max(0, first - _STEPS_AROUND) : first])
    time.sleep(rng.uniform(0, usual))
    fleet.strike(index, fault)
    job.wait_for_steps(_STEPS_AROUND)
    # One step may wait for the victim as a backup, and the next for it as a primary.
    slow = [seconds for seconds in job.step_seconds[first : job.steps] if seconds > 2 * usual]
    fleet.heal(index)
    return round(float(sum(slow) - len(slow) * usual), 3)


def _settled(stage: Stage) -> dict[str, Any]:
    """Waits until the job is protected, and its shards have stopped moving."""
    while True:
        before = stage.fleet.wait_for_protection(NAME)
        time.sleep(_SETTLE_SECONDS)
        stage.job.check()
        if (after := stage.fleet.protected(NAME)) and after["epoch"] == before["epoch"]:
            return after


def main() -> None:
    args = arguments()
    isolation.enter("bench.failover", args.inside)
    results = measure(args)
    if args.json:
        record.merge(args.json, {"failover": record.section(results)})


if __name__ == "__main__":
    main()
