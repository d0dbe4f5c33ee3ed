"""What trainers with `allow_lost_steps` are told, and how they go on, after `kill -9`."""

import asyncio
import signal

import numpy as np
import pytest

import aiops
from aiops.checkpoint import Reader
from aiops.client import recovery
from aiops.client.waiting import run_blocking
from tests.server.persistence.test_restarts import SHAPE, one_step
from tests.support import eventually, step_all

SGD = aiops.SGD(lr=1)


@pytest.fixture
async def server(durable):
    await (server := durable("a")).until_ready()
    return server


async def registered(connect, servers, **options):
    client = await connect(at=[each.address for each in servers], allow_lost_steps=True, **options)
    await client.register("w", w := np.zeros(SHAPE, np.float32), SGD)
    await eventually(lambda: all(each.snapshot_step() is not None for each in servers))
    return client, w


@pytest.mark.parametrize("mode", [aiops.Async(merge_wait=60), aiops.Geo()], ids=["Async", "Geo"])
async def test_unsent_steps_are_counted_aloud_and_the_count_stays(connect, server, caplog, mode):
    client, w = await registered(connect, [server], mode=mode)
    for _ in range(7):
        await one_step(client)
    await server.restart(signal.SIGKILL)
    await client.flush()
    assert client.step_count == 7
    assert "last 7 steps had not been sent" in caplog.text
    await client.step()
    await one_step(client)
    await client.flush()
    assert (w == -1).all()


async def test_survivors_do_not_wait_for_a_rank_that_had_left(connect, server):
    place = {"world_size": 3, "timeout": 20}
    clients = [(await registered(connect, [server], rank=rank, **place))[0] for rank in range(3)]
    await step_all(clients)
    await clients.pop(0).close()
    await step_all(clients)
    await server.restart(signal.SIGKILL)
    assert [each.applied for each in await step_all(clients)] == [False, False]
    assert [each.trainers for each in await step_all(clients)] == [2, 2]


async def test_a_second_crash_during_the_way_back(connect, server, monkeypatch):
    client, w = await registered(connect, [server])
    bind_again, crashes = recovery._bind_again, [signal.SIGKILL]

    async def after_a_crash(*parameters):
        if crashes:
            await server.restart(crashes.pop())
        await bind_again(*parameters)

    monkeypatch.setattr(recovery, "_bind_again", after_a_crash)
    await server.restart(signal.SIGKILL)
    assert not (await one_step(client)).applied
    assert (await one_step(client)).applied
    assert not crashes
    assert (w == -1).all()


@pytest.mark.parametrize("victim", [0, 1], ids=["the arbiter", "another"])
async def test_applied_says_whether_any_weight_has_the_step(connect, durable, victim):
    servers = [durable(name) for name in "ab"]
    await asyncio.gather(*(each.until_ready() for each in servers))
    servers.sort(key=lambda each: (each.folder / "server.json").read_text())
    client, w = await registered(connect, servers)
    await servers[victim].stop(signal.SIGKILL)
    stepping = asyncio.ensure_future(one_step(client))
    await eventually(lambda: client._state.stepping)
    if victim:
        await eventually(lambda: w.any())
    servers[victim].start()
    assert (await stepping).applied == w.any() == bool(victim)


@pytest.mark.parametrize("name", ["w", None])
async def test_a_pending_step_ends_as_a_step_does(connect, server, name):
    client, w = await registered(connect, [server])
    await server.stop(signal.SIGKILL)
    await client.send_grad("w", np.ones(SHAPE, np.float32))
    pending = await client.commit()
    server.start()
    client.on_load(lambda: run_blocking(pending.wait("w")))
    await pending.wait(name)
    assert pending.ended
    assert not (await pending.wait()).applied
    assert (await one_step(client)).applied
    assert (w == -1).all()


async def test_a_pending_step_is_the_void_one_if_another_call_has_rejoined(connect, server):
    client, w = await registered(connect, [server])
    await client.send_grad("w", np.ones(SHAPE, np.float32))
    pending = await client.commit()
    await eventually(client._state.stepper._open.call.settled)
    await server.restart(signal.SIGKILL)
    await client.stats()
    assert (await pending.wait()).applied
    restored = (await client.pull("w")).copy()
    assert (await one_step(client)).applied
    assert (await client.pull("w") == restored - 1).all()
    assert (w == restored - 1).all()


async def test_a_load_is_in_a_snapshot_soon_and_so_are_a_drop_and_the_end(
    connect, server, tmp_path
):
    def stored():
        with Reader(server.job_folder()) as reader:
            return {part.entry.name: part.rows["values"][0] for part in reader.parts()}

    client, _ = await registered(connect, [server], job="default")
    await client.save(tmp_path / "zeros")
    await client.assign("w", np.ones(SHAPE))
    await client.register("gone", np.ones(1))
    await eventually(lambda: stored() == {"w": 1, "gone": 1})
    await client.load(tmp_path / "zeros")
    await eventually(lambda: stored() == {"w": 0, "gone": 1})
    await client.drop("gone")
    await eventually(lambda: stored() == {"w": 0})
    await client.close()
    await server.restart()
    with pytest.raises(aiops.JobExists):
        await registered(connect, [server], job="default")


async def test_going_back_loads_although_a_trainer_has_not_noticed(connect, durable, tmp_path):
    servers = [durable(name) for name in "ab"]
    await asyncio.gather(*(each.until_ready() for each in servers))
    servers.sort(key=lambda each: (each.folder / "server.json").read_text())
    old = [(await registered(connect, servers, rank=rank, world_size=2))[0] for rank in range(2)]
    await asyncio.gather(*map(one_step, old))
    await old[0].save(tmp_path / "saved")
    await asyncio.gather(*map(one_step, old))
    await servers[1].restart(signal.SIGKILL)
    new = [await registered(connect, servers, rank=rank, world_size=2) for rank in range(2)]
    assert not any(client.joined_late for client, _ in new)
    await asyncio.gather(*(client.load(tmp_path / "saved") for client, _ in new))
    assert all((w == -1).all() and client.step_count == 1 for client, w in new)


@pytest.mark.parametrize("mode", [aiops.Sync(), aiops.Geo(every=1)], ids=["Sync", "Geo"])
async def test_a_later_runs_rate_outlasts_a_load_and_a_crash(connect, server, tmp_path, mode):
    client, w = await registered(connect, [server], mode=mode)
    await client.save(tmp_path / "saved")
    await client.close()
    client = await connect(at=server.address, mode=mode, allow_lost_steps=True)
    await client.register("w", w, aiops.SGD(lr=0.25))
    await client.load(tmp_path / "saved")
    await server.restart(signal.SIGKILL)
    await client.flush()
    await client.step()
    await one_step(client)
    assert (w == -0.25).all()
    await client.close()
