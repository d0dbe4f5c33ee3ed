"""Geo and DiLoCo."""

import asyncio

import numpy as np
import pytest

import aiops
from tests.kernels.reference import Reference
from tests.support import Proxy, eventually, step_all


async def traffic(client):
    stats = await client.stats()
    return stats["bytes_sent"] + stats["bytes_received"]


@pytest.mark.parametrize("how", ["dense", "sparse", "edited"])
async def test_geo_follows_its_rule(connect, servers, how):
    """Both push, then both pull: the proxy keeps the first one's pull back."""
    with Proxy(servers[0]) as proxy:
        clients, arrays = [], [np.zeros((4, 2)) for _ in range(2)]
        for rank, at in enumerate([proxy.address, servers[0]]):
            clients.append(await connect(at=at, rank=rank, world_size=2, mode=aiops.Geo(every=9)))
            optimizer = None if how == "edited" else aiops.SGD(lr=1)
            await clients[rank].register("w", arrays[rank], optimizer)
        for client, w, move in zip(clients, arrays, [1, 3], strict=True):
            grad = np.zeros((4, 2))
            grad[1] = -move
            if how == "edited":
                w -= grad
            else:
                await client.send_grad(
                    "w", grad if how == "dense" else aiops.SelectedRows([1], grad[1:2])
                )
            await client.step()

        async def has_pushed():
            return (await clients[1].pull("w")).any()

        proxy.down.allow(0)
        first = asyncio.ensure_future(clients[0].flush())
        await eventually(has_pushed)
        await clients[1].flush()
        proxy.down.allow()
        await first
        assert [each[1, 0] for each in (await clients[1].pull("w"), *arrays)] == [2, 2.5, 3.5]
        for _ in range(60):
            await asyncio.gather(*(client.flush() for client in clients))
        for each in (await clients[1].pull("w"), *arrays):
            np.testing.assert_allclose(each, [[0, 0], [4, 4], [0, 0], [0, 0]], rtol=1e-12)
        await clients[1].delete_job()


async def test_geo_steps_go_on_during_an_exchange_and_none_is_lost(connect, servers):
    with Proxy(servers[0]) as proxy:
        client = await connect(at=proxy.address, mode=aiops.Geo(every=5))
        await client.register("w", w := np.zeros(3), aiops.SGD(lr=1))
        proxy.up.allow(0)
        for step in range(1, 24):
            if step == 10:
                await proxy.up.until_stalled()
                proxy.up.allow()
            await client.send_grad("w", np.ones(3))
            await client.step()
            assert (w == -step).all()
        await client.flush()
        assert (await client.pull("w") == -23).all()
        await client.delete_job()


@pytest.mark.parametrize("edited", [False, True])
async def test_geo_traffic_follows_the_rows_touched(connect, edited):
    clients, arrays = [], [np.zeros((200_000, 8), np.float32) for _ in range(2)]
    for rank, w in enumerate(arrays):
        clients.append(await connect(rank=rank, world_size=2, mode=aiops.Geo(every=1)))
        await clients[rank].register("w", w, aiops.SGD(lr=1))
    before = await traffic(clients[1])
    for client, w, row in zip(clients, arrays, [7, 199_999], strict=True):
        if edited:
            w[row] -= 8
        else:
            await client.send_grad("w", aiops.SelectedRows([row], np.full((1, 8), 8)))
        await client.step()
    for _ in range(30):
        await asyncio.gather(*(client.flush() for client in clients))
    assert await traffic(clients[1]) - before < 60_000
    for w in arrays:
        assert list(np.flatnonzero(w.any(axis=1))) == [7, 199_999]
        np.testing.assert_allclose(w[[7, 199_999]], -8, rtol=1e-6)


async def test_a_pull_in_the_middle_of_a_push_misses_no_row(connect, servers):
    mode, arrays = aiops.Geo(every=1), [np.zeros((100_000, 8), np.float32) for _ in range(2)]
    with Proxy(servers[0]) as proxy:
        pusher = await connect(at=proxy.address, rank=0, world_size=2, mode=mode)
        puller = await connect(at=servers[0], rank=1, world_size=2, mode=mode)
        for client, w in zip((pusher, puller), arrays, strict=True):
            await client.register("w", w, aiops.SGD(lr=1))
        proxy.up.allow(1_000_000)  # More than one chunk of the rows, and not all.
        await pusher.send_grad("w", aiops.SelectedRows(np.arange(50_000), np.full((50_000, 8), 2)))
        await pusher.step()
        await proxy.up.until_stalled()
        await puller.flush()
        assert not arrays[1].any()
        proxy.up.allow()

        async def has_come():
            await puller.flush()
            return arrays[1].any()

        await eventually(has_come)
        assert (arrays[1][:50_000] == -1).all()
        await puller.delete_job()


@pytest.mark.parametrize("mode", [aiops.Geo(every=1), aiops.DiLoCo(every=1)], ids=["Geo", "DiLoCo"])
async def test_an_edit_to_nan_is_undone_and_plain_infinity_is_left_alone(connect, mode):
    client = await connect(mode=mode)
    await client.register("w", w := np.ones(3))
    await client.register("best", best := np.array([np.inf, np.nan]))
    w[0] = np.nan
    with pytest.raises(aiops.NonFinite, match="of 'w' holds"):
        await client.flush()
    np.testing.assert_equal([w, await client.pull("w"), best], [[1] * 3, [1] * 3, [np.inf, np.nan]])


@pytest.mark.parametrize(
    "outer",
    [aiops.DiLoCo().outer, aiops.Adam(lr=0.1), aiops.AdamW(), aiops.Adagrad(), aiops.RMSprop()],
    ids=lambda outer: type(outer).__name__,
)
async def test_diloco_follows_its_rule(team, outer):
    rng, inner = np.random.default_rng(0), aiops.Adam(lr=0.05)
    start = rng.normal(size=(40_000, 8))
    clients = await team(2, {"w": start}, inner, mode=aiops.DiLoCo(every=3, outer=outer))
    server, locals_ = Reference(outer, start), [Reference(inner, start) for _ in clients]
    for step in range(1, 8):
        for client, local in zip(clients, locals_, strict=True):
            local.step(grad := rng.normal(size=start.shape))
            await client.send_grad("w", grad)
        await step_all(clients)
        if step == 7:
            await asyncio.gather(*(client.close() for client in clients))
        if step in (3, 6, 7):
            server.step(np.mean([server.weights - local.weights for local in locals_], axis=0))
            for local in locals_:
                local.weights[:] = server.weights
            np.testing.assert_array_equal(clients[0].w["w"], clients[1].w["w"])
        for client, local in zip(clients, locals_, strict=True):
            np.testing.assert_allclose(client.w["w"], local.weights, atol=1e-7)
