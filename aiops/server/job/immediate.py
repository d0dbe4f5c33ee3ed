"""Async and Geo on one shard: a push is applied as it arrives, and trainers ask for changes."""

from __future__ import annotations

from collections.abc import Iterator

from aiops.optim import SGD, Optimizer
from aiops.protocol.modes import Async, Mode
from aiops.protocol.rows import RowSet
from aiops.server.job.link import Reply
from aiops.server.job.members import Member, Roster
from aiops.server.job.pending import Pending
from aiops.server.job.updates import ROWS, BlockUpdate, Contribution, Update, new_update
from aiops.server.store.parameter import Parameter
from aiops.server.store.store import Store
from wire import Array, Message


class ImmediateUpdates:
    """Applies pushes without rounds, and records what each member has yet to fetch. It does both
    in one go, so no refresh can fall between them."""

    def __init__(self, store: Store, roster: Roster, mode: Mode) -> None:
        self._store, self._roster = store, roster
        self._merge = mode.merge if isinstance(mode, Async) else "sum"

    def apply(self, member: Member, pending: Pending, unit: int, merged: int) -> None:
        """Applies a push, which is the sum of `merged` steps. `unit` is a block's index or ROWS."""
        rule, sparse = pending.target.rule, unit == ROWS
        assert rule is not None
        contribution = Contribution(member, pending, not sparse, sparse, 1.0)
        divisor = merged if self._takes_the_mean(rule) else 1
        update = new_update(self._store, pending.target, rule, [contribution], [member], divisor)
        if update.add_up(unit):
            self._apply(update, unit)
        if sparse:
            pending.clear()
        if contribution.rejected:
            member.rejected.add(pending.target.id)
        if update.overflowed:
            member.overflowed.add(pending.target.id)
        if contribution.refusal is not None:
            member.refusal = contribution.refusal

    def refresh(self, member: Member, params: list[int], reply: Reply) -> None:
        """Sends what has changed in these parameters since the member last asked."""
        changes: list[tuple[Parameter, list[int], Array | None]] = []
        for param in params:
            if param in member.stale or member.stale_rows.get(param):
                parameter, blocks = self._store.parameters[param], member.stale.pop(param, set())
                rows = member.stale_rows[param].take() if param in member.stale_rows else None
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
        update.apply(unit, 1.0)
        if isinstance(update, BlockUpdate):
            self._record(update.parameter, unit, update.changed_rows if unit == ROWS else None)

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
