"""Arrays in the host's memory. Contiguous ones are used as they are."""

from __future__ import annotations

from typing import Protocol

import numpy as np
from numpy.lib.array_utils import byte_bounds

from aiops.errors import InvalidArgument, InvalidType
from wire import BFLOAT16, Array, DType
from wire.dtypes import CODES


def wire_dtype(what: str, dtype: DType) -> DType:
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    if native not in CODES:
        raise InvalidType(
            f"{what} has dtype {dtype}; it must be a boolean, an integer, or a real or "
            "complex float of up to 64 bits"
        )
    return native


def require_castable(what: str, source: DType, target: DType) -> None:
    if _rank(wire_dtype(what, source)) > _rank(target):
        raise InvalidType(f"{what} has dtype {source}, which {target} cannot hold; convert it")


def _rank(dtype: DType) -> int:
    return "bifc".index("f" if dtype == BFLOAT16 else dtype.kind.replace("u", "i"))


def flattened(what: str, array: Array, dtype: DType, *, copy: bool = False) -> Array:
    if array.dtype == dtype:
        return array.flatten() if copy else array.ravel()
    require_castable(what, array.dtype, dtype)
    with np.errstate(over="ignore"):  # An overflow shows as infinity, which is refused later.
        converted = array.astype(dtype, order="C")
    if dtype.kind in "iu" and not np.array_equal(converted, array):
        raise InvalidArgument(f"{what} has values that {dtype} cannot hold")
    return converted.ravel()


def put_rows(flat: Array, rows: Array, values: Array) -> None:
    if values.size:
        row = np.dtype((np.void, values.nbytes // len(rows)))  # One memcpy for each.
        flat.view(row).put(rows, values.view(row))


class Destination(Protocol):
    """An array that values are received into. A span counts elements in C order."""

    shape: tuple[int, ...]
    dtype: DType
    direct: bool  # Whether what has landed is in the array, without a `finish()`.

    def landing(self, span: slice) -> Array:
        """Returns host memory for these elements to be received in."""

    def landed(self, span: slice, values: Array) -> None: ...

    def put_rows(self, rows: Array, values: Array) -> None:
        """Writes whole rows, which lie end to end in `values`, along the first axis."""

    def finish(self) -> None: ...

    def bounds(self) -> tuple[int, int]:
        """Returns the addresses that are written to."""

    def shares_memory(self, other: Destination) -> bool: ...


class HostDestination:
    """A NumPy array that values are received into. One that a socket cannot write to, being
    strided or byte-swapped, gets a contiguous twin."""

    def __init__(self, what: str, array: Array) -> None:
        self.array = array
        self.shape: tuple[int, ...] = array.shape
        self.dtype = wire_dtype(what, array.dtype)
        self.direct = array.flags.c_contiguous and array.dtype.isnative
        self.flat = flattened(what, array, self.dtype)
        self._twin_changed = False

    def landing(self, span: slice) -> Array:
        return self.flat[span]

    def landed(self, span: slice, values: Array) -> None:
        self._twin_changed = not self.direct

    def put_rows(self, rows: Array, values: Array) -> None:
        put_rows(self.flat, rows, values)
        if not self.direct:
            self.array[rows] = values.reshape(-1, *self.shape[1:])

    def finish(self) -> None:
        if self._twin_changed:
            self._twin_changed = False
            self.array[...] = self.flat.reshape(self.shape)

    def bounds(self) -> tuple[int, int]:
        return byte_bounds(self.array)

    def shares_memory(self, other: Destination) -> bool:
        return isinstance(other, HostDestination) and np.shares_memory(self.array, other.array)
