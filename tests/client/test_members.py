"""Trainers that come, go, die and dawdle."""

import asyncio
import os
import signal

import numpy as np
import pytest

import aiops
from tests.support import RawClient, eventually, python, raw_trainer, step_all

SIZE = 1 << 20  # In float32, 16 blocks: on two shards, a run of eight on each.
ZEROS, ONES = np.zeros(SIZE, "f4"), np.ones(SIZE, "f4")
modes = pytest.mark.parametrize(
    "mode", [aiops.Sync(), aiops.Sync(1e9), aiops.Sync(eager=True)], ids=["plain", "clip", "eager"]
)


@modes
async def test_three_batches_on_one_trainer_and_five_on_the_other(team, mode, server_log, job):
    async def train(client, batches):
        async with client:
            counts = []
            for _ in range(batches):
                await client.send_grad("w", ONES * (client.rank + 1))
                counts.append((await client.step()).trainers)
            return counts

    a, b = await team(2, {"w": ZEROS}, mode=mode)
    assert await asyncio.gather(train(a, 3), train(b, 5)) == [[2] * 3, [2, 2, 2, 1, 1]]
    assert (b.w["w"] == -3 * 1.5 - 2 * 2).all()
    assert f"job '{job}': rank 0 left" in server_log.read_text()


async def test_closing_commits_no_unfinished_step(team):
    a, b = await team(2, {"w": ZEROS})
    await b.send_grad("w", ONES * 100)
    await b.flush()
    await b.close()
    await a.send_grad("w", ONES)
    await a.step()
    assert (a.w["w"] == -1).all()
    with pytest.raises(aiops.ClientClosed):
        await b.step()


async def test_the_first_round_names_the_ranks_that_never_came(connect):
    client = await connect(rank=1, world_size=3, timeout=0.3)
    with pytest.raises(TimeoutError, match="rank 0 did not register 'w'"):
        await client.register("w", ZEROS.copy())
    with pytest.raises(aiops.Timeout, match=r"barrier.*rank 0, rank 2"):
        await client.barrier()
    with pytest.raises(aiops.Timeout, match="rank 0, rank 2 to join"):
        await client.step()
    with pytest.raises(aiops.ClientClosed, match="rank 0, rank 2"):
        await client.names()


@modes
async def test_a_silent_trainer_is_dropped(team, mode, server_log, job):
    a, b = await team(2, {"w": ZEROS}, mode=mode, timeout=1)
    await a.send_grad("w", ONES)
    assert (await a.step()).trainers == 1
    assert (a.w["w"] == -1).all()
    assert f"job '{job}': rank 1 was dropped" in server_log.read_text()
    with pytest.raises(aiops.Dropped, match="rank 1 kept the other trainers"):
        await b.step()


TRAINER = """
    import os, sys, aiops, numpy as np
    client = aiops.connect_blocking(sys.argv[1], job=sys.argv[2], rank=1, world_size=2)
    client.register("w", w := np.zeros(1 << 20, "f4"), aiops.SGD(lr=1))
    client.send_grad("w", w + 100)
    if not os.fork():  # As a DataLoader's worker: it outlives its parent, and must not hide that.
        try:
            client.step()
        except aiops.ClientClosed as error:
            print(error, flush=True)
    sys.stdin.read()
"""


