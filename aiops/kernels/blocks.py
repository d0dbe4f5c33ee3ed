"""Sums and applies the gradients of a bucket's blocks in one call.

The blocks lie in many arrays, so they are given by their addresses, and the caller keeps those
arrays alive. `sources` has a row for each trainer, in rank order, and a column for each block: the
address of its gradient, negated if that has 16 bits, or 0 if there is none. Where a gradient holds
NaN or infinity, it is left out, and `SPOILED` takes the place of its address.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from aiops.kernels import arithmetic
from aiops.kernels.compiler import inlined, kernel, linked
from aiops.kernels.primitives import LINE_BYTES, array_at, fence, stream_line
from wire import Array

# The columns of a table of blocks. All but the first are addresses, and an unused state's is 0.
SIZE, VALUES, MASTER, FIRST, SECOND, THIRD, STEPS = range(COLUMNS := 7)
WIDE, FLOAT16, BFLOAT16 = range(3)  # What the weights are.
WAITING, APPLIED, OVERFLOWED, NOT_SENT = range(4)  # What has become of a block.
SPOILED = 1
_STRIP = 256

_update, _all_finite = linked(arithmetic.update), linked(arithmetic.all_finite)
_widen_float16 = linked(arithmetic.widen_float16)
_narrow_float16 = linked(arithmetic.narrow_float16)
_widen_bfloat16 = linked(arithmetic.widen_bfloat16)
_narrow_bfloat16 = linked(arithmetic.narrow_bfloat16)


@inlined
def _address_of(array: Array) -> Any:
    return np.int64(array.ctypes.data)


@inlined
def _add(total: Array, values: Array, scale: float, is_first: bool) -> Any:
    """Says whether the values were finite."""
    fine = True
    if is_first:
        for i in range(len(values)):
            total[i] = values[i] / scale
            fine &= values[i] - values[i] == 0
    else:
        for i in range(len(values)):
            total[i] += values[i] / scale
            fine &= values[i] - values[i] == 0
    return fine


@kernel("i8(i8, i8[:, ::1], i8, f8[::1], {real}[::1], {real}[::1], b1)")
def sum_block(
    kind: int, sources: Array, block: int, scales: Array, total: Array, spare: Array, copy: bool
) -> int:
    """Sums one block's gradients in `total`, and returns the sum's address, or 0 if there are none.
    Unless `copy`, a gradient that is the sum already stays where it is. `spare` is for widening."""
    size, trainer, found = len(total), 0, 0
    while trainer < len(sources):
        address, scale = sources[trainer, block], total.dtype.type(scales[trainer])
        if address == 0 or address == SPOILED:
            trainer += 1
            continue
        if address < 0:
            halves, address = array_at(-address, size, np.uint16), _address_of(spare)
            if kind == FLOAT16:
                _widen_float16(halves, array_at(address, size, np.float32))
            else:
                _widen_bfloat16(halves, array_at(address, size, np.float32))
        values = array_at(address, size, total.dtype)
        if len(sources) == 1 and scale == 1 and not copy:
            fine, found = _all_finite(values), address
        else:
            fine, found = _add(total, values, scale, found == 0), _address_of(total)
        if fine:
            trainer += 1
        else:  # Checking while adding saves a pass, and costs a new start in this rare case.
            sources[trainer, block], trainer, found = SPOILED, 0, 0
    return found


_sum_block = linked(sum_block)


@inlined
def _stream(source: Array, target: Array, start: int, stop: int) -> int:
    """Copies past the caches, up to the last cache line that ends by `stop`, and returns where that
    is."""
    while start < stop and (_address_of(target) + start) % LINE_BYTES:
        target[start] = source[start]
        start += 1
    while start + LINE_BYTES <= stop:
        stream_line(target, source, start)
        start += LINE_BYTES
    return start


@kernel("i8(i8, {real}[::1], i8, i8, " + "i8[:, ::1], " * 3 + "f8[::1], {real}[::1], i8[::1])")
def update_blocks(
    rule: int,
    c: Array,
    step: int,
    kind: int,
    table: Array,
    sources: Array,
    targets: Array,
    scales: Array,
    scratch: Array,
    outcomes: Array,
) -> int:
    """Updates the waiting blocks whose next step is `step`, as `arithmetic.update()` does, and
    copies their new bytes to the `targets` that are not 0, which are laid out like `sources`.

    `scratch` has room for the largest block, or for two if the weights have 16 bits. `outcomes` has
    one entry more than there are blocks. Returns the next step of a block that still waits, or 0.
    """
    other_step, start = 0, outcomes[len(table) :]
    for block in range(len(table)):
        row, size = table[block], table[block, SIZE]
        steps = array_at(row[STEPS], 1, np.int64)
        if outcomes[block] != WAITING:
            continue
        if steps[0] + 1 != step:
            other_step = steps[0] + 1
            continue
        total = _sum_block(kind, sources, block, scales, scratch[:size], scratch[size:], False)
        if total == 0:
            outcomes[block] = NOT_SENT
            continue
        steps[0] = step
        g, w = array_at(total, size, c.dtype), array_at(row[MASTER], size, c.dtype)
        first, second = array_at(row[FIRST], size, c.dtype), array_at(row[SECOND], size, c.dtype)
        third = array_at(row[THIRD], size, c.dtype)
        nbytes = size * (c.itemsize if kind == WIDE else 2)
        fresh = array_at(row[VALUES], nbytes, np.uint8)
        # The first copy goes strip by strip with the update, and fills its waits for memory.
        beside = targets[0, block] if len(targets) and kind == WIDE else 0
        fine, copied, strip = True, 0, _STRIP if beside else size
        for at in range(0, size, strip):
            start[0], width = at, min(strip, size - at)
            fine &= _update(rule, c, g[at:], w, first, second, third, start, width)
            if beside:
                done = (at + width) * c.itemsize
                copied = _stream(fresh, array_at(beside, nbytes, np.uint8), copied, done)
        if kind != WIDE:
            wide, halves = (
                array_at(row[MASTER], size, np.float32),
                array_at(row[VALUES], size, np.uint16),
            )
            if kind == FLOAT16:
                _narrow_float16(wide, halves)
            else:
                _narrow_bfloat16(wide, halves)
        for reader in range(len(targets)):
            target = array_at(targets[reader, block], nbytes, np.uint8)
            for i in range(_stream(fresh, target, copied, len(target)), len(target)):
                target[i] = fresh[i]
            copied = 0
        outcomes[block] = APPLIED if fine else OVERFLOWED
    fence()
    return other_step
