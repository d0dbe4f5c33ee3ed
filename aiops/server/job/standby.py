"""Trainers that stay in the job while the others go on without them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from aiops.errors import Timeout
from aiops.protocol.collectives import GATHERED, STEP_IS_DUE, STILL_BUSY
from aiops.server.job.link import Reply, name_ranks
from aiops.server.job.members import Member, Roster
from wire import WireError


@dataclass
class _Wait:
    label: str
    needs_min_trainers: bool
    is_joining: bool
    reply: Reply
    missed: bool  # A meeting has taken place without it.


class Standby:
    """No meeting waits for a trainer that stands by. A step does, so that trainer is called back
    for each. The wait ends once all trainers stand by."""

    def __init__(self, roster: Roster) -> None:
        self.has_rounds = True
        self._roster = roster
        self._waits: dict[Member, _Wait] = {}
        self._joining: set[Member] = set()  # From being gathered until their next meeting.
        self._joined: set[Member] = set()  # From being gathered on.

    def __contains__(self, member: Member) -> bool:
        return member in self._waits

    def add(
        self,
        member: Member,
        label: str,
        needs_min_trainers: bool,
        is_joining: bool,
        reply: Reply,
        missed: bool,
    ) -> None:
        if member in self._waits:
            raise WireError("a trainer stands by once at a time")
        self._waits[member] = _Wait(label, needs_min_trainers, is_joining, reply, missed)

    def export(self) -> dict[int, bool]:
        """Returns the ids of those who have joined, each with whether it has yet to meet."""
        return {each.id: each in self._joining for each in self._roster if each in self._joined}

    def restore(self, joined: Mapping[Member, bool]) -> None:
        self._joined, self._joining = {*joined}, {each for each in joined if joined[each]}

    def forget(self, member: Member) -> None:
        self._waits.pop(member, None)
        self._joining.discard(member)
        self._joined.discard(member)

    def describe(self, member: Member) -> dict[str, bool]:
        """Returns what a resize takes along of a member. If it stands by, it will ask again."""
        missed = member in self._waits and self._waits[member].missed
        return {
            "missed": missed,
            "joining": member in self._joining,
            "joined": member in self._joined,
        }

    def take_over(self, member: Member, described: Mapping[str, object]) -> None:
        for key, members in (("joining", self._joining), ("joined", self._joined)):
            if described.get(key) is True:
                members.add(member)

    def leaves_the_work_to(self, newcomers: list[Member]) -> bool:
        """Says whether these have joined in a gathering, and only they are left to go on."""
        established = (member for member in self._roster if not member.newcomer)
        return self._joined.issuperset(newcomers) and all(each in self for each in established)

    def stays_newcomer(self, member: Member) -> bool:
        """Is asked at each of its meetings. The first after a gathering is no sign that a joiner
        has found its place in the others' loop."""
        is_joining = member in self._joining
        self._joining.discard(member)
        return is_joining

    def pass_over(self) -> list[str]:
        """Notes that a meeting takes place, and returns the labels of those who miss it."""
        for wait in self._waits.values():
            wait.missed = True
        return [wait.label for wait in self._waits.values()]

    def lacking(self) -> int:
        """Returns how many trainers have failed that `min_trainers` cannot do without."""
        roster = self._roster
        return max(0, roster.min_trainers - len(roster) - len(roster.finished))

    def reconsider(self) -> None:
        if not self._waits or not self._roster.formed:
            return
        if busy := [member for member in self._roster if member not in self._waits]:
            for member in list(self._waits):
                if all(self._is_a_step_ahead(each, member) for each in busy):
                    self._answer(member, STEP_IS_DUE)
        elif not (self.lacking() and any(each.needs_min_trainers for each in self._waits.values())):
            for member in list(self._waits):
                self._answer(member, GATHERED)

    def replies(self) -> list[tuple[Member, Reply]]:
        return [(member, wait.reply) for member, wait in self._waits.items()]

    def expire(self, now: float) -> None:
        """Only a wait in which the others have done nothing times out."""
        late = [member for member, wait in self._waits.items() if now > wait.reply.deadline]
        if not late:
            return
        roster = self._roster
        busy = [member.rank for member in roster if member not in self._waits]
        if missing := name_ranks(busy + roster.ranks_never_seen()):
            fault = f"{missing}, without any collective or step"
        else:
            fault = f"{name_ranks(roster.absent_ranks())}, as min_trainers is {roster.min_trainers}"
        for member in late:
            if self._waits[member].missed:
                self._answer(member, STILL_BUSY)
            else:
                error = Timeout(f"this trainer waited {member.timeout:g} s for {fault}")
                self._waits.pop(member).reply.fail(error)

    def _is_a_step_ahead(self, other: Member, member: Member) -> bool:
        return other.voted if self.has_rounds else other.clock > member.clock

    def _answer(self, member: Member, reason: str) -> None:
        wait = self._waits.pop(member)
        if wait.is_joining and reason == GATHERED:
            self._joining.add(member)
            self._joined.add(member)
        wait.reply.send({"reason": reason, "missed": wait.missed, "newcomer": member.newcomer})
