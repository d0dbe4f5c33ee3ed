"""Async and Geo on one shard: a push is applied as it arrives, and trainers ask for changes."""

from __future__ import annotations

from collections.abc import Iterator

from aiops.optim import SGD, Optimizer
from aiops.protocol.modes import Async, Mode
from aiops.protocol.rows import RowSet
from aiops.server.job.backlog import Backlog, Task
from aiops.server.job.link import Reply
from aiops.server.job.members import Member, Roster
from aiops.server.job.pending import Pending
from aiops.server.job.updates import ROWS, BlockUpdate, Contribution, Update, new_update
from aiops.server.store import slices
from aiops.server.store.parameter import Parameter
from aiops.server.store.store import Store
from wire import Array, Message

_COPIED_ROWS_MAX = 1 << 20


class ImmediateUpdates:
    """Applies pushes without rounds, and records what each member has yet to fetch. A long sparse
    push goes to the backlog, and so do later ones to the same parameter or table."""

    def __init__(self, store: Store, roster: Roster, mode: Mode, backlog: Backlog) -> None:
        self._store, self._roster, self._backlog = store, roster, backlog
        self._merge = mode.merge if isinstance(mode, Async) else "sum"

    def apply(self, member: Member, pending: Pending, unit: int, merged: int) -> None:
        """Applies a push, which is the sum of `merged` steps. `unit` is a block's index or ROWS."""
        rule, sparse = pending.target.rule, unit == ROWS
        assert rule is not None
        contribution = Contribution(member, pending, not sparse, sparse, 1.0)
        divisor = merged if self._takes_the_mean(rule) else 1
        update = new_update(self._store, pending.target, rule, [contribution], [member], divisor)
        target, backlog = pending.target, self._backlog
        if sparse and (update.is_long() or (backlog.tasks and backlog.involves(target))):
            pending.queued = True
            backlog.tasks.append(Task(self._applying(update), member, target))
        else:
            self._apply(update, unit)
            self._conclude(contribution, update.overflowed)

    def refresh(self, member: Member, params: list[int], reply: Reply) -> None:
        """Sends what has changed in these parameters since the member last asked."""
        changes: list[tuple[Parameter, list[int], Array | None]] = []
        for param in params:
            if param in member.stale or member.stale_rows.get(param):
                parameter, blocks = self._store.parameters[param], member.stale.pop(param, set())
                rows = _take_stale_rows(member, param)
                whole = len(blocks) == len(parameter.blocks)
                changes.append((parameter, sorted(blocks), None if whole else rows))

        def messages() -> Iterator[Message]:
            for parameter, blocks, rows in changes:
                for index in blocks:
                    yield parameter.block_message(reply.request, index)
                if rows is not None:
                    yield from parameter.row_messages(reply.request, rows)

        reply.link.stream(messages())
        reply.send()

    def _apply(self, update: Update, unit: int) -> None:
        if update.add_up(unit):
            update.apply(unit, 1.0)
            if isinstance(update, BlockUpdate):
                self._record(update.parameter, unit, update.changed_rows if unit == ROWS else None)

    def _applying(self, update: Update) -> slices.Work[None]:
        (contribution,) = update.contributions
        target = contribution.pending.target
        try:
            work = self._applying_rows(update)
            yield from slices.as_long_as(lambda: self._store.holds(target), work)
        except MemoryError:
            contribution.refusal = "the server is out of memory; add servers"
        contribution.pending.queued = False
        self._conclude(contribution, update.overflowed)

    def _applying_rows(self, update: Update) -> slices.Work[None]:
        if not update.is_long():
            self._apply(update, ROWS)
        elif (yield from update.adding_up(ROWS)):
            yield from update.applying_rows(1.0)
            if isinstance(update, BlockUpdate):
                for part in slices.cut(len(update.changed_rows), slices.rows_per_slice(0)):
                    self._record(update.parameter, ROWS, update.changed_rows[part])
                    yield

    def _conclude(self, contribution: Contribution, overflowed: bool) -> None:
        member, pending = contribution.member, contribution.pending
        if contribution.row_pushes:
            pending.clear()
        if contribution.rejected:
            member.rejected.add(pending.target.id)
        if overflowed:
            member.overflowed.add(pending.target.id)
        if contribution.refusal is not None:
            member.refusal = contribution.refusal

    def _takes_the_mean(self, rule: Optimizer) -> bool:
        plain = isinstance(rule, SGD) and not rule.momentum
        return self._merge == "mean" or (self._merge == "auto" and not plain)

    def _record(self, parameter: Parameter, index: int, rows: Array | None) -> None:
        param = parameter.id
        for member in self._roster:
            if param not in member.gradients:
                continue
            if rows is None:
                member.stale.setdefault(param, set()).add(index)
                continue
            if param not in member.stale_rows:
                member.stale_rows[param] = RowSet(parameter.height)
            member.stale_rows[param].add(rows)


def _take_stale_rows(member: Member, param: int) -> Array | None:
    if (stale := member.stale_rows.get(param)) is None:
        return None
    return member.stale_rows.pop(param).rows if len(stale) > _COPIED_ROWS_MAX else stale.take()
