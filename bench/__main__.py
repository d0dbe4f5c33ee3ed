"""Times a round of each workload on aiops, on its TCP peers and on a bare socket, interleaved."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from bench import isolation, machine
from bench.turns import Player, play
from bench.workloads import PLANS, SPARSE, TABLES

OURS, PEERS, FLOOR = ("aiops", "aiops, blocking"), ("Gloo", "torch RPC"), "bare socket"
PREFETCHING = "aiops, prefetching"  # The peers pull on the spot, so no target applies to it.
# How many times faster than the fastest peer aiops should be.
TARGETS = {"fc4096": 1.3, "resnet50": 1.3, "tiny": 1 / 1.5} | dict.fromkeys(SPARSE, 1.2)
# The peers keep freed memory, so that each large message does not fault its pages in again.
PEER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    "MALLOC_ARENA_MAX": "1",
}


@dataclass(frozen=True)
class Contender:
    system: str
    module: str
    options: str = ""
    reno: bool = False  # What aiops chooses for itself on loopback.

    def __str__(self) -> str:
        return " ".join([self.system, *self.options.split(), *["with Reno"] * self.reno])

    def start(self, workload: str, isolated: bool) -> Player:
        args = [f"bench.peers.{self.module}", "--workload", workload, *self.options.split()]
        environment = {**os.environ, **(PEER_ENVIRONMENT if self.system in PEERS else {})}
        if self.reno:
            environment[isolation.CONGESTION_CONTROL] = "reno"
        command = isolation.command(*args) if isolated else [sys.executable, "-m", *args]
        return Player(command, environment)


def contenders(workload: str, isolated: bool) -> list[Contender]:
    """Each peer runs in several tunings, and its best counts."""
    large = workload in ("fc4096", "resnet50")
    gloo = [f"--chunk-mib {mib}" for mib in (2, 4, 8)] if large else [""]
    rpc = [f"--channels {channels}" for channels in ("basic", "mpt_uv")]
    if workload == "resnet50":
        rpc = [f"{channels} --bucket-mib {mib}" for channels in rpc for mib in (4, 16)]
    peers = [Contender("Gloo", "torch_gloo", options) for options in gloo]
    peers += [Contender("torch RPC", "torch_rpc", options) for options in rpc]
    tuned = [replace(peer, reno=True) for peer in peers] if isolated else []
    return [
        *peers,
        Contender(OURS[1], "aiops_client", "--blocking"),
        Contender(OURS[0], "aiops_client"),
        *[Contender(PREFETCHING, "aiops_client", "--prefetch")] * (workload in TABLES),
        *tuned,
        Contender(FLOOR, "raw_socket"),
    ]


def measure(workload: str, isolated: bool) -> dict[Contender, list[float]]:
    field, players = contenders(workload, isolated), []
    with contextlib.ExitStack() as stack:
        for contender in field:
            print(f"{workload}: starting {contender}", file=sys.stderr)
            players.append(player := contender.start(workload, isolated))
            stack.callback(player.stop)
            player.wait_until_ready()
        return dict(zip(field, play(players, PLANS[workload]), strict=True))


def summary(workload: str, times: dict[Contender, list[float]]) -> dict[str, Any]:
    ranked = sorted(times, key=lambda contender: statistics.median(times[contender]))
    best = {contender.system: contender for contender in reversed(ranked)}
    peers = [contender for contender in ranked if contender.system in PEERS]

    def against(peer: Contender, ours: str = OURS[0]) -> dict[str, Any]:
        pairs = zip(times[peer], times[best[ours]], strict=True)
        low, median, high = statistics.quantiles([theirs / own for theirs, own in pairs])
        return {
            "peer": str(peer),
            "speedup": round(median, 2),
            "quartiles": [round(low, 2), round(high, 2)],
            "target_met": median >= TARGETS[workload],
        }

    return {
        "median_ms": {
            name: round(statistics.median(times[each]), 4) for name, each in best.items()
        },
        "fastest_peer": against(peers[0]),
        "fastest_stock_peer": against(next(peer for peer in peers if not peer.reno)),
        **({"prefetching": against(peers[0], PREFETCHING)} if PREFETCHING in best else {}),
        "turns_ms": {str(contender): times[contender] for contender in ranked},
    }


def table(results: dict[str, dict[str, Any]]) -> Table:
    systems = [*OURS, *PEERS, FLOOR]
    shown = Table("workload", *systems, "target", "vs fastest peer", "vs peer on stock TCP")
    shown.title = "Median ms per round, and how many times faster aiops is"
    for workload, result in results.items():
        ratios = [result[key] for key in ("fastest_peer", "fastest_stock_peer")]
        shown.add_row(
            workload,
            *(f"{result['median_ms'][system]:.3g}" for system in systems),
            f"{TARGETS[workload]:.2f}x",
            *(f"{r['speedup']:.2f}x {'met' if r['target_met'] else 'MISSED'}" for r in ratios),
        )
    return shown


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--workload", action="append", choices=PLANS, help="default: all")
    parser.add_argument("--json", type=Path, help="write the JSON here, not to standard output")
    parser.add_argument(
        "--no-isolation",
        action="store_true",
        help="run without a network namespace; the peers then listen on every interface",
    )
    args = parser.parse_args()
    if not args.no_isolation and not isolation.available():
        parser.error("cannot make a network namespace with unshare; see --no-isolation")
    about = machine.describe()
    results = {
        workload: summary(workload, measure(workload, not args.no_isolation))
        for workload in args.workload or PLANS
    }
    Console(width=120).print(table(results))
    document = json.dumps({"machine": about, "workloads": results}, indent=1)
    if args.json:
        args.json.write_text(document + "\n")
    else:
        print(document)


if __name__ == "__main__":
    main()
