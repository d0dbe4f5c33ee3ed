"""The arbiter's count of each trainer's steps, which bounds staleness."""

from __future__ import annotations

from typing import Any

from aiops.server.job.link import Reply
from aiops.server.job.members import Member, Roster
from wire import WireError


class Clocks:
    def __init__(self, roster: Roster) -> None:
        self.latest = 0  # The job's step: that of its foremost trainer.
        self._roster = roster
        self._start = self._slowest_before = 0
        self._advancing: dict[Member, tuple[Reply, dict[str, Any]]] = {}
        self._waiting: dict[Member, tuple[int, Reply]] = {}

    def begin_generation(self) -> None:
        self._start = self.latest

    def start_for(self, rank: int) -> int:
        """Trainers that start together count from the same step, whoever is first."""
        return self._start if self._roster.awaits(rank) else self.latest

    def advance(self, member: Member, clock: int, caller: Reply, faults: dict[str, Any]) -> None:
        """Answers once the job has `min_trainers`. Trainers end at different times here, so those
        that have finished still count."""
        if member in self._advancing:
            raise WireError("a trainer advances once at a time")
        member.clock = max(member.clock, clock)
        self.latest = max(self.latest, clock)
        self._advancing[member] = caller, faults
        self.reconsider()

    def waiting_for_company(self, now: float) -> list[Member]:
        """Those that have done so for too long."""
        return [member for member, (caller, _) in self._advancing.items() if now > caller.deadline]

    def wait(self, member: Member, clock: int, caller: Reply) -> None:
        """Answers once every trainer has come as far as `clock`."""
        if member in self._waiting or clock > member.clock:
            raise WireError("a trainer waits once at a time, and not for steps beyond its own")
        self._waiting[member] = clock, caller
        self.reconsider()

    def standing(self) -> dict[str, Any]:
        roster = self._roster
        return {
            "slowest": self._slowest(),
            "trainers": len(roster) + len(roster.ranks_never_seen()),
            "lowest_rank": min(member.rank for member in roster),
        }

    def callers(self) -> list[tuple[Member, Reply]]:
        waiting = [(member, caller) for member, (_, caller) in self._waiting.items()]
        return waiting + [(member, caller) for member, (caller, _) in self._advancing.items()]

    def forget(self, member: Member) -> None:
        self._waiting.pop(member, None)
        self._advancing.pop(member, None)

    def reconsider(self) -> None:
        roster = self._roster
        while self._advancing and len(roster) + len(roster.finished) >= roster.min_trainers:
            caller, faults = self._advancing.popitem()[1]
            caller.reply(faults | self.standing(), urgent=True)
        if self._waiting:
            slowest = self._slowest()
            for member in [each for each, (clock, _) in self._waiting.items() if clock <= slowest]:
                self._waiting.pop(member)[1].reply(self.standing())

    def overdue(self, now: float) -> tuple[list[Member], list[Member]]:
        """Who has waited too long, and for whom. One that was held up itself gets time anew."""
        if self._waiting and (slowest := self._slowest()) != self._slowest_before:
            self._slowest_before = slowest
            for member, (_, caller) in self._waiting.items():
                caller.deadline = now + member.timeout
                caller.tell("waiting", {})  # Or it would take this server for dead.
        waiters = {
            m: clock for m, (clock, caller) in self._waiting.items() if now > caller.deadline
        }
        wanted = max(waiters.values(), default=0)
        return list(waiters), [
            each for each in self._roster if each.clock < wanted and each not in self._waiting
        ]

    def _slowest(self) -> int:
        return min(member.clock for member in self._roster) if self._roster.formed else self._start
