"""Turns what pipelines hold into NumPy arrays, exactly, and refuses nulls.

pandas, Arrow and torch are never imported: whoever has one of their objects has loaded them.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from aiops.errors import InvalidArgument, InvalidType
from wire import BFLOAT16, Array

Place: TypeAlias = tuple[int, ...]

_NEVER_NULL = {int, str, bytes}
_ARROW_LISTS = "ListType", "LargeListType", "ListViewType", "LargeListViewType"


class Column(NamedTuple):
    """Values in their shape. With `offsets`, list `i` is `values[offsets[i] : offsets[i + 1]]`."""

    values: Array
    offsets: Array | None = None

    def place(self, index: int) -> Place:
        """Says where the value with this flat index was in what the caller gave."""
        place = tuple(map(int, np.unravel_index(index, self.values.shape)))
        return place if self.offsets is None else (*_in_lists(self.offsets, place[0]), *place[1:])

    def first(self, test: Callable[[Any], bool]) -> tuple[Any, Place] | None:
        """Returns the first value that passes the test, and its place."""
        found = ((item, self.place(at)) for at, item in enumerate(self.values.flat) if test(item))
        return next(found, None)


def read(what: str, given: Any) -> Column:
    """Returns values that may share the caller's memory. Those that no dtype holds exactly come as
    Python objects. `what` is a plural, such as "ids of table 't'"."""
    if type(given) is np.ndarray:
        return _from_numpy(what, given)
    if _is(given, "torch", "Tensor"):
        return _from_torch(what, given)
    if isinstance(given, list | tuple | range):
        return _from_sequence(what, given)
    if (named := by_name(given)) is not None:
        return _side_by_side(what, named, len(given))
    if is_arrow(given):
        return _from_arrow(what, given, lambda at: (at,))
    if _is(given, "pandas", "Series", "Index") or _is(
        given, "pandas.api.extensions", "ExtensionArray"
    ):
        return _from_pandas(what, given)
    if isinstance(given, np.ma.MaskedArray):
        raise InvalidType(f"{what} have a mask; pass compressed() or filled() of them")
    return _from_sequence(what, given)


def by_name(given: Any) -> list[tuple[Any, Any]] | None:
    """Returns the names and columns of a DataFrame, or of an Arrow Table or RecordBatch."""
    if _is(given, "pandas", "DataFrame"):
        return list(given.items())
    if _is(given, "pyarrow", "Table", "RecordBatch"):
        return list(zip(given.schema.names, given.columns, strict=True))
    return None


def is_arrow(given: object) -> bool:
    return _is(given, "pyarrow", "Array", "ChunkedArray")


def is_jagged(given: Any) -> bool:
    return _is(given, "torch", "Tensor") and given.layout == sys.modules["torch"].jagged


def jagged_parts(what: str, tensor: Any) -> tuple[Any, Any]:
    """Returns a jagged tensor's values and offsets, on its device, for `between()`."""
    if tensor._ragged_idx != 1:
        raise InvalidArgument(
            f"{what} must be jagged in dimension 1, got shape {tuple(tensor.shape)}; transpose them"
        )
    tensor = tensor.contiguous()  # A narrowed one has gaps between its lists.
    return tensor.values(), tensor.offsets()


def between(values: Array, offsets: Array) -> Column:
    """Returns the lists between offsets, which need not span all the values."""
    return Column(values[offsets[0] : offsets[-1]], offsets.astype(np.int64) - offsets[0])


def at(place: Place) -> str:
    """Returns the words for a place, to follow a value in a message."""
    return f" at position {place[0] if len(place) == 1 else list(place)}" if place else ""


def _is(given: object, library: str, *kinds: str) -> bool:
    if (module := sys.modules.get(library)) is not None:
        for kind in kinds:
            if isinstance(given, getattr(module, kind, ())):
                return True
    return False


def _from_sequence(what: str, given: Any) -> Column:
    try:
        try:
            array = np.asarray(given)
        except ValueError:  # Its lists have unequal lengths.
            array = np.fromiter(given, object)
        # NumPy makes floats of [-1, 2**63], and text of [1, "a"].
        if array.dtype.kind not in "iuO" and isinstance(given, list | tuple | range):
            array = np.array(given, object)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidType(f"{what} cannot be read as a NumPy array: {error}") from None
    return _from_numpy(what, array)


def _from_numpy(what: str, array: Array) -> Column:
    if array.dtype.kind in "iu":
        return Column(array)
    column = _without_nulls(what, Column(array))
    if array.dtype.kind == "O" and array.ndim == 1 and array.size and _is_list(array[0]):
        return _without_nulls(what, _joined(what, array))
    return column


def _joined(what: str, lists: Array) -> Column:
    if (stray := Column(lists).first(lambda item: not _is_list(item))) is not None:
        raise InvalidType(
            f"{what} mix lists with {stray[0]!r}{at(stray[1])}; give each sample a list"
        )
    offsets = _offsets(np.fromiter(map(len, lists), np.int64, len(lists)))
    filled = [each for each in lists if len(each)]  # An empty array may have any dtype.
    kinds = {(each.dtype, each.shape[1:]) if type(each) is np.ndarray else None for each in filled}
    if len(kinds) == 1 and None not in kinds:
        return Column(np.concatenate(filled), offsets)
    items = (each.tolist() if hasattr(each, "tolist") else each for each in filled)
    return Column(np.fromiter(itertools.chain.from_iterable(items), object), offsets)


