"""One job on one shard: its members, its current round and what waits for that."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from aiops.errors import Dropped, Error, StepsLost, Timeout
from aiops.optim import Optimizer, optimizers
from aiops.protocol import UNSOLICITED, Verdict, modes
from aiops.protocol.modes import Async, Mode, Sync
from aiops.server.job.arbiter import RESTART_SHIFT, Arbiter
from aiops.server.job.collectives import Reductions
from aiops.server.job.immediate import ImmediateUpdates
from aiops.server.job.link import Link, Reply
from aiops.server.job.members import Member
from aiops.server.job.pauses import Pauses
from aiops.server.job.rounds import Commit, Round
from aiops.server.store.memory import Memory
from aiops.server.store.store import Store
from wire import Message, WireError

log = logging.getLogger("aiops.server")

_DEFERRED_BYTES = 1024
TURN_BYTES = 2 << 20  # Work between two looks at the sockets.


class Job(Store):
    def __init__(self, name: str, uid: str, servers: list[str], shard: int, memory: Memory) -> None:
        super().__init__(servers, shard, memory)
        self.name = name
        self.uid = uid  # Tells it from a deleted job of the same name.
        self.clock = 0  # The steps that its foremost trainer has had applied here.
        self.arbiter = Arbiter(name, len(servers), self.roster) if shard == 0 else None
        self.reductions = Reductions(self.roster)
        self.round = Round(self, 0)
        self.arrivals = ImmediateUpdates(self)
        self.holds = Pauses(self)
        self.loading = False
        self.changes = 0  # It rises with everything that a snapshot should hold.
        self.crash: dict[str, Any] | None = None  # What one has cost, until a trainer accepts it.
        self.on_boundary: Callable[[Job], None] | None = None
        self.has_rounds = True
        self._was_held = False
        self._deferred: dict[Member, list[tuple[Callable[[], None], int]]] = {}
        self._joining: dict[Member, tuple[Reply, dict[str, Any]]] = {}

    def begin_generation(self, generation: int, world_size: int, fewest: int, mode: Mode) -> None:
        """The mode may change here, so nothing of the last generation may be left to do."""
        crash = StepsLost(
            f"another server of job {self.name!r} crashed, and a trainer has gone on from its "
            "snapshot; connect again"
        )
        crashed = generation >> RESTART_SHIFT > self.roster.generation >> RESTART_SHIFT
        for member in self.roster:
            if crashed:
                self._dismiss(member, crash)
            else:
                self._leave_behind(member)
        while self.work():
            pass
        self.mode, self.has_rounds = mode, modes.has_rounds(mode)
        self.round = Round(self, self.round.step)
        self.roster.begin_generation(generation, world_size)
        self.roster.min_trainers = fewest
        if (arbiter := self.arbiter) is not None:
            arbiter.generation_began_at = arbiter.step
            arbiter.directory.anyone_drafts = isinstance(mode, Async)
            arbiter.clocks.begin_generation()

    def add(self, member: Member, caller: Reply, answer: dict[str, Any], now: float) -> None:
        """Answers once the rounds before the member's first are over, so what it pulls is whole."""
        if (old := self.roster.of_rank(member.rank)) is None:
            self.roster.add(member)
        else:
            self._replace(old, member)
        member.newcomer &= self.has_rounds
        self.holds.note_joiner()
        log.info("job %r: rank %d joined at step %d", self.name, member.rank, member.clock)
        if self.crash is not None:
            self.crash, self.changes = None, self.changes + 1
        self._joining[member] = caller, answer
        self._answer_joiners()
        self.reconsider(now)

    def is_joining(self, member: Member) -> bool:
        return member in self._joining

    def remove(self, member: Member, now: float, why: str, level: int = logging.WARNING) -> None:
        if member.present:
            self.roster.remove(member)
            self._forget(member, why, level)
            self.reconsider(now)

    def delete_draft(self, param: int) -> None:
        if self.round.involves(param):
            raise WireError(f"parameter {param} is being trained, so it is no draft")
        super().delete_draft(param)

    def lift(self, link: Link, now: float) -> bool:
        """Says whether the link had a hold, and it has held."""
        if (hold := self.holds.lift(link)) is not None:
            self.reconsider(now)
        return hold is not None and not hold.broken

    def at_boundary(self, action: Callable[[Job], None]) -> None:
        """Now, or as soon as the weights are all of one step."""
        self.on_boundary = action if self.round.begun and self.roster else None
        if self.on_boundary is None:
            action(self)

    def recover(self, reached: int, changed: bool, epoch: int) -> None:
        """From a snapshot that a crash has left. The job had `reached` that step."""
        for parameter in [each for each in self.parameters.values() if each.unfilled]:
            self.delete_draft(parameter.id)
        earlier = self.crash or {"restored": self.clock, "reached": 0, "changed": False}
        self.crash = self.last_crash = {
            "restored": earlier["restored"],
            "reached": (reached := max(reached, self.clock, earlier["reached"])),
            "changed": changed or earlier["changed"],
        }
        self.clock = reached
        if self.arbiter is not None:
            self.arbiter.start_anew(reached, epoch)
            self.round = Round(self, self.arbiter.step)

    def skip_to(self, round: int, clock: int) -> None:
        """This shard, or the arbiter, has crashed, and the rounds between never took place here."""
        self.round, self.clock = Round(self, round), clock

    def begin_load(self) -> None:
        self.loading = True

    def end_load(self, clock: int) -> None:
        """Every trainer now pulls what it has registered."""
        self.loading, self.clock = False, clock
        for member in self.roster:
            member.clock = clock
            member.stale.clear()
            member.stale_rows.clear()
        if self.arbiter is not None:
            self.arbiter.clocks.latest = clock
            self.arbiter.clocks.begin_generation()

    def after_round(self, step: int, member: Member, work: Callable[[], None], nbytes: int) -> None:
        """`work` holds `nbytes` until that round has ended here."""
        if step != self.round.step or not self.has_rounds:
            work()
            return
        self.memory.require(nbytes := nbytes + _DEFERRED_BYTES, "a prefetch")
        self.memory.used_bytes += nbytes
        self._deferred.setdefault(member, []).append((work, nbytes))

    def propose(self, member: Member, params: list[int], values: dict[str, Any]) -> None:
        if self.round.verdict is not None:  # Another trainer has brought the outcome already.
            return
        checked: dict[Optimizer, dict[str, Any]] = {}
        for param in params:
            if (optimizer := self._first_optimizer(param)) is None:
                continue
            if optimizer not in checked:
                settings = optimizers.settings(optimizers.tuned(optimizer, values))
                checked[optimizer] = {key: settings[key] for key in values}
            self.proposals.add(member, param, checked[optimizer])
        if not self.has_rounds:
            self._retune(self.proposals.grouped())

    def commit(self, member: Member, commit: Commit, skip: bool, now: float) -> None:
        self.round.commit(member, commit)
        member.clock = commit.clock
        if self.arbiter is not None:
            self.arbiter.vote(member, commit.caller, skip, commit.clock)
            self._decide(self.arbiter, now)

    def accept(self, verdict: Verdict, now: float) -> None:
        """Every trainer brings the same verdict, and the first to arrive counts."""
        if verdict.step != self.round.step or self.round.verdict is not None:
            return
        self._retune(verdict.tuning)
        self.roster.formed = True
        named = set(verdict.members)
        for member in self.roster:
            if member.first_step <= verdict.step and member.id not in named:
                self._leave_behind(member)
        self.round.decide(verdict, now)

    def work(self) -> bool:
        """Applies some of what is ready, and says whether there is more."""
        done_bytes = 0
        while self.round.has_work and done_bytes < TURN_BYTES:
            done_bytes += self.round.work()
        if self.round.try_to_finish():
            self.clock = max(self.clock + isinstance(self.mode, Sync), self.round.clock)
            self.round = Round(self, self.round.step + 1)
            self.changes += 1
            if self.on_boundary is not None:
                self.at_boundary(self.on_boundary)
            if self._joining:
                self._answer_joiners()
            if self.holds.by_link:
                self.holds.reconsider()
            while self._deferred:
                for work in self._take_deferred(next(iter(self._deferred))):
                    work()
        return self.round.has_work

    def expire(self, now: float) -> None:
        if self.holds.expire(now):
            self.reconsider(now)
        released, self._was_held = self._was_held and not self.holds, bool(self.holds)
        if self.holds and self.arbiter is not None:
            self.arbiter.postpone(now)
        leavers = self.arbiter.expire(now) if self.arbiter is not None else []
        leavers += [(late, None) for late in self.round.overdue(now)]
        leavers += [(late, None) for late in self.reductions.overdue(now)]
        for member, (caller, _) in self._joining.items():
            if now > caller.deadline:
                waited = f"waited {member.timeout:g} s for step {self.clock + 1} to end"
                leavers.append((member, Timeout(f"joining job {self.name!r} {waited}")))
        for member, error in leavers:
            if member.present:
                self._dismiss(member, error or self._too_slow(member))
        if leavers:
            self.reconsider(now)
        # Trainers that wait for a good reason must not take this server for dead.
        anew = released or bool(leavers)  # Their time has begun again.
        for member in self.roster if self.holds or anew else self.round.waiters:
            if anew or now > member.reassured_at + member.timeout / 4:
                member.reassured_at = now
                member.link.send(Message("waiting", UNSOLICITED, {}), urgent=True)

    def delete(self, error: Error, but: Link | None = None) -> None:
        for member in self.roster:
            self.roster.remove(member)
            self._release(member)
        for link in self.links - {but}:
            link.dismiss(error)
        self._free()
        self.round = Round(self, self.round.step)  # The old one refers to the weights.

    def _replace(self, old: Member, new: Member) -> None:
        # The new one is in before anything is reconsidered, so no round slips past the rank.
        self.roster.remove(old)
        self.roster.add(new)
        error = Dropped(f"another trainer joined job {self.name!r} as rank {old.rank}")
        old.link.dismiss(error)
        self._forget(old, "was replaced by a new session", logging.WARNING)

    def _dismiss(self, member: Member, error: Error) -> None:
        self.roster.remove(member)
        member.link.dismiss(error)
        self._forget(member, f"was dropped: {error}", logging.WARNING)

    def _leave_behind(self, member: Member) -> None:
        """The arbiter has seen it go, and has logged why. Its `leave` may be on the way here."""
        self.roster.remove(member)
        member.link.dismiss(self._too_slow(member))
        self._forget(member, "is gone, as the first server has found", logging.INFO)

    def _too_slow(self, member: Member) -> Dropped:
        return Dropped(
            f"rank {member.rank} kept the other trainers of job {self.name!r} waiting beyond "
            f"their timeout at step {self.clock}; connect again, and raise their timeout"
        )

    def _forget(self, member: Member, why: str, level: int) -> None:
        log.log(level, "job %r: rank %d %s", self.name, member.rank, why)
        self._joining.pop(member, None)
        self._release(member)
        self.proposals.forget(member)
        if self.arbiter is not None:
            self.arbiter.forget(member)
        self.reductions.forget(member)
        self.round.forget(member)
        self.arrivals.forget(member)

    def _take_deferred(self, member: Member) -> list[Callable[[], None]]:
        deferred = self._deferred.pop(member, [])
        self.memory.used_bytes -= sum(nbytes for _, nbytes in deferred)
        return [work for work, _ in deferred]

    def _release(self, member: Member) -> None:
        self._take_deferred(member)
        member.stale_rows.clear()
        member.replicas = None
        while member.gradients:
            if (held := member.gradients.popitem()[1]) is not None:
                held.release()

    def reconsider(self, now: float) -> None:
        if self.arbiter is not None:
            self.arbiter.meetings.reconsider()
            self.arbiter.clocks.reconsider()
            self._decide(self.arbiter, now)
        self.round.reconsider()
        self.holds.reconsider()

    def _decide(self, arbiter: Arbiter, now: float) -> None:
        if self.holds and self.holds.block(arbiter.step):
            return
        if (verdict := arbiter.try_to_decide(self.proposals)) is not None:
            self.accept(verdict, now)

    def _answer_joiners(self) -> None:
        for member in [member for member in self._joining if member.first_step <= self.round.step]:
            caller, answer = self._joining.pop(member)
            caller.reply(answer)

    def _first_optimizer(self, param: int) -> Optimizer | None:
        if param in self.tables:
            return self.tables[param].spec.optimizer
        if self.arbiter is not None:
            placement = self.arbiter.directory.by_id(param)
        else:
            placement = self.parameters[param].placement if param in self.parameters else None
        return placement.spec.optimizer if placement else None
