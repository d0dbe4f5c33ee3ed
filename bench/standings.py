"""From the turns of a workload's race to how many times faster aiops is."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from bench.field import EMPTY, HOST, OURS, PEERS, PREFETCHING, TCP
from bench.record import Sections
from bench.workloads import LARGE, PLANS

Entry = dict[str, Any]  # A contender and its "turns_ms".
# The ways of running aiops that are compared with the fastest peer.
COMPARED = (OURS, TCP), (PREFETCHING, TCP), (OURS, HOST), (EMPTY, HOST)


class Ratio(NamedTuple):
    """The quartiles of the ratios in each turn."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, above: Sequence[float], below: Sequence[float]) -> Ratio:
        ratios = [a / b for a, b in zip(above, below, strict=True)]
        return cls(*statistics.quantiles(ratios, method="inclusive"))

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f} to {self.high:.2f})"


class Standing(NamedTuple):
    workload: str
    system: str
    path: str
    peer: Entry
    speedup: Ratio
    stock_speedup: Ratio | None  # Over TCP, against the peers that keep the system's settings.


def median_ms(entry: Entry) -> float:
    return float(statistics.median(entry["turns_ms"]))


def fastest(entries: Iterable[Entry]) -> Entry | None:
    return min(entries, key=median_ms, default=None)


def races(sections: Sections) -> dict[str, list[Entry]]:
    return {name: sections[name]["results"]["contenders"] for name in PLANS if name in sections}


def standings(sections: Sections) -> list[Standing]:
    result = []
    for system, path in COMPARED:
        for workload, field in races(sections).items():
            own = fastest(e for e in field if (e["system"], e["path"]) == (system, path))
            # Nothing stops a peer from using TCP on one host, where that is faster.
            paths = {path} if workload in LARGE else {path, TCP}
            peers = [e for e in field if e["system"] in PEERS and e["path"] in paths]
            peer, stock = fastest(peers), fastest(e for e in peers if not e["reno"])
            if own is None or peer is None:
                continue
            speedup = Ratio.of(peer["turns_ms"], own["turns_ms"])
            unaided = (
                Ratio.of(stock["turns_ms"], own["turns_ms"]) if stock and path == TCP else None
            )
            result.append(Standing(workload, system, path, peer, speedup, unaided))
    return result
