"""One round of Sync or DiLoCo on one shard: takes commits and pushes, applies, and answers."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from aiops.optim import optimizers
from aiops.protocol import UNSOLICITED, Verdict
from aiops.protocol.modes import Mode, Sync
from aiops.server.job.clipping import Clipping
from aiops.server.job.link import Reply
from aiops.server.job.members import Member, Roster
from aiops.server.job.pauses import Pauses
from aiops.server.job.pending import Pending
from aiops.server.job.tuning import Proposals
from aiops.server.job.updates import (
    ROWS,
    BlockUpdate,
    Contribution,
    Update,
    UpdateState,
    new_update,
)
from aiops.server.store.slices import SLICE_BYTES, Work
from aiops.server.store.store import Store, Target
from wire import WireError

_PLAIN = Sync()
_CLOCK, _RANK = attrgetter("clock"), attrgetter("rank")
# The other shards may spend one timeout on a silent trainer before their part of a norm exists.
_NORM_TIMEOUTS = 3


@dataclass(slots=True)
class Commit:
    """A trainer's word that its step is over, and which pushes belong to it."""

    reply: Reply
    scale: float
    sent: dict[int, tuple[int, int]]  # By parameter id: how many dense and sparse pushes.
    clock: int  # The steps that the trainer has taken, with those of this round.
    outstanding: int = 0  # The pushes that are still on their way.


class CommitState(NamedTuple):
    """A `Commit` as plain values."""

    member: int
    request: int
    scale: float
    sent: dict[int, tuple[int, int]]
    clock: int
    outstanding: int


class RoundState(NamedTuple):
    """A `Round` that has no work ready, as plain values."""

    number: int
    verdict: dict[str, Any] | None
    commits: list[CommitState]
    planned: bool
    updates: dict[int, UpdateState]
    units_left: int
    unclipped: list[tuple[int, int]]  # A parameter's or table's id, and a unit.
    squares: list[float]
    norm_asked: bool
    shrink: float | None


