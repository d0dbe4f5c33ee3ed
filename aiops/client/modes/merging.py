"""Adds up gradients of one parameter on the host."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from aiops.client.gradients import Gradient, widened
from aiops.client.table_gradients import MergedIds
from aiops.kernels import arithmetic
from aiops.kernels.sums import RowSums
from aiops.protocol.placement import Placement
from aiops.protocol.spec import sum_dtype
from aiops.protocol.tables import TablePlacement
from wire import Array


class Merged:
    """The sum of a parameter's gradients. It is never larger than one dense and one sparse one."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.steps = 0  # How many steps are in the sum. Whoever adds them counts.
        self._dtype = sum_dtype(placement.spec.dtype)
        self._dense: Array | None = None
        self._blocks: set[int] = set()  # Those of `_dense` that hold something.
        self._rows: RowSums | None = None
        self._has_rows = False

    def __bool__(self) -> bool:
        return bool(self._blocks) or self._has_rows

    def add(self, gradient: Gradient, scale: float = 1.0) -> bool:
        """Adds `gradient / scale`. Returns False if it left out blocks with NaN or infinity, which
        would ruin the other steps in the sum."""
        values = gradient.values
        assert isinstance(values, np.ndarray)
        if gradient.rows is not None:
            return self._add_rows(gradient.rows, widened(values), scale)
        if self._dense is None:
            self._dense = np.empty(self.placement.size, self._dtype)
        blocks, fine = gradient.block_numbers(), True
        # A run at a time, while its blocks are alike.
        for first, count in self.placement.runs(blocks):
            run = range(first, first + count)
            alike = self._blocks.isdisjoint(run) or self._blocks.issuperset(run)
            if not (alike and self._add_blocks(run, values, scale)):
                for block in run:
                    fine &= self._add_blocks(range(block, block + 1), values, scale)
        return fine

    def total(self) -> Gradient:
        """Returns the sum, which is dense if any part was. Its arrays are valid until `clear()`."""
        placement, rows = self.placement, self._rows
        if not self._blocks:
            assert rows is not None
            return Gradient(placement, rows.values, rows.rows)
        assert self._dense is not None
        everything = range(len(placement.owners))
        for block in everything:
            if block not in self._blocks:
                self._dense[placement.span(block)] = 0
        if rows is not None and self._has_rows:
            arithmetic.add_rows_within(self._dense, 0, rows.rows, rows.values, placement.width, 1.0)
            rows.clear()
            self._blocks.update(everything)
        whole = len(self._blocks) == len(everything)
        return Gradient(placement, self._dense, None, None if whole else sorted(self._blocks))

    def gradients(self) -> Sequence[Gradient]:
        return [self.total()]

    def clear(self) -> None:
        self.steps, self._has_rows = 0, False
        self._blocks.clear()
        if self._rows is not None:
            self._rows.clear()

    def _add_blocks(self, blocks: range, values: Array, scale: float) -> bool:
        assert self._dense is not None
        span = self.placement.span(blocks.start, len(blocks))
        if not arithmetic.all_finite(part := widened(values[span])):
            return False
        if blocks.start in self._blocks:
            arithmetic.add_divided(self._dense[span], part, scale)
        else:
            with np.errstate(over="ignore"):  # The update refuses what overflows.
                np.divide(part, scale, out=self._dense[span])
            self._blocks.update(blocks)
        return True

    def _add_rows(self, rows: Array, values: Array, scale: float) -> bool:
        placement = self.placement
        if not (fine := arithmetic.all_finite(values)):
            matrix, blocks = values.reshape(len(rows), -1), placement.blocks_of_rows(rows)
            wanted = ~np.isin(blocks, blocks[~np.isfinite(matrix).all(axis=1)])
            rows, values = rows[wanted], matrix[wanted].ravel()
        if self._rows is None:
            self._rows = RowSums(placement.height, placement.width, self._dtype)
        self._rows.add(rows, values, scale)
        self._has_rows |= fine or bool(len(rows))
        return fine


Merger = Merged | MergedIds


def merger_for(placement: Placement) -> Merger:
    return MergedIds(placement) if isinstance(placement, TablePlacement) else Merged(placement)
