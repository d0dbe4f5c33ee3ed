import asyncio

import numpy as np
import pytest

import aiops
from aiops.client.channel import Channel
from aiops.protocol import CHUNK_BYTES
from aiops.protocol.collectives import (
    CHUNK_BYTES_MIN,
    COLLECTIVES_MAX,
    WINDOW_BYTES_MAX,
    chunk_spans,
)
from tests.support import Proxy
from wire import ThreadedConnection

pytestmark = pytest.mark.both_transports

BEYOND_THE_WINDOW = 3 * WINDOW_BYTES_MAX // 8  # In float64, on two shards.


def start(client, arrays, name="x", op="sum"):
    series = client.open_series(name)
    for array in arrays:
        series.all_reduce(array, op)
    series.end()
    return series


async def errors_of(*calls):
    return await asyncio.gather(*calls, return_exceptions=True)


@pytest.mark.parametrize("shards", [1, 3, 4])
async def test_the_bits_are_those_of_a_sum_in_rank_order(team, shards):
    rng, sizes = np.random.default_rng(0), [5, 3_000_001, 0, 9000, 1, 70_000, 300_000]
    inputs = [rng.normal(size=(3, size)).astype("f4") for size in sizes]
    arrays = [each.copy() for each in inputs]
    clients = await team(3, shards=shards)
    all_series = [start(c, [each[c.rank] for each in arrays], op="mean") for c in clients[::-1]]
    await asyncio.gather(*(series.wait() for series in all_series))
    for (a, b, c), result in zip(inputs, arrays, strict=True):
        assert (result == (a + b + c) / 3).all()


async def test_a_result_comes_before_the_next_collective_starts(team):
    clients, arrays = await team(2), np.array([[1.0, 2], [3, 4]])
    for _ in range(2):  # The name is free again.
        both = [client.open_series("x") for client in clients]
        numbers = [series.broadcast(arrays[rank, :1], root=1) for rank, series in enumerate(both)]
        await both[0].wait(numbers[0])
        assert arrays[0, 0] == 3
        for rank, series in enumerate(both):
            series.all_reduce(arrays[rank, 1:], "sum")
            series.end()
        await asyncio.gather(*(series.wait() for series in both))
    assert arrays.tolist() == [[3, 12]] * 2


