"""Compresses values on the host, and restores them. `aiops.device.encoding` gives the same bits.

A group with NaN or infinity in it gets a scale of NaN. No finite value ever becomes infinite.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from aiops.kernels.arithmetic import narrow_bfloat16, narrow_float16, widen_bfloat16, widen_float16
from aiops.kernels.compiler import inlined, kernel
from aiops.protocol.compression import (
    BFLOAT16_MAX,
    EXPONENT_BITS,
    FLOAT32_MAX,
    FLOAT32_TINY,
    FP16_UNIT,
    GROUP_MAX,
    WORD,
    Layout,
)
from wire import Array

_FP16, _BF16, _INT8 = range(3)
_KINDS = {"fp16": _FP16, "bf16": _BF16, "int8": _INT8}
_VIEWS = "f4[::1], u2[::1], i1[::1]"

f32, u64 = np.float32, np.uint64


def encode(
    layout: Layout, values: Array, carried: Array, unit: float = 1.0, owed: Array | None = None
) -> Array:
    """Encodes `values + unit * carried`, where `carried` may be empty. For int8, `owed` gets
    `values` less what the codes stand for."""
    words = np.empty(values.size // layout.width * layout.row_words, WORD)
    scratch = np.empty(GROUP_MAX + 1, f32)
    shape = layout.width, layout.group, layout.group_words
    owed = values[:0] if owed is None else owed
    kind, bits = _KINDS[layout.codec], scratch.view(np.int32)
    _encode(kind, values, carried, unit, owed, *shape, scratch, bits, *_views(words))
    return words


def decode(layout: Layout, words: Array, out: Array, start: int | None = None) -> Array:
    """Fills `out` with whole rows, or with the values of the one row from `start` on."""
    width, skip = (layout.width, 0) if start is None else (out.size, start % layout.group)
    shape = width, skip, layout.group, layout.group_words
    _decode(_KINDS[layout.codec], *_views(words), *shape, np.empty(GROUP_MAX, f32), out)
    return out


def _views(words: Array) -> tuple[Array, Array, Array]:
    return words.view(f32), words.view(np.uint16), words.view(np.int8)


@inlined
def _within(value: Any, limit: Any) -> Any:
    """Lets NaN pass."""
    return limit if value > limit else (-limit if value < -limit else value)


@kernel(
    "void(i8, {real}[::1], {real}[::1], {real}, {real}[::1], i8, i8, i8, f4[::1], i4[::1], "
    + _VIEWS
    + ")"
)
def _encode(
    kind: int,
    values: Array,
    carried: Array,
    unit: float,
    owed: Array,
    width: int,
    group: int,
    group_words: int,
    x: Array,
    bits: Array,
    scales: Array,
    halves: Array,
    codes: Array,
) -> None:
    word, size, largest = 0, u64(group), f32(FLOAT32_MAX)
    for row in range(0, len(values), width):
        for start in range(row, row + width, group):
            at, n = u64(start), u64(min(group, row + width - start))
            if len(carried):
                for j in range(n):
                    value = values[at + j]
                    x[j] = _within(value + unit * carried[at + j], largest) + (value - value)
            else:
                for j in range(n):
                    value = values[at + j]
                    x[j] = _within(value, largest) + (value - value)
            x[n:size] = 0
            peak = np.int32(0)  # Magnitudes order as their bits do, and integers vectorise.
            for j in range(size):
                peak = max(peak, np.int32(bits[j] & 0x7FFFFFFF))
            finite = peak < EXPONENT_BITS
            if not finite:
                x[:size] = 0
            bits[GROUP_MAX] = peak & EXPONENT_BITS if kind == _FP16 else peak
            if kind == _INT8:
                scale, first = max(x[GROUP_MAX] / f32(127), f32(FLOAT32_TINY)), u64(4 * word + 4)
                scale = scale if finite else f32(1)
                for j in range(size):
                    x[j] = np.rint(x[j] / scale)
                    codes[first + j] = np.int32(x[j])
                if len(owed):
                    for j in range(n):
                        sent = _within(x[j] * scale, largest)
                        owed[at + j] = values[at + j] - sent if finite else 0
            elif kind == _FP16:
                scale = max(x[GROUP_MAX] * f32(FP16_UNIT), f32(FLOAT32_TINY))
                for j in range(size):
                    x[j] /= scale
                narrow_float16(x[:size], halves[2 * word + 2 :])
            else:
                scale = f32(1)
                for j in range(size):
                    x[j] = _within(x[j], f32(BFLOAT16_MAX))
                narrow_bfloat16(x[:size], halves[2 * word + 2 :])
            scales[word] = scale if finite else np.nan
            word += group_words


@kernel("void(i8, " + _VIEWS + ", i8, i8, i8, i8, f4[::1], {real}[::1])")
def _decode(
    kind: int,
    scales: Array,
    halves: Array,
    codes: Array,
    width: int,
    skip: int,
    group: int,
    group_words: int,
    x: Array,
    out: Array,
) -> None:
    word = 0
    for row in range(0, len(out), width):
        for start in range(row - skip, row + width, group):
            if kind == _INT8:
                first = u64(4 * word + 4)
                for j in range(u64(group)):
                    x[j] = codes[first + j]
            elif kind == _FP16:
                widen_float16(halves[2 * word + 2 : 2 * word + 2 + group], x)
            else:
                widen_bfloat16(halves[2 * word + 2 : 2 * word + 2 + group], x)
            low, high, scale = max(start, row), min(start + group, row + width), scales[word]
            at, source = u64(low), u64(low - start)
            for j in range(u64(high - low)):
                out[at + j] = _within(x[source + j] * scale, f32(FLOAT32_MAX))
            word += group_words
