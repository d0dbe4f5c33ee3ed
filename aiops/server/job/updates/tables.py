"""One step's update of a table."""

from __future__ import annotations

import numpy as np

from aiops.errors import LimitExceeded
from aiops.kernels import arithmetic
from aiops.optim import Optimizer
from aiops.server.job.members import Member
from aiops.server.job.pending import PendingIds
from aiops.server.job.updates.base import Contribution, SparseUpdate, UpdateState
from aiops.server.store.changes import UpdateTable, UpdateTableInSlices
from aiops.server.store.slices import LOOKUP_BYTES, Work, finish
from aiops.server.store.store import Store
from aiops.server.store.tables import IdSums

_NO_IDS, _NO_VALUES = np.empty(0, np.int64), np.empty(0, np.float32)


class TableUpdate(SparseUpdate):
    """The table takes a step even without rows, as all shards must."""

    def __init__(
        self,
        store: Store,
        params: list[int],
        optimizer: Optimizer,
        contributions: list[Contribution],
        trainers: list[Member],
        divisor: float,
    ) -> None:
        super().__init__(store, params, optimizer, contributions, trainers, divisor)
        self._table = store.tables[params[0]]
        self._total = _NO_IDS, _NO_VALUES, _NO_IDS
        self._summed: IdSums | None = None  # It keeps the memory of `_total` mapped.

    @property
    def nbytes(self) -> int:
        return self._total[1].nbytes + LOOKUP_BYTES * len(self._total[0])

    def is_long(self) -> bool:
        ids = 0
        for contribution in self.contributions:
            ids += len(_pending(contribution).sums)
        return self._table.is_long_update(max(ids, len(self._total[0])), self.optimizer)

    def add_up(self) -> bool:
        total: IdSums | None = None
        for contribution in self.contributions:
            if (sums := _sums_of(contribution)) is None:
                continue
            if not (sums.all_finite() or finish(sums.screening())):
                contribution.rejected.add(self._table.id)
            if total is None:
                total = sums
                total.divide(contribution.scale)
            elif _has_room(total, sums, contribution):
                total.add(sums.ids, sums.values, sums.counts, contribution.scale)
        return self._keep(total)

    def adding_up(self) -> Work[bool]:
        total: IdSums | None = None
        for contribution in self.contributions:
            if (sums := _sums_of(contribution)) is None:
                continue
            if not (yield from sums.screening()):
                contribution.rejected.add(self._table.id)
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

    def squared_norms(self) -> list[float]:
        return [arithmetic.sum_of_squares(self._total[1]) / self.divisor**2]

    def squaring(self) -> Work[list[float]]:
        return self._squaring(self._total[1])

    def apply(self, shrink: float) -> None:
        try:
            self._note(self.store.apply(self._change(shrink)))
        except LimitExceeded as error:
            self._refuse(error)

    def applying(self, shrink: float) -> Work[None]:
        try:
            change = UpdateTableInSlices(self._change(shrink))
            self._note((yield from self.store.apply(change)))
        except LimitExceeded as error:
            self._refuse(error)

    def export(self, param: int) -> UpdateState:
        return super().export(param)._replace(table_sum=list(self._total))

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
        (ids, grad, counts), divisor = self._total, self.divisor * shrink
        return UpdateTable(self._table, ids, self.optimizer, grad, divisor, counts)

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
