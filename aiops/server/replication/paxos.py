"""Single-decree Paxos (Lamport, "Paxos Made Simple"), as one voter plays it.

Each step returns the next state, and what to send. `promised` and `vote` must be durable first,
unless the voter never comes back under the same id. Notes may be lost, repeated and reordered.
"""

from __future__ import annotations

from typing import Any, NamedTuple

PREPARE, PROMISE, ACCEPT, ACCEPTED, REFUSE = KINDS = (
    "prepare",
    "promise",
    "accept",
    "accepted",
    "refuse",
)


class Ballot(NamedTuple):
    round: int
    proposer: str


class Vote(NamedTuple):
    ballot: Ballot
    value: Any


class Note(NamedTuple):
    kind: str
    ballot: Ballot
    vote: Vote | None = None  # In a promise the sender's last, and in an accept the one asked for.


class Paxos(NamedTuple):
    me: str
    voters: frozenset[str]
    promised: Ballot = Ballot(0, "")
    vote: Vote | None = None
    # The rest is about this voter's own ballot, which lasts while it is the one promised.
    promisers: frozenset[str] = frozenset()
    prior: Vote | None = None  # The promisers' latest vote.
    accepters: frozenset[str] = frozenset()

    @property
    def is_prepared(self) -> bool:
        """Whether `propose` may be called."""
        return self._is_majority(self.promisers)

    @property
    def chosen(self) -> Any:
        """The value that a majority has accepted in this voter's ballot, or None."""
        return self.vote.value if self.vote and self._is_majority(self.accepters) else None

    def prepare(self) -> tuple[Paxos, Note]:
        """Begins a ballot, with a note for all. Its own promise keeps it from being used twice."""
        assert self.me in self.voters
        ballot = Ballot(self.promised.round + 1, self.me)
        state = self._promise(ballot)._replace(promisers=frozenset([self.me]), prior=self.vote)
        return state, Note(PREPARE, ballot)

    def propose(self, value: Any) -> tuple[Paxos, Note]:
        """Asks all to accept `value`, or instead one that may have been chosen already."""
        assert self.is_prepared
        vote = Vote(self.promised, self.prior.value if self.prior else value)
        state = self._promise(self.promised)._replace(vote=vote, accepters=frozenset([self.me]))
        return state, Note(ACCEPT, self.promised, vote)

    def hear(self, sender: str, note: Note) -> tuple[Paxos, Note | None]:
        """Returns the answer for the sender, if there is one."""
        if self.me not in self.voters or sender not in self.voters:
            return self, None
        kind, ballot, vote = note
        if kind in (PREPARE, ACCEPT):
            return self._answer(note)
        if kind == REFUSE and ballot > self.promised:
            return self._promise(ballot), None
        if kind == PROMISE and ballot == self.promised and self.promisers:
            is_later = vote and (not self.prior or vote.ballot > self.prior.ballot)
            prior = vote if is_later else self.prior
            return self._replace(promisers=self.promisers | {sender}, prior=prior), None
        if kind == ACCEPTED and ballot == self.promised and self.accepters:
            return self._replace(accepters=self.accepters | {sender}), None
        return self, None

    def _answer(self, note: Note) -> tuple[Paxos, Note]:
        if note.ballot < self.promised:
            return self, Note(REFUSE, self.promised)
        state = self._promise(note.ballot)
        if note.kind == PREPARE:
            return state, Note(PROMISE, note.ballot, self.vote)
        return state._replace(vote=note.vote), Note(ACCEPTED, note.ballot)

    def _promise(self, ballot: Ballot) -> Paxos:
        return type(self)(self.me, self.voters, ballot, self.vote)

    def _is_majority(self, some: frozenset[str]) -> bool:
        return 2 * len(some) > len(self.voters)
