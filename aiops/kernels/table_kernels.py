"""The compiled parts of a table: its map, its order of use, admission and first values.

Nothing here checks an index or a size.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from aiops.kernels.compiler import inlined, kernel
from aiops.kernels.primitives import (
    ROWS_AHEAD,
    bits_of,
    float_of,
    mix,
    partition_of,
    prefetch,
)
from wire import Array

PAGE_BITS = 12
PAGE_SLOTS = 1 << PAGE_BITS
_PAGE_FULL = PAGE_SLOTS * 4 // 5
_IN_PAGE = PAGE_SLOTS - 1
_LOW_HALF = (1 << 32) - 1
TALLY_NAMES = "height", "first_free", "stored", "version"  # That rises if a row comes or goes.
_HEIGHT, _FIRST_FREE, _STORED, _VERSION = range(TALLY := len(TALLY_NAMES))
BUCKET = 8
CONSTANT, UNIFORM, NORMAL = range(3)

f32, i32, i64, u32, u64 = np.float32, np.int32, np.int64, np.uint32, np.uint64

# A slot of the map holds an id's 32-bit tag above its row plus one, or zero. The tag's high bits
# choose a page through the directory, and its low bits the slot where probing starts.
_MAP = "i8[::1], i4[::1], i8[::1], i8"  # slots, directory, keys, salt


@inlined
def _tag(key: int, salt: int) -> Any:
    """Returns an id's 32-bit tag. Low tags are twice as dense as high ones: were they even, all
    pages would split at once."""
    hashed = mix(key ^ salt)
    x = hashed >> u64(32)
    skewed = (x + x + ((x * x) >> u64(32))) // u64(3)
    return (i64(skewed) & ~_IN_PAGE) | (i64(hashed) & _IN_PAGE)


@inlined
def _home(directory: Array, tag: int) -> Any:
    return (i64(directory[u64((tag * len(directory)) >> 32)]) << PAGE_BITS) | (tag & _IN_PAGE)


@inlined
def _next(slot: int) -> int:
    return (slot & ~_IN_PAGE) | ((slot + 1) & _IN_PAGE)


@inlined
def _probe(slots: Array, keys: Array, slot: int, tag: int, key: int) -> int:
    """Returns the key's slot, or the empty one where it belongs."""
    while slots[slot]:
        if (slots[slot] >> 32) & _LOW_HALF == tag and keys[(slots[slot] & _LOW_HALF) - 1] == key:
            break
        slot = _next(slot)
    return slot


@kernel(f"i8({_MAP}, i8[::1], i8[::1])")
def find(slots: Array, directory: Array, keys: Array, salt: int, ids: Array, rows: Array) -> int:
    """Writes each id's row or -1, and returns the number of the latter. It takes a pass for each
    cache miss of a look-up, so that the misses of many ids overlap."""
    for i in range(len(ids)):
        rows[i] = _tag(ids[i], salt)
    for i in range(min(ROWS_AHEAD, len(ids))):
        prefetch(slots, _home(directory, rows[i]))
    for i in range(len(ids)):
        if i + ROWS_AHEAD < len(ids):
            ahead = _home(directory, rows[i + ROWS_AHEAD])
            prefetch(slots, ahead)
            prefetch(slots, ahead + 4)
        slot = _home(directory, rows[i])
        while slots[u64(slot)] and (slots[u64(slot)] >> 32) & _LOW_HALF != rows[i]:
            slot = _next(slot)
        rows[i] = (slots[u64(slot)] & _LOW_HALF) - 1
        if i < 2 * ROWS_AHEAD:
            prefetch(keys, rows[i])
    absent = 0
    for i in range(len(ids)):
        if i + 2 * ROWS_AHEAD < len(ids):
            prefetch(keys, rows[i + 2 * ROWS_AHEAD])
        if rows[i] >= 0 and keys[rows[i]] != ids[i]:  # Another id has the same tag.
            tag = _tag(ids[i], salt)
            rows[i] = (
                slots[_probe(slots, keys, _home(directory, tag), tag, ids[i])] & _LOW_HALF
            ) - 1
        absent += rows[i] < 0
    return absent


@inlined
def take_free_row(keys: Array, tally: Array) -> int:
    """Returns a free row below the height, or -1."""
    while tally[_FIRST_FREE] > tally[_HEIGHT]:
        tally[_FIRST_FREE] = keys[tally[_FIRST_FREE] - 1]
    row: int = tally[_FIRST_FREE] - 1
    if row >= 0:
        tally[_FIRST_FREE] = keys[row]
    return row


