"""Rounds and membership under faults. `python -m tests.simulation` runs 10,000 seeds."""

import functools
from collections import Counter

import pytest

from aiops.client.commit import Commit
from aiops.server.job.arbiter import Arbiter
from aiops.server.job.clocks import Clocks
from aiops.server.job.job import Job
from aiops.server.job.members import Member
from aiops.server.job.pauses import Pauses
from aiops.server.job.rounds import Round
from aiops.server.job.updates import DenseUpdate
from aiops.server.store.changes import UpdateBlocks
from tests.simulation.world import MODES, simulate

RARE_ORDERS = (1147, 1805, 3922, 9132)
BATCHES = [range(first, first + 25) for first in range(0, 200, 25)] + [RARE_ORDERS]


@functools.cache
def run(seeds):
    return sum(map(simulate, seeds), Counter())


@pytest.mark.parametrize("seeds", BATCHES, ids=str)
def test_no_hang_no_double_update_and_equal_replicas(seeds):
    assert run(seeds)["views"] >= len(seeds)


def test_the_seeds_bring_every_mode_and_fault():
    seen = sum(map(run, BATCHES), Counter())
    faults = ["kill", "kill_all", "cut", "stall", "replace", "grow", "save", "restart"]
    for event in [*MODES, *faults, "dropped", "timeout", "skipped", "partial"]:
        assert seen[event] >= 10, seen


def test_a_seed_replays():
    def trace(seed):
        events = []
        simulate(seed, lambda now, client, *words: events.append((now, repr(client), words[:3])))
        return events

    for seed in range(len(MODES)):
        assert trace(seed) == trace(seed)


def twice(original):
    def write(self):
        original(self)
        return original(self)

    return write


def without_waiting(original):
    def newly_complete(self, pushed=None):
        pushes = [each.dense_pushes for each in self.contributions]
        for each in self.contributions:
            each.dense_pushes = 0
        units = original(self)
        for each, count in zip(self.contributions, pushes, strict=True):
            each.dense_pushes = count
        return units

    return newly_complete


def without_reconsidering(original):
    def forget(self, member):
        self.commits.pop(member, None)

    return forget


def only_on_the_arbiter(original):
    def accept(self, verdict, now):
        verdict.skip &= self.arbiter is not None
        original(self, verdict, now)

    return accept


def constant(value):
    return lambda _: lambda *_: value


@pytest.mark.parametrize(
    ("owner", "method", "spoil", "mode", "symptom"),
    [
        (UpdateBlocks, "write", twice, "plain", "moved by"),
        (Round, "forget", without_reconsidering, "plain", "a hang|did no wrong|of no use"),
        (Job, "accept", only_on_the_arbiter, "clipped", "disagree|did no wrong|without a fault"),
        (Arbiter, "expire", constant([]), "plain", "a hang"),
        (
            DenseUpdate,
            "newly_complete",
            without_waiting,
            "eager",
            "a lost update|is not of|moved by",
        ),
        (Pauses, "block", constant(False), "plain", "other weights"),
        (Commit, "may_send", constant(False), "plain", "for whole"),
        (Member, "mark_stale", constant(None), "async", "lacks an update"),
        (Clocks, "_slowest", constant(1000), "stale", "outran"),
    ],
)
def test_the_simulation_notices_broken_logic(monkeypatch, owner, method, spoil, mode, symptom):
    monkeypatch.setattr(owner, method, spoil(getattr(owner, method)))
    with pytest.raises(AssertionError, match=symptom):
        list(map(simulate, range([*MODES].index(mode), 500, len(MODES))))
