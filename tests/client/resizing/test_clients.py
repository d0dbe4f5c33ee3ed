"""Who follows a resize, and who finds the job afterwards."""

import asyncio
import json

import numpy as np
import pytest

import aiops
from aiops import cli
from tests.client.resizing.support import counting
from tests.support import eventually, step_all


async def test_readers_admins_and_mirrors_follow(join, servers):
    early = await join(servers[:2], readonly=True)
    trainer = await counting(await join(servers[:2]))
    reader, admin = await join(servers[:2], readonly=True), await join(servers[:2], admin=True)
    mirrors = [await reader.mirror(), await admin.mirror()]
    for step, addresses in enumerate((servers[2:], servers[1:]), 1):
        await trainer.resize(addresses)
        await trainer.count()
        for mirror in mirrors:
            assert (await mirror.refresh()).step == step
            assert (mirror.pull("w") == -step).all()
            assert (mirror.pull_rows("t", range(40)) == -step).all()
    for client in early, reader, admin:
        assert (await client.pull("w") == -2).all()
        assert sum([len(ids) async for ids, _ in client.scan_rows("t")]) == 40
    await admin.assign("w", np.full_like(trainer.w, 7))
    await admin.resize(servers[:1])
    await trainer.step()
    assert (trainer.w == 7).all(), "it was owed these values before the resize"


async def test_waits_at_the_arbiter_go_on_at_the_new_one(join, servers):
    a, b, c = [await join(servers[:2], rank=rank, world_size=3) for rank in range(3)]
    totals = [np.full(3, rank + 1.0) for rank in range(2)]
    arrays = [np.full(5, rank, np.float32) for rank in (1, 2)]
    waits = asyncio.gather(
        b.register("late", arrays[1]),
        b.all_reduce("sum", totals[1], "sum"),
        c.stand_by("idle"),
    )
    series = b.open_series("grads")
    series.all_reduce(early := np.ones(4))
    await a.resize(servers[1:])
    await a.register("late", arrays[0])
    await a.all_reduce("sum", totals[0], "sum")
    (own := a.open_series("grads")).all_reduce(np.full(4, 3.0))
    await own.attendance()
    with pytest.raises(aiops.InvalidArgument, match="within a series"):
        await a.resize(servers[:1])
    own.end(), series.end()
    await asyncio.gather(own.wait(), series.wait())
    await a.resize(servers[:2])
    *_, (*_, recall) = await asyncio.gather(a.stand_by("done"), b.stand_by("done"), waits)
    assert (recall.reason, recall.missed) == ("gathered", True)
    assert [*arrays[1], *totals[0], *totals[1], *early] == 5 * [1] + 6 * [3] + 4 * [2]


async def test_members_keep_their_seniority_and_names_their_ids(join, servers):
    team = [await join(servers[:2], rank=rank, world_size=2) for rank in range(2)]
    await team[0].assign("gone", np.ones(2), create=True)
    await team[0].drop("gone")
    for client in team:
        await counting(client)
    await step_all(team)
    await team[0].close()
    team[0] = await counting(await join(servers[:2], rank=0, world_size=2))
    await team[1].resize(servers[2:])
    await step_all(team)
    for rank, client in enumerate(team):
        await client.set_hyperparameters(lr=[100, 2][rank])
    await team[1].assign("new", np.arange(3), create=True)
    await asyncio.gather(*[client.count() for client in team])
    assert [client.leader for client in team] == [1, 1]
    assert (team[0].w == -2).all()
    assert await team[0].names() == ["w", "new", "t"]


async def test_a_pending_step_and_its_prefetch_outlast_a_resize(join, servers):
    trainer = await counting(await join(servers[:2]))
    admin = await join(servers[:2], admin=True)
    await trainer.send_grad("w", np.ones_like(trainer.w))
    await trainer.assign_rows("t", [1], [[5, 5]])
    await trainer.prefetch_rows("t", [1, 2])
    pending = await trainer.commit()
    await admin.resize(servers[1:])
    await pending.wait("w")
    assert (trainer.w == -1).all()
    assert await pending.wait() == aiops.StepResult(1, True, 1)
    assert (await trainer.pull_rows("t", [1, 2])).tolist() == [[5, 5], [0, 0]]


async def test_the_commands_know_it_by_its_own_name(join, servers, job, capsys):
    async def jobs(*args, at):
        assert not await asyncio.to_thread(cli.main, ["jobs", *args, "--servers", ",".join(at)])
        return capsys.readouterr().out

    trainer = await counting(await join(servers[:1]))
    await trainer.count()
    await trainer.close()
    assert "is on 2 shards" in await jobs(
        "resize", job, "--to", ",".join(servers[2:]), at=servers[:1]
    )
    shown = json.loads(await jobs("show", job, "--json", at=servers[:1]))
    assert (shown["name"], shown["step"], shown["shards"]) == (job, 1, 2)
    listed = json.loads(await jobs("list", "--json", at=servers))
    assert [each["shards_seen"] for each in listed if each["name"].startswith(job)] == [2]
    with pytest.raises(aiops.Mismatch, match=f"job '{job}' has given|'w'"):
        await (again := await join(servers[2:])).register("w", np.zeros(1), aiops.SGD())
    await jobs("delete", job, "--yes", at=servers[:1])
    await eventually(lambda: again._state.cluster.arbiter.failure)
    fresh = await join(servers[:1], exists=False)
    assert [*(await fresh.stats())["servers"]] == servers[:1]


async def test_bad_calls_change_nothing(join, servers, job):
    trainer = await counting(await join(servers[:1], mode=aiops.Sync(eager=True)))
    await (await aiops.connect(servers[3:], job=job)).close()
    with pytest.raises(aiops.JobExists, match=f"{servers[3]} has another job of that name"):
        await trainer.resize(servers)
    await (await aiops.connect(servers[3:], job=job)).delete_job()
    for bad, error in (
        (None, aiops.InvalidType),
        ([], aiops.InvalidArgument),
        (5, aiops.InvalidType),
    ):
        with pytest.raises(error):
            await trainer.resize(bad)
    with pytest.raises(aiops.InvalidArgument, match="readonly client cannot call resize"):
        await (await join(servers[:1], readonly=True)).resize(servers)
    await trainer.resize(servers[:1])
    await trainer.send_grad("w", np.ones_like(trainer.w))
    with pytest.raises(aiops.InvalidArgument, match="before a step's first send_grad"):
        await trainer.resize(servers)
    await trainer.step()
    assert (trainer.w == -1).all()
