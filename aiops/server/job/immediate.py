"""Async and Geo on one shard: a push is applied as it arrives, and trainers ask for changes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from aiops.optim import SGD, Optimizer
from aiops.protocol.modes import Async, Mode
from aiops.protocol.rows import RowSet
from aiops.server.job.backlog import Backlog, Task
from aiops.server.job.link import Reply
from aiops.server.job.members import Member, Roster
from aiops.server.job.pending import Pending, PendingIds, PendingRows, clear_all
from aiops.server.job.updates import (
    BucketUpdate,
    Contribution,
    DenseUpdate,
    RowUpdate,
    TableSums,
    TableUpdate,
    Update,
)
from aiops.server.store import slices
from aiops.server.store.memory import OUT_OF_MEMORY
from aiops.server.store.parameter import Parameter
from aiops.server.store.plan import Bucket
from aiops.server.store.store import Store
from wire import Array, Message

_COPIED_ROWS_MAX = 1 << 20
_Sparse: TypeAlias = RowUpdate | TableSums


class ImmediateUpdates:
    """Applies pushes without rounds, and records what each member has yet to fetch. A long sparse
    push goes to the backlog, and so do later ones to the same parameter or table."""

    def __init__(self, store: Store, roster: Roster, mode: Mode, backlog: Backlog) -> None:
        self._store, self._roster, self._backlog = store, roster, backlog
        self._merge = mode.merge if isinstance(mode, Async) else "sum"

    def apply_bucket(self, member: Member, bucket: Bucket, merged: int) -> None:
        """Applies a dense push, which is the sum of `merged` steps."""
        store = self._store
        for rule, params in store.by_rule(bucket.params):
            pending, chosen = member.gradients[params[0]], set(params)
            assert pending is not None
            sender = Contribution(member, pending, 1, 0, 1.0)
            # It awaits no block, so it is given no parameters.
            update = DenseUpdate(store, [], [sender], [member], self._divisor(rule, merged), rule)
            for part in store.plan.part(bucket, [b for b in bucket.blocks if b.param in chosen]):
                changed = BucketUpdate(update, part).apply(1.0)
                for each in self._roster:
                    each.mark_stale(changed)
            self._conclude(sender, update.overflowed)

    def apply_rows(self, member: Member, pending: PendingRows, merged: int) -> None:
        """Applies a sparse push, which is the sum of `merged` steps."""
        parameter, sender = pending.parameter, Contribution(member, pending, 0, 1, 1.0)
        rule = parameter.rule
        assert rule is not None
        divisor = self._divisor(rule, merged)
        update = RowUpdate(self._store, [parameter.id], [sender], [member], divisor, rule)
        self._start(update, update, [pending])

    def apply_tables(self, member: Member, pendings: Sequence[PendingIds], merged: int) -> None:
        """Does the same for the pushes to these tables."""
        by_id = {pending.table.id: pending for pending in pendings}
        by_divisor: dict[int, dict[int, Optimizer]] = {}
        for rule, ids in self._store.by_rule([*by_id]):
            by_divisor.setdefault(self._divisor(rule, merged), {}).update(dict.fromkeys(ids, rule))
        for divisor, rules in by_divisor.items():
            sender = Contribution(member, pendings[0], 0, 1, 1.0)
            update = TableUpdate(self._store, [*rules], [sender], [member], divisor, rules)
            for unit in update.newly_complete():
                assert isinstance(unit, TableSums)
                self._start(unit, update, [by_id[table.id] for table in unit.tables])

    def refresh(self, member: Member, params: list[int], reply: Reply) -> None:
        """Sends what has changed in these parameters since the member last asked."""
        parameters, changed_rows = self._store.parameters, []
        for param in filter(member.stale_rows.get, params):
            rows = _take_stale_rows(member, param)
            if len(member.stale.get(param, ())) < len(parameters[param].blocks):
                changed_rows.append((parameters[param], rows))
        buckets = self._store.plan.cut(member.take_stale(params, parameters))

        def messages() -> Iterator[Message]:
            for bucket in buckets:
                yield bucket.message(reply.request)
            for parameter, rows in changed_rows:
                yield from parameter.row_messages(reply.request, rows)

        reply.link.stream(messages())
        reply.send()

    def _start(self, unit: _Sparse, update: Update, pendings: Sequence[Pending]) -> None:
        backlog, targets = self._backlog, [pending.target for pending in pendings]
        (sender,) = update.contributions
        if unit.is_long() or (backlog.tasks and backlog.updates_any(targets)):
            for pending in pendings:
                pending.queued = True
            backlog.tasks.append(
                Task(self._applying(unit, update, pendings), sender.member, targets)
            )
        else:
            self._apply(unit)
            clear_all(pendings)
            self._conclude(sender, update.overflowed)

    def _apply(self, unit: _Sparse) -> None:
        if unit.add_up():
            unit.apply(1.0)
            if isinstance(unit, RowUpdate):
                self._record(unit.parameter, unit.changed_rows)

    def _applying(
        self, unit: _Sparse, update: Update, pendings: Sequence[Pending]
    ) -> slices.Work[None]:
        (sender,), holds = update.contributions, self._store.holds
        try:
            work = self._applying_rows(unit)
            yield from slices.as_long_as(lambda: any(holds(p.target) for p in pendings), work)
        except MemoryError:
            sender.refusal = OUT_OF_MEMORY
        for pending in pendings:
            pending.queued = False
        clear_all(pendings)
        self._conclude(sender, update.overflowed)

    def _applying_rows(self, unit: _Sparse) -> slices.Work[None]:
        if not unit.is_long():
            self._apply(unit)
        elif (yield from unit.adding_up()):
            yield from unit.applying(1.0)
            if isinstance(unit, RowUpdate):
                for part in slices.cut(len(unit.changed_rows), slices.rows_per_slice(0)):
                    self._record(unit.parameter, unit.changed_rows[part])
                    yield

    def _conclude(self, contribution: Contribution, overflowed: set[int]) -> None:
        """Passes on the faults once, although an update of tables may have several units."""
        member = contribution.member
        member.rejected |= contribution.rejected
        member.overflowed |= overflowed
        member.refusal = contribution.refusal or member.refusal
        contribution.rejected, contribution.refusal = set(), None
        overflowed.clear()

    def _divisor(self, rule: Optimizer, merged: int) -> int:
        plain = isinstance(rule, SGD) and not rule.momentum
        return merged if self._merge == "mean" or (self._merge == "auto" and not plain) else 1

    def _record(self, parameter: Parameter, rows: Array) -> None:
        param = parameter.id
        for member in self._roster:
            if param in member.gradients:
                if param not in member.stale_rows:
                    member.stale_rows[param] = RowSet(parameter.height)
                member.stale_rows[param].add(rows)


def _take_stale_rows(member: Member, param: int) -> Array:
    stale = member.stale_rows[param]
    return member.stale_rows.pop(param).rows if len(stale) > _COPIED_ROWS_MAX else stale.take()
