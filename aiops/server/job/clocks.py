"""The arbiter's count of each trainer's steps, which bounds staleness."""

from __future__ import annotations

from typing import Any, NamedTuple

from aiops.server.job.link import Reply
from aiops.server.job.members import Member, Roster
from wire import WireError


class ClocksState(NamedTuple):
    """What `Clocks` keeps across a stop."""

    latest: int
    start: int


class Clocks:
    """Answers trainers that report their steps, or that wait for the slowest to catch up."""

    def __init__(self, roster: Roster) -> None:
        self.latest = 0  # The job's step: that of its foremost trainer.
        self._roster = roster
        self._start = self._slowest_before = 0
        self._advancing: dict[Member, tuple[Reply, dict[str, Any]]] = {}
        self._waiting: dict[Member, tuple[int, Reply]] = {}

    @property
    def have_advanced(self) -> bool:
        """Whether any trainer of this generation has taken a step."""
        return self.latest > self._start

    def begin_generation(self) -> None:
        self._start = self.latest

    def start_for(self, rank: int) -> int:
        """Returns a joiner's first step. Trainers that start together get the same one."""
        return self._start if self._roster.awaits(rank) else self.latest

    def advance(self, member: Member, clock: int, reply: Reply, faults: dict[str, Any]) -> None:
        """Notes a trainer's steps, and answers once the job has `min_trainers`. Trainers end at
        different times without rounds, so those that have finished still count."""
        if member in self._advancing:
            raise WireError("a trainer advances once at a time")
        member.clock = max(member.clock, clock)
        self.latest = max(self.latest, clock)
        self._advancing[member] = reply, faults
        self.reconsider()

    def waiting_for_min_trainers(self, now: float) -> list[Member]:
        """Returns the trainers that have waited too long for `min_trainers`."""
        return [member for member, (reply, _) in self._advancing.items() if now > reply.deadline]

    def wait(self, member: Member, clock: int, reply: Reply) -> None:
        """Answers once every trainer has come as far as `clock`."""
        if member in self._waiting or clock > member.clock:
            raise WireError("a trainer waits once at a time, and not for steps beyond its own")
        self._waiting[member] = clock, reply
        self.reconsider()

    def standing(self) -> dict[str, Any]:
        roster = self._roster
        return {
            "slowest": self._slowest(),
            "trainers": len(roster) + len(roster.ranks_never_seen()),
            "leader": roster.leader,
            "lowest_rank": min(member.rank for member in roster),
        }

    def replies(self) -> list[tuple[Member, Reply]]:
        waiting = [(member, reply) for member, (_, reply) in self._waiting.items()]
        return waiting + [(member, reply) for member, (reply, _) in self._advancing.items()]

    def forget(self, member: Member) -> None:
        self._waiting.pop(member, None)
        self._advancing.pop(member, None)

    def reconsider(self) -> None:
        roster = self._roster
        while self._advancing and len(roster) + len(roster.finished) >= roster.min_trainers:
            reply, faults = self._advancing.popitem()[1]
            reply.send(faults | self.standing(), urgent=True)
        if self._waiting:
            slowest = self._slowest()
            for member in [each for each, (clock, _) in self._waiting.items() if clock <= slowest]:
                self._waiting.pop(member)[1].send(self.standing())

    def overdue(self, now: float) -> tuple[list[Member], list[Member]]:
        """Returns who has waited too long, and for whom. The wait begins anew whenever the slowest
        trainer makes a step."""
        if self._waiting and (slowest := self._slowest()) != self._slowest_before:
            self._slowest_before = slowest
            for member, (_, reply) in self._waiting.items():
                reply.deadline = now + member.timeout
                reply.tell("waiting", {})  # Or it would take this server for dead.
        waiters = {m: clock for m, (clock, reply) in self._waiting.items() if now > reply.deadline}
        wanted = max(waiters.values(), default=0)
        return list(waiters), [
            each for each in self._roster if each.clock < wanted and each not in self._waiting
        ]

    def export(self) -> ClocksState:
        return ClocksState(self.latest, self._start)

    def restore(self, state: ClocksState) -> None:
        self.latest, self._start = state

    def _slowest(self) -> int:
        return min(member.clock for member in self._roster) if self._roster.formed else self._start
