"""A small and a large table, each on a real server: the time of a round, and bytes per row."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import time

import numpy as np

import aiops
from aiops.spawn import ServerProcess
from bench.machine import resident_bytes
from bench.standings import Ratio
from bench.turns import Plan, order
from bench.workloads import BATCH, EPS, LR, uniform, wide_ids, zipf
from wire import Array

DIM = 32
PLAN = Plan(turns=12, warm_up=10, timed=30)


class Subject:
    """Every gradient is 1, so a row's value follows from how often its id was in each batch."""

    def __init__(self, client: aiops.BlockingClient, pid: int, rows: int) -> None:
        self.client, self.pid, self.rows = client, pid, rows
        self._grad, self._pulled = np.ones((2, BATCH, DIM), np.float32)
        self._batches: list[Array] = []
        client.create_table("t", DIM, optimizer=aiops.Adagrad(LR, eps=EPS))
        self._watched = np.unique(zipf(np.random.default_rng(1), rows))
        self._first = client.pull_rows("t", wide_ids(self._watched))

    def fill(self) -> None:
        """By training. Bytes are all that the server's process has gained, buffers included."""
        before, extra, millis = resident_bytes(self.pid), [], []
        for start in range(0, self.rows, BATCH):
            stop = min(start + BATCH, self.rows)
            millis.append(self.one_round(np.arange(start, stop)))
            if stop >= self.rows // 2:
                extra.append((resident_bytes(self.pid) - before) / stop - 2 * 4 * DIM)
        self._batches = [self._watched]
        print(
            f"{self.rows} rows: {extra[-1]:.1f} bytes a row beyond values and state, "
            f"and at most {max(extra):.1f} from half full "
            f"on; a round of new rows takes {statistics.median(millis):.2f} ms, at most "
            f"{max(millis):.1f}"
        )

    def one_round(self, numbers: Array) -> float:
        ids, began = wide_ids(numbers), time.perf_counter()
        self.client.pull_rows("t", ids, self._pulled[: len(ids)])
        self.client.send_grad("t", aiops.SelectedRows(ids, self._grad[: len(ids)]))
        self.client.step()
        return 1e3 * (time.perf_counter() - began)

    def take_turn(self, batches: list[Array]) -> float:
        self._batches += batches
        return statistics.median([self.one_round(batch) for batch in batches][PLAN.warm_up :])

    def check(self) -> None:
        watched = self._watched
        squares, moved = np.zeros((2, len(watched)))
        for batch in map(np.sort, self._batches):
            counts = batch.searchsorted(watched, "right") - batch.searchsorted(watched)
            squares += counts**2
            moved += LR * counts / (np.sqrt(squares) + EPS)
        last = self.client.pull_rows("t", wide_ids(watched))
        np.testing.assert_allclose(last, self._first - moved[:, None], rtol=0, atol=1e-5)
        assert self.client.count_rows("t") == self.rows


def compare(small: Subject, large: Subject) -> None:
    rng = np.random.default_rng(0)
    for kind, draw in {"uniform": uniform, "zipf": zipf}.items():
        times: dict[Subject, list[float]] = {small: [], large: []}
        for each in order([small, large], PLAN.turns):
            batches = [draw(rng, each.rows) for _ in range(PLAN.warm_up + PLAN.timed)]
            times[each].append(each.take_turn(batches))
        print(
            f"{kind}: {statistics.median(times[small]):.2f} ms a round at {small.rows} rows, "
            f"{statistics.median(times[large]):.2f} at {large.rows}: "
            f"{Ratio.of(times[large], times[small])} times"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.table_scale", description=__doc__)
    parser.add_argument("--rows", type=int, nargs=2, default=[2_000_000, 20_000_000])
    with contextlib.ExitStack() as stack:
        subjects = []
        for rows in parser.parse_args().rows:
            server = stack.enter_context(ServerProcess())
            client = aiops.connect_blocking(server.wait_until_ready(), transport="tcp")
            subjects.append(Subject(stack.enter_context(client), server.process.pid, rows))
            subjects[-1].fill()
        compare(*subjects)
        for subject in subjects:
            subject.check()


if __name__ == "__main__":
    main()
