"""One of a job's trainers, which loads servers that are already running, and checks its weights."""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

import aiops
from aiops.spawn import ONE_THREAD
from bench import turns
from bench.turns import Plan, Player
from bench.workloads import LR

PAUSE_SECONDS = 0.001


class Load(NamedTuple):
    """A `Sync` job with SGD. Without a plan, a turn lasts until the driver ends it."""

    trainers: int
    tensors: int
    elements: int  # Of each tensor.
    transport: str
    plan: Plan | None
    tail: bool = False  # Report percentiles of rounds that are spread out, not the median.

    @property
    def nbytes(self) -> int:
        return 4 * self.tensors * self.elements

    def start(self, servers: str, job: str, prefix: Sequence[str] = ()) -> list[Player]:
        command = [*prefix, sys.executable, "-m", "bench.load", servers, job, json.dumps(self)]
        environment = {**os.environ, **ONE_THREAD}
        return [Player([*command, str(rank)], environment) for rank in range(self.trainers)]

    def rounds(self) -> Iterator[int]:
        if self.plan is None:
            return turns.rounds_until_told()
        if self.tail:  # Without a pause, most rounds would fall into the other job's gaps.
            return turns.rounds(self.plan, _percentiles, lambda: time.sleep(PAUSE_SECONDS))
        return turns.rounds(self.plan)


def _percentiles(millis: Sequence[float]) -> dict[str, float]:
    cuts = statistics.quantiles(millis, n=100, method="inclusive")
    return {"p50_ms": cuts[49], "p99_ms": cuts[98], "max_ms": max(millis), "rounds": len(millis)}


async def train(servers: str, job: str, load: Load, rank: int) -> None:
    # Eighths, so that thousands of rounds add up without rounding. Each rank's are different.
    eighths = np.random.default_rng(1).integers(4, 12, (load.tensors, load.elements), np.uint8)
    grads = (eighths + np.float32(rank)) / np.float32(8)
    params, done = np.zeros_like(grads), 0
    named = {f"p{index}": grad for index, grad in enumerate(grads)}
    async with aiops.connect(
        servers, job=job, rank=rank, world_size=load.trainers, transport=load.transport
    ) as client:
        for name, param in zip(named, params, strict=True):
            await client.register(name, param, aiops.SGD(LR))
        for _ in load.rounds():
            await client.send_grads(named)
            await client.step()
            done += 1
    grads += np.float32(((load.trainers - 1) / 2 - rank) / 8)  # Now the mean over the ranks.
    grads *= np.float32(done * LR)
    params += grads
    error = max(params.max(), -params.min())
    assert error < LR / 50, f"the weights are off by {error:.3g} after {done} rounds"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("servers", "job", "load", "rank"):
        parser.add_argument(name)
    args = parser.parse_args()
    load = Load(*json.loads(args.load))
    load = load._replace(plan=load.plan and Plan(*load.plan))
    asyncio.run(train(args.servers, args.job, load, int(args.rank)))


if __name__ == "__main__":
    main()
