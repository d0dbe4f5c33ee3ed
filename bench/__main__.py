"""Measures aiops against its peers, section by section, into one JSON file."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.markdown import Markdown

from bench import alone, field, isolation, record, tables, turns
from bench.workloads import PLANS, TABLES

DEFAULT = [*(workload for workload in PLANS if workload not in TABLES), *alone.SECTIONS]


def measure(name: str, pythons: dict[str, str]) -> dict[str, Any]:
    if name in PLANS:
        return field.measure(name, pythons)
    done = subprocess.run(isolation.command("bench.alone", name), stdout=subprocess.PIPE)
    if done.returncode:
        raise SystemExit(f"it ended with status {done.returncode}")
    return dict(json.loads(done.stdout))


def interpreter(text: str) -> str:
    if not (found := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is no program; name an environment's python")
    return os.path.abspath(found)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--workload", dest="names", action="append", choices=PLANS, help="only this; repeatable")
    add("--section", dest="names", action="append", choices=alone.SECTIONS, help="likewise")
    add("--json", type=Path, help="merge each section into this file as soon as it is done")
    add("--resume", action="store_true", help="skip the sections that this file has")
    add("--quick", action="store_true", help="a few rounds, which show only that it all runs")
    for peer in field.FOREIGN:
        add(f"--{peer.lower()}", type=interpreter, metavar="PYTHON", help=f"one that has {peer}")
    args = parser.parse_args()
    if args.resume and not args.json:
        parser.error("--resume needs --json")
    if args.quick:
        os.environ[turns.QUICK] = "1"
    if problem := args.json and record.unfit(args.json):
        parser.error(problem)
    if not isolation.available():
        parser.error("cannot make a network namespace with unshare, which the peers need")
    return args


def main() -> None:
    args = arguments()
    foreign = {peer: getattr(args, peer.lower()) for peer in field.FOREIGN}
    pythons = field.interpreters({peer: python for peer, python in foreign.items() if python})
    earlier = record.read(args.json) if args.json else {}
    sections, failed = {}, []
    for name in args.names or DEFAULT:
        if args.resume and name in earlier and earlier[name]["quick"] == args.quick:
            sections[name] = earlier[name]
            continue
        start = time.monotonic()
        try:
            sections[name] = record.section(measure(name, pythons))
        except SystemExit as error:  # The other sections are still worth having.
            print(f"{name} failed: {error}", file=sys.stderr)
            failed.append(name)
            continue
        print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
        if args.json:
            record.merge(args.json, {name: sections[name]})
    shown = tables.machines, tables.times, tables.speedups, tables.under_load, tables.on_paper
    Console(width=150).print(Markdown("\n\n".join(part(sections) for part in shown)))
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
