"""Runs that follow one another, and trainers that fail, come back or just end."""

import asyncio
import contextlib
import os

import numpy as np
import pytest

import aiops
from tests.support import Proxy, eventually, python, step_all

SGD = aiops.SGD(lr=1)


async def one_step(client, first=0):
    await client.register("w", w := np.full(1, float(first)), SGD)
    await client.send_grad("w", [-1])
    await client.step()
    return w.item()


async def test_a_finished_job_that_nobody_named_goes_on_only_if_asked(connect, tmp_path):
    async with await connect(job="default") as client:
        await one_step(client)
        await client.save(tmp_path)
    async with await connect(job="default") as client:
        for call in (client.register("v", np.ones(1)), client.create_table("t", 1)):
            with pytest.raises(aiops.JobExists, match="exists=True"):
                await call
        assert await client.names() == ["w"]
    async with await connect(job="default", exists=True) as client:
        assert await one_step(client) == 2
    async with await connect(job="default") as client:
        await client.load(tmp_path)
        assert await one_step(client) == 2
    await (await connect(job="default")).delete_job()
    assert await one_step(await connect(job="default"), 10) == 11


async def test_a_named_job_and_one_that_failed_go_on(connect, job):
    for name, error in [(job, None), ("default", KeyError)]:
        with contextlib.suppress(KeyError):
            async with await connect(job=name) as client:
                await one_step(client)
                if error:
                    raise error
        assert await one_step(await connect(job=name)) == 2


CONNECTS = """
import sys, aiops
try:
    client = aiops.connect_blocking(sys.argv[1], job=sys.argv[2], **eval(sys.argv[3]))
    print("in", flush=True)
    sys.stdin.read()
except aiops.Mismatch as error:
    print(error)
"""


@pytest.mark.parametrize("inherited", [{}, {"RANK": "0", "WORLD_SIZE": "1"}], ids=["bare", "child"])
async def test_no_rank_pushes_out_no_live_trainer(connect, servers, job, inherited):
    client = await connect(1)
    with python(CONNECTS, servers[0], job, {}, env=os.environ | inherited) as other:
        assert "readonly=True" in await asyncio.to_thread(other.stdout.readline)
    assert await one_step(client) == 1


async def test_a_named_rank_replaces_a_live_trainer_and_any_a_dead_one(connect, servers, job):
    client = await connect(1)
    with python(CONNECTS, servers[0], job, {"rank": 0}) as other:
        assert await asyncio.to_thread(other.stdout.readline) == "in\n"
        with pytest.raises(aiops.Dropped):
            await one_step(client)
    assert await one_step(await connect(1)) == 1


async def test_survivors_log_a_failure_and_not_a_clean_end(team, caplog):
    survivor, done, failing = await team(3)
    await done.close()
    with contextlib.suppress(KeyError):
        async with failing:
            raise KeyError
    assert (await survivor.step()).trainers == 1
    (line,) = [each for each in caplog.messages if "goes on with 1 trainer" in each]
    assert "rank 2 left with an error" in line
    assert "rank 1" not in caplog.text


async def test_survivors_log_a_death(connect, servers, job, caplog):
    await connect(1, rank=0, world_size=2)
    with python(CONNECTS, servers[0], job, {"rank": 1, "world_size": 2}) as other:
        await asyncio.to_thread(other.stdout.readline)
    await eventually(lambda: "rank 1 lost its connection" in caplog.text)


@pytest.mark.parametrize("mode", [aiops.Sync(), aiops.Sync(eager=True), aiops.Async()], ids=str)
async def test_a_restarted_rank_0_follows_the_survivor(team, connect, mode):
    async def step(client, lr):
        await client.set_hyperparameters(lr=lr)
        await client.send_grad("w", [-1])
        await client.step()
        await client.flush()

    first, survivor = await team(2, {"w": np.zeros(1)}, mode=mode)
    await asyncio.gather(step(first, 8), step(survivor, 8))
    await first.close()
    again = await connect(rank=0, world_size=2, mode=mode)
    await again.register("w", np.zeros(1), SGD)
    assert (again.joined_late, again.leader) == (True, 1)
    before = (await again.pull("w")).item()
    for warm_up in (1, 2):
        await asyncio.gather(step(survivor, 8), step(again, warm_up))
    updates = 4 if isinstance(mode, aiops.Async) else 2
    assert (await again.pull("w")).item() == before + 8 * updates
    assert (again.joined_late, again.leader, survivor.leader) == (False, 1, 1)


async def test_the_leader_starts_a_parameter_that_is_added_later(team, connect):
    clients = await team(2)
    await step_all(clients)
    clients[0], arrays = await connect(rank=0, world_size=2), [np.zeros(1), np.ones(1)]
    await asyncio.gather(*(c.register("late", a) for c, a in zip(clients, arrays, strict=True)))
    assert [each.item() for each in arrays] == [1, 1]


