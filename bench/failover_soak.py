"""Kills, freezes and cuts off the servers of a replicated job at random: results and memory.

A fault comes whenever the job would survive it. Each of four servers has a network namespace of its
own, and the result is compared with an unbroken run. Needs unshare and iproute2.
"""

from __future__ import annotations

import argparse
import random
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from bench import isolation, record, seeded_job, soak
from bench.fleet import CUT, FAULTS, FREEZE
from bench.machine import resident_bytes
from bench.seeded_job import NAME, Stage

SERVERS, VALUES, PAUSE_SECONDS = 4, 1 << 18, 0.2
_TICK_SECONDS = 1.0
_DOWN_SECONDS = 0.2, 12.0  # From too short to be noticed, to long enough for a second fault.
_UNPROTECTED_SECONDS_MAX = 120.0


class Soak:
    """Server 0 is never killed, since a leak needs time to show."""

    def __init__(self, stage: Stage, seed: int) -> None:
        self._fleet, self._job, self._rng = stage.fleet, stage.job, random.Random(seed)
        self._heals_at: dict[int, float] = {}
        self._epoch: int | None = None  # In which the job was protected at the last look.
        self._protected_at = time.monotonic()
        self.faults: Counter[str] = Counter()
        self.memory: dict[str, list[int]] = defaultdict(list)

    def run(self, seconds: float) -> None:
        fleet, job, end = self._fleet, self._job, time.monotonic() + seconds
        pids = {f"rank {rank}": trainer.pid for rank, trainer in enumerate(job.trainers)}
        pids["server 0"] = fleet.servers[0].process.pid
        while time.monotonic() < end:
            time.sleep(_TICK_SECONDS * self._rng.uniform(0.7, 1.3))
            job.check()
            if fleet.have_crashed():
                raise RuntimeError("a server has ended by itself")
            for name, pid in pids.items():
                self.memory[name].append(resident_bytes(pid or 0))
            if due := [index for index, at in self._heals_at.items() if at < time.monotonic()]:
                for index in due:
                    del self._heals_at[index]
                    fleet.heal(index)
                self._epoch = None
            elif self._is_safe() and self._rng.random() < 0.5:
                self._strike()

    def _is_safe(self) -> bool:
        """It takes two looks, as the servers may be about to act on a fault that has just ended."""
        standing, before, now = self._fleet.protected(NAME), self._epoch, time.monotonic()
        self._epoch = None if standing is None else standing["epoch"]
        if standing is not None:
            self._protected_at = now
        elif now - self._protected_at > _UNPROTECTED_SECONDS_MAX:
            raise RuntimeError(f"the job stays unprotected: {self._fleet.standing(NAME)}")
        return before is not None and before == self._epoch

    def _strike(self) -> None:
        rng = self._rng
        index = rng.choice([each for each in range(SERVERS) if each not in self._fleet.struck])
        fault = rng.choice(FAULTS if index else (FREEZE, CUT))
        self._fleet.strike(index, fault)
        self.faults[fault] += 1
        seconds = rng.uniform(*_DOWN_SECONDS)
        self._heals_at[index], self._epoch = time.monotonic() + seconds, None
        print(f"step {self._job.steps}: {fault} {self._fleet.addresses[index]} for {seconds:.1f} s")


def measure(seconds: float, seed: int) -> dict[str, Any]:
    with seeded_job.staged(SERVERS, VALUES, PAUSE_SECONDS) as stage:
        (run := Soak(stage, seed)).run(seconds)
    steps = stage.job.steps
    longest = round(max(stage.job.step_seconds[10:steps]), 2)  # The first ones load the kernels.
    print(f"{steps} steps equal the replay, the longest {longest} s; {dict(run.faults)}")
    return {
        "seconds": seconds,
        "seed": seed,
        "steps": steps,
        "faults": dict(run.faults),
        "longest_step_seconds": longest,
        "growth_bytes": soak.growth_of(run.memory),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.failover_soak", description=__doc__)
    add = parser.add_argument
    add("--seconds", type=float, default=1800, help="default: 1800")
    add("--seed", type=int, default=0)
    add("--json", type=Path, help="merge the results into this file")
    add("--inside", action="store_true", help=argparse.SUPPRESS)
    if not (args := parser.parse_args()).seconds >= 10:
        parser.error(f"--seconds must be at least 10, got {args.seconds}")
    if problem := args.json and record.unfit(args.json):
        parser.error(problem)
    isolation.enter("bench.failover_soak", args.inside)
    results = measure(args.seconds, args.seed)
    if args.json:
        record.merge(args.json, {"failover-soak": record.section(results)})
    if results["growth_bytes"] > soak.GROWTH_BYTES_MAX:
        raise SystemExit("memory has grown")


if __name__ == "__main__":
    main()
