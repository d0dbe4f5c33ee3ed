"""The compiled arithmetic of parameters.

Nothing here checks an index or a size. There is no fastmath in any update: it would drop the
NaN checks, and make an element's result depend on where its block begins.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from aiops.kernels.compiler import inlined, kernel
from aiops.kernels.primitives import ROWS_AHEAD, bits_of, float_of, prefetch, prefetch_row
from wire import Array

SGD, MOMENTUM, ADAGRAD, RMSPROP, ADAM = range(5)
ROWWISE_ADAGRAD, FTRL = 5, 6  # These have kernels of their own, for tables alone.
_FLOAT32_MAX = np.finfo(np.float32).max

u32, u64 = np.uint32, np.uint64


@inlined
def _either(is_new: Any, new: Any, old: Any, c: Array) -> Any:
    """Subtracts a zero that LLVM cannot foresee. It would else store `new` under a mask, which
    takes AMD's processors longer than all the arithmetic."""
    return new if is_new else old - np.float32(len(c) == 0)


# Each rule updates a run of `n` elements, from `at` in the weights and state and from `src` in
# the gradient. Unsigned indices spare numba its negative-index test, which would stop vectorising.
# An element whose result is out of range stays as it was, and the rule then returns False.
# `c` holds the divisor, the largest weight, the largest state and the L2 decay, then the rule's
# own coefficients.


@inlined
def _sgd(w: Array, g: Array, c: Array, run: Any) -> Any:
    at, src, n = run
    divisor, limit, decay, lr = c[0], c[1], c[3], c[4]
    fine = True
    for j in range(n):
        old = w[at + j]
        new = old - lr * (g[src + j] / divisor + decay * old)
        ok = abs(new) <= limit
        w[at + j] = _either(ok, new, old, c)
        fine &= ok
    return fine


@inlined
def _momentum(w: Array, g: Array, c: Array, bs: Array, run: Any) -> Any:
    at, src, n = run
    divisor, limit, decay, lr = c[0], c[1], c[3], c[4]
    keep, take, from_gradient, from_buffer = c[5], c[6], c[7], c[8]
    fine = True
    for j in range(n):
        old, old_b = w[at + j], bs[at + j]
        grad = g[src + j] / divisor + decay * old
        b = keep * old_b + take * grad
        new = old - lr * (from_gradient * grad + from_buffer * b)
        ok = abs(new) <= limit
        w[at + j] = _either(ok, new, old, c)
        bs[at + j] = b if ok else old_b
        fine &= ok
    return fine


@inlined
def _adagrad(w: Array, g: Array, c: Array, sums: Array, run: Any) -> Any:
    at, src, n = run
    divisor, limit, state_limit, decay, lr, eps = c[0], c[1], c[2], c[3], c[4], c[5]
    fine = True
    for j in range(n):
        old, old_sum = w[at + j], sums[at + j]
        grad = g[src + j] / divisor + decay * old
        total = old_sum + grad * grad
        new = old - lr * (grad / (np.sqrt(total) + eps))
        ok = (abs(new) <= limit) & (total <= state_limit)
        w[at + j] = _either(ok, new, old, c)
        sums[at + j] = total if ok else old_sum
        fine &= ok
    return fine


@inlined
def _rmsprop(
    w: Array, g: Array, c: Array, state: Any, run: Any, centered: bool, has_momentum: bool
) -> Any:
    (vs, means, bs), (at, src, n) = state, run
    divisor, limit, state_limit, decay, lr, eps = c[0], c[1], c[2], c[3], c[4], c[5]
    alpha, take, momentum, zero = c[6], c[7], c[8], c[9]
    fine = True
    for j in range(n):
        old, old_v = w[at + j], vs[at + j]
        old_mean = means[at + j] if centered else zero
        old_b = bs[at + j] if has_momentum else zero
        grad = g[src + j] / divisor + decay * old
        v = alpha * old_v + take * grad * grad
        mean = old_mean + take * (grad - old_mean) if centered else zero
        # Rounding can push the variance of a steady gradient just below zero.
        b = momentum * old_b + grad / (np.sqrt(max(v - mean * mean, zero)) + eps)
        new = old - lr * b
        ok = (abs(new) <= limit) & (v <= state_limit)
        w[at + j] = _either(ok, new, old, c)
        vs[at + j] = v if ok else old_v
        if centered:
            means[at + j] = mean if ok else old_mean
        if has_momentum:
            bs[at + j] = b if ok else old_b
        fine &= ok
    return fine