@kernel(f"void({_MAP}, i8, i8)")
def renumber(
    slots: Array, directory: Array, keys: Array, salt: int, row: int, free_row: int
) -> None:
    """Gives an id another row."""
    tag = _tag(keys[row], salt)
    slots[_probe(slots, keys, _home(directory, tag), tag, keys[row])] += free_row - row
    keys[free_row] = keys[row]


@kernel(f"UniTuple(i8, 2)({_MAP}, i4[::1], i8[::1], i8[::1], i8[::1])")
def insert(
    slots: Array,
    directory: Array,
    keys: Array,
    salt: int,
    fills: Array,
    tally: Array,
    ids: Array,
    rows: Array,
) -> tuple[int, int]:
    """Gives ids rows until it meets a full page. Returns how many it did, and the next one's tag.
    The key of a free row is the next free row plus one. Packing leaves some above the height."""
    for i in range(len(ids)):
        if i + ROWS_AHEAD < len(ids):
            prefetch(slots, _home(directory, _tag(ids[i + ROWS_AHEAD], salt)))
        tag = _tag(ids[i], salt)
        slot = _probe(slots, keys, _home(directory, tag), tag, ids[i])
        if not slots[slot]:
            if fills[slot >> PAGE_BITS] >= _PAGE_FULL:
                return i, tag
            row = take_free_row(keys, tally)
            if row < 0:
                row = tally[_HEIGHT]
                tally[_HEIGHT] += 1
            keys[row], slots[slot] = ids[i], (tag << 32) | (row + 1)
            fills[slot >> PAGE_BITS] += 1
            tally[_STORED] += 1
            tally[_VERSION] += 1
        rows[i] = (slots[slot] & _LOW_HALF) - 1
    return len(ids), 0


@kernel("void(i8[::1], i4[::1], i4[::1], i8[::1])")
def refile(slots: Array, directory: Array, fills: Array, entries: Array) -> None:
    for i in range(len(entries)):
        slot = _home(directory, (entries[i] >> 32) & _LOW_HALF)
        while slots[u64(slot)]:
            slot = _next(slot)
        slots[u64(slot)] = entries[i]
        fills[slot >> PAGE_BITS] += 1


@kernel(f"void({_MAP}, i4[::1], i8[::1], i8[::1])")
def remove(
    slots: Array, directory: Array, keys: Array, salt: int, fills: Array, tally: Array, rows: Array
) -> None:
    """Frees distinct rows. Later entries move up into the gap, so it leaves no tombstones."""
    for i in range(len(rows)):
        if i + ROWS_AHEAD < len(rows):
            prefetch(slots, _home(directory, _tag(keys[rows[i + ROWS_AHEAD]], salt)))
        row = rows[i]
        gap = _home(directory, _tag(keys[row], salt))
        while slots[gap] & _LOW_HALF != row + 1:
            gap = _next(gap)
        slot = _next(gap)
        while slots[slot]:
            if (slot - (slots[slot] >> 32)) & _IN_PAGE >= (slot - gap) & _IN_PAGE:
                slots[gap] = slots[slot]
                gap = slot
            slot = _next(slot)
        slots[gap] = 0
        fills[gap >> PAGE_BITS] -= 1
        keys[row] = tally[_FIRST_FREE]
        tally[_FIRST_FREE] = row + 1
        tally[_STORED] -= 1
        tally[_VERSION] += 1


# The rows in use form a ring in the order of their stamps. Node 0 closes it, and a row's node is
# the row plus one. `links` holds each node's older neighbour, then its newer one.


@kernel("void(i4[::1], i8[::1], i8[::1], i8)")
def restamp(links: Array, stamps: Array, rows: Array, clock: int) -> None:
    """Makes the rows the newest, stamped from `clock` on. A clock of zero takes them out."""
    for i in range(len(rows)):
        if i + ROWS_AHEAD < len(rows):
            prefetch(stamps, rows[i + ROWS_AHEAD])
            prefetch(links, 2 * rows[i + ROWS_AHEAD] + 2)
        node = rows[i] + 1
        if stamps[node - 1]:
            older, newer = links[2 * node], links[2 * node + 1]
            links[2 * older + 1], links[2 * newer] = newer, older
        stamps[node - 1] = clock + i if clock else 0
        if clock:
            newest = links[0]
            links[2 * node], links[2 * node + 1] = newest, 0
            links[2 * newest + 1], links[0] = node, node


@kernel("i8(i4[::1], i8[::1], i8, i8, i8[::1])")
def oldest(links: Array, stamps: Array, at_least: int, horizon: int, rows: Array) -> int:
    """Lists the `at_least` oldest rows, and more while they are stamped before `horizon`."""
    node, count = links[1], 0
    while node and count < len(rows) and (count < at_least or stamps[node - 1] < horizon):
        rows[count] = node - 1
        node, count = links[2 * node + 1], count + 1
    return count


