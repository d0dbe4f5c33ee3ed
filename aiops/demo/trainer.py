"""One trainer process of the demo. It reports in JSON lines on standard output."""

from __future__ import annotations

import asyncio
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import aiops
from aiops.demo import model
from aiops.protocol.modes import Mode
from wire import Array

LEARNING_RATE = 5e-3
MODES: dict[str, Mode] = {
    "sync": aiops.Sync(),
    "async": aiops.Async(),
    "geo": aiops.Geo(every=10),
    "diloco": aiops.DiLoCo(every=10, outer=aiops.SGD(lr=0.7, momentum=0.5, nesterov=True)),
}
_EPOCHS = 3
_STEPS_MAX = 500
_BATCH_MAX = 512  # Over all trainers, so that their number changes only the speed.


def schedule(examples: int, trainers: int) -> tuple[int, int]:
    """Returns the number of steps, and each trainer's batch size."""
    batch = max(1, min(_BATCH_MAX, examples // 20) // trainers)
    return min(_STEPS_MAX, _EPOCHS * (examples // (batch * trainers))), batch


def batches(examples: Array, rank: int, trainers: int) -> Iterator[Array]:
    steps, batch = schedule(len(examples), trainers)
    rng = np.random.default_rng(1)
    order = np.concatenate([rng.permutation(len(examples)) for _ in range(_EPOCHS)])
    for rows in order[: steps * trainers * batch].reshape(steps, trainers, batch)[:, rank]:
        yield examples[rows]


async def train(examples: Array, unigram: Array, mode: Mode, compression: str | None) -> None:
    weights = model.initial_weights(unigram)
    async with aiops.connect(mode=mode, compression=compression, timeout=120) as client:
        assert client.rank is not None
        assert client.world_size is not None
        for name, array in weights.items():
            await client.register(name, array, aiops.Adam(lr=LEARNING_RATE))
        await client.barrier()
        steps, _ = schedule(len(examples), client.world_size)
        start = time.perf_counter()
        for step, batch in enumerate(batches(examples, client.rank, client.world_size)):
            await client.set_hyperparameters(lr=LEARNING_RATE * (1 - step / steps))
            forward = model.Pass(weights, batch)
            for name, grad in forward.backward():
                await client.send_grad(name, grad)
            await client.step()
            print(json.dumps({"loss": forward.loss}), flush=True)
        await client.flush()
        seconds = time.perf_counter() - start
        print(json.dumps({"seconds": seconds, **await client.stats()}), flush=True)


if __name__ == "__main__":
    path, mode, compression = sys.argv[1:]
    codec = None if compression == "none" else compression
    with np.load(Path(path)) as data:
        try:
            asyncio.run(train(data["examples"], data["unigram"], MODES[mode], codec))
        except (aiops.Error, BrokenPipeError) as error:
            sys.exit(f"a trainer stopped: {error}")
