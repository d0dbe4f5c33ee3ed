"""Sparse gradients, and the row ids that they and `pull_rows()` take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from aiops.errors import InvalidArgument, InvalidType
from wire import Array


@dataclass(frozen=True, eq=False)
class SelectedRows:
    """A gradient that is zero outside some rows: `values[i]` belongs to row `rows[i]`.

    Rows may repeat and come in any order. They are checked by `send_grad()`.
    """

    rows: Any
    values: Any


def row_ids(name: str, array: Array, height: int) -> Array:
    """A private int64 copy of the ids, in their shape, each checked to be a row of `name`."""
    if not array.size:
        return np.empty(array.shape, np.int64)
    if array.dtype.kind not in "iu" and not _are_python_integers(array):
        hint = "np.flatnonzero() for a mask, or astype(np.int64) for whole numbers"
        raise InvalidType(
            f"row ids of {name!r} must be integers, got dtype {array.dtype}; use {hint}"
        )
    lowest, highest = int(array.min()), int(array.max())
    if lowest < 0 or highest >= height:
        bad, fault = (lowest, "negative") if lowest < 0 else (highest, "too large")
        raise InvalidArgument(
            f"row id {bad} is {fault}: {name!r} has {height} rows, "
            f"so ids must be at least 0 and below {height}"
        )
    return array.astype(np.int64, order="C")


def _are_python_integers(array: Array) -> bool:
    """NumPy keeps integers beyond 64 bits as objects."""
    return array.dtype.kind == "O" and all(type(item) is int for item in array.flat)
