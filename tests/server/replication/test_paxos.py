"""A model check: a search through every state that three real voters can reach, within bounds.

Every note that was ever sent may arrive at any later time, any number of times, or never. A value
names the voters of the next epoch, who are the processes that ran when it was proposed.
"""

import functools
from typing import NamedTuple

import pytest

from aiops.server.replication.paxos import ACCEPT, ACCEPTED, PREPARE, PROMISE, Note, Paxos

PLACES = range(3)


class Bounds(NamedTuple):
    proposers: int
    ballots: int  # Of all proposers and epochs together.
    epochs: int = 1
    restarts: int = 0  # With what is durable.
    amnesias: int = 0  # With nothing, and a new id.


class Value(NamedTuple):
    proposer: str
    ballot: int
    voters: frozenset


class State(NamedTuple):
    processes: tuple  # (epoch, Paxos) by place.
    notes: frozenset  # (epoch, from place, from id, to place, Note)
    proposed: frozenset  # (epoch, Value)
    learned: frozenset  # (epoch, Value)
    left: Bounds


class Search:
    def __init__(self, bounds, paxos=Paxos, new_id=lambda old: old + "'"):
        self.bounds, self.paxos, self.new_id = bounds, paxos, new_id
        self.hear = functools.cache(paxos.hear)
        self.outcomes = set()

    def run(self):
        """Returns the number of states."""
        processes = tuple((0, self.paxos(id, frozenset("abc"))) for id in "abc")
        first = State(processes, frozenset(), frozenset(), frozenset(), self.bounds)
        seen, stack = {first}, [first]
        while stack:
            for state in self.steps(stack.pop()):
                count = len(seen)
                seen.add(state)
                if len(seen) > count:
                    stack.append(state)
        return len(seen)

    def steps(self, state):
        left = state.left
        for epoch, source, id, place, note in state.notes:
            at, before = state.processes[place]
            if at == epoch:
                after, answer = self.hear(before, id, note)
                sent = (epoch, place, before.me, source, answer)
                if after != before or (answer and sent not in state.notes):
                    yield self.after(state, place, epoch, after, [sent] if answer else [])
        for place, (epoch, paxos) in enumerate(state.processes):
            if left.ballots and place < left.proposers and paxos.me in paxos.voters:
                fewer = state._replace(left=left._replace(ballots=left.ballots - 1))
                yield self.tell_all(fewer, place, epoch, *paxos.prepare())
            if paxos.is_prepared:
                running = frozenset(each.me for _, each in state.processes)
                value = Value(paxos.me, paxos.promised.round, running)
                after, note = paxos.propose(value)
                more = state.proposed | {(epoch, value)} if paxos.prior is None else state.proposed
                yield self.tell_all(state._replace(proposed=more), place, epoch, after, note)
            for decided, value in state.learned:
                if epoch <= decided < left.epochs - 1:
                    yield self.after(state, place, decided + 1, self.paxos(paxos.me, value.voters))
            durable = self.paxos(paxos.me, paxos.voters, paxos.promised, paxos.vote)
            if left.restarts and durable != paxos:
                fewer = state._replace(left=left._replace(restarts=left.restarts - 1))
                yield self.after(fewer, place, epoch, durable)
            if left.amnesias:
                fewer = state._replace(left=left._replace(amnesias=left.amnesias - 1))
                blank = self.paxos(self.new_id(paxos.me), frozenset("abc"))
                yield self.after(fewer, place, 0, blank)

    def tell_all(self, state, place, epoch, paxos, note):
        notes = [(epoch, place, paxos.me, other, note) for other in PLACES if other != place]
        return self.after(state, place, epoch, paxos, notes)

    def after(self, state, place, epoch, paxos, notes=()):
        processes = (*state.processes[:place], (epoch, paxos), *state.processes[place + 1 :])
        learned = state.learned
        if (value := paxos.chosen) is not None:
            assert (epoch, value) in state.proposed, "validity: nobody proposed what was chosen"
            learned = learned | {(epoch, value)}
            assert len(dict(learned)) == len(learned), "agreement: two values in one epoch"
            self.outcomes.add((epoch, paxos.me, value.proposer, paxos.voters == set("abc")))
        notes = frozenset(
            each for each in (*state.notes, *notes) if not self.is_spent(each, *processes[each[3]])
        )
        return State(processes, notes, state.proposed, learned, state.left)

    def is_spent(self, sent, epoch, paxos):
        """A note that its receiver has outgrown, and ignores, is left out of the state."""
        at, _, sender, _, note = sent
        if at != epoch:
            return at < epoch
        is_old = note.ballot <= paxos.promised or paxos.me not in paxos.voters
        return is_old and self.hear(paxos, sender, note) == (paxos, None)


def slow(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])


@pytest.mark.parametrize(
    "bounds",
    [
        Bounds(proposers=2, ballots=2, epochs=2, restarts=1, amnesias=1),
        Bounds(proposers=2, ballots=3),
        slow(Bounds(proposers=3, ballots=3)),
        slow(Bounds(proposers=2, ballots=3, restarts=1)),
        slow(Bounds(proposers=2, ballots=3, epochs=2, amnesias=1)),
    ],
    ids=str,
)
def test_one_proposed_value_is_chosen_in_each_epoch(bounds):
    search = Search(bounds)
    print(f"{bounds}: {search.run():,} states")
    # Each has had its own value chosen, and has had to carry on the other's.
    assert {(0, *pair, True) for pair in ("aa", "bb", "ab", "ba")} <= search.outcomes
    assert bounds.epochs == 1 or (1, "a", "a", False) in search.outcomes  # With a new voter.


class BreaksPromises(Paxos):
    def _answer(self, note):
        if note.kind == ACCEPT:
            return self._replace(vote=note.vote), Note(ACCEPTED, note.ballot)
        return super()._answer(note)


class HidesItsVote(Paxos):
    def _answer(self, note):
        if note.kind == PREPARE and note.ballot >= self.promised:
            return self._promise(note.ballot), Note(PROMISE, note.ballot)
        return super()._answer(note)


class CountsOldPromises(Paxos):
    def hear(self, sender, note):
        is_promise = note.kind == PROMISE
        return super().hear(sender, note._replace(ballot=self.promised) if is_promise else note)


@pytest.mark.parametrize(
    ("broken", "ballots"), [(BreaksPromises, 2), (HidesItsVote, 2), (CountsOldPromises, 3)]
)
def test_the_search_catches_a_broken_voter(broken, ballots):
    with pytest.raises(AssertionError, match="agreement"):
        Search(Bounds(proposers=2, ballots=ballots), broken).run()


def test_the_search_catches_a_voter_that_forgets_but_keeps_its_id():
    with pytest.raises(AssertionError, match="agreement"):
        Search(Bounds(proposers=2, ballots=2, amnesias=1), new_id=lambda old: old).run()
