"""How a step's time grows with ten times the tables, and with ten times the ids."""

from __future__ import annotations

import contextlib
import statistics
import time

import numpy as np

import aiops
from aiops.spawn import ServerProcess
from bench import turns
from bench.standings import Ratio
from bench.turns import Plan, planned
from bench.workloads import wide_ids

DIM, ROWS = 32, 50_000
# Tables, and ids of each.
SHAPES = {"base": (26, 1024), "tables": (260, 1024), "ids": (26, 10_240)}


class Subject:
    """Each step takes 1 off the rows of its ids, so their sum shows that every step was applied."""

    def __init__(self, client: aiops.BlockingClient, tables: int, ids: int) -> None:
        self._client, self._ids, self._steps = client, ids, 0
        self._names, self._rng = [f"t{n}" for n in range(tables)], np.random.default_rng(0)
        self._grad = np.ones((ids, tables * DIM), np.float32)
        for name in self._names:
            client.create_table(name, DIM, aiops.SGD(lr=1), init=aiops.Zeros())
            client.assign_rows(name, wide_ids(np.arange(ROWS)), np.zeros((ROWS, DIM), np.float32))

    def step(self) -> float:
        ids = wide_ids(self._rng.integers(ROWS, size=(len(self._names), self._ids)))
        client, bags, began = self._client, [aiops.Bags()] * len(ids), time.perf_counter()
        batch = client.pull_batch([*zip(self._names, ids, strict=True)])
        batch.pool(bags)
        client.send_grads(dict.fromkeys(self._names, batch.gradient(bags, self._grad)))
        client.step()
        self._steps += 1
        return 1e3 * (time.perf_counter() - began)

    def check(self) -> None:
        for name in self._names[0], self._names[-1]:
            total = sum(rows[:, 0].sum() for _, rows in self._client.scan_rows(name))
            assert total == -self._steps * self._ids


def main() -> None:
    plan, times = planned(Plan(12, 2, 5)), {name: list[float]() for name in SHAPES}
    with ServerProcess() as server, contextlib.ExitStack() as stack:
        address, subjects = server.wait_until_ready(), dict[str, Subject]()
        for name, shape in SHAPES.items():
            client = stack.enter_context(aiops.connect_blocking(address, job=name))
            subjects[name] = Subject(client, *shape)
        for name in turns.order([*SHAPES], plan.turns):
            steps = [subjects[name].step() for _ in range(plan.warm_up + plan.timed)]
            times[name].append(statistics.median(steps[plan.warm_up :]))
        for subject in subjects.values():
            subject.check()
    for name, (tables, ids) in SHAPES.items():
        millis, ratio = statistics.median(times[name]), Ratio.of(times[name], times["base"])
        print(f"{tables} tables with {ids} ids each: {millis:.1f} ms, {ratio} times the first")


if __name__ == "__main__":
    main()
