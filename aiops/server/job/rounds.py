"""One round of Sync or DiLoCo on one shard: takes commits and pushes, applies, and answers."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING

from aiops.optim import optimizers
from aiops.protocol import UNSOLICITED, Verdict
from aiops.protocol.modes import Sync
from aiops.server.job.link import Reply
from aiops.server.job.members import Member
from aiops.server.job.pending import Pending, Target
from aiops.server.job.updates.base import ROWS, BlockUpdate, Contribution, Update
from wire import WireError

if TYPE_CHECKING:
    from aiops.server.job.job import Job

_PLAIN = Sync()
_CLOCK, _RANK = attrgetter("clock"), attrgetter("rank")
_NORM_EPSILON = 1e-6  # As in torch.nn.utils.clip_grad_norm_.
# The other shards may spend one timeout on a silent trainer before their share of a norm exists.
_NORM_TIMEOUTS = 3


@dataclass(slots=True)
class Commit:
    caller: Reply
    scale: float
    sent: dict[int, tuple[int, int]]  # By parameter id: how many dense and sparse pushes.
    clock: int  # The steps that the trainer has taken, with those of this round.
    outstanding: int = 0  # Those that are still on their way.


class Round:
    def __init__(self, job: Job, step: int) -> None:
        self.step = step
        self.verdict: Verdict | None = None
        sync = job.mode if isinstance(job.mode, Sync) else _PLAIN
        self.eager, self._max_norm = sync.eager, sync.max_grad_norm
        self._job = job
        self._decided_at = 0.0
        self._commits: dict[Member, Commit] = {}
        self._touched: set[Pending] = set()
        self._planned = False
        self._updates: dict[int, Update] = {}
        self._units_left = 0
        self._ready: deque[tuple[Update, int]] = deque()
        # With max_grad_norm, sums wait here until the norm over all shards is known.
        self._unclipped: list[tuple[Update, int]] = []
        self._squares: list[float] = []
        self._norm_asked = False
        self._shrink: float | None = None  # What the gradient is divided by, once that is known.

    def admit_push(self, member: Member, held: Pending, index: int) -> None:
        """Refuses a push that contradicts what the trainer has said. `index` may be ROWS."""
        count = held.row_pushes if index == ROWS else held.dense_pushes[index]
        if (commit := self._commits.get(member)) is not None:
            dense, sparse = commit.sent.get(held.target.id, (0, 0))
            if count >= (sparse if index == ROWS else dense):
                raise WireError(f"a push to {held.target.name!r} that the commit did not name")
        elif self.eager and (count or held.row_pushes or (index == ROWS and held.arrived)):
            raise WireError(f"a second push to {held.target.name!r} in an eager round")
        self._touched.add(held)

    def pushed(self, member: Member, held: Pending, index: int) -> None:
        if (commit := self._commits.get(member)) is not None:
            commit.outstanding -= 1
        if (update := self._updates.get(held.target.id)) is not None:
            self._queue(update, None if index == ROWS else index)
        elif self.eager:
            self._plan(held.target, self._trainers())

    def discard(self, member: Member, held: Pending) -> None:
        if member in self._commits or self.eager:
            raise WireError("a committed gradient cannot be discarded")
        held.clear()

    def commit(self, member: Member, commit: Commit) -> None:
        if member in self._commits:
            raise WireError(f"a second commit of step {self.step}")
        for param, (dense, sparse) in commit.sent.items():
            held = member.gradients.get(param)
            if held is None or not held.may_amount_to(dense, sparse):
                raise WireError(f"the commit does not match the pushes to parameter {param}")
            commit.outstanding += dense * len(held.dense_pushes) + sparse - held.arrived
        if self.eager and not self._names_all_pushes(member, commit):
            raise WireError("an eager push cannot be taken back")
        self._commits[member] = commit
        self.reconsider()

    def decide(self, verdict: Verdict, now: float) -> None:
        self.verdict, self._decided_at = verdict, now
        self.reconsider()

    def forget(self, member: Member) -> None:
        self._commits.pop(member, None)
        for update in self._updates.values():
            self._queue(update)
        self.reconsider()

    def reconsider(self) -> None:
        """Plans the updates whose senders are now known."""
        if self._planned or (self.verdict is None and not self.eager):
            return
        trainers = self._trainers()
        if self.verdict is not None and all(map(self._commits.__contains__, trainers)):
            self._planned = True
            if self.verdict.skip:
                return
            params: dict[int, object] = {}
            for member in trainers:
                params |= self._commits[member].sent
            for param in params:
                self._plan(self._job.target(param), trainers)
        else:
            for parameter in self._pushed_to() if self.eager else ():
                self._plan(parameter, trainers)

    def clip(self, squared_norm: float) -> None:
        max_norm = self._max_norm
        if self._shrink is None and self._norm_asked and max_norm is not None:
            self._shrink = max(1.0, (math.sqrt(squared_norm) + _NORM_EPSILON) / max_norm)
            if not math.isfinite(squared_norm):  # A sum overflowed, so no scale is right.
                for update, _ in self._unclipped:
                    update.overflowed = True
                return
            self._units_left = len(self._unclipped)
            self._ready.extend(self._unclipped)
            self._unclipped.clear()

    def involves(self, param: int) -> bool:
        pushed = any(target.id == param for target in self._pushed_to())
        named = any(param in commit.sent for commit in self._commits.values())
        return pushed or named or param in self._updates

    @property
    def begun(self) -> bool:
        """From then until its end, the weights are of no one step."""
        return self.verdict is not None or bool(self._updates)

    @property
    def clock(self) -> int:
        return max(map(_CLOCK, self._commits.values()), default=0)

    @property
    def has_work(self) -> bool:
        return bool(self._ready)

    def work(self) -> int:
        """Does one unit of the ready work, and returns about how many bytes it touched."""
        update, unit = self._ready.popleft()
        self._units_left -= 1
        # After the norm was asked for, every unit has been added up already.
        if self._norm_asked or update.add_up(unit):
            if self._awaits_norm():
                self._squares.append(update.squared_norm(unit))
                self._unclipped.append((update, unit))
            else:
                self._apply(update, unit, self._shrink or 1.0)
        return update.unit_bytes

    def try_to_finish(self) -> bool:
        if not self._planned or self._units_left or self.verdict is None:
            return False
        for commit in self._commits.values():
            if commit.outstanding:
                return False
        if self._awaits_norm() and not self.verdict.skip and self._commits:
            self._ask_for_norm()
            if self._shrink is None or self._units_left:
                return False
        self._finish(self.verdict)
        return True

    def overdue(self, now: float) -> list[Member]:
        """Trainers of this decided round that have kept it waiting for too long."""
        trainers = self._trainers() if self.verdict is not None else []
        if not trainers:
            return []
        timeout = min(member.timeout for member in trainers)
        if self._norm_asked:
            late = self._shrink is None and now > self._decided_at + _NORM_TIMEOUTS * timeout
            return trainers if late else []
        return [
            member
            for member in trainers
            if (member not in self._commits or self._commits[member].outstanding)
            and now > max(self._decided_at, member.last_push) + timeout
        ]

    @property
    def waiters(self) -> list[Member]:
        """Those that wait for another's gradients."""
        return [] if self.verdict is None else list(self._commits)

    def _trainers(self) -> list[Member]:
        return [member for member in self._job.roster if member.first_step <= self.step]

    def _pushed_to(self) -> list[Target]:
        targets = {held.target for held in self._touched if held.arrived}
        return sorted(targets, key=lambda target: target.id)

    def _may_run_ahead(self) -> bool:
        """Whether an eager update may come before the verdict."""
        job = self._job
        return job.roster.complete and (self.begun or not job.holds.block(self.step))

    def _awaits_norm(self) -> bool:
        return self._max_norm is not None and self._shrink is None

    def _names_all_pushes(self, member: Member, commit: Commit) -> bool:
        return all(
            param in commit.sent
            for param, held in member.gradients.items()
            if held in self._touched
        )

    def _plan(self, parameter: Target, trainers: list[Member]) -> None:
        if parameter.id in self._updates or not (self.verdict or self._may_run_ahead()):
            return
        senders = []
        for member in trainers:
            held, commit = member.gradients.get(parameter.id), self._commits.get(member)
            if commit is not None:
                (dense, sparse), scale = commit.sent.get(parameter.id, (0, 0)), commit.scale
            elif held is not None and held.arrived:  # An eager push is its own commit.
                dense, sparse, scale = 1 - held.row_pushes, held.row_pushes, 1.0
            else:
                return
            if held is not None and dense + sparse:
                senders.append(Contribution(member, held, dense, sparse, scale))
        optimizer = parameter.rule
        if not senders or optimizer is None:
            return
        if self.verdict is None and (changes := self._job.proposals.values(parameter.id)):
            optimizer = optimizers.tuned(optimizer, changes)
        divisor = len(self.verdict.members if self.verdict else trainers)
        update = senders[0].held.plan(optimizer, senders, trainers, divisor)
        self._updates[parameter.id] = update
        self._units_left += update.awaited_units
        self._queue(update)

    def _queue(self, update: Update, index: int | None = None) -> None:
        for unit in update.newly_complete(index):
            self._ready.append((update, unit))

    def _apply(self, update: Update, unit: int, shrink: float) -> None:
        if not isinstance(update, BlockUpdate):  # Nobody has a replica of a table.
            update.apply(unit, shrink)
            return
        parameter, param = update.parameter, update.parameter.id
        self._job.detach(parameter.values if unit == ROWS else parameter.block_values[unit])
        if unit == ROWS:
            update.apply(unit, shrink)
        readers, copies = [], []
        for member in self._job.roster:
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
            if (held := member.gradients[param]) is not None and held.slots:
                message.places = held.slots.pop(unit, None)
            member.link.send(message, counted=False)

    def _ask_for_norm(self) -> None:
        if self._norm_asked:
            return
        self._norm_asked = True
        share = float(sum(sorted(self._squares)))  # Sorted: the order of arrival must not matter.
        if len(self._job.servers) == 1:
            self.clip(share)
            return
        for commit in self._commits.values():
            commit.caller.tell("norm", {"squared": share})

    def _finish(self, verdict: Verdict) -> None:
        for update, unit in self._unclipped:  # The norm overflowed, or nobody stayed to bring it.
            update.abandon(unit)
        for held in self._touched:
            held.clear()
        rejected: dict[Member, list[int]] = {}
        overflowed, refusals = [], {}
        for param, update in self._updates.items():
            if update.overflowed:
                overflowed.append(param)
            for sender in update.senders:
                if sender.rejected:
                    rejected.setdefault(sender.member, []).append(param)
                if sender.refusal is not None:
                    refusals[sender.member] = sender.refusal
        lowest_rank = min(map(_RANK, self._commits), default=0)
        for member, commit in self._commits.items():
            while member.stale:
                param, indices = member.stale.popitem()
                for index in indices:
                    message = self._job.parameters[param].block_message(UNSOLICITED, index)
                    member.link.send(message, counted=False)
            commit.caller.reply(
                {
                    "applied": not verdict.skip,
                    "trainers": len(verdict.members),
                    "lowest_rank": lowest_rank,
                    "rejected": rejected.get(member, ()),
                    "overflowed": overflowed,
                    "refusal": refusals.get(member),
                }
            )
