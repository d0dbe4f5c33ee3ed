"""A mirror of a large table: what a refresh moves and takes, a lookup, and the cost to training."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import statistics
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import numpy as np

import aiops
from aiops.spawn import ServerProcess
from bench.standings import Ratio
from bench.turns import order
from bench.workloads import BATCH, LR, wide_ids
from wire import Array

DIM, TURNS, LOOKUP = 32, 12, 1000
TURN_SECONDS, REFRESH_SECONDS = 3.0, 1.0

rng = np.random.default_rng(0)


class Job:
    """A trainer of one full table, on a server of its own."""

    def __init__(
        self, stack: contextlib.ExitStack, rows: int, checkout: Path | None = None
    ) -> None:
        with mock.patch.object(sys, "path", [str(checkout)] * bool(checkout) + sys.path):
            self.address = stack.enter_context(ServerProcess()).wait_until_ready()
        self.client = stack.enter_context(aiops.connect_blocking(self.address, transport="tcp"))
        self.rows, self._grad = rows, np.ones((BATCH, DIM), np.float32)
        self.client.create_table("t", DIM, aiops.Adagrad(LR))
        self.train(np.arange(rows))

    def train(self, numbers: Array) -> None:
        for start in range(0, len(numbers), BATCH):
            ids = wide_ids(numbers[start : start + BATCH])
            self.client.pull_rows("t", ids)
            self.client.send_grad("t", aiops.SelectedRows(ids, self._grad[: len(ids)]))
            self.client.step()

    def millis_per_step(self, pool: Array, seconds: float) -> float:
        """The mean, so that every stall counts."""
        batches, steps = pool[rng.integers(len(pool), size=(2000, BATCH))], 0
        began = time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            self.train(batches[steps % len(batches)])
            steps += 1
        return 1e3 * elapsed / steps


def refreshes(jobs: list[Job], changed: list[int]) -> None:
    with contextlib.ExitStack() as stack:
        readers, mirrors = {}, {}
        for job in jobs:
            reader = aiops.connect_blocking(job.address, readonly=True, transport="tcp")
            readers[job], began = stack.enter_context(reader), time.perf_counter()
            mirrors[job] = reader.mirror()
            print(f"{job.rows} rows: the first copy takes {time.perf_counter() - began:.1f} s")
        for count in changed:
            times: dict[Job, list[float]] = {job: [] for job in jobs}
            moved = []
            for job in order(jobs, TURNS):
                job.train(numbers := rng.choice(job.rows, count, replace=False))
                before, began = _bytes_of(readers[job]), time.perf_counter()
                changes = mirrors[job].refresh()
                times[job].append(1e3 * (time.perf_counter() - began))
                moved.append((_bytes_of(readers[job]) - before) / (4 * DIM * count))
                assert np.array_equal(np.sort(changes.updated["t"]), np.sort(wide_ids(numbers)))
            small, large = times.values()
            print(
                f"{count} rows changed: at most {max(moved):.3f} times their values' bytes; "
                f"{statistics.median(small):.1f} and {statistics.median(large):.1f} ms, "
                f"or {Ratio.of(large, small)} times"
            )
        for job, mirror in mirrors.items():
            assert mirror.digest("t") == job.client.digest("t")
            millis = []
            for ids in wide_ids(rng.integers(job.rows, size=(2000, LOOKUP))):
                began = time.perf_counter()
                mirror.pull_rows("t", ids)
                millis.append(1e3 * (time.perf_counter() - began))
            median, high = np.percentile(millis, [50, 99])
            print(f"{job.rows} rows: {LOOKUP} ids take {median:.3f} ms, and {high:.3f} at p99")


def _bytes_of(reader: aiops.BlockingClient) -> int:
    stats = reader.stats()
    return int(stats["bytes_received"] + stats["bytes_sent"])


def _serve(address: str, pipe: Connection) -> None:
    """Copies the table, refreshes it every second until it is told, and reports on it."""
    with aiops.connect_blocking(address, readonly=True, transport="tcp") as reader:
        mirror, counts = reader.mirror(), []
        pipe.send(None)
        due = time.monotonic() + REFRESH_SECONDS / 2
        while not pipe.poll(max(0.0, due - time.monotonic())):
            counts.append(len(mirror.refresh().updated["t"]))
            due += REFRESH_SECONDS
        mirror.refresh()
        pipe.send((counts, mirror.digest("t")))


@contextlib.contextmanager
def _mirrored(job: Job, counts: list[int]) -> Iterator[None]:
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    (process := context.Process(target=_serve, args=(job.address, theirs), daemon=True)).start()
    theirs.close()
    pipe.recv()
    yield
    pipe.send(None)
    refreshed, digest = pipe.recv()
    process.join()
    assert digest == job.client.digest("t")
    counts += refreshed


def beside_a_mirror(job: Job) -> None:
    for share in (0.01, 1.0):
        pool, counts = rng.choice(job.rows, int(share * job.rows), replace=False), list[int]()
        times: dict[bool, list[float]] = {False: [], True: []}
        for has_mirror in order([False, True], TURNS):
            with _mirrored(job, counts) if has_mirror else contextlib.nullcontext():
                times[has_mirror].append(job.millis_per_step(pool, TURN_SECONDS))
        print(
            f"training {share:.0%} of the rows: {statistics.median(times[False]):.2f} ms a step, "
            f"and with a mirror {Ratio.of(times[True], times[False])} times that; "
            f"{len(counts)} refreshes of {statistics.median(counts):.0f} rows"
        )


def against(checkout: Path, rows: int, starts: int = 4) -> None:
    """Starts both anew several times, since a process keeps its luck in placing memory."""
    times: dict[Path | None, list[float]] = {None: [], checkout: []}
    for number in range(starts):
        with contextlib.ExitStack() as stack:
            jobs = {each: Job(stack, rows, each) for each in [*times][:: (-1) ** number]}
            for each in order([*jobs], TURNS):
                times[each].append(jobs[each].millis_per_step(np.arange(rows), 0.5))
    print(
        f"with no mirror, a step takes {Ratio.of(*times.values())} times that on the other server"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.mirror", description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--against", type=Path, help="only race the server of this other checkout")
    args = parser.parse_args()
    if args.against:
        against(args.against.resolve(), args.rows)
        return
    with contextlib.ExitStack() as stack:
        jobs = [Job(stack, args.rows // 10), Job(stack, args.rows)]
        refreshes(jobs, [args.rows // 1000, args.rows // 100])
        beside_a_mirror(jobs[-1])


if __name__ == "__main__":
    main()
