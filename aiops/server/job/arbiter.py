"""What only the shard with the lowest server id does for a job.

Shards never talk to each other. Whatever they must agree on is decided here, once, and carried
to the others by the trainers: any one survivor is enough.
"""

from __future__ import annotations

from aiops.errors import Timeout
from aiops.protocol import Verdict
from aiops.server.job.clocks import Clocks
from aiops.server.job.collectives import Meetings
from aiops.server.job.directory import Directory
from aiops.server.job.link import Reply, name_ranks
from aiops.server.job.members import Member, Roster
from aiops.server.job.tuning import Proposals

RESTART_SHIFT = 40  # Above them, an arbiter's numbers count its crashes.


class Arbiter:
    def __init__(self, job: str, shards: int, roster: Roster) -> None:
        self.directory = Directory(job, shards)
        self.meetings = Meetings(roster)
        self.clocks = Clocks(roster)
        self.step = 0  # The first round that is still undecided.
        self.last_verdict: Verdict | None = None
        self.generation_began_at = 0
        self._shards = shards
        self._roster = roster
        self._members_admitted = 0
        self._votes: dict[Member, tuple[Reply, bool]] = {}

    def next_member_id(self) -> int:
        self._members_admitted += 1
        return self._members_admitted

    def start_anew(self, clock: int, epoch: int) -> None:
        """After a crash: its numbers must be above all that the other shards have seen."""
        self.step = self._members_admitted = self._roster.generation = epoch << RESTART_SHIFT
        self.clocks.latest = clock

    def vote(self, member: Member, caller: Reply, skip: bool, clock: int) -> None:
        member.clock = clock
        self._votes[member] = caller, skip
        member.voted = True
        self.meetings.reconsider()

    def try_to_decide(self, proposals: Proposals) -> Verdict | None:
        if not self._votes or len(self._votes) < len(self._roster) or not self._roster.complete:
            return None
        members, skip, latest = [], False, 0
        for member in self._roster:
            members.append(member.id)
            member.voted = member.newcomer = False
            skip |= self._votes[member][1]
            latest = member.clock if member.clock > latest else latest
        self.last_verdict = verdict = Verdict(self.step, members, skip, proposals.grouped())
        self.step += 1
        self.clocks.latest = latest
        if self._shards > 1:
            for caller, _ in self._votes.values():
                caller.tell("verdict", verdict.to_fields())
        self._votes.clear()
        return verdict

    def forget(self, member: Member) -> None:
        self._votes.pop(member, None)
        self.directory.forget(member)
        self.meetings.forget(member)
        self.clocks.forget(member)

    def postpone(self, now: float) -> None:
        """Gives all that wait a whole timeout from now."""
        callers = [(member, caller) for member, (caller, _) in self._votes.items()]
        callers += self.meetings.callers() + self.directory.callers() + self.clocks.callers()
        for member, caller in callers:
            caller.deadline = now + member.timeout

    def expire(self, now: float) -> list[tuple[Member, Timeout | None]]:
        """Who must go: with an error if it waited in vain, without if it kept others waiting."""
        self.directory.expire(now)
        self.meetings.expire(now)
        waiters = [member for member, (caller, _) in self._votes.items() if now > caller.deadline]
        late = [member for member in self._roster if member not in self._votes]
        if not waiters:
            waiters, late = self.clocks.overdue(now)
        if not waiters:
            waiters, late = self.clocks.waiting_for_company(now), []
        if not waiters:
            return []
        roster, event = self._roster, "join"
        if not roster.formed:
            missing = name_ranks(roster.ranks_never_seen())
            hint = f"start all {roster.world_size} trainers, or lower world_size"
        elif late and all(member.leaving for member in waiters):
            missing, event = name_ranks(member.rank for member in late), "reach an exchange"
            hint = "the steps since the last one are lost; raise the timeout"
        elif late:
            self.postpone(now)  # They may yet have to wait for a replacement.
            return [(member, None) for member in late]
        else:
            gone = [rank for rank in range(roster.world_size) if roster.of_rank(rank) is None]
            missing = name_ranks(gone) or "another trainer"
            hint = f"{len(roster)} are left, and min_trainers is {roster.min_trainers}"
        return [
            (
                member,
                Timeout(
                    f"this trainer waited {member.timeout:g} s for {missing} to {event}; {hint}"
                ),
            )
            for member in waiters
        ]
