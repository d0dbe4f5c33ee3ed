"""One step's update of a parameter, from dense blocks and sparse rows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from aiops.kernels import arithmetic
from aiops.kernels.sums import RowSums
from aiops.optim import Optimizer
from aiops.server.job.members import Member
from aiops.server.job.pending import PendingBlocks
from aiops.server.job.updates.base import ROWS, Contribution, Update, UpdateState
from aiops.server.store.changes import UpdateBlock, UpdateRows
from aiops.server.store.memory import Buffer
from aiops.server.store.parameter import Parameter
from aiops.server.store.store import Store
from wire import Array


class BlockUpdate(Update):
    """Where a trainer's gradient of a block has NaN or infinity, it counts as not sent."""

    def __init__(
        self,
        store: Store,
        parameter: Parameter,
        optimizer: Optimizer,
        contributions: list[Contribution],
        trainers: list[Member],
        divisor: float,
    ) -> None:
        super().__init__(store, optimizer, contributions, trainers, divisor, len(parameter.blocks))
        self.parameter = parameter
        self._memory = store.memory
        self._sums: dict[int, Buffer] = {}  # By block.
        # These are set by summing the unit ROWS.
        self._row_sums: Array | None = None
        self._rows: Array | None = None
        self._blocks_sent: Array | None = None

    @property
    def unit_bytes(self) -> int:
        return self.parameter.block_values[0].nbytes * len(self.contributions)

    @property
    def changed_rows(self) -> Array:
        """The local rows of the unit `ROWS`."""
        assert self._rows is not None
        return self._rows

    def add_up(self, unit: int) -> bool:
        if unit == ROWS:
            self._row_sums = self._add_up_rows()
            return self._row_sums is not None
        if (total := self._add_up_block(unit)) is not None:
            self._sums[unit] = total
        return total is not None

    def squared_norm(self, unit: int) -> float:
        values = self._row_sums
        if unit != ROWS:  # It now waits for the norm, which a client's memory cannot.
            total = self._sums[unit] = self._memory.own(self._sums[unit])
            values = total.values
        assert values is not None
        return arithmetic.sum_of_squares(values) / self._divisor**2

    def apply(self, unit: int, shrink: float, copies: Sequence[Array] = ()) -> None:
        """A block's new bytes also go to each of `copies`."""
        parameter, optimizer, divisor = self.parameter, self._optimizer, self._divisor * shrink
        if unit == ROWS:
            grad, sent, self._row_sums = self._row_sums, self._blocks_sent, None
            assert grad is not None
            assert sent is not None
            rows = self.changed_rows
            fine = self._store.apply(UpdateRows(parameter, rows, optimizer, grad, divisor, sent))
        else:
            total = self._sums.pop(unit)
            change = UpdateBlock(parameter, unit, optimizer, total.values, divisor, copies)
            fine = self._store.apply(change)
            self._memory.give(total)
        self.overflowed |= not fine

    def abandon(self, unit: int) -> None:
        if unit != ROWS:
            self._memory.give(self._sums.pop(unit))

    def export(self) -> UpdateState:
        sums = {unit: total.values for unit, total in self._sums.items()}
        if self._row_sums is not None:
            sums[ROWS] = self._row_sums
        return super().export()._replace(sums=sums, rows=self._rows, blocks_sent=self._blocks_sent)

    def restore(self, state: UpdateState) -> None:
        super().restore(state)
        sums = dict(state.sums or {})
        self._row_sums = sums.pop(ROWS, None)
        self._sums = {unit: Buffer(values, self._memory) for unit, values in sums.items()}
        self._rows, self._blocks_sent = state.rows, state.blocks_sent

    def _add_up_block(self, index: int) -> Buffer | None:
        parameter, memory = self.parameter, self._memory
        total = None
        for each in self.contributions:
            if not each.member.present:
                continue
            block = _pending(each).take_block(index)
            rows = self._finite_rows(each) if each.row_pushes else None
            spoiled = index in each.spoiled_by_rows
            if spoiled or not (block is None or arithmetic.all_finite(block.values)):
                each.rejected = True
                if block is not None:
                    memory.give(block)
                continue
            if block is None:
                if each.dense_pushes:  # Its client has taken it back, so it counts as not sent.
                    continue
                if total is None:
                    total = memory.take(parameter.sum_dtype, parameter.block_values[index].size)
                    total.values.fill(0)
            elif total is None:
                if len(self.contributions) == 1 and each.scale == 1 and rows is None:
                    return block  # It is only read.
                total = memory.own(block)
                _divide(total.values, each.scale)
            else:
                arithmetic.add_divided(total.values, block.values, each.scale)
                memory.give(block)
            if rows is not None:
                first_row = parameter.first_rows.item(index)
                arithmetic.add_rows_within(
                    total.values, first_row, rows.rows, rows.values, parameter.width, each.scale
                )
        return total

    def _add_up_rows(self) -> Array | None:
        total = None
        self._blocks_sent = np.zeros(len(self.parameter.blocks), bool)
        for each in self.contributions:
            rows = self._finite_rows(each) if each.member.present else None
            if rows is None:
                continue
            sent = np.ones(len(self._blocks_sent), bool)
            sent[list(each.spoiled_by_rows)] = False
            self._blocks_sent |= sent
            if total is None:
                total = rows
                _divide(total.values, each.scale)
            else:
                total.add(rows.rows, rows.values, each.scale)
        if total is None:
            return None
        self._rows = total.rows.copy()  # Replies read it after the gradient is cleared.
        return total.values

    def _finite_rows(self, contribution: Contribution) -> RowSums | None:
        """Returns a trainer's rows, less those that share a block with NaN or infinity."""
        rows = _pending(contribution).row_sums if contribution.row_pushes else None
        if rows is not None and not contribution.rows_screened:
            contribution.rows_screened = True
            if len(bad := rows.non_finite_rows()):
                spoiled = np.unique(self.parameter.indices_of_rows(bad))
                rows.keep(~np.isin(self.parameter.indices_of_rows(rows.rows), spoiled))
                contribution.spoiled_by_rows = frozenset(spoiled.tolist())
                contribution.rejected = True
        return rows


def _pending(contribution: Contribution) -> PendingBlocks:
    # cast() would cost a call.
    pending: PendingBlocks = contribution.pending  # type: ignore[assignment]
    return pending


def _divide(values: Array, scale: float) -> None:
    if scale != 1.0:
        with np.errstate(all="ignore"):  # The update refuses what overflows.
            values /= scale
