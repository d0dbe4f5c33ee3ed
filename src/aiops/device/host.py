"""Arrays in the host's memory. Contiguous ones are used as they are."""

from __future__ import annotations

import numbers

import numpy as np

from aiops.errors import InvalidArgument, InvalidType
from wire import BFLOAT16, Array, DType
from wire.dtypes import CODES


def as_array(what: str, value: object) -> Array:
    """For reading: an array, a number, or nested lists of numbers."""
    if type(value) is np.ndarray:
        return value
    readable = (np.ndarray, np.generic, numbers.Number, list, tuple)
    if not isinstance(value, readable) or isinstance(value, np.ma.MaskedArray):
        raise InvalidType(f"{what} must be a NumPy array, got {type(value).__name__}")
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InvalidType(f"{what} must be a NumPy array: {error}") from None


def wire_dtype(what: str, array: Array) -> DType:
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if dtype not in CODES:
        raise InvalidType(
            f"{what} has dtype {array.dtype}; it must be a boolean, an integer, or a real or "
            "complex float of up to 64 bits"
        )
    return dtype


def flattened(what: str, array: Array, dtype: DType, *, copy: bool = False) -> Array:
    """The elements in C order. It is a view where the layout and dtype allow."""
    if array.dtype == dtype:
        if array.flags.c_contiguous and not copy:
            return array.ravel()
        return array.flatten()
    source, target = _kind(wire_dtype(what, array)), _kind(dtype)
    if "bifc".index(source) > "bifc".index(target):
        raise InvalidType(f"{what} has dtype {array.dtype}, which {dtype} cannot hold; convert it")
    with np.errstate(over="ignore"):  # An overflow shows as infinity, which is refused later.
        converted = array.astype(dtype, order="C")
    if target == "i" and not np.array_equal(converted, array):
        raise InvalidArgument(f"{what} has values that {dtype} cannot hold")
    return converted.ravel()


def _kind(dtype: DType) -> str:
    return "f" if dtype == BFLOAT16 else dtype.kind.replace("u", "i")


class Destination:
    """An array that values are received into. One that a socket cannot write to directly (strided
    or byte-swapped) gets a contiguous twin, which `finish()` copies over."""

    def __init__(self, what: str, array: object) -> None:
        if not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray):
            raise InvalidType(
                f"{what} must be a NumPy array, as it is written in place; "
                f"got {type(array).__name__}"
            )
        if not array.flags.writeable:
            raise InvalidArgument(f"{what} is read-only, but is written in place; pass a copy")
        self.array: Array = np.asarray(array)
        self.shape = self.array.shape
        self.dtype = wire_dtype(what, self.array)
        self.direct = self.array.flags.c_contiguous and self.array.dtype.isnative
        self.flat = flattened(what, self.array, self.dtype)
        self._twin_changed = False

    def landing(self, span: slice) -> Array:
        self._twin_changed = not self.direct
        return self.flat[span]

    def put_rows(self, rows: Array, values: Array) -> None:
        """`values` holds whole rows end to end, and `rows` counts along the first axis."""
        put_rows(self.flat, rows, values)
        if not self.direct:
            self.array[rows] = values.reshape(-1, *self.shape[1:])

    def finish(self) -> None:
        if self._twin_changed:
            self._twin_changed = False
            self.array[...] = self.flat.reshape(self.shape)


def put_rows(flat: Array, rows: Array, values: Array) -> None:
    if values.size:
        row = np.dtype((np.void, values.nbytes // len(rows)))  # One memcpy for each.
        flat.view(row).put(rows, values.view(row))