def _from_torch(what: str, tensor: Any) -> Column:
    torch = sys.modules["torch"]
    if tensor.layout == torch.jagged:
        return between(*(_from_torch(what, part).values for part in jagged_parts(what, tensor)))
    if tensor.is_nested or tensor.layout != torch.strided:
        raise InvalidType(
            f"{what} must be a plain or jagged tensor, got a {'nested ' * tensor.is_nested}one "
            f"with layout {tensor.layout}; nest them with layout=torch.jagged"
        )
    try:
        if tensor.dtype == torch.bfloat16:
            return Column(tensor.view(torch.int16).numpy(force=True).view(BFLOAT16))
        return _from_numpy(what, tensor.numpy(force=True))
    except (TypeError, RuntimeError) as error:
        raise InvalidType(f"{what} cannot be read as a NumPy array: {error}") from None


def _from_pandas(what: str, given: Any) -> Column:
    if isinstance(given.dtype, np.dtype):
        return _from_numpy(what, given.to_numpy())
    array = getattr(given, "array", given)
    if _is(array.dtype, "pandas", "ArrowDtype"):
        return read(what, array.__arrow_array__())
    if len(missing := np.flatnonzero(array.isna())):
        raise _null(what, (int(missing[0]),))
    if _is(array, "pandas", "Categorical"):
        return read(what, array.categories.take(array.codes))
    return _from_numpy(what, array.to_numpy(getattr(array.dtype, "numpy_dtype", None)))


def _from_arrow(what: str, array: Any, place: Callable[[int], Place]) -> Column:
    """`place` says where an element of `array` is in the outermost one."""
    if _is(array, "pyarrow", "ChunkedArray"):
        array = array.combine_chunks()
    if _is(array, "pyarrow", "DictionaryArray"):
        array = array.dictionary_decode()
    if array.null_count:
        raise _null(what, place(array.is_null().index(True).as_py()))
    if _is(array.type, "pyarrow", "FixedSizeListType"):
        size, offsets = array.type.list_size, None
        bounds = np.arange(len(array) + 1) * size
    elif _is(array.type, "pyarrow", *_ARROW_LISTS) and not _is(array, "pyarrow", "MapArray"):
        bounds = offsets = _offsets(array.value_lengths().to_numpy())
    else:
        return Column(array.to_numpy(zero_copy_only=False))

    def inner_place(index: int) -> Place:
        row, within = _in_lists(bounds, index)
        return *place(row), within

    values, inner_offsets = _from_arrow(what, array.flatten(), inner_place)
    if inner_offsets is not None:
        raise InvalidType(
            f"{what} can have one level of lists of any length, the outermost, and have the type "
            f"{array.type}; flatten() them"
        )
    if offsets is None:
        values = values.reshape(len(array), size, *values.shape[1:])
    return Column(values, offsets)


def _side_by_side(what: str, named: Sequence[tuple[Any, Any]], height: int) -> Column:
    arrays = []
    for name, given in named:
        values, offsets = read(own := f"{what}, in column {name!r},", given)
        if offsets is not None or values.ndim > 1:
            raise InvalidType(f"{own} are lists; pass that column by itself")
        arrays.append(values)
    if not arrays:
        return Column(np.empty((height, 0), np.int64))
    if len({each.dtype.kind for each in arrays}) > 1:  # int64 beside uint64 would become floats.
        arrays = [each.astype(object) for each in arrays]
    return Column(np.stack(arrays, 1))


def _without_nulls(what: str, column: Column) -> Column:
    values = column.values
    if values.dtype.kind == "T":  # NumPy's strings of any length, which may be missing.
        column = column._replace(values=(values := values.astype(object)))
    if values.dtype.kind == "f" and len(missing := np.flatnonzero(np.isnan(values))):
        raise _null(what, column.place(missing[0]), is_nan=True)
    may_have_one = values.dtype.kind == "O" and not set(map(type, values.flat)) <= _NEVER_NULL
    if may_have_one and (found := column.first(_is_null)) is not None:
        raise _null(what, found[1])
    return column


def _null(what: str, place: Place, is_nan: bool = False) -> InvalidArgument:
    floats = ". pandas turns integers beside a null into floats, so read ids with dtype='Int64'"
    return InvalidArgument(
        f"{what} have a null{' (NaN)' * is_nan}{at(place)}; drop it, or fill it with fillna() or "
        f"fill_null(), and a missing list with an empty one{floats * is_nan}"
    )


def _is_null(item: Any) -> bool:
    if isinstance(item, float | np.floating):
        return bool(item != item)
    pandas = sys.modules.get("pandas")
    return item is None or (pandas is not None and (item is pandas.NA or item is pandas.NaT))


def _is_list(item: object) -> bool:
    return isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0


def _offsets(lengths: Array) -> Array:
    return np.append(0, np.cumsum(lengths, dtype=np.int64))


def _in_lists(offsets: Array, index: int) -> tuple[int, int]:
    row = int(np.searchsorted(offsets, index, "right")) - 1
    return row, index - int(offsets[row])
