"""The published races against TorchRec, and their table. Run as a module, it measures them."""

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
from bench.step_races import Setting

HEAD = "Samples for each trainer", "TorchRec, ms", "aiops, ms", "Times faster", "With `prefetch()`"
SETTINGS = {
    "tables-256": Setting("256", "--samples 256 --turns 120"),
    "tables": Setting("1,024", "one-table"),
    "tables-4096": Setting("4,096", "--samples 4096 --turns 16"),
    "tables-far": Setting("1,024, two hosts at 1 Gbit/s", "--mbit 1000 --turns 16"),
    "dlrm": Setting("1,024, with DLRM's dense layers", "--dlrm --turns 16"),
    "dlrm-far": Setting("1,024, DLRM on two hosts at 1 Gbit/s", "--dlrm --mbit 1000 --turns 16"),
}


def rows(sections: Sections) -> Iterator[list[object]]:
    for name in filter(sections.__contains__, SETTINGS):
        times = sections[name]["results"]["step_ms"]
        if peer := times.get("torchrec"):
            medians = (f"{median(each):.3g}" for each in (peer, times["aiops"]))
            ratios = (Ratio.of(peer, times[way]) for way in ("aiops", "prefetching"))
            yield [SETTINGS[name].title, *medians, *ratios]


def one_table(sections: Sections) -> str:
    if "tables" not in sections:
        return ""
    cpu = sections["tables"]["results"]["cpu_ms"]
    ratio = Ratio.of(cpu["aiops"], cpu["one-table"])
    return f"The 26 tables take {ratio} times the CPU time of one table with the same ids."


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.table_races", description=__doc__)
    parser.add_argument("--race", action="append", choices=SETTINGS, help="only this; repeatable")
    parser.add_argument("--json", type=Path, default=record.PUBLISHED, help="merge into this file")
    args, passed_on = parser.parse_known_args()
    for name in args.race or SETTINGS:
        options = [*SETTINGS[name].options.split(), "--json", str(args.json), "--name", name]
        command = [sys.executable, "-m", "bench.table_race", "torchrec", "aiops", "prefetching"]
        print(SETTINGS[name].title, flush=True)
        subprocess.run([*command, *options, *passed_on], check=True)


if __name__ == "__main__":
    main()