@inlined
def _adam(w: Array, g: Array, c: Array, state: Any, run: Any, amsgrad: bool) -> Any:
    (ms, vs, peaks), (at, src, n) = state, run
    divisor, limit, state_limit, decay, lr, eps = c[0], c[1], c[2], c[3], c[4], c[5]
    take_m, keep_v, take_v, root_correction, shrink = c[6], c[7], c[8], c[9], c[10]
    fine = True
    for j in range(n):
        old, old_m, old_v = w[at + j], ms[at + j], vs[at + j]
        grad = g[src + j] / divisor + decay * old
        m = old_m + take_m * (grad - old_m)
        v = keep_v * old_v + take_v * grad * grad
        old_peak = peaks[at + j] if amsgrad else v
        peak = max(old_peak, v)
        new = old * shrink - lr * (m / (np.sqrt(peak) / root_correction + eps))
        ok = (abs(new) <= limit) & (v <= state_limit)
        w[at + j] = _either(ok, new, old, c)
        ms[at + j] = m if ok else old_m
        vs[at + j] = v if ok else old_v
        if amsgrad:
            peaks[at + j] = peak if ok else old_peak
        fine &= ok
    return fine


@kernel("b1(i8, " + "{real}[::1], " * 6 + "i8[::1], i8)")
def update(
    rule: int,
    c: Array,
    g: Array,
    w: Array,
    first: Array,
    second: Array,
    third: Array,
    starts: Array,
    width: int,
) -> bool:
    """Scales `g` and applies it to the runs of `width` elements that begin at `starts`: one run
    for a dense block, one per row for a sparse gradient. Unused state arrays are empty."""
    fine = True
    for i in range(len(starts)):
        if i + ROWS_AHEAD < len(starts):
            ahead = starts[i + ROWS_AHEAD]
            prefetch_row(w, ahead, width)
            prefetch_row(first, ahead, width)
            prefetch_row(second, ahead, width)
        state, run = (first, second, third), (u64(starts[i]), u64(i * width), u64(width))
        # Constant flags give each variant its own loop. Tested inside the loop, they become
        # masked stores to an empty array, which were 50 times slower.
        if rule == SGD:
            fine &= _sgd(w, g, c, run)
        elif rule == MOMENTUM:
            fine &= _momentum(w, g, c, first, run)
        elif rule == ADAGRAD:
            fine &= _adagrad(w, g, c, first, run)
        elif rule == ADAM and len(third):
            fine &= _adam(w, g, c, state, run, True)
        elif rule == ADAM:
            fine &= _adam(w, g, c, state, run, False)
        elif len(second) and len(third):
            fine &= _rmsprop(w, g, c, state, run, True, True)
        elif len(second):
            fine &= _rmsprop(w, g, c, state, run, True, False)
        elif len(third):
            fine &= _rmsprop(w, g, c, state, run, False, True)
        else:
            fine &= _rmsprop(w, g, c, state, run, False, False)
    return fine


@kernel("b1(" + "f4[::1], " * 4 + "i8[::1], i8)")
def update_rowwise(c: Array, g: Array, w: Array, sums: Array, rows: Array, width: int) -> bool:
    divisor, lr, decay, eps = c[0], c[1], c[2], c[3]
    fine = True
    for i in range(len(rows)):
        if i + ROWS_AHEAD < len(rows):
            prefetch_row(w, rows[i + ROWS_AHEAD] * width, width)
            prefetch(sums, rows[i + ROWS_AHEAD])
        at, src, squares = u64(rows[i] * width), u64(i * width), np.float32(0)
        for j in range(u64(width)):
            grad = g[src + j] / divisor + decay * w[at + j]
            squares += grad * grad
        total = sums[rows[i]] + squares / np.float32(width)
        if not total <= _FLOAT32_MAX:
            fine = False
            continue
        sums[rows[i]], root = total, np.sqrt(total) + eps
        for j in range(u64(width)):
            old = w[at + j]
            new = old - lr * ((g[src + j] / divisor + decay * old) / root)
            ok = abs(new) <= _FLOAT32_MAX
            w[at + j] = _either(ok, new, old, c)
            fine &= ok
    return fine


@kernel("b1(" + "f4[::1], " * 5 + "i8[::1], i8)")
def update_ftrl(
    c: Array, g: Array, w: Array, zs: Array, sums: Array, rows: Array, width: int
) -> bool:
    """Applies FTRL to rows. z, l1 and l2 are all multiplied by lr, so that lr may be zero."""
    divisor, lr, l1, l2, beta = c[0], c[1], c[2], c[3], c[4]
    fine = True
    for i in range(len(rows)):
        if i + ROWS_AHEAD < len(rows):
            ahead = rows[i + ROWS_AHEAD] * width
            prefetch_row(w, ahead, width)
            prefetch_row(zs, ahead, width)
            prefetch_row(sums, ahead, width)
        at, src = u64(rows[i] * width), u64(i * width)
        for j in range(u64(width)):
            old, old_z, old_sum, grad = w[at + j], zs[at + j], sums[at + j], g[src + j] / divisor
            total = old_sum + grad * grad
            old_root, root = np.sqrt(old_sum), np.sqrt(total)
            # A weight other than zero implies its z. Taking that one honours assigned weights.
            implied = -old * (beta + old_root + l2) - np.copysign(l1, old)
            z = implied if old != 0 else min(max(old_z, -l1), l1)
            z = -old * beta if (old_sum == 0) & (old_z == 0) else z
            z += lr * grad - (root - old_root) * old
            new = (min(max(z, -l1), l1) - z) / (beta + root + l2)
            new = old if beta + root == 0 else new
            ok = (abs(new) <= _FLOAT32_MAX) & (total <= _FLOAT32_MAX) & (abs(z) <= _FLOAT32_MAX)
            w[at + j] = _either(ok, new, old, c)
            zs[at + j] = z if ok else old_z
            sums[at + j] = total if ok else old_sum
            fine &= ok
    return fine


