"""Sparse gradients, and the row ids that they and `pull_rows()` take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from aiops.errors import InvalidArgument
from aiops.protocol.ids import integers
from wire import Array


@dataclass(frozen=True, eq=False)
class SelectedRows:
    """A gradient that is zero outside some rows: `values[i]` belongs to row `rows[i]`.

    Rows may repeat and come in any order. They are checked by `send_grad()`.
    """

    rows: Any
    values: Any


class RowSet:
    """Rows of a parameter. Time and resident memory follow their number, not its height."""

    def __init__(self, height: int) -> None:
        self._present = np.zeros(height, bool)
        self._rows = np.empty(height, np.int64)
        self._count = 0

    def __len__(self) -> int:
        return self._count

    @property
    def rows(self) -> Array:
        """A view, which holds until the next change."""
        return self._rows[: self._count]

    def add(self, distinct: Array) -> None:
        new = distinct[~self._present[distinct]]
        self._present[new] = True
        self._rows[self._count : self._count + len(new)] = new
        self._count += len(new)

    def take(self) -> Array:
        rows, self._count = self.rows.copy(), 0
        self._present[rows] = False
        return rows


def row_ids(name: str, ids: Any, height: int) -> Array:
    """Returns a private int64 copy of host ids, in their shape or flat if they are ragged, each
    checked to be a row of `name`."""
    array = integers(f"row ids of {name!r}", ids).values
    if not array.size:
        return np.empty(array.shape, np.int64)
    lowest, highest = int(array.min()), int(array.max())
    if lowest < 0 or highest >= height:
        bad, fault = (lowest, "negative") if lowest < 0 else (highest, "too large")
        raise InvalidArgument(
            f"row id {bad} is {fault}: {name!r} has {height} rows, "
            f"so ids must be at least 0 and below {height}"
        )
    return array.astype(np.int64, order="C")
