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
from aiops.server.job.updates import (
    BucketUpdate,
    Contribution,
    DenseUpdate,
    RowUpdate,
    SparseUpdate,
    TableUpdate,
)
from aiops.server.store import slices
from aiops.server.store.parameter import Parameter
from aiops.server.store.plan import Bucket
from aiops.server.store.store import Store
from wire import Array, Message

_COPIED_ROWS_MAX = 1 << 20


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
            update = DenseUpdate(store, [], rule, [sender], [member], self._divisor(rule, merged))
            for part in store.plan.part(bucket, [b for b in bucket.blocks if b.param in chosen]):
                changed = BucketUpdate(update, part).apply(1.0)
                for each in self._roster:
                    each.mark_stale(changed)
            self._conclude(sender, update.overflowed)

    def apply_rows(self, member: Member, pending: Pending, merged: int) -> None:
        """Applies a sparse push, which is the sum of `merged` steps."""
        target, backlog = pending.target, self._backlog
        rule, sender = target.rule, Contribution(member, pending, 0, 1, 1.0)
        assert rule is not None
        kind = RowUpdate if isinstance(target, Parameter) else TableUpdate
        update = kind(
            self._store, [target.id], rule, [sender], [member], self._divisor(rule, merged)
        )
        if update.is_long() or (backlog.tasks and backlog.involves(target)):
            pending.queued = True
            backlog.tasks.append(Task(self._applying(update), member, target))
        else:
            self._apply(update)
            self._conclude(sender, update.overflowed)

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

    def _apply(self, update: SparseUpdate) -> None:
        if update.add_up():
            update.apply(1.0)
            if isinstance(update, RowUpdate):
                self._record(update.parameter, update.changed_rows)

    def _applying(self, update: SparseUpdate) -> slices.Work[None]:
        (contribution,) = update.contributions
        target = contribution.pending.target
        try:
            work = self._applying_rows(update)
            yield from slices.as_long_as(lambda: self._store.holds(target), work)
        except MemoryError:
            contribution.refusal = "the server is out of memory; add servers"
        contribution.pending.queued = False
        self._conclude(contribution, update.overflowed)

    def _applying_rows(self, update: SparseUpdate) -> slices.Work[None]:
        if not update.is_long():
            self._apply(update)
        elif (yield from update.adding_up()):
            yield from update.applying(1.0)
            if isinstance(update, RowUpdate):
                for part in slices.cut(len(update.changed_rows), slices.rows_per_slice(0)):
                    self._record(update.parameter, update.changed_rows[part])
                    yield

    def _conclude(self, contribution: Contribution, overflowed: set[int]) -> None:
        member = contribution.member
        if contribution.row_pushes:
            contribution.pending.clear()
        member.rejected |= contribution.rejected
        member.overflowed |= overflowed
        if contribution.refusal is not None:
            member.refusal = contribution.refusal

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
