"""What only the shard with the lowest server id does for a job.

Whatever the shards must agree on about a round or its members is decided here, once, and carried
to the others by the trainers: any one survivor is enough.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from aiops.errors import Timeout
from aiops.protocol import Verdict
from aiops.protocol.routes import RESTART_SHIFT
from aiops.server.job.clocks import Clocks, ClocksState
from aiops.server.job.collectives import Meetings
from aiops.server.job.commits import Commit
from aiops.server.job.directory import Directory
from aiops.server.job.link import Reply, name_ranks
from aiops.server.job.members import Member, Roster
from aiops.server.job.tuning import Proposals
from aiops.server.store.store import Store


class ArbiterState(NamedTuple):
    """An `Arbiter` as plain values, less the directory, which is in the job's snapshot."""

    step: int
    generation_began_at: int
    members_admitted: int
    last_verdict: dict[str, Any] | None
    votes: dict[int, bool]  # By member: whether it asks to skip the round.
    tickets: int
    clocks: ClocksState
    authors: dict[int, int]  # By parameter id: the member that is drafting it.
    joined: dict[int, bool] | None = None  # See `Standby.export()`.
    unloaded: list[int] | None = None
    crashes: list[str] | None = None
    generation_after_crash: int = 0


class Arbiter:
    """Numbers members and rounds, collects the commits as votes, and gives the verdict."""

    def __init__(self, job: str, store: Store, roster: Roster) -> None:
        self.directory = Directory(job, store, self.may_start_parameters)
        self.meetings = Meetings(roster)
        self.clocks = Clocks(roster)
        self.step = 0  # The first round that is still undecided.
        self.last_verdict: Verdict | None = None
        self.generation_began_at = 0
        self.anyone_drafts = False
        self.crashes: set[str] = set()  # The starts of shards after a crash that it has heard of.
        self.generation_after_crash = 0
        self._shards = store.shards
        self._roster = roster
        self._members_admitted = 0
        self._votes: dict[Member, tuple[Reply, bool]] = {}
        self._early_voters: set[Member] = set()  # They go on at the verdict, with one shard too.

    @property
    def has_trained(self) -> bool:
        """Whether this generation has taken a step."""
        return self.step > self.generation_began_at or self.clocks.have_advanced

    def may_start_parameters(self, member: Member) -> bool:
        """Says whether a new parameter takes this member's value: rank 0's at first, and the
        leader's once training has begun. In Async, whoever comes first starts it."""
        return self.anyone_drafts or member.rank == (self._roster.leader if self.has_trained else 0)

    def next_member_id(self) -> int:
        self._members_admitted += 1
        return self._members_admitted

    def start_anew(self, clock: int, restarts: int) -> None:
        """Goes on after a crash, with numbers above all that the other shards have seen."""
        self.step = self._members_admitted = self._roster.generation = restarts << RESTART_SHIFT
        self.clocks.latest = clock

    def vote(self, member: Member, commit: Commit, skip: bool) -> None:
        member.clock = commit.clock
        self._votes[member] = commit.reply, skip
        if commit.early:
            self._early_voters.add(member)
        member.voted = True
        self.meetings.reconsider()

    def try_to_decide(self, proposals: Proposals) -> Verdict | None:
        """Returns the round's verdict once all have voted, and tells it to the voters."""
        if not self._votes or len(self._votes) < len(self._roster) or not self._roster.complete:
            return None
        members, skip, latest, max_norm = [], False, 0, None
        for member in self._roster:
            members.append(member.id)
            member.voted = member.newcomer = False
            skip |= self._votes[member][1]
            latest = member.clock if member.clock > latest else latest
            if member.max_norm is not None:
                max_norm = min(member.max_norm, max_norm or member.max_norm)
        self.last_verdict = verdict = Verdict(
            self.step, members, skip, proposals.grouped(), max_norm
        )
        self.step += 1
        self.clocks.latest = latest
        for member, (reply, _) in self._votes.items():
            if self._shards > 1 or member in self._early_voters:
                reply.tell("verdict", verdict.to_fields())
        self._votes.clear()
        self._early_voters.clear()
        return verdict

    def forget(self, member: Member) -> None:
        self._votes.pop(member, None)
        self.directory.forget(member)
        self.meetings.forget(member)
        self.clocks.forget(member)

    def postpone(self, now: float) -> None:
        """Gives all that wait a whole timeout from now."""
        replies = [(member, reply) for member, (reply, _) in self._votes.items()]
        replies += self.meetings.replies() + self.directory.replies() + self.clocks.replies()
        replies += self.meetings.standby.replies()
        for member, reply in replies:
            reply.deadline = now + member.timeout

    def expire(self, now: float) -> list[tuple[Member, Timeout | None]]:
        """Returns who must go: with an error if it waited in vain, and with None if it kept the
        others waiting."""
        self.directory.expire(now)
        self.meetings.expire(now)
        waiters = [member for member, (reply, _) in self._votes.items() if now > reply.deadline]
        late = [member for member in self._roster if member not in self._votes]
        if not waiters:
            waiters, late = self.clocks.overdue(now)
        if not waiters:
            waiters, late = self.clocks.waiting_for_min_trainers(now), []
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
            missing = name_ranks(roster.absent_ranks()) or "another trainer"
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

    def export(self) -> ArbiterState:
        return ArbiterState(
            self.step,
            self.generation_began_at,
            self._members_admitted,
            self.last_verdict.to_fields() if self.last_verdict else None,
            {member.id: skip for member, (_, skip) in self._votes.items()},
            self.meetings.tickets,
            self.clocks.export(),
            {id: author.id for id, author in self.directory.drafts.items() if author is not None},
            self.meetings.standby.export() or None,
            sorted(self.directory.unloaded) or None,
            sorted(self.crashes) or None,
            self.generation_after_crash,
        )

    def restore(
        self, state: ArbiterState, members: Mapping[int, Member], commits: Mapping[Member, Reply]
    ) -> None:
        """Continues after a stop. `commits` has the reply that each voter is owed."""
        self.step, self.generation_began_at = state.step, state.generation_began_at
        self._members_admitted, self.meetings.tickets = state.members_admitted, state.tickets
        self.last_verdict = Verdict.from_fields(state.last_verdict) if state.last_verdict else None
        self._votes = {
            members[id]: (commits[members[id]], skip) for id, skip in state.votes.items()
        }
        self.clocks.restore(state.clocks)
        self.meetings.standby.restore({members[id]: on for id, on in (state.joined or {}).items()})
        self.directory.unloaded, self.crashes = {*(state.unloaded or ())}, {*(state.crashes or ())}
        self.generation_after_crash = state.generation_after_crash
        self.directory.drafts |= {id: members[author] for id, author in state.authors.items()}
