"""Trainers that stand by, and broadcasts whose root leaves."""

import asyncio

import numpy as np
import pytest

import aiops
from aiops.errors import RootLeft


async def test_collectives_go_on_without_a_trainer_that_stands_by_and_steps_call_it(team):
    first, second = await team(2, {"w": np.zeros(1, np.float32)})
    standing = asyncio.create_task(first.stand_by("resting"))
    series = second.open_series("s")
    series.all_reduce(count := np.ones(1), "sum")
    series.end()
    await series.wait()
    assert (count[0], await series.attendance()) == (1, ([1], ["resting"], 0))
    step = asyncio.create_task(second.step())
    assert await standing == ("step", True, False)
    assert await first.step() == await step
    recalls = await asyncio.gather(first.stand_by("a"), second.stand_by("b"))
    assert recalls == [("gathered", False, False)] * 2


async def test_standing_by_times_out_only_while_the_others_do_nothing(connect):
    first = await connect(rank=0, world_size=2, timeout=0.5)
    second = await connect(rank=1, world_size=2)
    recall, _ = await asyncio.gather(first.stand_by("x"), second.barrier())
    assert recall.reason == "busy"
    with pytest.raises(aiops.Timeout, match=r"waited 0\.5 s for rank 1"):
        await first.stand_by("x")
    with pytest.raises(aiops.InvalidArgument, match="at most 32"):
        await first.stand_by("x" * 33)


async def test_a_series_goes_on_after_the_root_of_a_broadcast_has_left(team):
    root, other = await team(2)
    series = other.open_series("s")
    await root.open_series("s").attendance()
    await root.close()
    series.broadcast(np.zeros(1 << 18), root=0)
    series.all_reduce(count := np.ones(1), "sum")
    series.end()
    with pytest.raises(RootLeft, match="rank 0, left"):
        await series.wait()
    await series.wait()
    assert count[0] == 1
    await other.barrier()


async def test_what_was_missed_is_not_forgotten_when_the_server_restarts(connect, durable):
    await (server := durable("state")).until_ready()
    first, second = [await connect(at=[server.address], rank=r, world_size=2) for r in range(2)]
    standing = asyncio.create_task(first.stand_by("resting"))
    await second.barrier()
    await server.restart()
    assert await second.stand_by("done") == ("gathered", False, False)
    assert await standing == ("gathered", True, False)
    for client in (first, second):
        await client.close()
