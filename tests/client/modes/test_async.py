import asyncio
import random
import tracemalloc

import numpy as np
import pytest

import aiops
from tests.support import MIB, Proxy, eventually

SHAPE = (100_000, 8)  # 16 blocks.


def zeros(shape=SHAPE):
    return np.zeros(shape, np.float32)


async def push(client, value=1.0, shape=SHAPE):
    await client.send_grad("w", zeros(shape) + value)
    return await client.step()


async def test_four_trainers_lose_nothing_and_see_no_torn_block(connect):
    expected = {"w": zeros(), "e": zeros()}
    reader = await connect(3, readonly=True)

    def assert_whole(w):
        assert all(block.min() == block.max() for block in np.split(w, 16))

    async def train(seed):
        rng, delays = np.random.default_rng(seed), random.Random(seed)
        client, arrays = await connect(3, mode=aiops.Async()), {"w": zeros(), "e": zeros()}
        for name, array in arrays.items():
            await client.register(name, array, aiops.SGD(lr=2))
        for _ in range(25):
            rows, values = rng.integers(SHAPE[0], size=200), rng.integers(9, size=(200, 8))
            await client.send_grad("e", aiops.SelectedRows(rows, values))
            await push(client, value := int(rng.integers(9)))
            np.subtract.at(expected["e"], rows, 2 * values)
            expected["w"] -= 2 * value
            assert_whole(arrays["w"])
            if delays.random() < 0.3:
                assert_whole(await reader.pull("w"))
                await asyncio.sleep(delays.random() / 100)
        await client.flush()
        return client, arrays

    results = await asyncio.gather(*map(train, range(4)))
    assert sorted(client.rank for client, _ in results) == [0, 1, 2, 3]
    for client, arrays in results:
        await client.flush()
        np.testing.assert_equal(arrays, expected)


@pytest.mark.parametrize(
    ("merge", "momentum", "moved"),
    [("sum", 0.5, 6), ("mean", 0, 2), ("auto", 0, 6), ("auto", 0.5, 2)],
)
async def test_merging(connect, merge, momentum, moved):
    client = await connect(mode=aiops.Async(merge=merge, max_merge=3, merge_wait=60))
    await client.register("w", w := zeros(), aiops.SGD(lr=1, momentum=momentum))
    await client.register("e", e := zeros(), aiops.SGD(lr=1, momentum=momentum))
    for value in (1, 2, 3):
        await client.send_grad("e", aiops.SelectedRows([0, value], np.full((2, 8), [[value], [6]])))
        await push(client, value)
    await client.flush()
    assert (w == -moved).all()
    assert (e[:4] == -moved).all()
    assert not e[4:].any()
    stats = await client.stats()
    assert (stats["pushes"], stats["merged_per_push"], stats["queue_depth"]) == (2, 3, 0)


async def test_a_full_queue_blocks_and_holds_two_copies(connect, servers):
    shape = (4 * MIB,)
    with Proxy(servers[0]) as proxy:
        client, grad = await connect(at=proxy.address, mode=aiops.Async()), zeros(shape) + 1
        await client.register("w", w := zeros(shape), aiops.SGD(lr=1))
        proxy.up.allow(MIB)
        tracemalloc.start()
        for step in range(21):
            await client.send_grad("w", grad)
            await client.step()
            if not step:
                await proxy.up.until_stalled()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2.2 * grad.nbytes
        await client.send_grad("w", grad)
        blocked = asyncio.ensure_future(client.step())
        assert not (await asyncio.wait([blocked], timeout=0.2))[0]
        proxy.up.allow()
        await blocked
        await client.flush()
        assert (w == -22).all()
        assert (await client.stats())["queue_depth_max"] == 20
        await client.delete_job()


