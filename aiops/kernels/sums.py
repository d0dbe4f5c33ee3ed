"""Adds up sparse gradients."""

from __future__ import annotations

import numpy as np

from aiops.kernels import arithmetic
from wire import Array, DType


class RowSums:
    """Distinct rows and their sums. Repeats are added on arrival, so it never outgrows a dense
    gradient, and only the pages that it has used are resident."""

    def __init__(self, height: int, width: int, dtype: DType) -> None:
        self._width = width
        self._slots = np.zeros(height, np.int64)
        self._rows = np.empty(height, np.int64)
        self._sums = np.empty(height * width, dtype)
        self._count = 0

    @property
    def rows(self) -> Array:
        return self._rows[: self._count]

    @property
    def values(self) -> Array:
        return self._sums[: self._count * self._width]

    def add(self, rows: Array, values: Array, divisor: float = 1.0) -> None:
        self._count = arithmetic.sum_rows(
            self._slots, self._rows, self._sums, self._count, rows, values, self._width, divisor
        )

    def non_finite_rows(self) -> Array:
        if arithmetic.all_finite(self.values):
            return self.rows[:0]
        rows: Array = self.rows[~np.isfinite(self.values.reshape(-1, self._width)).all(axis=1)]
        return rows

    def keep(self, wanted: Array) -> None:
        rows, values = self.rows[wanted], self.values.reshape(-1, self._width)[wanted]
        self.clear()
        self.add(rows, values.reshape(-1))

    def clear(self) -> None:
        if self._count:
            self._slots[self.rows] = 0
            self._count = 0
