"""An eager round says what is due as soon as it has every trainer's preview."""

import asyncio

import numpy as np
import pytest

import aiops
from aiops import SGD, Sync
from aiops.client.commit import Commit
from aiops.protocol import UNSOLICITED, UNTIL_THE_END
from aiops.protocol.spec import FLOAT32
from tests.server.job.test_buckets import SMALL, Team
from tests.support import Proxy, eventually
from wire import Message

ONES = np.ones(SMALL, FLOAT32)
SENT = [[0, 1, 0], [1, 1, 0]]


def begun(mode):
    """Returns a team that has pushed the first of four parameters."""
    team = Team([(SMALL, FLOAT32, SGD(lr=1))] * 4, mode)
    for trainer in team.trainers:
        trainer.tell("push", ONES, params=[0])
    team.work()
    for trainer in team.trainers:
        trainer.heard()
    return team


def test_the_last_preview_brings_what_is_due_and_the_commits_do_not_repeat_it():
    first, second = (team := begun(Sync(eager=True))).trainers
    first.ask("assign", ONES, param=2, block=0, draft=False)
    first.tell("preview", step=0, sent=SENT)
    assert not first.heard()
    second.tell("preview", step=0, sent=[*SENT, [3, 0, 1]])
    due, values = first.heard()
    assert (due.request, due.fields["members"], values.fields["param"]) == (UNSOLICITED, [1, 2], 2)
    found = dict(zip(due.fields["params"], due.fields["blocks"], strict=True))
    assert found == {0: 1, 1: 1, 2: 1, 3: UNTIL_THE_END}
    for trainer in team.trainers:
        trainer.tell("push", ONES, params=[1])
    team.commit(SENT, early=True)
    assert [each.op for each in first.heard()] == ["verdict", "values", "ok"]


@pytest.mark.parametrize(("eager", "step"), [(False, 0), (True, 7)])
def test_a_preview_of_another_kind_of_round_is_ignored(eager, step):
    team = begun(Sync(eager=eager))
    for trainer in team.trainers:
        trainer.tell("preview", step=step, sent=SENT)
    assert not team.trainers[0].heard()


@pytest.mark.parametrize("leaves", [False, True])
def test_a_late_assignment_comes_only_if_the_members_have_changed(leaves):
    first, second = (team := begun(Sync(eager=True))).trainers
    for trainer in team.trainers:
        trainer.tell("preview", step=0, sent=SENT[:1])
    second.ask("assign", ONES, param=2, block=0, draft=False)
    first.heard()
    if leaves:
        team.trainers.pop().hang_up(0.0)
    team.commit(SENT[:1], early=True)
    assert [each.op for each in first.heard()] == ["verdict", *["values"] * leaves, "ok"]


@pytest.mark.parametrize(("members", "is_whole"), [([1, 2], True), ([1, 2, 3], False)])
def test_a_trainer_believes_it_only_with_a_verdict_on_the_same_members(members, is_whole):
    commit = Commit([{}, {}])
    commit.hear(1, Message("due", UNSOLICITED, {"params": [], "blocks": [], "members": [1, 2]}))
    assert commit.may_send(1, 0, 0)
    commit.hear(0, Message("verdict", 2, {"members": members}))
    assert commit.may_send(1, 0, 0) != is_whole


async def test_a_weight_is_whole_before_the_commit_reaches_its_shard(connect, servers):
    with Proxy(servers[0]) as one, Proxy(servers[1]) as two:
        client = await connect(at=[one.address, two.address], mode=aiops.Sync(eager=True))
        await client.register("w", w := np.zeros(1 << 18, "f4"), SGD(lr=1))
        arbiter, other = client._state.cluster.channels
        proxies = {proxy.address: proxy for proxy in (one, two)}
        verdicts, commits = proxies[arbiter.address].down, proxies[other.address].up
        await client.send_grad("w", np.ones_like(w))
        await eventually(w.all)
        verdicts.allow(0)
        pending = await client.commit()
        await eventually(lambda: client._state.stepper._open.commit._due)
        commits.allow(0)
        verdicts.allow()
        await asyncio.wait_for(pending.wait("w"), 20)
        assert other not in client._state.stepper._open.call.answers
        commits.allow()
        assert (await pending.wait()).applied
