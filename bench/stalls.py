"""How long very large requests keep a server from answering another client."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

import aiops
from aiops import BlockingClient, SelectedRows
from aiops.protocol.modes import Mode
from aiops.spawn import ServerProcess
from bench.workloads import wide_ids

DIM = 4
MODES: dict[str, Mode] = {"Sync": aiops.Sync(max_grad_norm=1.0), "Async": aiops.Async()}
Cases: TypeAlias = Iterator[tuple[str, Callable[[], object]]]


def train(trainers: list[BlockingClient], name: str, ids: Any, spoiled: bool = False) -> None:
    """Takes one step, in which each trainer sends a gradient for all these ids."""
    values = np.ones((len(ids), DIM), np.float32)
    values[-1] = np.nan if spoiled else 1

    def step(trainer: BlockingClient) -> bool:
        try:
            trainer.send_grad(name, SelectedRows(ids, values))
            trainer.step()
            trainer.flush()
        except aiops.NonFinite:
            trainer.flush()
            return True
        return False

    with ThreadPoolExecutor(len(trainers)) as pool:
        assert list(pool.map(step, trainers)) == [spoiled] * len(trainers)


def table_cases(trainers: list[BlockingClient], count: int) -> Cases:
    first, ids = trainers[0], wide_ids(np.arange(count))
    for trainer in trainers:
        trainer.create_table("t", DIM, aiops.SGD(lr=1), ttl_steps=6, max_rows=count)
    yield "a push of new ids", lambda: train(trainers, "t", ids)
    yield "a push that evicts all rows", lambda: train(trainers, "t", ~ids)
    yield "a push with NaN", lambda: train(trainers, "t", ~ids, spoiled=True)
    for trainer in trainers:
        trainer.set_hyperparameters(momentum=0.9)
    yield "switching momentum on", lambda: train(trainers, "t", ~ids[::1000])
    yield "pull_rows()", lambda: first.pull_rows("t", ~ids)
    states: dict[str, Any] = {}
    yield "pull_state()", lambda: states.update(first.pull_state(["t"]))
    yield "assign_state()", lambda: first.assign_state("t", states["t"])
    assert first.count_rows("t") == count
    for _ in range(6):
        train(trainers, "t", ids[:1])
    yield "counting among expired rows", lambda: first.count_rows("t")
    assert first.count_rows("t") == 1
    yield "assign_rows()", lambda: first.assign_rows("t", ids, states["t"]["values"])
    yield "delete_job()", first.delete_job


def array_cases(trainers: list[BlockingClient], count: int) -> Cases:
    rows = np.random.default_rng(0).permutation(4 * count)[:count]
    optimizer = aiops.Adagrad(initial_accumulator_value=0.1)

    def register(name: str, dtype: Any, optimizer: Any) -> None:
        for trainer in trainers:
            trainer.register(name, np.zeros((4 * count, DIM), dtype), optimizer)

    yield "register() of 16 bits", lambda: register("half", ml_dtypes.bfloat16, optimizer)
    register("w", np.float32, aiops.Adam())
    yield "a first small sparse step", lambda: train(trainers, "w", rows[:8192])
    yield "a push of an array's rows", lambda: train(trainers, "w", rows)
    yield "delete_job()", trainers[0].delete_job


def measure(address: str, reader: BlockingClient, call: Callable[[], object]) -> list[float]:
    """Returns the server's CPU seconds at each answer to the reader, who asks all the while."""

    def cpu_seconds() -> float:
        return float(reader.stats()["servers"][address]["server"]["cpu_seconds"])

    with ThreadPoolExecutor(1) as pool:
        marks, running = [cpu_seconds()], pool.submit(call)
        while not running.done():
            time.sleep(0.002)
            marks.append(cpu_seconds())
        running.result()
    return [*marks, cpu_seconds()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.stalls", description=__doc__)
    parser.add_argument("--ids", type=int, default=8_000_000)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--transport", choices=["auto", "tcp"], default="auto")
    options = parser.parse_args()
    with ServerProcess() as server:
        address = server.wait_until_ready()
        with aiops.connect_blocking(address, job="other", readonly=True) as reader:
            for name in options.modes:
                for cases in (table_cases, array_cases):
                    settings = {"mode": MODES[name], "transport": options.transport, "job": name}
                    trainers = [
                        aiops.connect_blocking(address, rank=rank, world_size=2, **settings)
                        for rank in range(2)
                    ]
                    for what, call in cases(trainers, options.ids):
                        gaps = np.diff(measure(address, reader, call))
                        print(f"{name}, {what}: {1e3 * gaps.max():.0f} ms of {gaps.sum():.1f} s")
                    trainers[1].close()


if __name__ == "__main__":
    main()