@kernel("void(i8[::1], i8[::1], i8[::1], i8[::1])")
def deal(items: Array, groups: Array, places: Array, ordered: Array) -> None:
    """Puts each item at its group's place in `ordered`, and moves that place on."""
    for i in range(len(items)):
        ordered[places[groups[i]]] = items[i]
        places[groups[i]] += 1


@inlined
def _bucket(key: int, first_partition: int, buckets_each: int, places: int) -> Any:
    within = (i64(mix(key) & u64(_LOW_HALF)) * buckets_each) >> 32
    start = ((partition_of(key) - first_partition) * buckets_each + within) * BUCKET
    return min(max(start, 0), places - BUCKET)  # Another shard's id stays inside the arrays.


@kernel("void(i8[::1], i4[::1], i8, i8, i8, i8[::1], i8[::1], b1[::1])")
def admit(
    keys: Array,
    seen: Array,
    first_partition: int,
    buckets_each: int,
    min_count: int,
    ids: Array,
    counts: Array,
    admitted: Array,
) -> None:
    """Counts ids, and forgets those that it admits. A bucket runs from newest to oldest."""
    for i in range(len(ids)):
        if i + ROWS_AHEAD < len(ids):
            ahead = _bucket(ids[i + ROWS_AHEAD], first_partition, buckets_each, len(keys))
            prefetch(keys, ahead)
            prefetch(seen, ahead)
        first = at = _bucket(ids[i], first_partition, buckets_each, len(keys))
        last = first + BUCKET - 1
        while at < last and seen[at] and keys[at] != ids[i]:
            at += 1
        before = seen[at] if keys[at] == ids[i] else 0
        total = before + min(max(counts[i], 1), min_count)
        admitted[i] = total >= min_count
        if total < min_count:
            while at > first:
                keys[at], seen[at] = keys[at - 1], seen[at - 1]
                at -= 1
            keys[at], seen[at] = ids[i], total
        elif before:
            while at < last:
                keys[at], seen[at] = keys[at + 1], seen[at + 1]
                at += 1
            seen[at] = 0


# First values use only arithmetic that IEEE 754 defines exactly, so every machine gives the same
# bits. It also vectorises, which the C library's logarithm and sine do not.


@inlined
def _scramble(value: Any) -> Any:
    """MurmurHash3's permutation of 32 bits."""
    x = u32(value)
    x = u32(u32(x ^ (x >> u32(16))) * u32(0x85EBCA6B))
    x = u32(u32(x ^ (x >> u32(13))) * u32(0xC2B2AE35))
    return u32(x ^ (x >> u32(16)))


@inlined
def _fraction(bits: Any) -> Any:
    return f32(i32(bits >> u32(8))) * f32(2.0**-24)


@inlined
def _normal(first: Any, second: Any) -> Any:
    """Returns box and Muller's sqrt(-2 ln u) * sin(x), by the series of atanh and of the sine."""
    bits = bits_of(f32(1) - _fraction(first))
    exponent = f32(i32(bits >> u32(23))) - f32(127)
    mantissa = float_of(u32((bits & u32(0x7FFFFF)) | u32(0x3F800000)))
    s = (mantissa - f32(1)) / (mantissa + f32(1))
    t = s * s
    atanh = s * (f32(1) + t * (f32(1 / 3) + t * (f32(1 / 5) + t * (f32(1 / 7) + t * f32(1 / 9)))))
    radius = np.sqrt(abs(exponent * f32(2 * 0.6931471805599453) + f32(4) * atanh))
    x = (_fraction(second) - f32(0.5)) * f32(np.pi)
    y = x * x
    tail = f32(1 / 120) - y * (f32(1 / 5040) - y * f32(1 / 362880))
    return radius * x * (f32(1) - y * (f32(1 / 6) - y * tail))


@kernel("void(i8, f4, f4, u8, i8, f4[::1])")
def first_value(kind: int, shift: float, scale: float, seed: int, key: int, row: Array) -> None:
    stream = mix(mix(seed) ^ mix(key))
    low, high = u32(stream), u32(stream >> u64(32))
    if kind == CONSTANT:
        for j in range(u64(len(row))):
            row[j] = shift
    elif kind == UNIFORM:
        for j in range(u64(len(row))):
            row[j] = shift + scale * _fraction(_scramble(_scramble(low + u32(j)) ^ high))
    else:
        for j in range(u64(len(row))):
            first = _scramble(low + u32(j))
            second = _scramble(first ^ high)
            row[j] = shift + scale * _normal(_scramble(second + low), second)
