"""Times a round of each workload on aiops, on its TCP peers and on a bare socket, interleaved."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from bench import isolation, machine
from bench.workloads import ROUNDS

OURS, PEERS, FLOOR = ("aiops", "aiops, blocking"), ("Gloo", "torch RPC"), "bare socket"
# How many times faster than the fastest peer aiops should be.
TARGETS = {"fc4096": 1.3, "resnet50": 1.3, "sparse": 1.2, "tiny": 1 / 1.5}
# The peers keep freed memory, so that each large message does not fault its pages in again.
PEER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    "MALLOC_ARENA_MAX": "1",
}
RUN_SECONDS_MAX = 300


@dataclass(frozen=True)
class Contender:
    system: str
    module: str
    options: str = ""


def contenders(workload: str) -> list[Contender]:
    """Each peer runs in several tunings, and its best counts."""
    large = workload in ("fc4096", "resnet50")
    gloo = [f"--chunk-mib {mib}" for mib in (0.5, 1, 2, 4)] if large else [""]
    rpc = [f"--channels {channels}" for channels in ("basic", "mpt_uv")]
    if workload == "resnet50":
        rpc = [f"{channels} --bucket-mib {mib}" for channels in rpc for mib in (4, 16)]
    return [
        Contender(OURS[0], "aiops_client"),
        *(Contender("Gloo", "torch_gloo", options) for options in gloo),
        Contender(OURS[1], "aiops_client", "--blocking"),
        *(Contender("torch RPC", "torch_rpc", options) for options in rpc),
        Contender(FLOOR, "raw_socket"),
    ]


def run(contender: Contender, workload: str, isolated: bool) -> float:
    args = [f"bench.peers.{contender.module}", "--workload", workload, *contender.options.split()]
    done = subprocess.run(
        isolation.command(*args) if isolated else [sys.executable, "-m", *args],
        env={**os.environ, **(PEER_ENVIRONMENT if contender.system in PEERS else {})},
        capture_output=True,
        text=True,
        timeout=RUN_SECONDS_MAX,
    )
    if done.returncode:
        raise SystemExit(f"{contender.system} failed on {workload}:\n{done.stderr}")
    return float(json.loads(done.stdout.splitlines()[-1])["median_ms"])


def measure(workload: str, passes: int, isolated: bool) -> dict[str, Any]:
    runs: dict[Contender, list[float]] = {contender: [] for contender in contenders(workload)}
    for number in range(passes):
        for contender in reversed(runs) if number % 2 else runs:
            runs[contender].append(millis := run(contender, workload, isolated))
            print(workload, contender.system, contender.options, millis, "ms", file=sys.stderr)
    ranked = sorted(runs, key=lambda contender: statistics.median(runs[contender]))
    best = {contender.system: contender for contender in reversed(ranked)}
    rival = next(contender for contender in ranked if contender.system in PEERS)
    # Pass by pass, because the machine's speed drifts between passes.
    ratios = [theirs / ours for theirs, ours in zip(runs[rival], runs[best[OURS[0]]], strict=True)]
    return {
        "median_ms": {system: statistics.median(runs[each]) for system, each in best.items()},
        "fastest_peer": f"{rival.system} {rival.options}".strip(),
        "speedup": round(statistics.median(ratios), 2),
        "speedup_range": [round(min(ratios), 2), round(max(ratios), 2)],
        "target_met": statistics.median(ratios) >= TARGETS[workload],
        "runs_ms": {f"{each.system} {each.options}".strip(): runs[each] for each in runs},
    }


def table(results: dict[str, dict[str, Any]]) -> Table:
    systems = [*OURS, *PEERS, FLOOR]
    shown = Table("workload", *systems, "speed-up", "target", title="Median ms per round")
    for workload, result in results.items():
        shown.add_row(
            workload,
            *(f"{result['median_ms'][system]:.3g}" for system in systems),
            f"{result['speedup']:.2f}x",
            f"{TARGETS[workload]:.2f}x {'met' if result['target_met'] else 'MISSED'}",
        )
    return shown


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--workload", action="append", choices=ROUNDS, help="default: all")
    parser.add_argument("--passes", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--json", type=Path, help="write the JSON here, not to standard output")
    parser.add_argument(
        "--no-isolation",
        action="store_true",
        help="run without a network namespace; the peers then listen on every interface",
    )
    args = parser.parse_args()
    if args.passes < 1:
        parser.error(f"--passes must be at least 1, got {args.passes}")
    if not args.no_isolation and not isolation.available():
        parser.error("cannot make a network namespace with unshare; see --no-isolation")
    about = machine.describe()
    results = {
        workload: measure(workload, args.passes, not args.no_isolation)
        for workload in args.workload or ROUNDS
    }
    Console(width=100).print(table(results))
    document = json.dumps({"machine": about, "workloads": results}, indent=1)
    if args.json:
        args.json.write_text(document + "\n")
    else:
        print(document)


if __name__ == "__main__":
    main()
