"""Resizes that fail or are killed, servers that go afterwards, and replicas."""

import asyncio
import contextlib
import signal

import pytest

import aiops
from aiops.client.resizing import mover
from aiops.client.settings import resolve
from aiops.status import survey
from tests.client.resizing.support import assert_counted, counting
from tests.support import eventually, free_port, python


@pytest.fixture
async def fleet(durable):
    """Starts servers of the test's own. It gives them, and their addresses."""

    async def start(names, *args, forgetful=True):
        servers = [durable(name, "--grace", "0.2", *args, forgetful=forgetful) for name in names]
        await asyncio.gather(*(server.until_ready() for server in servers))
        return servers, [server.address for server in servers]

    return start


async def held_bytes(addresses):
    """Returns the jobs and the memory of each server."""
    unnamed = dict.fromkeys(("rank", "world_size", "exists", "token", "compression", "tls"))
    settings = resolve(
        addresses,
        **unnamed,
        **dict.fromkeys(("admin", "allow_lost_steps"), False),
        mode=aiops.Sync(),
        job="default",
        readonly=True,
        timeout=10,
        transport="tcp",
        dispatcher="balanced",
        min_trainers=1,
    )
    shards = (await asyncio.to_thread(survey.survey, settings, 0.0))["shards"]
    return sum(each["jobs"] + each["reserved_bytes"] for each in shards)


async def until_empty(addresses):
    async def is_empty():
        return not await held_bytes(addresses)

    await eventually(is_empty)


async def test_a_server_that_is_missing_or_too_small_leaves_the_job_as_it_was(fleet):
    (_, old), (_, small) = await asyncio.gather(fleet("a"), fleet("b", "--max-memory", "8M"))
    async with aiops.connect(old, timeout=3) as client:
        await counting(client, 3 << 20)
        await client.count()
        with pytest.raises(aiops.ServerUnavailable, match=r"no server at .* stays where it is"):
            await client.resize([*old, f"127.0.0.1:{free_port()}"])
        with pytest.raises(aiops.LimitExceeded, match="could not be moved"):
            await client.resize(small)
        with pytest.raises(aiops.Error, match="rank 0 cannot follow"):  # No room for its gradient.
            await client.resize(old + small)
        await client.count()
        await assert_counted(client, 2)
    await until_empty(small)


async def test_the_first_list_finds_the_job_while_one_of_its_servers_lives(fleet):
    servers, addresses = await fleet("abcd")
    async with aiops.connect(addresses[:2], job="j", timeout=30) as client:
        await counting(client)
        idle = await aiops.connect(addresses[:2], job="j", readonly=True)
        for step in 2, 3:
            await client.count()
            await client.resize(addresses[step : step + 1])
        await until_empty(addresses[:3])
    for server in servers[0], servers[2]:
        await server.stop(signal.SIGKILL)
    async with asyncio.timeout(20), aiops.connect(addresses[:2], job="j", exists=True) as late:
        await (await counting(late)).count()
        await assert_counted(late, 3)
    await idle.close()
    await servers[3].restart(signal.SIGKILL)  # The job is gone, and nobody has told the others.
    async with aiops.connect(addresses[1:2], job="j", exists=False) as fresh:
        assert [*(await fresh.stats())["servers"]] == addresses[1:2]


KILLED = """
import os, sys
import aiops
from aiops.client.resizing import mover

old, new, when = sys.argv[1:]
for name in "ask_old_arbiter", "ask_new_shards", "ask_new_servers":
    async def ask(self, op, fields, ask=getattr(mover._Attempt, name)):
        answer = await ask(self, op, fields)
        if op == when:
            os._exit(9)
        return answer
    setattr(mover._Attempt, name, ask)
aiops.connect_blocking(old, job="j", admin=True).resize(new)
"""


@pytest.mark.parametrize(
    "when",
    [
        *[pytest.param(op, marks=pytest.mark.slow) for op in ("begin_arrival", "forward")],
        "commit_move",
    ],
)
async def test_a_killed_caller_leaves_the_job_on_one_set_and_nothing_on_the_other(fleet, when):
    _, addresses = await fleet("abcd")
    old, new = addresses[:2], addresses[2:]
    async with aiops.connect(old, job="j", timeout=30) as client:
        await (await counting(client)).count()
        with python(KILLED, ",".join(old), ",".join(new), when) as caller:
            assert await asyncio.to_thread(caller.wait) == 9
        await client.count()
        await assert_counted(client, 2)
        here, gone = (new, old) if when == "commit_move" else (old, new)
        assert {*(await client.stats())["servers"]} == {*here}
        await until_empty(gone)


