"""Gradients leave while backward runs, although its hooks have all run before it starts."""

import asyncio

import numpy as np
import pytest

import aiops
from tests.device.holding import hold
from tests.support import MIB, eventually

pytestmark = pytest.mark.both_transports

LAYERS = [f"layer {number}" for number in range(6)]
LAYER_BYTES = 12 * MIB  # More than the buffers on the way down hold.
START = np.arange(LAYER_BYTES // 4, dtype="f4") % 1000


async def model(cp, client):
    """Returns weights and gradients by name, after a step that has loaded every kernel."""
    weights, grads = ({name: cp.asarray(START) for name in LAYERS} for _ in range(2))
    for name in LAYERS:
        await client.register(name, weights[name], aiops.SGD(lr=1))
    for name in reversed(LAYERS):
        grads[name].fill(0)
        await client.send_grad(name, grads[name])
    await client.step()
    await client.flush()
    return weights, grads


async def queue_backward(cp, client, grads):
    """Returns a gate for each layer, the last first, which holds up that layer's work."""
    gates = []
    for number, name in reversed(list(enumerate(LAYERS))):
        gates.append(hold(cp))
        grads[name].fill(number + 1)
        await client.send_grad(name, grads[name])
    return gates


def assert_updated(weights):
    for number, name in enumerate(LAYERS):
        assert np.array_equal(weights[name].get(), START - (number + 1))


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("shards", [1, 2])
async def test_each_layer_leaves_before_the_next_is_computed(cp, connect, eager, shards):
    client = await connect(shards, mode=aiops.Sync(eager=eager))
    weights, grads = await model(cp, client)
    gates = await queue_backward(cp, client, grads)
    step, queued_bytes = asyncio.create_task(client.step()), client._state.cluster.queued_bytes
    try:
        for done, gate in enumerate(gates):
            left = (len(LAYERS) - done) * LAYER_BYTES
            await eventually(lambda left=left: queued_bytes() <= left, 10)
            assert queued_bytes() == left
            gate.set()
    finally:
        for gate in gates:
            gate.set()
        await step
    assert_updated(weights)


async def test_without_rounds_each_layer_reaches_the_host_before_the_next(cp, connect):
    client = await connect(mode=aiops.Async())
    weights, grads = await model(cp, client)
    gates = await queue_backward(cp, client, grads)
    fetches = list(client._state.stepper._fetches.values())
    for fetch, gate in zip(fetches, gates, strict=True):
        assert fetch.missing == START.size
        gate.set()
        await eventually(lambda fetch=fetch: not fetch.missing, 10)
    await client.step()
    await client.flush()
    assert_updated(weights)
