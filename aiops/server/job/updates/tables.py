"""A table in a job: the gradients that trainers hold for it, and one step's update."""

from __future__ import annotations

import numpy as np

from aiops.errors import LimitExceeded
from aiops.kernels import arithmetic
from aiops.optim import Optimizer
from aiops.protocol.tables import TableSpec
from aiops.server.job.members import Member
from aiops.server.job.pending import Pending
from aiops.server.job.updates.base import Contribution, Update
from aiops.server.store.memory import Memory
from aiops.server.store.tables import IdSums, Table
from wire import Array

_NO_IDS, _NO_VALUES = np.empty(0, np.int64), np.empty(0, np.float32)


class JobTable(Table):
    def __init__(self, id: int, spec: TableSpec, memory: Memory, shard: int, shards: int) -> None:
        super().__init__(spec, memory, shard, shards)
        self.id, self.name = id, spec.name
        self._made_of = spec, memory, shard, shards

    def clear(self) -> None:
        self.release()
        super().__init__(*self._made_of)

    @property
    def rule(self) -> Optimizer | None:
        return self.optimizer


class PendingIds(Pending):
    """Its room is not known ahead, so a push may not fit. The step then says so."""

    def __init__(self, table: JobTable, memory: Memory) -> None:
        super().__init__(table, 0)
        self.table = table
        self.sums = IdSums(table.spec, memory)
        self.refusal: str | None = None

    def add(self, ids: Array, counts: Array, values: Array, last: bool) -> None:
        try:
            self.sums.add(ids, values, counts)
        except LimitExceeded as error:
            self.refusal = str(error)
        self.row_pushes += last
        self.arrived += last

    def clear(self) -> None:
        super().clear()
        self.sums.clear()
        self.refusal = None

    def release(self) -> None:
        self.clear()
        self.sums.release()

    def plan(
        self,
        optimizer: Optimizer,
        senders: list[Contribution],
        trainers: list[Member],
        divisor: float,
    ) -> Update:
        return TableUpdate(self.table, optimizer, senders, trainers, divisor)


class TableUpdate(Update):
    """Its one unit is `ROWS`. The table takes a step even without rows, as all shards must."""

    def __init__(
        self,
        table: JobTable,
        optimizer: Optimizer,
        senders: list[Contribution],
        trainers: list[Member],
        divisor: float,
    ) -> None:
        super().__init__(optimizer, senders, trainers, divisor, 0)
        self._table = table
        self._total = _NO_IDS, _NO_VALUES, _NO_IDS

    @property
    def unit_bytes(self) -> int:
        return self._total[1].nbytes

    def add_up(self, unit: int) -> bool:
        total: IdSums | None = None
        for sender in self.senders:
            if not sender.member.present:
                continue
            assert isinstance(sender.held, PendingIds)
            sums, sender.refusal = sender.held.sums, sender.held.refusal
            if sender.refusal is not None:
                continue
            if not sums.all_finite():
                sender.rejected = True
                _keep_finite_rows(sums)
            if total is None:
                total = sums
                total.divide(sender.scale)
                continue
            try:
                total.add(sums.ids, sums.values, sums.counts, sender.scale)
            except LimitExceeded as error:
                sender.refusal = str(error)
        if total is not None:  # They stay whole even if that trainer leaves.
            self._total = total.ids, total.values, total.counts.copy()
        return True

    def squared_norm(self, unit: int) -> float:
        return arithmetic.sum_of_squares(self._total[1]) / self._divisor**2

    def apply(self, unit: int, shrink: float) -> None:
        table, divisor = self._table, self._divisor * shrink
        try:
            self.overflowed = not table.update(*self._total, divisor, self._optimizer)
        except LimitExceeded as error:
            for sender in self.senders:
                sender.refusal = str(error)
            table.step += 1

    def abandon(self, unit: int) -> None:
        return


def _keep_finite_rows(sums: IdSums) -> None:
    """Row by row, so that the result does not depend on the number of servers."""
    values = sums.values.reshape(len(sums), -1)
    finite = np.isfinite(values).all(axis=1)
    kept = sums.ids[finite], values[finite], sums.counts[finite]
    sums.clear()
    sums.add(*kept)
