"""Async and Geo on one shard: a push is applied as it arrives, and trainers ask for changes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from aiops.optim import SGD, Optimizer
from aiops.protocol.modes import Async
from aiops.protocol.rows import RowSet
from aiops.server.job.link import Reply
from aiops.server.job.members import Member
from aiops.server.job.pending import Pending
from aiops.server.job.updates.base import ROWS, BlockUpdate, Contribution, Update
from aiops.server.store.parameter import Parameter
from wire import Array, Message

if TYPE_CHECKING:
    from aiops.server.job.job import Job


class ImmediateUpdates:
    """An update and the record of it are made in one go, so no refresh can fall between them."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._faults: dict[Member, dict[str, set[int]]] = {}
        self._refusals: dict[Member, str] = {}

    def apply(self, member: Member, held: Pending, unit: int, merged: int) -> None:
        """`unit` is a block's index or ROWS, and holds the sum of `merged` steps."""
        rule, sparse = held.target.rule, unit == ROWS
        assert rule is not None
        sender = Contribution(member, held, not sparse, sparse, 1.0)
        update = held.plan(rule, [sender], [member], merged if self._takes_the_mean(rule) else 1)
        if update.add_up(unit):
            self._apply(update, unit)
        if sparse:
            held.clear()
        for fault, happened in (("rejected", sender.rejected), ("overflowed", update.overflowed)):
            if happened:
                self._faults.setdefault(member, {}).setdefault(fault, set()).add(held.target.id)
        if sender.refusal is not None:
            self._refusals[member] = sender.refusal

    def take_faults(self, member: Member) -> dict[str, Any]:
        faults = self._faults.pop(member, {})
        named = {fault: sorted(faults.get(fault, ())) for fault in ("rejected", "overflowed")}
        return {**named, "refusal": self._refusals.pop(member, None)}

    def refresh(self, member: Member, params: list[int], caller: Reply) -> None:
        """Sends what has changed in these parameters since the member last asked."""
        changes: list[tuple[Parameter, list[int], Array | None]] = []
        for param in params:
            if param in member.stale or member.stale_rows.get(param):
                parameter, blocks = self._job.parameters[param], member.stale.pop(param, set())
                rows = member.stale_rows[param].take() if param in member.stale_rows else None
                whole = len(blocks) == len(parameter.blocks)
                changes.append((parameter, sorted(blocks), None if whole else rows))

        def messages() -> Iterator[Message]:
            for parameter, blocks, rows in changes:
                for index in blocks:
                    yield parameter.block_message(caller.request, index)
                if rows is not None:
                    yield from parameter.row_messages(caller.request, rows)

        caller.link.stream(messages())
        caller.reply()

    def forget(self, member: Member) -> None:
        self.take_faults(member)

    def _apply(self, update: Update, unit: int) -> None:
        if not isinstance(update, BlockUpdate):
            update.apply(unit, 1.0)
            return
        parameter, sparse = update.parameter, unit == ROWS
        self._job.detach(parameter.values if sparse else parameter.block_values[unit])
        update.apply(unit, 1.0)
        self._record(parameter, unit, update.changed_rows if sparse else None)

    def _takes_the_mean(self, rule: Optimizer) -> bool:
        mode = self._job.mode
        merge = mode.merge if isinstance(mode, Async) else "sum"
        plain = isinstance(rule, SGD) and not rule.momentum
        return merge == "mean" or (merge == "auto" and not plain)

    def _record(self, parameter: Parameter, index: int, rows: Array | None) -> None:
        param = parameter.id
        for member in self._job.roster:
            if param not in member.gradients:
                continue
            if rows is None:
                member.stale.setdefault(param, set()).add(index)
                continue
            if param not in member.stale_rows:
                member.stale_rows[param] = RowSet(parameter.height)
            member.stale_rows[param].add(rows)
