"""Small arrays on a GPU travel together."""

import asyncio

import numpy as np
import pytest

import aiops
from tests.device.holding import hold

pytestmark = pytest.mark.both_transports

START = {f"p{number}": np.arange(4096 + number, dtype="f4") for number in range(40)}


async def model(cp, connect):
    """Returns a client, weights and gradients, after a step that has loaded every kernel."""
    client = await connect(1)
    weights, grads = ({name: cp.asarray(START[name]) for name in START} for _ in range(2))
    for name in START:
        await client.register(name, weights[name], aiops.SGD(lr=1))
        grads[name].fill(0)
    await client.send_grads(grads)
    await client.step()
    return client, weights, grads


async def test_many_go_up_in_one_copy_and_come_down_behind_one_event(simulated_cupy, connect):
    client, weights, grads = await model(cp := simulated_cupy, connect)
    grads = dict(list(grads.items())[:30])  # One pack.
    for grad in grads.values():
        grad.fill(2)
    cp.calls.clear()
    await client.send_grads(grads)
    await client.step()
    assert cp.calls["memcpyAsync"] == 1 + len(grads)
    assert cp.calls["eventRecord"] <= len(grads) + 5  # A fence for each gradient, and a few more.
    for name, start in START.items():
        assert np.array_equal(weights[name].get(), start - 2 * (name in grads))


async def test_a_discard_reaches_a_pack_that_the_gpu_has_yet_to_produce(cp, connect):
    client, weights, grads = await model(cp, connect)
    gate = hold(cp)
    for name, grad in grads.items():
        grad.fill(1)
        await client.send_grad(name, grad)
    await client.send_grad("p1", grads["p1"])
    for name in "p0", "p2", "p39":
        await client.discard_grads(name)
    await client.send_grad("p2", grads["p2"])
    step = asyncio.create_task(client.step())
    gate.set()
    await step
    for name, start in START.items():
        times = {"p0": 0, "p1": 2, "p39": 0}.get(name, 1)
        assert np.array_equal(weights[name].get(), start - times)