async def test_a_killed_trainer_leaves_although_its_forked_child_lives(connect, servers, job):
    client, weights = await connect(rank=0, world_size=2, timeout=600), ZEROS.copy()
    await client.register("w", weights, aiops.SGD(lr=1))
    with python(TRAINER, ",".join(servers[:2]), job) as other:
        assert "forked" in await asyncio.to_thread(other.stdout.readline)
        await client.send_grad("w", ONES)
        step = asyncio.create_task(client.step())
        os.kill(other.pid, signal.SIGKILL)
        assert (await step).trainers == 1
    assert (weights == -1).all()


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("ending", ["dies", "freezes"])
async def test_shards_agree_when_a_trainer_reaches_only_the_arbiter(
    connect, servers, job, skip, ending
):
    clients = [await connect(rank=rank, world_size=3, timeout=1) for rank in range(2)]
    replicas = [ZEROS.copy(), ZEROS.copy()]
    for client, replica in zip(clients, replicas, strict=True):
        await client.register("w", replica, aiops.SGD(lr=1))
        await client.send_grad("w", ONES * 3)
    with raw_trainer(servers[:2], job, 2, 3, "w") as ((arbiter, other), placement):
        arbiter.send("push", [ONES[: SIZE // 4] * 3], param=placement["param"], block=0, count=4)
        arbiter.send("commit", step=0, skip=skip, scale=1.0, sent=[[placement["param"], 1, 0]])
        steps = step_all(clients)
        while (await asyncio.to_thread(arbiter.receive))[0] != ("verdict" if skip else "values"):
            pass
        if ending == "dies":
            arbiter.sock.close()
            other.sock.close()
        assert await steps == [aiops.StepResult(1, not skip, 3)] * 2
    assert np.array_equal(*replicas)
    assert replicas[0][:: SIZE // 4].tolist() == ([0] * 4 if skip else [-3, -2, -2, -2])
    assert (await step_all(clients))[0].trainers == 2


async def test_a_joiner_brings_the_verdict_that_nobody_delivered(team, connect, servers, job):
    await (await team(1, {"w": ZEROS}))[0].close()
    with raw_trainer(servers[:2], job, 0, 1, "w") as ((arbiter, _), placement):
        arbiter.send("tune", params=[placement["param"]], values={"lr": 5.0})
        arbiter.send("commit", step=0, skip=False, scale=1.0, sent=[])
        assert arbiter.receive()[0] == "verdict"
    (client,) = await team(1, {"w": ONES})
    await client.send_grad("w", ONES)
    assert (await client.step()).step == 2
    assert (client.w["w"] == -5).all()


@modes
async def test_a_joiner_enters_at_the_current_step_and_replaces_its_rank(team, connect, mode):
    a, old = await team(2, {"w": ZEROS}, mode=mode)
    for client in (a, old):
        await client.send_grad("w", ONES)
    await step_all([a, old])
    await old.send_grad("w", ONES * 100)
    new, replica = await connect(rank=1, world_size=2, mode=mode), np.full(SIZE, np.nan, "f4")
    await new.register("w", replica, aiops.SGD(lr=1))
    assert new.step_count == 1
    assert (replica == -1).all()
    for client in (a, new):
        await client.send_grad("w", ONES)
    assert await step_all([a, new]) == [aiops.StepResult(2, True, 2)] * 2
    assert (replica == -2).all()
    with pytest.raises(aiops.Dropped, match=r"another trainer joined.*rank 1"):
        await old.step()


@modes
async def test_members_agree_while_trainers_keep_coming_and_going(connect, mode):
    seen = {}

    async def train(client, steps):
        async with client:
            await client.register("w", weights := ZEROS.copy(), aiops.SGD(lr=1))
            while steps():
                await client.send_grad("w", ONES)
                result = await client.step()
                seen.setdefault(result.step, set()).update(np.unique(weights).tolist())

    async def visit(rank):
        for visit in range(8):
            client = await connect(3, rank=rank, world_size=3, mode=mode)
            await train(client, [0, *[1] * (1 + visit % 3)].pop)

    resident = await connect(3, rank=0, world_size=3, mode=mode)
    visitors = asyncio.gather(visit(1), visit(2))
    await train(resident, lambda: not visitors.done())
    await visitors
    assert seen == {step: {-step} for step in range(1, len(seen) + 1)}


async def test_a_new_run_of_a_job_waits_for_all_its_trainers_again(team, connect):
    for client in await team(2):
        await client.close()
    with pytest.raises(aiops.Timeout, match="rank 1 to join"):
        await (await connect(rank=0, world_size=2, timeout=0.3)).step()


async def test_a_rank_0_that_dies_while_registering_leaves_no_parameter(connect, servers, job):
    with RawClient(servers[0]).hello(job) as raw:
        raw.join([raw.id], 0, 1)
        spec = {"name": "w", "shape": [5], "dtype": "f32", "optimizer": None}
        raw.ask("bind", **raw.ask("declare", **spec, dispatcher="balanced"))
        assert await (await connect(1, readonly=True)).names() == []
    client = await connect(1)
    await client.register("w", np.ones(2))
    assert (await client.pull("w")).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"world_size": 3}, "world_size=2, got 3"),
        ({"mode": aiops.Sync(eager=True)}, "eager=False.*eager=True"),
        ({"shards": 3}, "2 servers.*3 named"),
        ({"shards": 1}, "2 servers.*1 named"),
    ],
)
async def test_trainers_must_agree_on_the_job(connect, options, words):
    first = await connect(rank=0, world_size=2)
    with pytest.raises(aiops.Mismatch, match=words):
        await connect(**{"rank": 1, "world_size": 2, **options})
    second = await connect(rank=1, world_size=2)
    assert (await step_all([first, second]))[0].trainers == 2


