"""Reads the ids of rows, as users hold them, and makes ids of text."""

from __future__ import annotations

import itertools
import reprlib
from typing import Any

import numpy as np
import xxhash

from aiops import checks
from aiops.errors import InvalidArgument, InvalidType
from aiops.protocol import columns
from aiops.protocol.columns import Column
from wire import Array


def table_ids(name: str, ids: Any) -> Array:
    """Returns a private int64 copy of host ids, in their shape, or flat if they are ragged. Those
    from 2**63 on keep their bits."""
    if type(ids) is np.ndarray and ids.dtype.kind in "iu":
        return ids.astype(np.int64, order="C")
    return table_column(name, ids).values


def table_column(name: str, ids: Any) -> Column:
    """Returns `table_ids()`, with the offsets of ragged ones."""
    values, offsets = integers(f"ids of table {name!r}", ids)
    if values.dtype.kind == "O":
        for extreme in values.min(), values.max():
            checks.integer(f"an id of table {name!r}", extreme, -(2**63), 2**64 - 1)
        values = np.array(values % 2**64, np.uint64)
    return Column(values.astype(np.int64, order="C"), offsets)


def integers(what: str, ids: Any) -> Column:
    """Returns ids with an integer dtype, or as Python's integers if int64 cannot hold them. They
    may share the caller's memory."""
    values, offsets = column = columns.read(what, ids)
    if offsets is not None and isinstance(ids, list | tuple):
        # As a list column, the result's shape would depend on whether the lengths happen to agree.
        raise InvalidArgument(
            f"{what} have lists of unequal lengths; join them into one, or make them a list "
            "column, as with np.fromiter(lists, object)"
        )
    if values.dtype.kind in "iu":
        return column
    if not values.size:
        return Column(np.empty(values.shape, np.int64), offsets)
    if values.dtype.kind != "O":
        raise _not_integers(what, values.dtype, "")
    if not all(map(_is_integer, set(map(type, values.flat)))):
        item, place = column.first(lambda item: not _is_integer(type(item))) or (None, ())
        kind = np.dtype(type(item)) if np.isscalar(item) else np.dtype(object)
        raise _not_integers(what, kind, f" ({_described(item, place)})")
    try:
        return Column(values.astype(np.int64), offsets)
    except OverflowError:
        return Column(np.array([*map(int, values.flat)], object).reshape(values.shape), offsets)


def hash_ids(values: Any) -> Any:
    """Returns an int64 id for each string or bytes object, in the input's shape: XXH64 with seed 0
    of its UTF-8 bytes. Lists of unequal lengths, and any list column, give a NumPy array of
    objects with an array of ids for each list, which counts as a list column."""
    what = "the values for hash_ids()"
    if isinstance(values, str | bytes | list | tuple):
        values = _as_objects(values)  # NumPy's own strings would lose the NULs at their end.
    column = columns.read(what, values)
    items = column.values.ravel().tolist()
    if not all(issubclass(kind, str | bytes) for kind in set(map(type, items))):
        item, place = column.first(lambda item: not isinstance(item, str | bytes)) or (None, ())
        raise InvalidType(
            f"hash_ids() takes strings or bytes, got {_described(item, place)}; integers are ids "
            "as they are, and anything else must be written as text first"
        )
    encoded = (item.encode() if isinstance(item, str) else item for item in items)
    try:
        bits = np.fromiter(map(xxhash.xxh64_intdigest, encoded), np.uint64, len(items))
    except UnicodeEncodeError as error:
        raise InvalidArgument(
            f"{what} must be valid Unicode, got {reprlib.repr(error.object)}; pass its bytes"
        ) from None
    ids = bits.view(np.int64).reshape(column.values.shape)
    if column.offsets is None:
        return ids[()]  # A scalar for a single string.
    spans = itertools.pairwise(column.offsets.tolist())
    return np.fromiter((ids[start:stop] for start, stop in spans), object)


def _as_objects(values: Any) -> Array:
    try:
        return np.array(values, object)
    except ValueError:  # It holds arrays of unequal shapes.
        return np.fromiter(values, object)


def _is_integer(kind: type) -> bool:
    return issubclass(kind, int | np.integer) and not issubclass(kind, bool | np.timedelta64)


def _described(item: Any, place: columns.Place) -> str:
    shown = item.item() if isinstance(item, np.generic) else item
    return f"the {type(item).__name__} {reprlib.repr(shown)}{columns.at(place)}"


def _not_integers(what: str, dtype: np.dtype[Any], example: str) -> InvalidType:
    if dtype.kind in "US":
        way_out = "make ids of text with aiops.hash_ids()"
    elif dtype.kind == "b":
        way_out = "use np.flatnonzero() for a mask"
    elif dtype.kind == "O":
        way_out = "pass an array, a tensor, a list, or a column of pandas or Arrow"
    else:
        way_out = "keep them as int64 from the start, as floats round large ids"
    got = "text" if dtype.kind in "US" else f"dtype {dtype}"
    return InvalidType(f"{what} must be integers, got {got}{example}; {way_out}")
