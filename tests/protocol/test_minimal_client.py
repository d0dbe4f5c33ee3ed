"""A client that follows docs/reference/protocol.md, and shares no code with aiops, can train."""

import ast
import asyncio
import sys
from pathlib import Path

import numpy as np
import pytest

import aiops
from aiops.spawn import ServerProcess
from tests.protocol import minimal_client

SHAPES = {
    "large": (1031, 701),  # Its blocks differ in size.
    "one block": (100, 100),  # Too large for a pack.
    "scalar": (),
    "empty": (0, 3),
    **{f"small {i}": (i + 1, 5) for i in range(7)},
}
SGD = {"lr": 0.1, "momentum": 0.5}
STEPS = 3
TIMEOUT = 20


def initial(rank):
    rng = np.random.default_rng(rank)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}


def gradients(weights, rank):
    """They depend on the replica, so stale weights spoil every later step."""
    return {name: np.asarray(weights[name] - aim) for name, aim in initial(10 + rank).items()}


def snapshot(weights):
    return {name: array.copy() for name, array in weights.items()}


def reference():
    """The weights at the start and after each step."""
    weights, velocity = initial(0), dict.fromkeys(SHAPES, 0)
    history = [snapshot(weights)]
    for _ in range(STEPS):
        first, second = gradients(weights, 0), gradients(weights, 1)
        for name in SHAPES:
            velocity[name] = SGD["momentum"] * velocity[name] + (first[name] + second[name]) / 2
            weights[name] -= SGD["lr"] * velocity[name]
        history.append(snapshot(weights))
    return history


def train_minimal(addresses, job, rank, shards):
    with minimal_client.Trainer(addresses, job, rank, 2, TIMEOUT) as trainer:
        weights = {name: trainer.register(name, w, **SGD) for name, w in initial(rank).items()}
        large = trainer.by_name["large"]
        assert len(large.owners) > len(set(large.owners)) == shards
        history = [snapshot(weights)]
        for _ in range(STEPS):
            answer = trainer.step(gradients(weights, rank))
            assert (answer["applied"], answer["trainers"]) == (True, 2)
            history.append(snapshot(weights))
    return history


async def train_aiops(connect, addresses, rank):
    client = await connect(at=addresses, rank=rank, world_size=2, timeout=TIMEOUT)
    weights = initial(rank)
    for name, array in weights.items():
        await client.register(name, array, aiops.SGD(**SGD))
    history = [snapshot(weights)]
    for _ in range(STEPS):
        await client.send_grads(gradients(weights, rank))
        await client.step()
        history.append(snapshot(weights))
    await client.close()
    return history


async def train_and_compare(connect, addresses, job, kinds, shards):
    histories = await asyncio.gather(
        *(
            asyncio.to_thread(train_minimal, addresses, job, rank, shards)
            if kind == "minimal"
            else train_aiops(connect, addresses, rank)
            for rank, kind in enumerate(kinds.split())
        )
    )
    for expected, first, second in zip(reference(), *histories, strict=True):
        for name in SHAPES:
            np.testing.assert_allclose(first[name], expected[name], atol=1e-5, err_msg=name)
            np.testing.assert_array_equal(second[name], first[name], err_msg=name)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("kinds", ["minimal minimal", "minimal aiops", "aiops minimal"])
async def test_two_trainers_match_the_reference(servers, job, connect, shards, kinds):
    await train_and_compare(connect, servers[:shards], job, kinds, shards)

    reader = await connect(shards, readonly=True)
    stats = (await reader.stats())["servers"].values()
    assert [(shard["step"], shard["ranks"]) for shard in stats] == [(STEPS, [])] * shards


async def test_the_client_finds_all_shards_of_one_server(job, connect):
    with ServerProcess(["--shards", "2"]) as server:
        await train_and_compare(connect, [server.wait_until_ready()], job, "minimal aiops", 2)


def test_the_client_imports_nothing_of_the_project():
    imported = set()
    for node in ast.walk(ast.parse(Path(minimal_client.__file__).read_text())):
        if isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            imported.add("." * node.level + (node.module or ""))
    packages = {name.partition(".")[0] for name in imported}
    assert packages - sys.stdlib_module_names == {"msgpack", "numpy"}