async def test_a_reader_holds_up_no_round_and_changes_nothing(team, connect):
    reader = await connect(readonly=True)
    assert (reader.rank, await reader.names()) == (None, [])
    (trainer,) = await team(1, {"w": ZEROS})
    await trainer.send_grad("w", ONES)
    await trainer.step()
    assert (await reader.pull("w") == -1).all()
    for call in (reader.step(), reader.assign("w", ONES), reader.barrier(), reader.delete_job()):
        with pytest.raises(aiops.InvalidArgument, match="readonly"):
            await call
    assert (await connect(readonly=True)).step_count == 1


async def test_a_job_lasts_until_it_is_deleted(team, connect, caplog):
    for readonly in (False, True):
        with pytest.raises(aiops.JobNotFound):
            await connect(exists=True, readonly=readonly)
    for client in await team(2, {"w": ONES}, exists=False):
        await client.close()
    assert not caplog.text
    for readonly in (False, True):
        with pytest.raises(aiops.JobExists):
            await connect(exists=False, readonly=readonly)
    a, b = await team(2, {"w": ZEROS})
    assert "on the servers already" in caplog.text
    assert a.w["w"].all()
    reader = await connect(readonly=True)
    await reader.pull("w")
    await asyncio.gather(a.delete_job(), b.delete_job())
    with pytest.raises(aiops.JobDeleted):
        await reader.pull("w")
    (fresh,) = await team(1, {"w": ZEROS}, exists=False)
    assert not fresh.w["w"].any()


async def test_a_leavers_hyperparameters_leave_with_it(team):
    a, b = await team(2, {"w": ZEROS})
    await a.set_hyperparameters(lr=100)
    await a.close()
    await b.set_hyperparameters(lr=0.5)
    await b.send_grad("w", ONES)
    await b.step()
    assert (b.w["w"] == -0.5).all()
    assert b.lowest_rank == 1


async def test_a_change_that_lost_does_not_linger_on_a_slow_shard(connect, servers, job):
    client = await connect(rank=0, world_size=2, mode=aiops.Sync(eager=True))
    await client.register("w", weights := ZEROS.copy(), aiops.SGD(lr=1))
    with raw_trainer(servers[:2], job, 1, 2, "w", eager=True) as ((arbiter, other), _):
        tune, commit = (
            {"params": [0], "values": {"lr": 100.0}},
            {"step": 0, "skip": False, "scale": 1.0, "sent": []},
        )
        await client.set_hyperparameters(lr=2)
        arbiter.send("tune", **tune)
        arbiter.send("commit", **commit)
        step = asyncio.create_task(client.step())
        verdict = (await asyncio.to_thread(arbiter.receive))[1]
        await eventually(lambda: len(client._state.cluster.channels[1]._requests))
        await client.stats()  # Behind its commit, so the other shard has the verdict now.
        other.send("tune", **tune)
        other.send("commit", **commit, verdict=verdict)
        await step
        for block, link in (0, arbiter), (8, other):
            link.send("push", [ONES[: SIZE // 2]], param=0, block=block, count=8)
        await client.send_grad("w", ONES)
        await eventually(weights.all)
    assert (weights == -2).all()


async def test_survivors_outwait_a_trainer_that_commits_late_and_freezes(connect, servers, job):
    client = await connect(1, rank=0, world_size=2, timeout=3)
    await client.register("w", weights := ZEROS.copy(), aiops.SGD(lr=1))
    with raw_trainer(servers[:1], job, 1, 2, "w") as ((raw,), _):
        await client.send_grad("w", ONES)
        step = asyncio.create_task(client.step())
        await asyncio.wait([step], timeout=1.5)  # The lateness itself.
        raw.send("commit", step=0, skip=False, scale=1.0, sent=[[0, 1, 0]])
        assert (await step).trainers == 2
    assert (weights == -0.5).all()


async def test_a_joiner_never_deadlocks_with_the_others_collectives(team, connect):
    a, old = await team(2, timeout=600)
    await step_all([a, old])
    joiner, loss = await connect(rank=1, world_size=2, timeout=600), np.ones(1)
    step = asyncio.create_task(joiner.step())
    await a.all_reduce("loss", loss, "sum")
    await asyncio.gather(a.step(), step)
    assert loss == 1

    joiner = await connect(rank=1, world_size=2, timeout=600)
    await asyncio.gather(a.barrier(), joiner.barrier())

    joiner = await connect(rank=1, world_size=2, timeout=600)
    step = asyncio.create_task(a.step())
    with pytest.raises(aiops.InvalidArgument, match=r"call step\(\) first"):
        await joiner.all_reduce("loss", loss)
    assert (await asyncio.gather(joiner.step(), step))[0].trainers == 2