class Round:
    """Applies each unit as soon as its gradients are there and the verdict allows it, and sends
    the new values to the members."""

    def __init__(
        self,
        number: int,
        mode: Mode,
        store: Store,
        roster: Roster,
        proposals: Proposals,
        pauses: Pauses,
    ) -> None:
        self.number = number
        self.verdict: Verdict | None = None
        sync = mode if isinstance(mode, Sync) else _PLAIN
        self.eager = sync.eager
        self.commits: dict[Member, Commit] = {}
        self._clipping = None if sync.max_grad_norm is None else Clipping(sync.max_grad_norm)
        self._store, self._roster, self._proposals, self._pauses = store, roster, proposals, pauses
        self._decided_at = 0.0
        self._touched: set[Pending] = set()
        self._planned = False  # It has a verdict, and every commit.
        self._updates: dict[int, Update] = {}
        self._units_left = 0
        self._ready: deque[tuple[Update, int]] = deque()
        self.long_work: Work[None] | None = None  # That of a unit which takes several turns.

    def admit_push(self, member: Member, pending: Pending, index: int) -> None:
        """Refuses a push that contradicts what the trainer has said. `index` may be ROWS."""
        count = pending.row_pushes if index == ROWS else pending.dense_pushes[index]
        if (commit := self.commits.get(member)) is not None:
            dense, sparse = commit.sent.get(pending.target.id, (0, 0))
            if count >= (sparse if index == ROWS else dense):
                raise WireError(f"a push to {pending.target.name!r} that the commit did not name")
        if self.eager and (count or pending.row_pushes or (index == ROWS and pending.arrived)):
            raise WireError(f"a second push to {pending.target.name!r} in an eager round")
        self._touched.add(pending)

    def pushed(self, member: Member, pending: Pending, index: int) -> None:
        """Notes that a push is whole, which may make a unit ready."""
        if (commit := self.commits.get(member)) is not None:
            commit.outstanding -= 1
        if (update := self._updates.get(pending.target.id)) is not None:
            self._queue(update, None if index == ROWS else index)
        elif self.eager:
            self._plan(pending.target, self._trainers())

    def discard(self, member: Member, pending: Pending) -> None:
        if member in self.commits or self.eager:
            raise WireError("a committed gradient cannot be discarded")
        pending.clear()

    def commit(self, member: Member, commit: Commit) -> None:
        if member in self.commits:
            raise WireError(f"a second commit of step {self.number}")
        for param, (dense, sparse) in commit.sent.items():
            pending = member.gradients.get(param)
            if pending is None or not pending.may_amount_to(dense, sparse):
                raise WireError(f"the commit does not match the pushes to parameter {param}")
            commit.outstanding += dense * len(pending.dense_pushes) + sparse - pending.arrived
        if self.eager and not self._names_all_pushes(member, commit):
            raise WireError("an eager push cannot be taken back")
        self.commits[member] = commit
        self.reconsider()

    def decide(self, verdict: Verdict, now: float) -> None:
        self._take_verdict(verdict, now)
        self.reconsider()

    def forget(self, member: Member) -> None:
        self.commits.pop(member, None)
        for update in self._updates.values():
            self._queue(update)
        self.reconsider()

    def reconsider(self) -> None:
        """Plans the updates whose contributors are now known."""
        if self._planned or (self.verdict is None and not self.eager):
            return
        trainers = self._trainers()
        if self.verdict is not None and all(map(self.commits.__contains__, trainers)):
            self._planned = True
            if self.verdict.skip:
                return
            params: dict[int, object] = {}
            for member in trainers:
                params |= self.commits[member].sent
            for param in params:
                self._plan(self._store.target(param), trainers)
        else:
            for parameter in self._pushed_to() if self.eager else ():
                self._plan(parameter, trainers)

    def clip(self, squared_norm: float) -> None:
        """Takes the squared norm over all shards. The first trainer to bring it counts."""
        if (clipping := self._clipping) is not None and clipping.asked and clipping.shrink is None:
            self._ready.extend(ready := clipping.settle(squared_norm))
            self._units_left = len(ready)

    def counts_on(self, member: Member, param: int) -> bool:
        """Says whether it is too late for a member to take back its gradient of a parameter."""
        pending = member.gradients.get(param)
        return member in self.commits or (self.eager and pending in self._touched)

    def involves(self, param: int) -> bool:
        pushed = any(target.id == param for target in self._pushed_to())
        named = any(param in commit.sent for commit in self.commits.values())
        return pushed or named or param in self._updates

    @property
    def begun(self) -> bool:
        """Whether it may have changed weights, which are then of no one step until it ends."""
        return self.verdict is not None or bool(self._updates)

    @property
    def clock(self) -> int:
        return max(map(_CLOCK, self.commits.values())) if self.commits else 0

    @property
    def has_work(self) -> bool:
        return bool(self._ready) or self.long_work is not None

    def work(self) -> int:
        """Does one unit of the ready work, or a slice of a long one, and returns about how many
        bytes it touched."""
        if self.long_work is not None:
            for _ in self.long_work:
                return SLICE_BYTES
            self.long_work = None
            self._units_left -= 1
            return SLICE_BYTES
        update, unit = self._ready.popleft()
        if update.sparse and update.is_long():
            self.long_work = self._working_on(update, unit)
            return 0
        self._units_left -= 1
        if (clipping := self._clipping) is None:
            if update.add_up(unit):
                self._apply(update, unit, 1.0)
        elif clipping.shrink is not None:
            self._apply(update, unit, clipping.shrink)
        elif update.add_up(unit):
            clipping.add(update, unit, update.squared_norm(unit))
        return update.unit_bytes

    def try_to_finish(self) -> bool:
        """Answers the commits if all is applied, and says whether it did."""
        if not self._planned or self._units_left or self.verdict is None:
            return False
        for commit in self.commits.values():
            if commit.outstanding:
                return False
        clipping = self._clipping
        if clipping and clipping.shrink is None and not self.verdict.skip and self.commits:
            self._ask_for_norm(clipping)
            if clipping.shrink is None or self._units_left:
                return False
        self._finish(self.verdict)
        return True

    def overdue(self, now: float) -> list[Member]:
        """Returns the trainers that have kept this decided round waiting for too long."""
        trainers = self._trainers() if self.verdict is not None else []
        if not trainers:
            return []
        timeout = min(member.timeout for member in trainers)
        if self._clipping is not None and self._clipping.asked:
            late = now > self._decided_at + _NORM_TIMEOUTS * timeout
            return trainers if late and self._clipping.shrink is None else []
        return [
            member
            for member in trainers
            if (member not in self.commits or self.commits[member].outstanding)
            and now > max(self._decided_at, member.last_push) + timeout
        ]

    @property
    def waiters(self) -> list[Member]:
        """The trainers that have done their part, and wait for another's gradients."""
        return [] if self.verdict is None else list(self.commits)

    def export(self) -> RoundState:
        ids = {update: id for id, update in self._updates.items()}
        clipping = self._clipping or Clipping(0.0)
        return RoundState(
            self.number,
            self.verdict.to_fields() if self.verdict else None,
            [
                CommitState(member.id, c.reply.request, c.scale, c.sent, c.clock, c.outstanding)
                for member, c in self.commits.items()
            ],
            self._planned,
            {id: update.export() for id, update in self._updates.items()},
            self._units_left,
            [(ids[update], unit) for update, unit in clipping.waiting],
            clipping.squares,
            clipping.asked,
            clipping.shrink,
        )

    def restore(
        self,
        state: RoundState,
        members: Mapping[int, Member],
        reply_to: Callable[[Member, int], Reply],
        now: float,
    ) -> None:
        """Continues a round whose members have their gradients again. `reply_to` takes a request's
        number."""
        self._planned, self._units_left = state.planned, state.units_left
        if state.verdict is not None:
            self._take_verdict(Verdict.from_fields(state.verdict), now)
        for id, request, scale, sent, clock, outstanding in state.commits:
            reply = reply_to(members[id], request)
            self.commits[members[id]] = Commit(reply, scale, sent, clock, outstanding)
        for member in members.values():
            for pending in member.gradients.values():
                if pending is not None and (pending.arrived or not self.eager):
                    self._touched.add(pending)
        for id, saved in state.updates.items():
            self._updates[id] = update = new_update(
                self._store,
                self._store.target(id),
                optimizers.from_fields(saved.optimizer),
                [Contribution.restored(c, members[c.member], id) for c in saved.contributions],
                [members[each] for each in saved.trainers],
                saved.divisor,
            )
            update.restore(saved)
        if (clipping := self._clipping) is not None:
            clipping.waiting = [(self._updates[id], unit) for id, unit in state.unclipped]
            clipping.squares, clipping.asked = state.squares, state.norm_asked
            clipping.shrink = state.shrink

    def _take_verdict(self, verdict: Verdict, now: float) -> None:
        self.verdict, self._decided_at = verdict, now
        if verdict.max_norm is not None and not self.eager:
            standing = self._clipping.max_norm if self._clipping else verdict.max_norm
            self._clipping = Clipping(min(verdict.max_norm, standing))

    def _trainers(self) -> list[Member]:
        return [member for member in self._roster if member.first_step <= self.number]

    def _pushed_to(self) -> list[Target]:
        targets = {pending.target for pending in self._touched if pending.arrived}
        return sorted(targets, key=lambda target: target.id)

    def _may_run_ahead(self) -> bool:
        """Says whether an eager update may come before the verdict."""
        return self._roster.complete and (self.begun or not self._pauses.block(self.number))

    def _names_all_pushes(self, member: Member, commit: Commit) -> bool:
        return all(
            param in commit.sent
            for param, pending in member.gradients.items()
            if pending in self._touched
        )

    def _plan(self, parameter: Target, trainers: list[Member]) -> None:
        if parameter.id in self._updates or not (self.verdict or self._may_run_ahead()):
            return
        contributions = []
        for member in trainers:
            pending, commit = member.gradients.get(parameter.id), self.commits.get(member)
            if commit is not None:
                (dense, sparse), scale = commit.sent.get(parameter.id, (0, 0)), commit.scale
            elif pending is not None and pending.arrived:  # An eager push is its own commit.
                dense, sparse, scale = 1 - pending.row_pushes, pending.row_pushes, 1.0
            else:
                return
            if pending is not None and dense + sparse:
                contributions.append(Contribution(member, pending, dense, sparse, scale))
        optimizer = parameter.rule
        if not contributions or optimizer is None:
            return
        if self.verdict is None and (changes := self._proposals.values(parameter.id)):
            optimizer = optimizers.tuned(optimizer, changes)
        divisor = len(self.verdict.members if self.verdict else trainers)
        update = new_update(self._store, parameter, optimizer, contributions, trainers, divisor)
        self._updates[parameter.id] = update
        self._units_left += update.awaited_units
        self._queue(update)

    def _queue(self, update: Update, index: int | None = None) -> None:
        for unit in update.newly_complete(index):
            self._ready.append((update, unit))

    def _working_on(self, update: Update, unit: int) -> Work[None]:
        shrink = 1.0 if self._clipping is None else self._clipping.shrink
        summed = self._clipping is not None and shrink is not None
        if not (summed or (yield from update.adding_up(unit))):
            return
        if shrink is None:
            assert self._clipping is not None
            self._clipping.add(update, unit, (yield from update.squaring(unit)))
            return
        if unit == ROWS:
            yield from update.applying_rows(shrink)
        if isinstance(update, BlockUpdate):
            self._apply(update, unit, shrink, applied=unit == ROWS)

    def _apply(self, update: Update, unit: int, shrink: float, applied: bool = False) -> None:
        """Applies a unit, unless that has been done, and sends the members the new values."""
        if not isinstance(update, BlockUpdate):  # Nobody has a replica of a table.
            update.apply(unit, shrink)
            return
        parameter, param = update.parameter, update.parameter.id
        if unit == ROWS and not applied:
            update.apply(unit, shrink)
        readers, copies = [], []
        for member in self._roster:
            if param not in member.gradients:
                continue
            if self.eager and member not in update.trainers:
                # It joined in mid-round, so it may be reading its array right now.
                changed = range(len(parameter.blocks)) if unit == ROWS else [unit]
                member.stale.setdefault(param, set()).update(changed)
            elif unit == ROWS:
                rows = parameter.row_messages(UNSOLICITED, update.changed_rows)
                member.link.stream(rows, source=parameter.values)
            else:
                if member.stale:
                    member.stale.get(param, set()).discard(unit)
                copy = member.replicas.block(parameter, unit) if member.replicas else None
                if copy is None:
                    readers.append(member)
                else:
                    copies.append(copy)
        if unit != ROWS:
            update.apply(unit, shrink, copies)
        for member in readers:
            message = parameter.block_message(UNSOLICITED, unit)
            message.lendable = True  # Its next update awaits this trainer, and so its receipt.
            if (pending := member.gradients[param]) is not None and pending.slots:
                message.places = pending.slots.pop(unit, None)
            member.link.send(message, counted=False)

    def _ask_for_norm(self, clipping: Clipping) -> None:
        if clipping.asked:
            return
        clipping.asked, squared = True, clipping.own_part()
        if self._store.shards == 1:
            self.clip(squared)
            return
        for commit in self.commits.values():
            commit.reply.tell("norm", {"squared": squared})

    def _finish(self, verdict: Verdict) -> None:
        if self._clipping is not None:  # The norm overflowed, or nobody stayed to bring it.
            for update, unit in self._clipping.waiting:
                update.abandon(unit)
        for pending in self._touched:
            pending.clear()
        rejected: dict[Member, list[int]] = {}
        overflowed, refusals = [], {}
        for param, update in self._updates.items():
            if update.overflowed:
                overflowed.append(param)
            for contribution in update.contributions:
                if contribution.rejected:
                    rejected.setdefault(contribution.member, []).append(param)
                if contribution.refusal is not None:
                    refusals[contribution.member] = contribution.refusal
        lowest_rank = min(map(_RANK, self.commits)) if self.commits else 0
        for member, commit in self.commits.items():
            while member.stale:
                param, indices = member.stale.popitem()
                for index in indices:
                    message = self._store.parameters[param].block_message(UNSOLICITED, index)
                    member.link.send(message, counted=False)
            commit.reply.send(
                {
                    "applied": not verdict.skip,
                    "trainers": len(verdict.members),
                    "lowest_rank": lowest_rank,
                    "leader": self._roster.leader,
                    "rejected": rejected.get(member, ()),
                    "overflowed": overflowed,
                    "refusal": refusals.get(member),
                }
            )