async def test_a_small_collective_overtakes_large_ones(connect, servers):
    large, small = np.ones(BEYOND_THE_WINDOW), np.ones(3)
    with Proxy(servers[0]) as proxy:
        client = await connect(at=[proxy.address], transport="tcp")
        proxy.up.allow(CHUNK_BYTES // 8)
        series = start(client, [large, small])
        await proxy.up.until_stalled()
        proxy.up.allow(large.nbytes // 2)
        await series.wait(1)
        proxy.up.allow()
        await series.wait()
        await client.delete_job()


async def test_a_trainer_sends_one_window_ahead_of_the_others(team):
    a, b = await team(2, shards=1)
    arrays, idle = np.ones((2, BEYOND_THE_WINDOW)), b.open_series("x")
    series = start(a, arrays[:1])
    await idle.wait()
    for _ in range(2):  # The first has the meeting's answer before it.
        await a.names()
    stats = await a.stats()
    assert stats["bytes_sent"] + stats["queued_bytes"] < WINDOW_BYTES_MAX + CHUNK_BYTES
    idle.all_reduce(arrays[1], "sum")
    idle.end()
    await asyncio.gather(series.wait(), idle.wait())
    assert (arrays == 2).all()


async def test_full_windows_hold_up_no_other_collective(team):
    clients, arrays = await team(2), np.ones((2, 3, BEYOND_THE_WINDOW))

    async def run(client, first, second):
        both = [client.open_series(name) for name in "xy"]
        both[first].all_reduce(arrays[client.rank, first], "sum")
        await client.all_reduce("z", arrays[client.rank, 2], "sum")
        both[second].all_reduce(arrays[client.rank, second], "sum")
        for series in both:
            series.end()
            await series.wait()

    await asyncio.gather(run(clients[0], 0, 1), run(clients[1], 1, 0))
    assert (arrays == 2).all()


@pytest.mark.parametrize(("rate", "chunks"), [(None, 2), (1e9, 2), (1e6, 8)])
async def test_all_trainers_cut_for_the_slowest_connection(team, monkeypatch, rate, chunks):
    clients, arrays = await team(2, transport="tcp"), np.ones((2, 1 << 17))
    ops, request = [], Channel.request
    rates = {clients[1]._state.cluster.channels[1].connection: rate}

    def counted(self, call, op, *args, **kwargs):
        ops.append(op)
        return request(self, call, op, *args, **kwargs)

    monkeypatch.setattr(ThreadedConnection, "bytes_per_second", property(lambda c: rates.get(c)))
    monkeypatch.setattr(Channel, "request", counted)
    await asyncio.gather(*(c.all_reduce("x", arrays[c.rank], "sum") for c in clients))
    assert ops.count("reduce") == 2 * chunks
    assert (arrays == 2).all()


async def test_a_series_about_something_else_changes_nothing(team):
    clients, array = await team(2), np.ones(3)
    both = [client.open_series("x", f"{client.rank} layers") for client in clients]
    both[0].all_reduce(array, "sum")
    for error in await errors_of(*(series.wait() for series in both)):
        assert isinstance(error, aiops.Mismatch)
        assert all(word in str(error) for word in ("0 layers", "1 layers", "rank 0", "rank 1"))
    await asyncio.gather(*(start(client, []).wait() for client in clients))
    assert (array == 1).all()


@pytest.mark.parametrize(("size", "words"), [(4, "(4,)"), (10**6, "(1000000,)"), (None, "end()")])
async def test_different_calls_in_a_series_fail_on_both_sides(team, size, words):
    a, b = await team(2)
    theirs = [np.ones(2)] + ([] if size is None else [np.ones(size)])
    both = start(a, [np.ones(2), np.ones(3)]), start(b, theirs)
    for error in await errors_of(*(series.wait() for series in both)):
        assert isinstance(error, aiops.Mismatch)
        assert all(word in str(error) for word in ("(3,)", words, "rank 0", "rank 1"))
    with pytest.raises(aiops.ClientClosed):
        await a.barrier()


@pytest.mark.parametrize("ending", ["leaves", "freezes"])
async def test_the_others_finish_a_series_in_which_a_trainer_stops(team, ending):
    *others, last = await team(3, timeout=2 if ending == "freezes" else 30)
    early, late = np.arange(3.0)[:, None], np.ones((2, BEYOND_THE_WINDOW))
    both = [start(client, [early[client.rank], late[client.rank]]) for client in others]
    stopping = last.open_series("x")
    await stopping.wait(stopping.all_reduce(early[2], "sum"))
    if ending == "leaves":
        await last.close()
    await asyncio.gather(*(series.wait() for series in both))
    assert (early == 3).all()
    assert (late == 2).all()
    with pytest.raises(aiops.Dropped if ending == "freezes" else aiops.ClientClosed):
        await last.barrier()


async def test_a_timeout_names_the_rank_that_opened_no_series(team):
    a, b = await team(2, timeout=0.5)
    with pytest.raises(aiops.Timeout, match=r"open_series\('x'\).*rank 1"):
        await start(a, [np.ones(1)]).wait()
    await asyncio.gather(a.barrier(), b.barrier())


async def test_series_beyond_the_limit_wait_their_turn_but_not_for_ever(connect):
    client, array = await connect(timeout=0.5), np.ones(1)
    first, *_ = [client.open_series(f"x{index}") for index in range(COLLECTIVES_MAX)]
    await client.all_reduce("single", array)
    with pytest.raises(aiops.Timeout, match=r"end\(\) one of those"):
        await start(client, [array]).wait()
    waiting = start(client, [array])
    first.end()
    await waiting.wait()


async def test_misuse_is_refused(connect):
    series = (client := await connect()).open_series("x")
    with pytest.raises(aiops.InvalidArgument, match="in progress"):
        client.open_series("x")
    with pytest.raises(aiops.InvalidType, match="mean of int64"):
        series.all_reduce(np.ones(1, int))
    with pytest.raises(aiops.InvalidArgument, match="number"):
        await series.wait(0)
    series.end()
    with pytest.raises(aiops.InvalidArgument, match="has ended"):
        series.all_reduce(np.ones(1))
    await series.wait()


async def test_a_cancelled_wait_closes_the_client(team):
    a, b = await team(2)
    idle, waiting = b.open_series("x"), asyncio.create_task(start(a, [np.ones(1)]).wait())
    await asyncio.sleep(0)  # Lets the task begin its wait, which the next line need not do.
    await idle.wait()
    waiting.cancel()
    await errors_of(waiting)
    with pytest.raises(aiops.ClientClosed):
        await a.barrier()
    await b.barrier()


@pytest.mark.parametrize("shards", [1, 3, 16])
@pytest.mark.parametrize("size", [0, 1, 40_000, 262_145, 100_000_007])
@pytest.mark.parametrize("limit", [CHUNK_BYTES_MIN, 200_001, CHUNK_BYTES])
def test_chunks_cover_the_array_and_load_the_shards_alike(shards, size, limit):
    spans = chunk_spans(size, 4, shards, limit)
    assert [span.start for span in spans] + [size] == [0] + [span.stop for span in spans]
    assert max(span.stop - span.start for span in spans) * 4 <= min(limit + 3, CHUNK_BYTES)
    assert len(spans) < shards or len(spans) % shards == 0
