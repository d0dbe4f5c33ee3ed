"""Requests that come late, twice or out of place, on one shard without sockets."""

import logging

import numpy as np
import pytest

from aiops import SGD, Adam, Async, Sync
from aiops.protocol import Verdict, modes
from aiops.protocol.placement import Placement
from aiops.protocol.spec import FLOAT32, Spec
from aiops.server.job.shard import Shard
from aiops.server.store.memory import Memory
from tests.fuzz.handlers import Speaker

SPEC = Spec("w", (2,), FLOAT32, SGD(lr=1))
ONES = np.ones(2, FLOAT32)
COMMIT = {"step": 0, "skip": False, "scale": 1.0}


class Client(Speaker):
    def tell(self, op, *tensors, **fields):
        self.say(op, fields, tensors, 0.0)
        for job in self.session.shard.jobs.values():
            job.work()

    def ask(self, op, *tensors, **fields):
        self.tell(op, *tensors, **fields)
        return self.heard()[-1].fields

    def heard(self):
        return list(iter(self.take, None))


def team(mode, shards=1):
    """Two trainers, each as its clients of all shards."""
    servers = [Shard(Memory(1 << 20)) for _ in range(shards)]
    servers.sort(key=lambda shard: shard.id)
    wish = {"servers": [each.id for each in servers], "mode": modes.to_fields(mode)}
    trainers = [[Client(shard) for shard in servers] for _ in range(2)]
    for rank, clients in enumerate(trainers):
        ticket = {}
        for client in clients:
            client.ask("hello", versions=[2], session="s", job="job", timeout=10.0)
            ticket |= client.ask(
                "join", **wish, rank=rank, world_size=2, ticket=ticket.get("ticket")
            )
    return trainers


def declare(client, spec=SPEC):
    return client.ask("declare", **spec.to_fields(), dispatcher="balanced")


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("again", [False, True])
def test_a_draft_that_a_round_needs_cannot_be_taken_away(eager, again):
    (first,), (second,) = team(Sync(eager=eager))
    first.ask("bind", **(draft := declare(first)))
    first.tell("push", ONES, param=0, block=0)
    first.tell("commit", **COMMIT, sent=[[0, 1, 0]])
    first.tell("bind", **draft) if again else first.tell("retract", param=0)
    assert second.ask("commit", **COMMIT, sent=[])["applied"]
    assert first.heard()[-1].fields["code"] == "protocol_error"


def test_a_draft_takes_its_hyperparameters_with_it():
    (first,), (second,) = team(Sync())
    first.ask("bind", **declare(first))
    first.tell("tune", params=[0], values={"momentum": 0.5})
    first.ask("bind", **declare(first, Spec("w", (2,), FLOAT32, Adam())))
    first.tell("commit", **COMMIT, sent=[])
    assert second.ask("commit", **COMMIT, sent=[])["applied"]


def test_a_late_draft_leaves_its_successor_alone():
    (slow, slow_there), (quick, quick_there) = team(Async(), shards=2)
    there = {"owners": Placement(0, SPEC, np.ones(1, "<u2")).to_fields()["owners"]}
    late = declare(slow) | there
    slow.hang_up(0.0)
    quick_there.ask("bind", **declare(quick) | there)
    quick_there.ask("assign", ONES, param=0, block=0, draft=True)
    quick.ask("publish", param=0)
    slow_there.tell("bind", **late)
    slow_there.tell("retract", param=0)
    quick_there.tell("pull", param=0)
    assert [each.tolist() for each in quick_there.heard()[0].tensors] == [[1, 1]]
    assert slow_there.heard()[0].fields["code"] == "mismatch"


def test_nobody_can_hand_the_arbiter_a_verdict():
    (first,), (second,) = team(Sync())
    forged = Verdict(0, [], False, []).to_fields()
    assert first.ask("hold", verdict=forged)["code"] == "protocol_error"
    assert second.ask("commit", **COMMIT, sent=[])["applied"]


def test_a_request_that_another_takes_the_place_of_is_answered():
    _, (second,) = team(Sync())
    for _ in range(3):
        second.tell("declare", **SPEC.to_fields(), dispatcher="balanced")
    second.tell("hold", round=5)
    second.tell("lift")
    assert [each.op for each in second.heard()] == ["error", "error", "error", "ok"]
    assert len(second.session.unanswered) == 1


def test_a_trainer_hears_that_its_time_begins_anew_after_a_hold():
    (first,), (second,) = team(Sync())
    first.tell("commit", **COMMIT, sent=[])
    second.ask("hold")
    (job := first.session.job).expire(3.0)
    job.expire(5.0)
    first.heard()
    second.ask("lift")
    job.expire(5.1)
    assert [each.op for each in first.heard()] == ["waiting"]


def test_a_hold_on_a_deserted_job_knows_that_a_joiner_can_get_past_it():
    trainers = [clients[0] for clients in team(Sync(eager=True))]
    shard = trainers[0].session.shard
    saver, joiner = Client(shard), Client(shard)
    for client in (saver, joiner):
        client.ask("hello", versions=[2], session="s", job="job", timeout=10.0)
    saver.ask("observe", servers=[shard.id])
    saver.tell("hold", round=1)  # As after an eager round has begun.
    for trainer in trainers:
        trainer.hang_up(0.0)
    assert saver.heard()[-1].fields["clean"]
    joiner.ask("join", servers=[shard.id], mode=modes.to_fields(Sync()), rank=0, world_size=1)
    assert joiner.ask("commit", **COMMIT, sent=[])["applied"]
    assert not saver.ask("hold", round=1)["clean"]
    assert not saver.ask("lift")["held"]


def test_a_trainer_whose_leave_is_overtaken_is_not_logged_as_too_slow(caplog):
    (first, first_there), (second, _) = team(Sync(), shards=2)
    second.ask("leave")
    first.tell("commit", **COMMIT, sent=[])
    with caplog.at_level(logging.WARNING):
        assert first_there.ask("commit", **COMMIT, sent=[], verdict=first.heard()[0].fields)
    assert not caplog.records
