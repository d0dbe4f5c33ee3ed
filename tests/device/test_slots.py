"""With a server on the same machine, the GPU copies to and from the memory that the server uses."""

import numpy as np
import pytest

import aiops
from aiops.device import cuda

START = np.random.default_rng(0).integers(0, 1000, 6 << 20).astype("f4")


@pytest.fixture
def copies(monkeypatch):
    """Lists the address on the host and the size of each copy, up from the GPU and down to it."""
    up, down, copy = [], [], cuda.CopyStream.copy

    def recorded(stream, target, source, nbytes):
        if stream is cuda.to_host(0):
            up.append((target, nbytes))
        else:
            down.append((source, nbytes))
        copy(stream, target, source, nbytes)

    monkeypatch.setattr(cuda.CopyStream, "copy", recorded)
    return up, down


@pytest.mark.parametrize("eager", [False, True])
async def test_weights_come_back_from_where_their_gradient_went(cp, connect, copies, eager):
    client, weights = await connect(mode=aiops.Sync(eager=eager)), cp.asarray(START)
    await client.register("w", weights, aiops.SGD(lr=1))
    (up, down), slots = copies, set()
    for step in range(1, 5):
        up.clear(), down.clear()
        await client.send_grad("w", cp.asarray(START))
        await client.step()
        assert np.array_equal(weights.get(), START * (1 - step))
        assert sorted(up) == sorted(down)
        assert sum(nbytes for _, nbytes in up) == START.nbytes
        slots.update(up)
    assert sum(nbytes for _, nbytes in slots) <= START.nbytes


async def test_gradients_of_the_host_and_the_gpu_take_turns_in_the_slots(cp, connect):
    client, weights = await connect(), cp.asarray(START)
    await client.register("w", weights, aiops.SGD(lr=1))
    await client.register("v", others := START.copy(), aiops.SGD(lr=1))
    for on_gpu in ["w", "v", "", "wv"]:
        await client.send_grad("w", cp.asarray(START * 7))
        await client.step(skip=True)
        for name, grad in [("w", START), ("v", -START)]:
            await client.send_grad(name, cp.asarray(grad) if name in on_gpu else grad)
        await client.step()
    assert np.array_equal(weights.get(), -3 * START)
    assert np.array_equal(others, 5 * START)
