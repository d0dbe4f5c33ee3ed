import asyncio

import numpy as np
import pytest

import aiops
from tests.support import raw_trainer
from wire import BFLOAT16

pytestmark = pytest.mark.both_transports


@pytest.mark.parametrize("op", ["mean", "sum", "min", "max"])
@pytest.mark.parametrize("shape", [(), (0,), (1500, 1001)])
async def test_all_reduce(team, op, shape):
    clients, inputs = await team(3), np.random.default_rng(0).normal(size=(3, *shape))
    arrays = [np.array(part, order=order) for part, order in zip(inputs, "CFC", strict=True)]
    await asyncio.gather(*(c.all_reduce("x", arrays[c.rank], op) for c in clients[::-1]))
    for array in arrays:
        assert np.array_equal(array, getattr(np, op)(inputs, axis=0))


async def test_sums_of_16_bit_floats_are_taken_in_float32_and_nan_passes(team):
    arrays = [np.array(values, BFLOAT16) for values in ([256, np.nan], [1, 0], [1, np.inf])]
    await asyncio.gather(*(c.all_reduce("x", arrays[c.rank], "sum") for c in await team(3)))
    assert np.array_equal(arrays[2].astype("f4"), [258, np.nan], equal_nan=True)


async def test_broadcast(team):
    arrays = [np.arange(1_000_000) * rank for rank in range(3)]
    await asyncio.gather(*(c.broadcast("x", arrays[c.rank], root=2) for c in await team(3)))
    assert all(np.array_equal(array, np.arange(1_000_000) * 2) for array in arrays)


async def test_a_barrier_waits_for_all_that_stay(team):
    a, b, c = await team(3)
    waiting = asyncio.gather(a.barrier(), b.barrier())
    await asyncio.sleep(0)
    await asyncio.gather(a.names(), b.names())  # Answered after the barriers were seen.
    assert not waiting.done()
    await c.close()
    await waiting


@pytest.mark.parametrize(("count", "direction"), [(16, -1), (50, 1)])
async def test_concurrent_collectives_are_matched_by_name(team, count, direction):
    a, b = await team(2)
    arrays = np.ones((2, count, 200_000)) * np.arange(count)[:, None]
    await asyncio.gather(
        *(a.all_reduce(f"x{i}", arrays[0, i], "sum") for i in range(count)),
        *(b.all_reduce(f"x{i}", arrays[1, i], "sum") for i in range(count)[::direction]),
    )
    assert (arrays == 2 * np.arange(count)[:, None]).all()


async def test_different_calls_fail_on_both_sides_and_change_nothing(team):
    a, b = await team(2)
    mine, theirs = np.ones(3), np.zeros(4)
    calls = a.all_reduce("x", mine), b.all_reduce("x", theirs)
    for error in await asyncio.gather(*calls, return_exceptions=True):
        assert isinstance(error, aiops.Mismatch)
        assert all(word in str(error) for word in ("'x'", "(3,)", "(4,)", "rank 0", "rank 1"))
    await asyncio.gather(a.all_reduce("x", mine), b.all_reduce("x", theirs[:3]))
    assert mine.tolist() == [0.5] * 3


async def test_a_timeout_names_the_absent_rank_and_leaves_the_client_usable(team):
    a, b = await team(2, timeout=0.5)
    with pytest.raises(aiops.Timeout, match=r"all_reduce\('x'.*rank 1"):
        await a.all_reduce("x", np.ones(1))
    await asyncio.gather(a.barrier(), b.barrier())


@pytest.mark.parametrize("ending", ["dies", "freezes"])
async def test_a_trainer_that_stops_after_the_meeting_is_left_out(connect, servers, job, ending):
    client, array = await connect(rank=0, world_size=2, timeout=1), np.ones(500_000)
    await client.register("w", np.zeros(1))
    with raw_trainer(servers[:2], job, 1, 2, "w") as (links, _):
        reducing = asyncio.create_task(client.all_reduce("x", array))
        call = "all_reduce('x', <float64 array of shape (500000,)>, op='mean')"
        await asyncio.to_thread(links[0].ask, "meet", name="x", call=call)
        if ending == "dies":
            for link in links:
                link.sock.close()
        await reducing
    assert (array == 1).all()