ENDS = """
import asyncio, multiprocessing, sys, aiops, numpy as np

def blocking(kind):
    mode = getattr(aiops, kind)()
    client = aiops.connect_blocking(sys.argv[1], job=sys.argv[2] + kind, mode=mode)
    client.register("w", np.zeros(1), aiops.SGD(lr=1))
    for _ in range(9):
        client.send_grad("w", [-1])
        client.step()

async def awaited():
    mode = aiops.Async(merge_wait=60)
    client = await aiops.connect(sys.argv[1], job=sys.argv[2] + "Async", mode=mode)
    await client.register("w", np.zeros(1), aiops.SGD(lr=1))
    for _ in range(9):
        await client.send_grad("w", [-1])
        await client.step()

(worker := multiprocessing.get_context("fork").Process(target=blocking, args=["DiLoCo"])).start()
worker.join()
blocking("Geo")
asyncio.run(awaited())
"""


async def test_a_script_that_ends_without_close_sends_its_steps(connect, servers, job):
    with python(ENDS, servers[0], job) as script:
        assert await asyncio.to_thread(script.wait) == 0
    outer = 0.7 * 1.9  # DiLoCo's first step, with Nesterov's momentum.
    for mode, expected in [("Geo", 9), ("Async", 9), ("DiLoCo", 9 * outer)]:
        reader = await connect(1, job=job + mode, readonly=True)
        assert (await reader.pull("w")).item() == pytest.approx(expected)


async def lr_of(client, lr):
    """Registers a parameter and a table, and returns the rates at which they then train."""
    await client.register("w", w := np.zeros(1), aiops.SGD(lr=lr))
    await client.create_table("t", 1, aiops.SGD(lr=lr), init=aiops.Zeros())
    before = w.item(), (await client.pull_rows("t", 5)).item()
    await client.send_grad("w", [-1])
    await client.send_grad("t", aiops.SelectedRows([5], [[-1]]))
    await client.step()
    return w.item() - before[0], (await client.pull_rows("t", 5)).item() - before[1]


async def test_each_run_trains_at_its_own_rate_and_the_same_script_keeps_its_schedule(connect):
    for declared, expected, later in [(4, 4, None), (2, 2, None), (4, 4, 1), (4, 1, None)]:
        async with await connect() as client:
            assert await lr_of(client, declared) == (expected, expected)
            if later:
                await client.set_hyperparameters(lr=later)
                await client.step()


async def test_trainers_of_a_later_run_must_agree_and_a_late_one_follows(team, connect):
    async with await connect() as client:
        await lr_of(client, 1)
    first, second = await team(2)
    await first.register("w", np.zeros(1), aiops.SGD(lr=2))
    with pytest.raises(aiops.Mismatch, match="lr=2"):
        await second.register("w", np.zeros(1), aiops.SGD(lr=3))
    await step_all([first, second])
    late = await connect(rank=1, world_size=2)
    await late.register("w", w := np.zeros(1), aiops.SGD(lr=50))
    await late.send_grad("w", [-1])
    await step_all([first, late])
    assert w.item() == 1 + 2 / 2


async def test_trainers_that_are_all_restarted_at_once_are_not_late(connect, servers, tmp_path):
    with Proxy(servers[0]) as proxy:
        old = [await connect(at=proxy.address, rank=rank, world_size=2) for rank in range(2)]
        await asyncio.gather(*map(one_step, old))
        await old[0].save(tmp_path)
        await step_all(old)
    new = [await connect(1, rank=rank, world_size=2) for rank in range(2)]
    assert not any(client.joined_late for client in new)
    await asyncio.gather(*(client.load(tmp_path) for client in new))
    assert [client.step_count for client in new] == [1, 1]


async def test_nor_are_they_after_their_machines_have_vanished(connect, servers):
    with Proxy(servers[0]) as proxy:
        old = [await connect(at=proxy.address, rank=rank, world_size=2) for rank in range(2)]
        await asyncio.gather(*map(one_step, old))
        proxy.target = None
        proxy.strand(proxy.up, proxy.down)
        await eventually(
            lambda: proxy.connections >= 20
        )  # They have noticed, and tried for a while.
        new = await asyncio.gather(*(connect(1, rank=rank, world_size=2) for rank in range(2)))
    assert not any(client.joined_late for client in new)
    assert await asyncio.gather(*map(one_step, new)) == [2, 2]


async def test_a_late_joiner_takes_part_in_a_load_that_the_others_make(team, connect, tmp_path):
    clients = await team(2)
    await asyncio.gather(*map(one_step, clients))
    await clients[0].save(tmp_path)
    await asyncio.gather(*map(one_step, clients))
    clients[1] = await connect(rank=1, world_size=2)
    await asyncio.gather(*(client.load(tmp_path) for client in clients))
    assert await asyncio.gather(*map(one_step, clients)) == [2, 2]
    assert [client.step_count for client in clients] == [2, 2]
