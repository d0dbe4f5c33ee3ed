"""Compresses an array where it lies, on its library's current stream, in operations that CuPy and
torch share. The bits are those of `aiops.kernels.codecs`, except that CuPy takes a subnormal
float32, one below 1.2e-38, for zero."""

from __future__ import annotations

from typing import Any

import numpy as np

from aiops.device.libraries import DeviceArray
from aiops.protocol.compression import (
    BFLOAT16_MAX,
    EXPONENT_BITS,
    FLOAT32_MAX,
    FLOAT32_TINY,
    FP16_UNIT,
    WORD,
    Layout,
)
from wire import DType

_FLOAT32 = np.dtype(np.float32)


class Residual:
    """What int8 has rounded away. A step's share is pending until the step counts."""

    def __init__(self) -> None:
        self.home: DeviceArray | None = None  # Says which library and device these belong to.
        self.carried: Any = None
        self.pending: Any = None

    def move_to(self, array: DeviceArray) -> None:
        if (type(self.home), self.home and self.home.device) != (type(array), array.device):
            self.home, self.carried, self.pending = array.empty((0,), array.dtype), None, None

    def settle(self, scale: float) -> None:
        assert self.home is not None
        with self.home.current():
            pending, self.pending = self.pending / scale, None
            self.carried = pending if self.carried is None else self.carried + pending

    def discard(self) -> None:
        self.pending = None


def encode(
    layout: Layout, array: DeviceArray, wide: DType, residual: Residual | None, unit: float
) -> DeviceArray:
    """Returns the words of a contiguous array. `wide` is the dtype that its sums are kept in."""
    xp, shape = array.library, (layout.groups, layout.group)
    with array.current():
        total = values = array.empty(shape, wide).native
        values.reshape(-1)[: array.size] = array.native.reshape(-1)
        values.reshape(-1)[array.size :] = 0
        if residual is not None:
            residual.move_to(array)
            if residual.pending is None and residual.carried is not None:
                total = values + unit * residual.carried
        x = array.empty(shape, _FLOAT32).native
        x[...] = xp.clip(total, -FLOAT32_MAX, FLOAT32_MAX) + (values - values)
        peak = xp.amax(xp.abs(x), 1).reshape(-1, 1)
        finite = xp.isfinite(peak)
        x = xp.where(finite, x, xp.zeros_like(peak))
        peak = xp.where(finite, peak, xp.ones_like(peak))
        result = array.empty((layout.groups, layout.group_words), WORD)
        words = result.native
        if layout.codec == "int8":
            scale = xp.clip(peak / xp.full_like(peak, 127), FLOAT32_TINY, None)
            words.view(xp.int8)[:, 4:] = codes = xp.round(x / scale)
            if residual is not None:
                pending = values - xp.clip(codes * scale, -FLOAT32_MAX, FLOAT32_MAX)
                pending = xp.where(finite, pending, xp.zeros_like(pending))
                residual.pending = (
                    pending if residual.pending is None else residual.pending + pending
                )
        elif layout.codec == "fp16":
            power = (peak.view(xp.int32) & EXPONENT_BITS).view(xp.float32)
            scale = xp.clip(power * FP16_UNIT, FLOAT32_TINY, None)
            words.view(xp.float16)[:, 2:] = x / scale
        else:
            scale, bits = xp.ones_like(peak), xp.clip(x, -BFLOAT16_MAX, BFLOAT16_MAX).view(xp.int32)
            words.view(xp.int16)[:, 2:] = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        words.view(xp.float32)[:, :1] = xp.where(finite, scale, xp.full_like(scale, np.nan))
    return result
