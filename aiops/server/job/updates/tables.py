"""One step's update of a table."""

from __future__ import annotations

import numpy as np

from aiops.errors import LimitExceeded
from aiops.kernels import arithmetic
from aiops.optim import Optimizer
from aiops.server.job.members import Member
from aiops.server.job.pending import PendingIds
from aiops.server.job.updates.base import Contribution, Update, UpdateState
from aiops.server.store.changes import UpdateTable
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

    @property
    def unit_bytes(self) -> int:
        return self._total[1].nbytes

    def add_up(self, unit: int) -> bool:
        total: IdSums | None = None
        for contribution in self.contributions:
            if not contribution.member.present:
                continue
            assert isinstance(contribution.pending, PendingIds)
            sums, contribution.refusal = contribution.pending.sums, contribution.pending.refusal
            if contribution.refusal is not None:
                continue
            if not sums.all_finite():
                contribution.rejected = True
                _keep_finite_rows(sums)
            if total is None:
                total = sums
                total.divide(contribution.scale)
                continue
            try:
                total.add(sums.ids, sums.values, sums.counts, contribution.scale)
            except LimitExceeded as error:
                contribution.refusal = str(error)
        if total is not None:  # They stay whole even if that trainer leaves.
            self._total = total.ids, total.values, total.counts.copy()
        return True

    def squared_norm(self, unit: int) -> float:
        return arithmetic.sum_of_squares(self._total[1]) / self._divisor**2

    def apply(self, unit: int, shrink: float) -> None:
        (ids, grad, counts), divisor = self._total, self._divisor * shrink
        change = UpdateTable(self._table, ids, self._optimizer, grad, divisor, counts)
        try:
            self.overflowed = not self._store.apply(change)
        except LimitExceeded as error:
            for contribution in self.contributions:
                contribution.refusal = str(error)

    def abandon(self, unit: int) -> None:
        return

    def export(self) -> UpdateState:
        return super().export()._replace(table_sum=list(self._total))

    def restore(self, state: UpdateState) -> None:
        super().restore(state)
        if state.table_sum is not None:
            ids, values, counts = state.table_sum
            self._total = ids, values, counts


def _keep_finite_rows(sums: IdSums) -> None:
    """Drops single rows, so that the result does not depend on the number of servers."""
    values = sums.values.reshape(len(sums), -1)
    finite = np.isfinite(values).all(axis=1)
    kept = sums.ids[finite], values[finite], sums.counts[finite]
    sums.clear()
    sums.add(*kept)
