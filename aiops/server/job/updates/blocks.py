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
from aiops.server.store import slices
from aiops.server.store.changes import UpdateBlock, UpdateRows
from aiops.server.store.memory import Buffer
from aiops.server.store.parameter import Parameter
from aiops.server.store.slices import Work
from aiops.server.store.store import Store
from wire import Array

_COLD_BLOCKS = 4  # Those in a slice whose optimizer state is written for the first time.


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

    def is_long(self) -> bool:
        rows = 0
        for each in self.contributions:
            if (sums := _pending(each).row_sums) is not None:
                if sums.waiting:
                    return True
                rows += len(sums)
        return max(rows, 0 if self._rows is None else len(self._rows)) > self._size or self._cold

    def adding_up(self, unit: int) -> Work[bool]:
        if unit == ROWS:
            return (yield from self._adding_up_rows())
        for each in self.contributions:
            yield from self._screening(each)
        yield
        return self.add_up(unit)

    def squaring(self, unit: int) -> Work[float]:
        if unit != ROWS:
            return self.squared_norm(unit)
        assert self._row_sums is not None
        return (yield from self._squaring(self._row_sums))

    def applying_rows(self, shrink: float) -> Work[None]:
        """Takes whole blocks in each slice, so that none is ever read half-updated."""
        parameter, rows, divisor = self.parameter, self.changed_rows, self._divisor * shrink
        grad, sent, self._row_sums = self._row_sums, self._blocks_sent, None
        assert grad is not None
        assert sent is not None
        grad, first = grad.reshape(-1, parameter.width), 0
        most_blocks = _COLD_BLOCKS if self._cold else len(sent)
        order, ends = yield from slices.grouping(
            len(rows), lambda places: parameter.indices_of_rows(rows[places]), len(sent)
        )
        while first < len(sent):
            start = ends[first - 1] if first else 0
            stop = int(np.searchsorted(ends, start + self._size, side="right"))
            stop = min(max(stop, first + 1), first + most_blocks)
            places, marked = order[start : ends[stop - 1]], np.zeros_like(sent)
            marked[first:stop], first = sent[first:stop], stop
            values = grad.take(places, axis=0).reshape(-1)
            change = UpdateRows(parameter, rows[places], self._optimizer, values, divisor, marked)
            self.overflowed |= not self._store.apply(change)
            yield

    def add_up(self, unit: int) -> bool:
        if unit == ROWS:
            return self._add_up_rows()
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
        """Updates the weights. A block's new bytes also go to each of `copies`."""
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

    @property
    def _size(self) -> int:
        """The rows in a slice."""
        return slices.rows_per_slice(self.parameter.width * self.parameter.sum_dtype.itemsize)

    @property
    def _cold(self) -> bool:
        """Whether even a few rows may have to wait for the pages of much new state."""
        parameter = self.parameter
        return len(parameter.blocks) > _COLD_BLOCKS and parameter.state.is_untouched(
            self._optimizer
        )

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

    def _add_up_rows(self) -> bool:
        total = None
        self._blocks_sent = np.zeros(len(self.parameter.blocks), bool)
        for each in self.contributions:
            if not each.member.present or (rows := self._finite_rows(each)) is None:
                continue
            self._mark_sent(each, self._blocks_sent)
            if total is None:
                total = rows
                _divide(total.values, each.scale)
            else:
                total.add(rows.rows, rows.values, each.scale)
        if total is not None:  # Replies read the rows after the gradient is cleared.
            self._rows, self._row_sums = total.rows.copy(), total.values
        return total is not None

    def _adding_up_rows(self) -> Work[bool]:
        total, size = None, self._size
        self._blocks_sent = np.zeros(len(self.parameter.blocks), bool)
        for each in self.contributions:
            if not each.member.present or (rows := (yield from self._screening(each))) is None:
                continue
            self._mark_sent(each, self._blocks_sent)
            for part in slices.cut(len(rows), size) if total is not None or each.scale != 1 else ():
                if total is None:
                    _divide(rows.entries(part)[1], each.scale)
                else:
                    total.add(*rows.entries(part), each.scale)
                yield
            total = rows if total is None else total
        if total is None:
            return False
        self._rows = np.empty_like(total.rows)
        for part in slices.cut_flat(len(total), 8):
            self._rows[part] = total.rows[part]
            yield
        self._row_sums = total.values
        return True

    def _mark_sent(self, contribution: Contribution, blocks: Array) -> None:
        sent = np.ones(len(blocks), bool)
        sent[list(contribution.spoiled_by_rows)] = False
        blocks |= sent

    def _finite_rows(self, contribution: Contribution) -> RowSums | None:
        rows = _pending(contribution).row_sums if contribution.row_pushes else None
        if rows is None or contribution.rows_screened:
            return rows
        contribution.rows_screened = arithmetic.all_finite(rows.values)
        return rows if contribution.rows_screened else slices.finish(self._screening(contribution))

    def _screening(self, contribution: Contribution) -> Work[RowSums | None]:
        """Gives a trainer's rows, less those that share a block with NaN or infinity."""
        rows = _pending(contribution).row_sums if contribution.row_pushes else None
        if rows is not None and rows.waiting:
            yield from rows.catching_up()
        if rows is None or contribution.rows_screened:
            return rows
        contribution.rows_screened = True
        parts, indices_of = slices.cut(len(rows), self._size), self.parameter.indices_of_rows
        spoiled: set[int] = set()
        for part in parts:
            if len(bad := rows.non_finite_rows(part)):
                spoiled.update(np.unique(indices_of(bad)).tolist())
            yield
        if spoiled:
            contribution.spoiled_by_rows, contribution.rejected = frozenset(spoiled), True
            for part in parts:
                rows.keep(part, ~np.isin(indices_of(rows.entries(part)[0]), list(spoiled)))
                yield
        return rows


def _pending(contribution: Contribution) -> PendingBlocks:
    # cast() would cost a call.
    pending: PendingBlocks = contribution.pending  # type: ignore[assignment]
    return pending


def _divide(values: Array, scale: float) -> None:
    if scale != 1.0:
        with np.errstate(all="ignore"):  # The update refuses what overflows.
            values /= scale
