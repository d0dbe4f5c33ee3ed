"""`register(frozen=True)` and `unfreeze()`."""

import asyncio
import tracemalloc

import numpy as np
import pytest

import aiops
from tests.support import step_all

SIZE = 1 << 18
LOCAL = [aiops.Geo(every=1), aiops.DiLoCo(every=1, outer=aiops.SGD(lr=1))]


@pytest.mark.parametrize("mode", [aiops.Sync(), aiops.Async(), *LOCAL], ids=str)
@pytest.mark.parametrize("size", [3, SIZE])
async def test_it_takes_gradients_once_it_is_unfrozen(connect, mode, size):
    client, w = await connect(mode=mode), np.zeros(size)
    await client.register("w", w, aiops.SGD(lr=1, momentum=0.5), frozen=True)
    await client.set_hyperparameters(lr=2)
    with pytest.raises(aiops.InvalidArgument, match=r"'w' is frozen.*unfreeze\(\)"):
        await client.send_grad("w", np.ones(size))
    await client.step()
    assert await client.pull_state(["w"], skip_frozen=True) == {}
    await client.unfreeze(["w"])
    for _ in range(2):
        await client.send_grad("w", np.ones(size))
        await client.step()
        await client.flush()
    state = (await client.pull_state(["w"], skip_frozen=True))["w"]
    assert (w == -5).all()
    assert (state["momentum_buffer"] == 1.5).all()


@pytest.mark.parametrize("mode", LOCAL, ids=str)
async def test_the_trainer_keeps_no_copy(connect, mode):
    client, w = await connect(mode=mode), np.zeros(8 * SIZE)
    await client.assign("w", w, create=True)
    tracemalloc.start()
    try:
        await client.register("w", w, frozen=True)
        await client.step()
        await client.flush()
        assert tracemalloc.get_traced_memory()[1] < w.nbytes // 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("mode", LOCAL, ids=str)
async def test_an_edit_is_progress_and_reaches_those_that_keep_it_frozen(connect, mode):
    clients = [await connect(rank=rank, world_size=2, mode=mode) for rank in range(2)]
    arrays = [np.zeros(SIZE), np.zeros(SIZE)]
    for client, array in zip(clients, arrays, strict=True):
        await client.register("w", array, frozen=True)
    arrays[0][7] = 8
    if isinstance(mode, aiops.Geo):
        for client in clients:
            await client.flush()
    else:
        await step_all(clients)
    assert arrays[1][7] == arrays[1].sum() == (await clients[1].pull("w"))[7] == 4
    await asyncio.gather(*(client.flush() for client in clients))
    assert await clients[1].pull_state(["w"], skip_frozen=True) != {}
    assert (await clients[1].stats())["pushes"] == 0


async def test_it_stays_cheap_across_a_restart(connect, durable):
    await (server := durable("state")).until_ready()
    client, w = await connect(at=[server.address]), np.zeros(SIZE)
    await client.register("w", w, aiops.Adagrad(lr=1, initial_accumulator_value=3), frozen=True)
    await server.restart()
    stats = (await client.stats())["servers"][server.address]
    assert stats["server"]["reserved_bytes"] == stats["stored_bytes"] == w.nbytes
    await client.unfreeze(["w"])
    await client.send_grad("w", np.ones(SIZE))
    await client.step()
    np.testing.assert_allclose(w, -0.5)
    await client.close()
