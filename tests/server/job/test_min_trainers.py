import asyncio

import numpy as np
import pytest

import aiops
from tests.support import eventually, step_all


async def test_min_trainers_waits_for_a_replacement(team, connect):
    first, second = await team(2, {"w": np.zeros(3)}, min_trainers=2)
    await step_all([first, second])
    await second.close()
    await first.send_grad("w", np.full(3, 2.0))
    waiting = asyncio.ensure_future(first.step())

    async def is_alone():
        return all(each["ranks"] == [0] for each in (await first.stats())["servers"].values())

    await eventually(is_alone)
    assert not waiting.done()
    third = await connect(rank=1, world_size=2, min_trainers=2)
    await third.register("w", w := np.ones(3), aiops.SGD(lr=1))
    assert await third.step() == await waiting == aiops.StepResult(2, True, 2)
    assert list(w) == [-1] * 3


async def test_min_trainers_names_who_did_not_come_back(team):
    first, second = await team(2, min_trainers=2, timeout=0.5)
    await second.close()
    with pytest.raises(aiops.Timeout, match=r"rank 1.*min_trainers is 2"):
        await first.step()


async def test_async_waits_for_a_trainer_that_failed_but_not_for_one_that_finished(team, connect):
    options = {"mode": aiops.Async(), "min_trainers": 3}
    first, finished, failed = await team(3, **options)
    await finished.close()
    await first.flush()
    failed._state.cluster.abort("it stands for a crash")

    async def is_alone():
        return all(each["ranks"] == [0] for each in (await first.stats())["servers"].values())

    await eventually(is_alone)
    waiting = asyncio.ensure_future(first.flush())
    assert not (await asyncio.wait([waiting], timeout=0.2))[0]
    await connect(rank=2, world_size=3, **options)
    await waiting


async def test_a_trainer_that_closes_early_in_diloco_drops_nobody(team):
    early, other = await team(2, mode=aiops.DiLoCo(every=3), timeout=0.3)
    await early.step()
    with pytest.raises(aiops.Timeout, match="rank 1 to reach an exchange"):
        await early.close()
    for _ in range(3):
        result = await other.step()
    assert result.trainers == 1
