"""Bitmaps with a mark for each row of a table that has changed. Nothing here checks a size."""

from __future__ import annotations

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from aiops.kernels.compiler import inlined, kernel
from wire import Array

WORD_BITS = 64

u64 = np.uint64


@inlined
def mark(marks: Array, row: int) -> None:
    marks[u64(row) >> u64(6)] |= u64(1) << (u64(row) & u64(63))


@kernel("i8(u8[::1], i8, i8[::1])")
def take(marks: Array, start: int, rows: Array) -> int:
    """Lists and clears the marked rows from word `start` on, as many as fit, and counts them."""
    count = 0
    for word in range(start, len(marks)):
        while marks[word]:
            if count == len(rows):
                return count
            rows[count] = word * WORD_BITS + np.int64(trailing_zeros(marks[word]))
            marks[word] &= marks[word] - u64(1)
            count += 1
    return count


@kernel("i8(u8[::1], u8[::1])")
def add(marks: Array, more: Array) -> int:
    """Adds marks, of no more words, and returns how many of them are new."""
    count = 0
    for word in range(len(more)):
        new = more[word] & ~marks[word]
        if new:
            marks[word] |= new
        while new:
            new &= new - u64(1)
            count += 1
    return count


@kernel("i8(u8[::1], i8[::1], i8[::1])")
def move(marks: Array, sources: Array, targets: Array) -> int:
    """Lets the marks follow rows that have moved down. Returns how many were overwritten."""
    lost = 0
    for i in range(len(sources)):
        for row in (targets[i], sources[i]):
            word, bit = row >> 6, u64(1) << u64(row & 63)
            if word < len(marks) and marks[word] & bit:
                marks[word] ^= bit
                if row == sources[i]:
                    mark(marks, targets[i])
                else:
                    lost += 1
    return lost
