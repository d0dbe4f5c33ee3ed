"""What replicas cost and what they give, as tables. Run as a module, it measures the cost."""

from __future__ import annotations

import argparse
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from bench import record
from bench.record import Sections
from bench.standings import Ratio

COST_HEAD = "A step", "`replicas=1`, ms", "`replicas=2`, ms", "Times as long (quartiles)"
PAUSE_HEAD = "The pause in s, median (longest)", "The arbiter's server", "Another server"
COMMANDS = {
    "race-replicas": "bench.race eager-overlap eager-overlap-replicated data-parallel "
    "data-parallel-replicated",
    "tables-replicas": "bench.table_race aiops tcp replicated --servers 3",
    "tables-far-replicas": "bench.table_race aiops replicated --servers 3 --mbit 1000 --turns 16",
}
# A title, a section, and its ways without and with replicas.
_PAIRS = (
    ("Eager, `overlap_forward`", "race-replicas", "eager-overlap", "eager-overlap-replicated"),
    ("`DataParallel`", "race-replicas", "data-parallel", "data-parallel-replicated"),
    ("Tables, hosts at 1 Gbit/s", "tables-far-replicas", "aiops", "replicated"),
    ("Tables, one host, against TCP", "tables-replicas", "tcp", "replicated"),
    ("Tables, one host, against shared memory", "tables-replicas", "aiops", "replicated"),
)
_FAULTS = {"kill": "`kill -9`", "freeze": "`SIGSTOP`", "cut": "A partition"}


def costs(sections: Sections) -> Iterator[list[object]]:
    for title, name, *ways in _PAIRS:
        if name in sections:
            plain, replicated = (sections[name]["results"]["step_ms"][way] for way in ways)
            medians = (f"{ms:,.{ms < 100:d}f}" for ms in map(median, (plain, replicated)))
            yield [title, *medians, Ratio.of(replicated, plain)]


def pauses(sections: Sections) -> Iterator[list[object]]:
    measured = sections["failover"]["results"]["pause_seconds"] if "failover" in sections else {}
    for fault, by_victim in measured.items():
        cells = (f"{median(each):.2f} ({max(each):.2f})" for each in by_victim.values())
        yield [_FAULTS[fault], *cells]


def soaked(sections: Sections) -> str:
    if "failover-soak" not in sections:
        return ""
    found = sections["failover-soak"]["results"]
    kills, freezes, cuts = (found["faults"].get(fault, 0) for fault in _FAULTS)
    return (
        f"In {found['seconds'] / 60:.0f} minutes, {found['steps']:,} steps equalled the replay, "
        f"through {kills} kills, {freezes} freezes and {cuts} partitions. The longest step took "
        f"{found['longest_step_seconds']:.1f} s. From the second quarter to the last, no process "
        f"grew by more than {max(0, found['growth_bytes']) / 2**20:.1f} MiB."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.replica_races", description=__doc__)
    parser.add_argument("--race", action="append", choices=COMMANDS, help="only this; repeatable")
    parser.add_argument("--json", type=Path, default=record.PUBLISHED, help="merge into this file")
    args, passed_on = parser.parse_known_args()
    for name in args.race or COMMANDS:
        options = [*COMMANDS[name].split(), "--json", str(args.json), "--name", name]
        print(name, flush=True)
        subprocess.run([sys.executable, "-m", *options, *passed_on], check=True)


if __name__ == "__main__":
    main()
