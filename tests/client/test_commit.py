"""A step in two halves: `commit()`, and the waits for its replicas and for its end."""

import asyncio

import numpy as np
import pytest

import aiops
from aiops.client.commit import Commit
from tests.support import MIB, eventually, python
from wire import Message, WireError

SIZE = MIB // 2  # Of float32, so several blocks.


def ones(value=1):
    return np.full(SIZE, value, "f4")


def zeros(*names):
    return {name: ones(0) for name in names}


@pytest.mark.both_transports
@pytest.mark.parametrize("max_grad_norm", [None, 0.5])
async def test_the_round_goes_on_while_nobody_waits(team, max_grad_norm):
    a, b = await team(2, zeros("w"), shards=3)
    await a.send_grad("w", ones(1))
    await b.send_grad("w", ones(6))
    pending = await a.commit(max_grad_norm=max_grad_norm)
    assert a.step_count == 1
    assert not a.w["w"].any()
    assert await b.step(grad_scale=2) == aiops.StepResult(1, True, 2)
    await eventually(a.w["w"].all)
    assert not pending.ended
    assert await pending.wait() == await pending.wait() == aiops.StepResult(1, True, 2)
    assert a.step_count == 1
    expected = -2 if max_grad_norm is None else -max_grad_norm / SIZE**0.5
    np.testing.assert_allclose(a.w["w"], expected, rtol=1e-5)
    assert (a.w["w"] == b.w["w"]).all()


def test_a_shard_may_send_more_until_what_it_called_due_has_landed():
    def may_send(shard, param):
        return [commit.may_send(shard, param, landed) for landed in range(3)]

    commit = Commit([{}, {}])
    commit.hear(0, Message("due", 2, {"params": [3, 7], "blocks": [-1, 2]}))
    assert may_send(0, 7) == [True, True, False]
    assert may_send(0, 3) == may_send(1, 7) == [True] * 3
    assert may_send(0, 5) == [False] * 3
    with pytest.raises(WireError, match="2 parameters are due, with 1 counts"):
        commit.hear(1, Message("due", 2, {"params": [3, 7], "blocks": [1]}))


@pytest.mark.both_transports
async def test_every_kind_of_replica_is_fresh_after_its_wait(team):
    a, b = await team(2, zeros("rows", "assigned", "untouched"))
    for client in a, b:
        client.w["shared"] = client.empty(SIZE)
        client.w["shared"][:] = 0
        await client.register("shared", client.w["shared"], aiops.SGD(lr=1))
    await b.assign("assigned", ones(7))
    await b.send_grad("shared", ones(2))
    await b.send_grad("rows", aiops.SelectedRows(np.arange(SIZE), ones(4)))
    pending, other = await a.commit(), asyncio.ensure_future(b.step())
    for name, expected in {"shared": -1, "rows": -2, "assigned": 7, "untouched": 0}.items():
        await pending.wait(name)
        assert (a.w[name] == expected).all()
    with pytest.raises(aiops.UnknownName, match="'typo' is not registered"):
        await pending.wait("typo")
    assert await other == await pending.wait()


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.send_grad("w", ones()),
        lambda client: client.pull("w"),
        lambda client: client.all_reduce("loss", np.ones(1)),
        lambda client: client.unregister("w"),
        lambda client: client.commit(),
        lambda client: client.close(),
    ],
)
async def test_another_call_ends_the_step_first(team, call):
    (client,) = await team(1, zeros("w"))
    await client.send_grad("w", ones())
    pending, seen = await client.commit(), []
    pending.on_end(lambda: seen.append(client.w["w"].max()))
    await client.stats()
    assert not pending.ended
    await asyncio.gather(pending.wait("w"), call(client), pending.wait())
    assert seen == [-1]


async def test_a_fault_is_raised_by_the_call_that_ends_the_step(team):
    (client,) = await team(1, zeros("w"))
    await client.send_grad("w", ones(np.nan))
    pending = await client.commit()
    for call in client.send_grad("w", ones(5)), pending.wait():
        with pytest.raises(aiops.NonFinite, match="in step 1"):
            await call
    await client.send_grad("w", ones())
    assert await client.step() == aiops.StepResult(2, True, 1)
    assert (client.w["w"] == -1).all()


@pytest.mark.parametrize("skip", [False, True])
async def test_the_verdict_comes_before_the_end(team, skip):
    a, b = await team(2, zeros("w"))
    pending = await a.commit()
    other = asyncio.ensure_future(b.step(skip=skip))
    assert await pending.wait_for_verdict() == aiops.StepResult(1, not skip, 2) == await other
    assert not pending.ended


def test_a_callback_may_take_the_steps_error(servers, job):
    def take():
        with pytest.raises(aiops.NonFinite):
            pending.wait()

    with aiops.connect_blocking(servers[:2], job=job) as client:
        client.register("w", ones(3), aiops.SGD(lr=1))
        client.send_grad("w", ones(np.nan))
        (pending := client.commit()).on_end(take)
        assert (client.pull("w") == 3).all()


async def test_a_cancelled_wait_closes_the_client(team):
    a, _ = await team(2, zeros("w"))
    pending = await a.commit()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(pending.wait("w"), 0.01)
    for call in pending.wait("w"), pending.wait(), a.step():
        with pytest.raises(aiops.ClientClosed):
            await call


async def test_a_refused_commit_leaves_no_step_pending(team):
    (client,) = await team(1, zeros("w"), mode=aiops.Sync(eager=True))
    with pytest.raises(aiops.InvalidArgument, match="skip=True is not possible"):
        await client.commit(skip=True)
    assert client.step_count == 0
    assert (await client.step()).step == 1


@pytest.mark.parametrize("mode", [aiops.Async(), aiops.Geo(every=1), aiops.DiLoCo(every=1)])
async def test_outside_sync_a_commit_is_a_whole_step(team, mode):
    (client,) = await team(1, zeros("w"), mode=mode)
    await client.send_grad("w", ones())
    pending = await client.commit()
    assert pending.ended
    await pending.wait("w")
    assert (await pending.wait()).step == client.step_count == 1


async def test_a_process_that_exits_ends_its_pending_step(connect, servers, job):
    script = """
        import sys, numpy as np, aiops
        client = aiops.connect_blocking(sys.argv[1:3], job=sys.argv[3], transport="tcp")
        client.register("w", w := np.zeros(1 << 22, "f4"), aiops.SGD(lr=1))
        client.send_grad("w", np.ones_like(w))
        client.commit().wait("w")
        assert (w == -1).all()
        client.send_grad("w", np.ones_like(w))
        client.commit()
    """
    with python(script, *servers[:2], job) as process:
        assert await asyncio.to_thread(process.wait, 60) == 0
    assert (await (await connect(readonly=True)).pull("w") == -2).all()


async def test_a_forked_child_does_not_wait_for_its_parents_step(servers, job):
    script = """
        import os, signal, sys, numpy as np, aiops
        place = {"job": sys.argv[2], "rank": 0, "world_size": 2}
        client = aiops.connect_blocking(sys.argv[1], **place)
        client.register("w", np.zeros(3), aiops.SGD(lr=1))
        pending = client.commit()
        if not os.fork():
            signal.alarm(10)
            for call in lambda: pending.wait("w"), pending.wait, client.step:
                try:
                    call()
                except aiops.ClientClosed as error:
                    print(error, flush=True)
        else:
            os.wait()
        os._exit(0)
    """
    with python(script, servers[0], job) as process:
        assert (await asyncio.to_thread(process.stdout.read)).count("forked") == 3
