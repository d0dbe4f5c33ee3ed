"""A replicated job under faults. `python -m tests.simulation --replicas` runs 10,000 seeds."""

import functools
from collections import Counter

import pytest

from aiops.dialing.journal import Journal
from aiops.server.replication.council import Council
from aiops.server.replication.followers import Followers
from aiops.server.replication.machine import Machine
from aiops.server.replication.memory import CopyMemory
from aiops.server.replication.primary import Primary
from aiops.server.replication.sums import LogRelay
from tests.simulation.replicated.world import ReplicatedWorld
from tests.simulation.world import MODES, simulate

RARE_ORDERS = (7399, 7737)
BATCHES = [range(first, first + 50) for first in range(0, 150, 50)] + [RARE_ORDERS]


@functools.cache
def run(seeds):
    return sum((simulate(seed, kind=ReplicatedWorld) for seed in seeds), Counter())


@pytest.mark.parametrize("seeds", BATCHES, ids=str)
def test_no_step_is_lost_and_the_copies_agree(seeds):
    seen = run(seeds)
    assert min(seen["views"], seen["comparisons"]) >= len(seeds)


def test_the_seeds_bring_every_mode_and_fault():
    seen = sum(map(run, BATCHES), Counter())
    faults = ["kill_server", "crash_host", "freeze", "isolate", "part", "cut_pipe", "kill", "save"]
    for event in [*MODES, *faults, "failovers", "swaps", "refills", "same bits"]:
        assert seen[event] >= 3, seen


def test_a_seed_replays():
    def trace(seed):
        events = []
        simulate(seed, lambda now, who, *_: events.append((now, repr(who))), ReplicatedWorld)
        return events

    for seed in range(len(MODES)):
        assert trace(seed) == trace(seed)


def with_other_sums(original):
    def take(self, *kinds):
        arrays = original(self, *kinds)
        return [each * 2 if kinds and each.dtype.kind == "f" else each for each in arrays]

    return take


def deaf_to_tuning(original):
    def request(self, entry):
        if not self.relay.is_primary and entry.fields["op"] == "tune":
            entry.fields["fields"]["values"]["lr"] = 1.0
        original(self, entry)

    return request


def without_the_first(original):
    return lambda self, received: original(self, received)[1:]


def at_once(_):
    return property(lambda self: self._machine.position)


def constant(value):
    return lambda _: lambda *_: value


@pytest.mark.parametrize(
    ("owner", "method", "spoil", "symptom"),
    [
        (LogRelay, "take", with_other_sums, "differ|moved by|other weights"),
        (Machine, "_request", deaf_to_tuning, "differ|moved by|other weights"),
        (Followers, "safe_position", at_once, "an answer before the backup"),
        (Council, "may_name", constant(False), "before the backup|two servers|do not come back"),
        (Council, "wants_swap", constant(False), "balance do not come back"),
        (Primary, "_await_refills", constant(None), "is not of|moved by|differs|nobody sent|sum"),
        (Journal, "refill", without_the_first, "did not come again"),
        (CopyMemory, "refund", constant(None), "memory"),
    ],
)
def test_the_simulation_notices_broken_logic(monkeypatch, owner, method, spoil, symptom):
    monkeypatch.setattr(owner, method, spoil(getattr(owner, method)))
    with pytest.raises(Exception, match=symptom):
        [simulate(seed, kind=ReplicatedWorld) for seed in range(0, 1000, len(MODES))]
