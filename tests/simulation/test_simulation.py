"""Rounds and membership under faults. `python -m tests.simulation` runs 10,000 seeds."""

import dataclasses
import functools
from collections import Counter

import pytest

from aiops.client.commit import Commit
from aiops.server.job.arbiter import Arbiter
from aiops.server.job.clocks import Clocks
from aiops.server.job.immediate import ImmediateUpdates
from aiops.server.job.job import Job
from aiops.server.job.pauses import Pauses
from aiops.server.job.rounds import Round
from aiops.server.job.updates import Update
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
    def apply(self, update, unit, *rest):
        if sums := getattr(update, "_sums", None):
            total = dataclasses.replace(sums[unit], values=sums[unit].values.copy())
            original(self, update, unit, *rest)
            sums[unit] = total
        original(self, update, unit, *rest)

    return apply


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
        (Round, "_apply", twice, "plain", "moved by"),
        (Round, "forget", without_reconsidering, "plain", "a hang|did no wrong"),
        (Job, "accept", only_on_the_arbiter, "clipped", "disagree|did no wrong"),
        (Arbiter, "expire", constant([]), "plain", "a hang"),
        (Update, "_has_arrived", constant(True), "eager", "a lost update|is not of|moved by"),
        (Pauses, "block", constant(False), "plain", "other weights"),
        (ImmediateUpdates, "_record", constant(None), "async", "lacks an update"),
        (Commit, "may_send", constant(False), "plain", "for whole"),
        (Clocks, "_slowest", constant(1000), "stale", "outran"),
    ],
)
def test_the_simulation_notices_broken_logic(monkeypatch, owner, method, spoil, mode, symptom):
    monkeypatch.setattr(owner, method, spoil(getattr(owner, method)))
    with pytest.raises(AssertionError, match=symptom):
        list(map(simulate, range([*MODES].index(mode), 500, len(MODES))))
