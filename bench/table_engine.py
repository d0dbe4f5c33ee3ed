"""One shard's table without a network: the time of a round, bytes per row, the longest stall.

python -m bench.table_engine [--rows 2000000 20000000] [--evicting]
"""

from __future__ import annotations

import argparse
import statistics
import time

import numpy as np

from aiops.kernels.routing import IdRouting
from aiops.optim import Adagrad
from aiops.protocol.tables import TableSpec
from aiops.server.host_memory import physical_bytes
from aiops.server.store.memory import Memory
from aiops.server.store.tables import IdSums, Table
from bench.machine import resident_bytes
from bench.workloads import BATCH, uniform, wide_ids, zipf
from wire import Array

TURNS, ROUNDS = 8, 25


def filled(spec: TableSpec, rows: int, grad: Array) -> Table:
    before, table = resident_bytes(), Table(spec, Memory(physical_bytes()))
    times, extra = [], []
    for start in range(0, rows, BATCH):
        ids = wide_ids(np.arange(start, min(start + BATCH, rows)))
        began = time.perf_counter()
        table.update(ids, grad[: len(ids)])
        times.append(1e3 * (time.perf_counter() - began))
        if start >= rows // 2:
            extra.append((resident_bytes() - before) / table.count() - 8 * spec.dim)
    assert table.count() == rows
    print(
        f"{rows} rows: a batch of new ones takes {statistics.median(times):.2f} ms, at most "
        f"{max(times):.1f}; from half full on, a row has {min(extra):.1f} to {max(extra):.1f} "
        "resident bytes beyond values and state"
    )
    return table


def round_seconds(
    table: Table, sums: IdSums, ids: Array, grad: Array, room: Array
) -> tuple[float, float]:
    """The whole round of a pull and a push, and the server's part of it."""
    dim, began = table.spec.dim, time.perf_counter()
    route = IdRouting(ids, 1)
    summed = route.sum(grad, dim, room[0, : len(route.ids)])
    arrived = time.perf_counter()
    pulled = table.gather(route.ids, room[1, : len(route.ids)])
    sums.add(route.ids, summed, route.counts)
    fine = sums.all_finite() and table.update(sums.ids, sums.values, sums.counts)
    sums.clear()
    served = time.perf_counter()
    route.expand(pulled, dim, room[2])
    ended = time.perf_counter()
    assert fine
    assert (table.gather(route.ids, summed) < pulled).all()
    return ended - began, served - arrived


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000_000, 20_000_000])
    parser.add_argument("--dim", type=int, default=32)
    parser.add_argument("--evicting", action="store_true", help="keep the order of use")
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    grad = rng.random((BATCH, args.dim), np.float32) + 0.5
    spec = TableSpec("t", args.dim, Adagrad(), max_rows=max(args.rows) if args.evicting else None)
    tables = {rows: filled(spec, rows, grad) for rows in args.rows}
    sums = IdSums(spec, Memory(physical_bytes()))
    room = np.empty((3, BATCH, args.dim), np.float32)
    for kind, draw in {"uniform": uniform, "zipf": zipf}.items():
        times: dict[int, list[tuple[float, float]]] = {rows: [] for rows in tables}
        for rows in list(tables) * TURNS:
            for _ in range(ROUNDS):
                ids = wide_ids(draw(rng, rows))
                times[rows].append(round_seconds(tables[rows], sums, ids, grad, room))
        for rows, pairs in times.items():
            whole, server = 1e3 * np.median(pairs, axis=0)
            print(
                f"{kind}, {rows} rows: {whole:.3f} ms a round, {server:.3f} of them on the server"
            )


if __name__ == "__main__":
    main()
