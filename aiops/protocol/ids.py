"""Reads the ids of a table's rows, as users hold them."""

from __future__ import annotations

from typing import Any

import numpy as np

from aiops import checks
from aiops.errors import InvalidArgument, InvalidType
from wire import Array


def table_ids(name: str, ids: Any) -> Array:
    """Returns a private int64 copy of host ids, in their shape. Those from 2**63 on keep their
    bits."""
    if isinstance(ids, np.ma.MaskedArray):
        raise InvalidType(f"ids of table {name!r} have a mask; pass ids.compressed()")
    try:
        array = np.asarray(ids)
    except ValueError:
        raise InvalidArgument(
            f"ids of table {name!r} have lists of unequal lengths; join them into one"
        ) from None
    if array.dtype.kind in "iu":
        return array.astype(np.int64, order="C")
    if not array.size:
        return np.empty(array.shape, np.int64)
    if array.dtype.kind == "O" or isinstance(ids, list | tuple):
        items = np.array(ids, object).reshape(-1)  # NumPy makes floats of [-1, 2**63].
        if all(type(item) is int or isinstance(item, np.integer) for item in items):
            what = f"an id of table {name!r}"
            bits = [checks.integer(what, item, -(2**63), 2**64 - 1) % 2**64 for item in items]
            return np.array(bits, np.uint64).view(np.int64).reshape(array.shape)
    raise InvalidType(
        f"ids of table {name!r} must be integers, got dtype {array.dtype}; keep them as int64 "
        "from the start, as floats round large ids, and hash text to 64 bits"
    )
