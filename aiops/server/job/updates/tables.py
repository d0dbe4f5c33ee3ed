"""One step's update of a table."""

from __future__ import annotations

import numpy as np

from aiops.errors import LimitExceeded
from aiops.kernels import arithmetic
from aiops.optim import Optimizer
from aiops.server.job.members import Member
from aiops.server.job.pending import PendingIds
from aiops.server.job.updates.base import Contribution, Update, UpdateState
from aiops.server.store.changes import UpdateTable, UpdateTableInSlices
from aiops.server.store.slices import LOOKUP_BYTES, Work, finish
from aiops.server.store.store import Store
from aiops.server.store.tables import IdSums, Table

_NO_IDS, _NO_VALUES = np.empty(0, np.int64), np.empty(0, np.float32)


class TableUpdate(Update):
    """Its one unit is `ROWS`. The table takes a step even without rows, as all shards must."""

    def __init__(
        self,
        store: Store,
        table: Table,
        optimizer: Optimizer,
        contributions: list[Contribution],
        trainers: list[Member],
        divisor: float,
    ) -> None:
        super().__init__(store, optimizer, contributions, trainers, divisor, 0)
        self._table = table
        self._total = _NO_IDS, _NO_VALUES, _NO_IDS
        self._summed: IdSums | None = None  # It keeps the memory of `_total` mapped.

    @property
    def unit_bytes(self) -> int:
        return self._total[1].nbytes + LOOKUP_BYTES * len(self._total[0])

    def is_long(self) -> bool:
        ids = 0
        for contribution in self.contributions:
            ids += len(_pending(contribution).sums)
        return self._table.is_long_update(max(ids, len(self._total[0])), self._optimizer)

    def add_up(self, unit: int) -> bool:
        total: IdSums | None = None
        for contribution in self.contributions:
            if (sums := _sums_of(contribution)) is None:
                continue
            if not sums.all_finite():
                contribution.rejected = not finish(sums.screening())
            if total is None:
                total = sums
                total.divide(contribution.scale)
            elif _has_room(total, sums, contribution):
                total.add(sums.ids, sums.values, sums.counts, contribution.scale)
        return self._keep(total)

    def adding_up(self, unit: int) -> Work[bool]:
        total: IdSums | None = None
        for contribution in self.contributions:
            if (sums := _sums_of(contribution)) is None:
                continue
            contribution.rejected = not (yield from sums.screening())
            if total is None:
                total = sums
                for part in sums.cut() if contribution.scale != 1 else ():
                    total.divide(contribution.scale, part)
                    yield
            elif _has_room(total, sums, contribution):
                for part in sums.cut():
                    total.add(*sums.entries(part), contribution.scale)
                    yield
        return self._keep(total)

    def squared_norm(self, unit: int) -> float:
        return arithmetic.sum_of_squares(self._total[1]) / self._divisor**2

    def squaring(self, unit: int) -> Work[float]:
        return self._squaring(self._total[1])

    def apply(self, unit: int, shrink: float) -> None:
        try:
            self.overflowed = not self._store.apply(self._change(shrink))
        except LimitExceeded as error:
            self._refuse(error)

    def applying_rows(self, shrink: float) -> Work[None]:
        try:
            change = UpdateTableInSlices(self._change(shrink))
            self.overflowed = not (yield from self._store.apply(change))
        except LimitExceeded as error:
            self._refuse(error)

    def abandon(self, unit: int) -> None:
        return

    def export(self) -> UpdateState:
        return super().export()._replace(table_sum=list(self._total))

    def restore(self, state: UpdateState) -> None:
        super().restore(state)
        if state.table_sum is not None:
            ids, values, counts = state.table_sum
            self._total = ids, values, counts

    def _keep(self, total: IdSums | None) -> bool:
        if total is not None:
            self._summed, self._total = total, (total.ids, total.values, total.counts)
        return True

    def _change(self, shrink: float) -> UpdateTable:
        (ids, grad, counts), divisor = self._total, self._divisor * shrink
        return UpdateTable(self._table, ids, self._optimizer, grad, divisor, counts)

    def _refuse(self, error: LimitExceeded) -> None:
        for contribution in self.contributions:
            contribution.refusal = str(error)


def _pending(contribution: Contribution) -> PendingIds:
    assert isinstance(contribution.pending, PendingIds)
    return contribution.pending


def _sums_of(contribution: Contribution) -> IdSums | None:
    """Returns a trainer's gradient, unless it has left or there was no room for that."""
    if not contribution.member.present:
        return None
    pending = _pending(contribution)
    contribution.refusal = pending.refusal
    return pending.sums if pending.refusal is None else None


def _has_room(total: IdSums, sums: IdSums, contribution: Contribution) -> bool:
    try:
        total.reserve(len(sums))
    except LimitExceeded as error:
        contribution.refusal = str(error)
    return contribution.refusal is None
