"""Recognises the caller's arrays, without importing their libraries."""

from __future__ import annotations

import numbers
import sys
from typing import Any, TypeAlias

import numpy as np

from aiops.device import cuda, host
from aiops.device.libraries import CupyArray, DeviceArray, DeviceSpan, from_torch
from aiops.errors import InvalidArgument, InvalidType
from aiops.protocol import columns
from wire import Array, DType
from wire.dtypes import address_of

AnyArray: TypeAlias = Array | DeviceArray
Flat: TypeAlias = Array | DeviceSpan

_KINDS = "a NumPy array, a CuPy array or a torch tensor"
_DLPACK_HOST, _DLPACK_GPU = (1, 3), (2, 13)  # Plain and pinned; plain and managed.


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_foreign(value: object) -> bool:
    """Says whether this is an array of a library that may keep it on a GPU."""
    if isinstance(value, np.ndarray | np.generic) or columns.is_arrow(value):
        return False
    return hasattr(value, "__dlpack_device__") or _is_cupy(value)


def writable(what: str, value: object) -> AnyArray:
    """Returns the caller's array, uncopied, if it can be written in place."""
    array = _adopted(what, value)
    if array is None:
        raise InvalidType(
            f"{what} must be {_KINDS}, as it is written in place; got {type(value).__name__}"
        )
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise InvalidArgument(f"{what} is read-only, but is written in place; pass a copy")
    if array.size and any(n > 1 and not s for n, s in zip(array.shape, array.strides, strict=True)):
        raise InvalidArgument(f"{what} repeats its elements, but is written in place; pass a copy")
    return array


def readable(what: str, value: Any) -> AnyArray:
    """Returns an array to read, also of a DLPack array, a number, or nested lists."""
    if type(value) is np.ndarray:
        return value
    if (array := _adopted(what, value)) is not None:
        return array
    try:
        if isinstance(value, (np.generic, numbers.Number, list, tuple, range)):
            return np.asarray(value)
        if hasattr(value, "__dlpack_device__") and not isinstance(value, np.ndarray):
            kind, device = value.__dlpack_device__()
            if kind in _DLPACK_HOST:
                return np.from_dlpack(value)
            if kind in _DLPACK_GPU:
                with cuda.on(device):
                    return CupyArray(cuda.cupy().from_dlpack(value))
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InvalidType(f"{what} cannot be read as a NumPy array: {error}") from None
    raise InvalidType(f"{what} must be {_KINDS}, got {type(value).__name__}")


def _adopted(what: str, value: object) -> AnyArray | None:
    if isinstance(value, np.ndarray):
        return None if isinstance(value, np.ma.MaskedArray) else np.asarray(value)
    if is_tensor(value):
        array: AnyArray = from_torch(what, value)
        return array
    return CupyArray(value) if _is_cupy(value) else None


def _is_cupy(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def flattened(what: str, array: AnyArray, dtype: DType, *, copy: bool = False) -> Flat:
    """Returns the elements in C order, uncopied where layout and dtype allow. On a GPU, they are
    read as the work queued so far on the current stream leaves them."""
    if isinstance(array, np.ndarray):
        return host.flattened(what, array, dtype, copy=copy)
    if array.dtype != dtype:
        host.require_castable(what, array.dtype, dtype)
    if copy or array.dtype != dtype or not array.contiguous:
        array = array.copied(dtype)
    return DeviceSpan(array, array.fence(), 0, array.size)


def address(flat: Flat) -> int:
    """Returns the first element's address. Those of the host and of a GPU never collide."""
    return flat.pointer if isinstance(flat, DeviceSpan) else address_of(flat)