@contextlib.contextmanager
def before(monkeypatch, op, act):
    """Has `act()` run on this loop before the mover asks the old arbiter for `op`, once."""
    loop, ask, acts = asyncio.get_running_loop(), mover._Attempt.ask_old_arbiter, [act]

    async def asking(self, asked, fields):
        if asked == op and acts:
            asyncio.run_coroutine_threadsafe(acts.pop()(), loop).result()
        return await ask(self, asked, fields)

    with monkeypatch.context() as patch:
        patch.setattr(mover._Attempt, "ask_old_arbiter", asking)
        yield
    assert not acts


async def test_with_state_folders_a_crash_of_all_right_after_the_commit_loses_nothing(
    fleet, monkeypatch
):
    servers, addresses = await fleet("abc", "--snapshot-every", "1000", forgetful=False)

    async def crash():
        await asyncio.gather(*(server.restart(signal.SIGKILL) for server in servers))

    async with aiops.connect(addresses[:2], job="j") as client:
        await counting(client)
        for _ in range(3):
            await client.count()
    admin = await aiops.connect(addresses[:2], job="j", admin=True, timeout=5)
    with before(monkeypatch, "count_followers", crash), contextlib.suppress(aiops.Error):
        await admin.resize(addresses[1:])
    await admin.close()
    async with aiops.connect(addresses[:2], job="j", exists=True) as client:
        await (await counting(client)).count()
        await assert_counted(client, 4)
        await until_empty(addresses[:1])
    assert [len([*server.folder.glob("job-*")]) for server in servers] == [0, 1, 1]


@pytest.mark.parametrize("when", ["begin_move", pytest.param("poll_move", marks=pytest.mark.slow)])
async def test_a_new_server_that_is_killed_fails_it_at_once(fleet, monkeypatch, when):
    servers, addresses = await fleet("abc")
    async with aiops.connect(addresses[:1]) as client, asyncio.timeout(20):
        await (await counting(client)).count()
        killing = before(monkeypatch, when, lambda: servers[2].stop(signal.SIGKILL))
        with killing, pytest.raises(aiops.ServerUnavailable, match="stays where it is"):
            await client.resize(addresses)
        await client.count()
        await assert_counted(client, 2)
        await until_empty(addresses[1:2])


@pytest.mark.slow
async def test_a_crash_after_a_resize_is_met_like_any_other(fleet):
    servers, addresses = await fleet("ab", "--snapshot-every", "1000", forgetful=False)
    async with aiops.connect(addresses[:1], allow_lost_steps=True, timeout=30) as client:
        await (await counting(client)).count()
        await client.resize(addresses)
        for server in servers:
            await server.restart(signal.SIGKILL)
            assert not (await client.count()).applied
            await client.resize([server.address])
            await client.count()
            await client.resize(addresses)
        await assert_counted(client, 3)


async def test_a_trainer_that_dies_meanwhile_only_makes_it_start_over(join, servers, monkeypatch):
    team = [await counting(await join(servers[:2], rank=r, world_size=2)) for r in range(2)]
    await asyncio.gather(*(client.count() for client in team))

    async def die():
        team[1]._state.cluster.abort("it was killed")

    with before(monkeypatch, "commit_move", die):
        await team[0].resize(servers[1:])
    assert await team[0].count() == aiops.StepResult(2, True, 1)
    await assert_counted(team[0], 2)


@pytest.mark.parametrize(
    "failover",
    [None, *[pytest.param(op, marks=pytest.mark.slow) for op in ("poll_move", "commit_move")]],
)
async def test_a_replicated_job_has_backups_on_its_new_servers_at_once(
    fleet, monkeypatch, failover
):
    servers, addresses = await fleet("abcdef")
    options = {"job": "j", "world_size": 2, "replicas": 2, "timeout": 30}
    team = await asyncio.gather(*(aiops.connect(addresses[:3], rank=r, **options) for r in (0, 1)))
    await asyncio.gather(*map(counting, team))
    await asyncio.gather(*(client.count() for client in team))
    with pytest.raises(aiops.InvalidArgument, match="stays where it is"):
        await team[0].resize(addresses[:2])
    arbiter = team[0]._state.cluster.arbiter.address
    kept = [each for each in addresses[:3] if each != arbiter][:1]

    async def strike():
        if failover:
            await servers[addresses.index(arbiter)].stop(signal.SIGKILL)

    inside = asyncio.ensure_future(team[1].count())
    with before(monkeypatch, failover or "commit_move", strike):
        await team[0].resize(kept + addresses[3:])
    await servers[4].stop(signal.SIGKILL)
    await asyncio.gather(inside, team[0].count())
    async with aiops.connect(addresses[:3], job="j", readonly=True) as late:
        await assert_counted(late, 2)
        assert len((await late.stats())["servers"]) == 4
    for client in team:
        await client.close()
    await until_empty([each for each in addresses[:3] if each not in (arbiter, *kept)])
