"""Adds up sparse gradients."""

from __future__ import annotations

import numpy as np

from aiops.kernels import arithmetic, routing
from wire import Array, DType

_DISTINCT_SHARE_MAX = 0.9  # With fewer repeats, summing costs more than sending them does.


def without_repeats(rows: Array, values: Array, width: int) -> tuple[Array, Array]:
    """Adds up the values of repeated rows, in their order, if there are enough of those."""
    slots = np.zeros(routing.slots_for(len(rows)), np.int32)
    distinct, places = np.empty_like(rows), np.empty_like(rows)
    count = routing.number_ids(slots, routing.SALT, distinct, 0, rows, places)
    if count > _DISTINCT_SHARE_MAX * len(rows):
        return rows, values
    sums = RowSums(count, width, values.dtype)
    sums.add(places, np.require(values, None, ("A", "W")))
    return distinct[:count], sums.values


class RowSums:
    """Distinct rows and their sums. Repeats are added on arrival, so it never outgrows a dense
    gradient, and only the pages that it has used are resident."""

    def __init__(self, height: int, width: int, dtype: DType) -> None:
        self._width = width
        self._slots = np.zeros(height, np.int64)
        self._rows = np.empty(height, np.int64)
        self._sums = np.empty(height * width, dtype)
        self._count = 0

    def __len__(self) -> int:
        return self._count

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

    def entries(self, part: slice) -> tuple[Array, Array]:
        """Returns views of some rows and their sums, as `add()` takes them."""
        return self._rows[part], self._sums[part.start * self._width : part.stop * self._width]

    def non_finite_rows(self, part: slice) -> Array:
        rows, values = self.entries(part)
        if arithmetic.all_finite(values):
            return rows[:0]
        bad: Array = rows[~np.isfinite(values.reshape(-1, self._width)).all(axis=1)]
        return bad

    def keep(self, part: slice, wanted: Array) -> None:
        """Drops the other rows of a part. It must be called for all parts, in order."""
        rows, values = self.entries(part)
        kept = rows[wanted], values.reshape(-1, self._width)[wanted].reshape(-1)
        self._slots[rows] = 0
        self._count *= part.start > 0
        self.add(*kept)

    def clear(self) -> None:
        if self._count:
            self._slots[self.rows] = 0
            self._count = 0
