"""A replicated job on servers with state folders, when more is lost than its backups cover."""

import asyncio
import os
import signal
import stat

import pytest

import aiops
from aiops.checkpoint import Reader
from tests.server.replication.hosts import (
    ask,
    found,
    has_taken,
    train,
    trainer,
    until_safe,
)
from tests.support import eventually


async def restart_together(servers, how):
    for server in servers:
        os.kill(server.pid, signal.SIGSTOP)
    for each in (how, signal.SIGCONT):
        for server in servers:
            os.kill(server.pid, each)
    for server in servers:
        assert await server.exit_status() == (0 if how == signal.SIGTERM else -how), server.log
    for server in servers:
        server.start()
    await asyncio.gather(*(server.until_ready() for server in servers))


def copies_of(server):
    return list(server.folder.glob("replicated/part-*/copy-*"))


def snapshots_hold_weights(servers):
    manifests = [each for server in servers for each in server.folder.rglob("job-*/manifest.json")]
    for manifest in manifests:
        with Reader(manifest.parent) as reader:
            if not any(entry.kind == "parameter" for entry in reader.entries) or any(
                entry.meta.get("draft") or entry.meta.get("unfilled") for entry in reader.entries
            ):
                return False
    return len(manifests) == 6


@pytest.mark.parametrize("order", ["together", pytest.param("in turn", marks=pytest.mark.slow)])
async def test_a_job_is_whole_after_all_its_servers_were_stopped(trio, order):
    servers = await trio(forgetful=False)
    for stops in range(3):
        async with trainer(servers) as client:
            assert client.step_count == 2 * stops
            await train(client, 2)
            assert has_taken(client, 2 * stops + 2)
        if stops == 2:
            break
        if order == "together":
            await restart_together(servers, signal.SIGTERM)
        else:
            for server in servers:
                await server.stop()
            for server in servers:
                server.start()
                await server.until_ready()
    for path in servers[0].folder.rglob("*"):
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)


@pytest.mark.slow
async def test_a_stop_of_all_servers_between_steps_costs_a_trainer_only_its_session(trio):
    servers = await trio(forgetful=False)
    async with trainer(servers) as client:
        await train(client, 2)
        await restart_together(servers, signal.SIGTERM)
        with pytest.raises(aiops.ConnectionLost):
            await client.step()
    async with trainer(servers) as client:
        await train(client, 1)
        assert has_taken(client, 3)


async def test_the_loss_of_both_copies_costs_the_steps_since_the_snapshot(trio, tmp_path):
    servers = await trio(forgetful=False)
    async with trainer(servers) as client:
        await eventually(lambda: snapshots_hold_weights(servers))
        await train(client, 2)
        await client.save(tmp_path / "saved")
        await train(client, 1)
        await restart_together(servers[:2], signal.SIGKILL)
        with pytest.raises(aiops.StepsLost, match="lost 3 steps"):
            await train(client, 1)
    with pytest.raises(aiops.StepsLost, match=r"lost [34] steps"):
        async with trainer(servers):
            pass
    async with trainer(servers, allow_lost_steps=True) as client:
        await client.load(tmp_path / "saved")
        await train(client, 1)
        assert has_taken(client, 3)


@pytest.mark.slow
async def test_a_trainer_that_allows_it_goes_on_after_each_crash_of_all_servers(trio):
    servers = await trio(forgetful=False)
    async with trainer(servers, allow_lost_steps=True) as client:
        await eventually(lambda: snapshots_hold_weights(servers))
        for _ in range(2):
            await restart_together(servers, signal.SIGKILL)
            assert not (await client.step()).applied
            assert (await client.step()).applied
        await train(client, 1)
        assert has_taken(client, 1)


@pytest.mark.slow
async def test_a_returned_server_removes_the_copies_that_were_replaced(trio):
    servers = await trio(forgetful=False)
    async with trainer(servers) as client:
        await train(client, 1)
        await servers[0].stop(signal.SIGKILL)
        old = copies_of(servers[0])
        assert len(old) == 2
        await train(client, 1)
        servers[0].start()
        await servers[0].until_ready()
        await until_safe(servers)
        await eventually(lambda: not any(path.exists() for path in old))
        await train(client, 1)
        assert has_taken(client, 3)


@pytest.mark.slow
async def test_a_map_without_a_job_ends_after_a_restart_too(trio):
    servers = await trio(forgetful=False)
    found(servers)
    await until_safe(servers)
    await restart_together(servers, signal.SIGTERM)
    await eventually(lambda: not any(ask(server, "standing") for server in servers))


async def test_a_job_stays_deleted_when_a_server_that_missed_it_returns(trio):
    servers = await trio(forgetful=False)
    async with trainer(servers):
        pass
    await servers[0].stop()
    for server in servers[1:]:
        ask(server, "dissolve")
    await restart_together(servers[1:], signal.SIGKILL)
    servers[0].start()
    await servers[0].until_ready()
    await eventually(lambda: not any(ask(server, "standing") for server in servers))
    assert not any(map(copies_of, servers))


async def test_a_server_that_cannot_read_its_votes_does_not_start(trio):
    servers = await trio(forgetful=False)
    found(servers)
    await until_safe(servers)
    await servers[0].stop()
    next(servers[0].folder.rglob("council.json")).write_text('{"map": 1}')
    servers[0].start()
    assert await servers[0].exit_status() == 1
    assert "council.json" in servers[0].log
    assert "use an empty folder" in servers[0].log


@pytest.mark.slow
async def test_servers_are_restarted_one_by_one_in_the_midst_of_steps(trio):
    servers = await trio("--snapshot-every", 0.2, forgetful=False)
    async with (
        trainer(servers, rank=0, world_size=2) as first,
        trainer(servers, rank=1, world_size=2) as second,
    ):

        async def restart_each():
            for server in 2 * servers:
                await server.restart()
                await until_safe(servers)

        restarts = asyncio.create_task(restart_each())
        while not restarts.done():
            await asyncio.gather(train(first, 1), train(second, 1))
        await restarts
        assert has_taken(first, first.step_count)
    await restart_together(servers, signal.SIGTERM)
    async with trainer(servers) as client:
        assert has_taken(client, first.step_count)
