"""The published races of a training step, and their table. Run as a module, it measures them."""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench import record
from bench.record import Sections
from bench.standings import Ratio

COLUMNS = {
    "backend": "DDP on the backend",
    "data-parallel": "`DataParallel`",
    "server-optimizer": "`ServerOptimizer`",
    "eager": "Eager",
    "eager-overlap": "Eager, `overlap_forward`",
}


class Setting(NamedTuple):
    title: str
    options: str = ""


SETTINGS = {
    "race": Setting("4 trainers, 4 servers on hosts of their own"),
    "race-colocated": Setting("Servers on the trainers' hosts", "--colocated"),
    "race-8": Setting("8 trainers, 8 servers", "--trainers 8"),
    "race-resnet50": Setting("ResNet-50's tensors, at 1/6 size", "--model resnet50 --shrink 6"),
    "race-gpt2": Setting("GPT-2's tensors, at 1/20 size", "--model gpt2 --shrink 20"),
    "race-far": Setting("10 ms of round trip", "--round-trip-ms 10"),
    "race-cubic": Setting("CUBIC as the system's TCP", "--congestion-control cubic"),
}


class Result(NamedTuple):
    title: str
    ddp_ms: float
    speedups: dict[str, float]  # By way.


def results(sections: Sections) -> list[Result]:
    found = []
    for name in filter(sections.__contains__, SETTINGS):
        times = sections[name]["results"]["step_ms"]
        ddp = min((turns for way, turns in times.items() if way.startswith("ddp")), key=median)
        speedups = {way: Ratio.of(ddp, times[way]).median for way in COLUMNS if way in times}
        found.append(Result(SETTINGS[name].title, median(ddp), speedups))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.step_races", description=__doc__)
    parser.add_argument("--race", action="append", choices=SETTINGS, help="only this; repeatable")
    parser.add_argument("--json", type=Path, default=record.PUBLISHED, help="merge into this file")
    args, passed_on = parser.parse_known_args()
    for name in args.race or SETTINGS:
        options = [*SETTINGS[name].options.split(), "--json", str(args.json), "--name", name]
        command = [sys.executable, "-m", "bench.race", "ddp", "ddp-reno", *COLUMNS, *options]
        print(SETTINGS[name].title, flush=True)
        subprocess.run([*command, *passed_on], check=True)


if __name__ == "__main__":
    main()