@kernel("void(u4[::1], i8[::1], i8, u4[::1])")
def gather_rows(source: Array, rows: Array, width: int, target: Array) -> None:
    for i in range(len(rows)):
        if i + ROWS_AHEAD < len(rows):
            prefetch_row(source, rows[i + ROWS_AHEAD] * width, width)
        at, src = u64(i * width), u64(rows[i] * width)
        for j in range(u64(width)):
            target[at + j] = source[src + j]


@kernel("b1({real}[::1])")
def all_finite(values: Array) -> bool:
    fine = True
    for i in range(len(values)):
        fine &= values[i] - values[i] == 0
    return fine


@kernel("void({real}[::1], {real}[::1], {real})")
def add_divided(total: Array, values: Array, divisor: float) -> None:
    for i in range(len(values)):
        total[i] += values[i] / divisor


@kernel("f8({real}[::1])", fastmath={"reassoc"})
def sum_of_squares(values: Array) -> float:
    total = 0.0
    for i in range(len(values)):
        value = np.float64(values[i])
        total += value * value
    return total


@kernel("i8(i8[::1], i8[::1], {real}[::1], i8, i8[::1], {real}[::1], i8, {real})")
def sum_rows(
    slots: Array,
    held_rows: Array,
    sums: Array,
    count: int,
    rows: Array,
    values: Array,
    width: int,
    divisor: float,
) -> int:
    """Adds rows to the `count` distinct ones held, in order, and returns the new count.
    `slots[row]` is one more than the row's place among them, or zero."""
    for i in range(len(rows)):
        if i + ROWS_AHEAD < len(rows):
            prefetch(slots, rows[i + ROWS_AHEAD])
        row, src = rows[i], u64(i * width)
        if slots[row]:
            at = u64((slots[row] - 1) * width)
            for j in range(u64(width)):
                sums[at + j] += values[src + j] / divisor
        else:
            at = u64(count * width)
            for j in range(u64(width)):
                sums[at + j] = values[src + j] / divisor
            held_rows[count] = row
            count += 1
            slots[row] = count
    return count


@kernel("void({real}[::1], i8, i8[::1], {real}[::1], i8, {real})")
def add_rows_within(
    block: Array, first_row: int, rows: Array, values: Array, width: int, divisor: float
) -> None:
    """Adds those rows that fall inside a dense block."""
    for i in range(len(rows)):
        start = (rows[i] - first_row) * width
        if 0 <= start < len(block):
            at, src = u64(start), u64(i * width)
            for j in range(u64(width)):
                block[at + j] += values[src + j] / divisor


# numba has no 16-bit floats, so they are handled as bits. Narrowing rounds to nearest even, and
# is only given values that the narrow type can hold.


@kernel("void(u2[::1], f4[::1])")
def widen_bfloat16(source: Array, target: Array) -> None:
    for i in range(len(source)):
        target[i] = float_of(u32(u32(source[i]) << u32(16)))


@kernel("void(f4[::1], u2[::1])")
def narrow_bfloat16(source: Array, target: Array) -> None:
    for i in range(len(source)):
        bits = bits_of(source[i])
        target[i] = (bits + u32(0x7FFF) + ((bits >> u32(16)) & u32(1))) >> u32(16)


@kernel("void(u2[::1], f4[::1])")
def widen_float16(source: Array, target: Array) -> None:
    for i in range(len(source)):
        sign, magnitude = u32(source[i] & 0x8000), u32(source[i] & 0x7FFF)
        exponent_shift = u32(0x70000000) if magnitude >= 0x7C00 else u32(0x38000000)
        normal = u32((magnitude << u32(13)) + exponent_shift)
        subnormal = bits_of(np.float32(np.int32(magnitude)) * np.float32(2.0**-24))
        bits = subnormal if magnitude < 0x400 else normal
        target[i] = float_of(u32(bits | (sign << u32(16))))


@kernel("void(f4[::1], u2[::1])")
def narrow_float16(source: Array, target: Array) -> None:
    for i in range(len(source)):
        bits = bits_of(source[i])
        magnitude = u32(bits & u32(0x7FFFFFFF))
        odd = (magnitude >> u32(13)) & u32(1)
        normal = u32(u32(magnitude - u32(0x38000000) + u32(0xFFF) + odd) >> u32(13))
        # Beside 0.5, a float32 has steps of 2**-24: the addition does the rounding.
        subnormal = u32(bits_of(float_of(magnitude) + np.float32(0.5)) - u32(0x3F000000))
        half = subnormal if magnitude < 0x38800000 else normal
        target[i] = half | ((bits >> u32(16)) & u32(0x8000))
