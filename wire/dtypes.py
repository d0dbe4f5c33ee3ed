"""Element types and their codes on the wire. NumPy's own strings cannot name bfloat16."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
_BYTE = np.dtype(np.uint8)
_first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer

DTYPES: dict[str, DType] = {
    "bool": np.dtype("?"),
    "i8": np.dtype("i1"),
    "i16": np.dtype("<i2"),
    "i32": np.dtype("<i4"),
    "i64": np.dtype("<i8"),
    "u8": _BYTE,
    "u16": np.dtype("<u2"),
    "u32": np.dtype("<u4"),
    "u64": np.dtype("<u8"),
    "f16": np.dtype("<f2"),
    "bf16": BFLOAT16,
    "f32": np.dtype("<f4"),
    "f64": np.dtype("<f8"),
    "c64": np.dtype("<c8"),
    "c128": np.dtype("<c16"),
}
CODES: dict[DType, str] = {dtype: code for code, dtype in DTYPES.items()}


def byte_view(tensor: Array) -> memoryview:
    """Returns a flat contiguous array's memory as bytes. Sockets miscount typed views on partial
    sends."""
    try:
        return tensor.data.cast("B")  # Twice as fast.
    except (TypeError, ValueError):  # Empty, or bfloat16.
        return tensor.view(_BYTE).data


def address_of(tensor: Array) -> int:
    """Returns the address of the array's first element."""
    try:
        return ctypes.addressof(_first_byte(tensor))  # Twice as fast.
    except (TypeError, ValueError):  # Read-only, strided, empty or bfloat16.
        return tensor.ctypes.data
