"""Races the rounds of this checkout against those of another, such as an earlier commit's."""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import sys
from pathlib import Path

from bench import turns
from bench.standings import Ratio
from bench.workloads import PLANS, TABLES

HERE = Path(__file__).resolve().parent.parent


def start(checkout: Path, workload: str, transport: str) -> turns.Player:
    """Runs that checkout's own benchmark, on its own packages, which may lie under src/."""
    command = [sys.executable, "-P", "-m", "bench.peers.aiops_client"]
    path = os.pathsep.join(map(str, [checkout / "src", checkout]))
    options = ["--workload", workload, "--transport", transport]
    return turns.Player([*command, *options], {**os.environ, "PYTHONPATH": path})


def race(other: Path, workload: str, transport: str, starts: int) -> str:
    """Starts both anew several times, since a process keeps its luck in placing memory."""
    times: dict[Path, list[float]] = {HERE: [], other: []}
    for number in range(starts):
        order = [HERE, other] if number % 2 else [other, HERE]
        with contextlib.ExitStack() as stack:
            players = []
            for checkout in order:
                players.append(player := start(checkout, workload, transport))
                stack.callback(player.stop)
                player.wait_until_ready()
                player.pause()
            for checkout, millis in zip(order, turns.play(players, PLANS[workload]), strict=True):
                times[checkout] += millis
    ours, theirs = times[HERE], times[other]
    medians = f"{statistics.median(ours):.3g} against {statistics.median(theirs):.3g} ms"
    return f"{workload}, {transport}: {Ratio.of(ours, theirs)} of the time, {medians}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.checkouts", description=__doc__)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("--workload", action="append", choices=PLANS, help="only this; repeatable")
    parser.add_argument("--starts", type=int, default=4, help="default: %(default)s")
    args = parser.parse_args()
    if (other := args.other.resolve()) == HERE or not (other / "bench").is_dir():
        parser.error(f"{str(other)!r} is not another checkout of aiops")
    for workload in args.workload or [each for each in PLANS if each not in TABLES]:
        for transport in ("tcp", "shm"):
            print(race(other, workload, transport, args.starts), flush=True)


if __name__ == "__main__":
    main()
