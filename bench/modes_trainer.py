"""One trainer of bench.modes. It makes each run that its standard input names.

Steps are padded to a fixed length, which stands for an accelerator's compute. So trainers that
share few cores keep a steady pace, and only the library's own time comes on top.
"""

from __future__ import annotations

import itertools
import json
import math
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import aiops
from aiops.demo import corpus, model, text
from aiops.protocol.modes import Mode, has_rounds
from wire import Array

TRAINERS, BATCH, BATCHES = 4, 64, 2400
STEP_SECONDS = 0.02
_FORWARD_SHARE = 1 / 3  # Gradients are sent after it, so that Sync overlaps them with the rest.


@dataclass(frozen=True)
class Way:
    mode: Mode
    lr: float
    compression: str | None = None


@dataclass(frozen=True)
class Scenario:
    title: str
    ways: dict[str, Way]
    last_rank_slowdown: int = 1
    bits_per_second: float | None = None
    seconds_max: float = math.inf


_WAYS = {
    "Sync": Way(aiops.Sync(), 0.012),
    "Sync, int8": Way(aiops.Sync(), 0.012, "int8"),
    "Async": Way(aiops.Async(), 0.006),
    "Geo": Way(aiops.Geo(every=100), 0.006),
    "DiLoCo": Way(aiops.DiLoCo(100, aiops.SGD(lr=1.3, momentum=0.3, nesterov=True)), 0.016),
}
SCENARIOS = {
    "straggler": Scenario("One of 4 trainers is 3x slower", _WAYS, last_rank_slowdown=3),
    "link": Scenario("100 Mbit/s links", _WAYS, bits_per_second=100e6, seconds_max=18),
}


def tickets(path: Path) -> Iterator[int]:
    """Each number goes to one process: appending is atomic, and tells where it ended."""
    with path.open("ab", buffering=0) as file:
        while file.write(b"."):
            yield file.tell() - 1


def train(
    client: aiops.BlockingClient, data: corpus.Corpus, scenario: Scenario, lr: float, counter: Path
) -> dict[str, Any]:
    assert client.rank is not None
    weights, batches = model.initial_weights(data.unigram()), _batches(data.train)
    for name, array in weights.items():
        client.register(name, array, aiops.Adam(lr=lr))
    seconds = STEP_SECONDS * (scenario.last_rank_slowdown if client.rank == TRAINERS - 1 else 1)
    # Without rounds, whoever is free takes the next batch.
    numbers = (
        itertools.count(client.rank, TRAINERS) if has_rounds(client.mode) else tickets(counter)
    )
    client.barrier()
    before, start, steps, overruns = client.stats(), time.monotonic(), 0, 0
    print(json.dumps(start), flush=True)
    for number in itertools.takewhile(lambda number: number < BATCHES, numbers):
        began = time.monotonic()
        client.set_hyperparameters(lr=lr * (1 - number / BATCHES))
        forward = model.Pass(weights, batches[number])
        _sleep_until(began + seconds * _FORWARD_SHARE)
        for name, grad in forward.backward():
            client.send_grad(name, grad)
        overruns += not _sleep_until(began + seconds)
        # In Sync one trainer's skip reaches all, so they stop at the same step.
        if not client.step(skip=began - start > scenario.seconds_max).applied:
            break
        steps += 1
    client.flush()
    end, after = time.monotonic(), client.stats()
    return {
        **{key: after[key] - before[key] for key in ("bytes_sent", "bytes_received")},
        **{key: after[key] for key in ("step_seconds", "merged_per_push")},
        "steps": steps,
        "overruns": overruns,
        "end": end,
    }


def _batches(examples: Array) -> Array:
    rng, epochs = np.random.default_rng(1), math.ceil(BATCHES * BATCH / len(examples))
    order = np.concatenate([rng.permutation(len(examples)) for _ in range(epochs)])
    return examples.take(order[: BATCHES * BATCH].reshape(BATCHES, BATCH), axis=0)


def _sleep_until(moment: float) -> bool:
    """False if it had passed."""
    time.sleep(max(0.0, left := moment - time.monotonic()))
    return left >= 0


def main(scenario: Scenario, folder: Path) -> None:
    data = corpus.build(text.manual())
    for name in map(str.strip, sys.stdin):
        way = scenario.ways[name]
        with aiops.connect_blocking(
            job=name, mode=way.mode, compression=way.compression, timeout=60
        ) as client:
            report = train(client, data, scenario, way.lr, folder / name)
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main(SCENARIOS[sys.argv[1]], Path(sys.argv[2]))