async def test_only_changed_rows_come_down_and_only_every_few_steps(team):
    mode = aiops.Async(pull_every=3, max_merge=1)
    first, second = await team(2, {"w": zeros()}, mode=mode)
    await first.send_grad("w", aiops.SelectedRows([5, 99_999], np.ones((2, 8))))
    await first.step()
    await first.flush()
    before = (await second.stats())["bytes_received"]
    for _ in range(3):
        await second.step()
        assert not second.w["w"].any() or second.step_count == 3

    async def has_come():
        await second.step()
        return second.w["w"][[5, 99_999]].all()  # Each comes from its own shard, in its own time.

    await eventually(has_come)
    np.testing.assert_array_equal(second.w["w"], first.w["w"])
    assert (await second.stats())["bytes_received"] - before < 20_000


@pytest.mark.parametrize("bound", [0, 2])
async def test_staleness_is_a_guarantee(team, bound):
    shape, mode = (300_000, 3), aiops.Async(staleness=bound, pull_every=50, merge_wait=5)
    clients = await team(3, {"w": zeros(shape)}, mode=mode, shards=3)

    async def train(client, steps):
        grad, delays = zeros(shape), random.Random(client.rank)
        grad[:, client.rank] = -1
        for step in range(1, steps + 1):
            await asyncio.sleep(delays.random() * 0.01 * client.rank)
            await client.send_grad("w", grad)
            await client.step()
            owed = np.minimum(step - bound, [12, 12, 5])
            assert (client.w["w"].min(axis=0) >= owed).all()
        assert (await client.stats())["staleness_max"] <= bound
        await client.close()  # The others go on without the one that stops early.

    await asyncio.gather(*map(train, clients, [12, 12, 5]))


async def test_a_silent_trainer_holds_the_others_only_until_the_timeout(team):
    fast, silent = await team(2, {"w": zeros()}, mode=aiops.Async(staleness=1), timeout=1)
    for _ in range(4):
        result = await push(fast)
    assert result.trainers == 1
    with pytest.raises(aiops.Dropped, match="rank 1"):
        await silent.flush()


async def test_a_latecomer_does_not_drop_a_trainer_that_was_held_up_itself(connect):
    options = {"mode": aiops.Async(staleness=0), "timeout": 1.5}
    held, _silent = [await connect(**options) for _ in range(2)]
    first_step = asyncio.ensure_future(held.step())

    async def has_arrived():
        servers = (await held.stats())["servers"].values()
        return all(server["step"] for server in servers)

    await eventually(has_arrived)
    late_step = asyncio.ensure_future((await connect(**options)).step())
    await first_step
    assert not (await asyncio.wait([late_step], timeout=0.3))[0]
    assert (await held.step()).trainers == (await late_step).trainers == 2


async def test_a_trainer_that_never_comes_is_named(connect):
    client = await connect(rank=0, world_size=2, mode=aiops.Async(staleness=0), timeout=0.5)
    with pytest.raises(aiops.Timeout, match="rank 1"):
        await client.step()


async def test_the_first_to_come_starts_a_parameter(connect):
    clients = [await connect(mode=aiops.Async(), rank=rank) for rank in (3, 2, 1)]
    arrays = [zeros() + client.rank for client in clients]
    await asyncio.gather(*(c.register("w", w) for c, w in zip(clients, arrays, strict=True)))
    assert len({(w.min(), w.max()) for w in arrays}) == 1
    assert arrays[0].min() == arrays[0].max() > 0


async def test_a_background_failure_surfaces_at_the_next_call(connect, own_server):
    client = await connect(at=own_server.address, mode=aiops.Async(), timeout=0.5)
    await client.register("w", zeros(), aiops.SGD(lr=1))
    own_server.process.kill()

    async def train_on():
        await push(client)

    with pytest.raises(aiops.ConnectionLost, match=own_server.address):
        await eventually(train_on)
    with pytest.raises(aiops.ClientClosed):
        await client.step()


def test_the_blocking_client(servers, job):
    with aiops.connect_blocking(servers[:2], job=job, mode=aiops.Async(staleness=1)) as client:
        client.register("w", w := np.zeros(3), aiops.SGD(lr=1))
        for step in range(5):
            client.send_grad("w", np.ones(3))
            client.step()
            assert w[0] <= -step
        client.delete_job()
