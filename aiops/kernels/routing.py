"""Removes repeats from a table's ids and deals them out to shards. It loads numba, so a client
imports it with its first table. Nothing here holds the GIL for long, or shares any state."""

from __future__ import annotations

import secrets

import numpy as np

from aiops.kernels.compiler import kernel
from aiops.kernels.primitives import (
    PARTITION_BITS,
    ROWS_AHEAD,
    mix,
    partition_of,
    prefetch,
    prefetch_row,
)
from aiops.protocol.tables import flat_integers, flat_rows, flat_target
from wire import Array

# Keeps any set of ids from crowding a hash map. No result depends on it.
SALT = secrets.randbits(63)
NO_COUNTS = np.empty(0, np.int64)
_COUNT_MAX = 1 << 31

u64 = np.uint64


class IdRouting:
    """The distinct ids of one batch, grouped by shard and otherwise in order of first occurrence.

    `ids[part(shard)]` go to a shard, `counts` says how often each occurred, and `ids[inverse]` is
    the flattened batch. If `unchanged`, that is `ids` itself, and rows need no `sum` or `expand`.
    """

    def __init__(self, batch: Array, shards: int) -> None:
        batch = flat_integers(batch)
        distinct, self.inverse = np.empty_like(batch), np.empty_like(batch)
        count = number_ids(empty_slots(len(batch)), SALT, distinct, 0, batch, self.inverse)
        self.ids, self.counts = np.empty(count, np.int64), np.zeros(count, np.int64)
        bounds = np.zeros(shards + 1, np.int64)
        places = shards_of(distinct[:count], shards)
        _group(distinct, places, bounds, self.ids, self.counts, self.inverse)
        self._bounds: list[int] = bounds.tolist()
        self.unchanged = shards == 1 and count == len(batch)

    def part(self, shard: int) -> slice:
        return slice(self._bounds[shard], self._bounds[shard + 1])

    def sum(self, values: Array, dim: int, out: Array | None = None) -> Array:
        """Adds up a row for each id of the batch, in batch order, to one for each of `ids`."""
        values = flat_rows(values, len(self.inverse), dim)
        sums, seen = flat_target(out, len(self.ids), dim), np.zeros_like(self.counts)
        add_rows(sums, seen, self.inverse, values, NO_COUNTS, dim, 1.0)
        return sums.reshape(-1, dim)

    def expand(self, rows: Array, dim: int, out: Array | None = None) -> Array:
        """Turns a row for each of `ids` into one for each id of the batch."""
        rows, target = flat_rows(rows, len(self.ids), dim), flat_target(out, len(self.inverse), dim)
        take_rows(rows, self.inverse, dim, target)
        return target.reshape(-1, dim)


def shards_of(ids: Array, shards: int) -> Array:
    ids = flat_integers(ids)
    owners = np.empty_like(ids)
    _find_owners(ids, shards, owners)
    return owners


def empty_slots(ids: int) -> Array:
    """Returns the hash slots for `number_ids`. They stay mostly empty, because each collision is a
    mispredicted branch."""
    return np.zeros(4 << ids.bit_length(), np.int32)


@kernel("i8(i4[::1], i8, i8[::1], i8, i8[::1], i8[::1])")
def number_ids(
    slots: Array, salt: int, distinct: Array, count: int, ids: Array, places: Array
) -> int:
    """Appends the new ids to the `count` distinct ones, notes each id's place among them, and
    returns the new count. A slot holds one more than a place, or zero."""
    mask = len(slots) - 1
    for i in range(len(ids)):
        places[i] = np.int64(mix(ids[i] ^ salt)) & mask
    for i in range(len(ids)):
        if i + ROWS_AHEAD < len(ids):
            prefetch(slots, places[i + ROWS_AHEAD])
        slot = places[i]
        while slots[slot] and distinct[slots[slot] - 1] != ids[i]:
            slot = (slot + 1) & mask
        if not slots[slot]:
            distinct[count] = ids[i]
            count += 1
            slots[slot] = count
        places[i] = slots[slot] - 1
    return count


@kernel("void(f4[::1], i8[::1], i8[::1], f4[::1], i8[::1], i8, f4)")
def add_rows(
    sums: Array, seen: Array, places: Array, values: Array, counts: Array, dim: int, divisor: float
) -> None:
    """Adds each row to the sum at its place, which it starts if `seen` is zero there. `seen` grows
    by the row's count, and by one if there are no counts."""
    for i in range(len(places)):
        place = places[i]
        at, src = u64(place * dim), u64(i * dim)
        if seen[place]:
            for j in range(u64(dim)):
                sums[at + j] += values[src + j] / divisor
        else:
            for j in range(u64(dim)):
                sums[at + j] = values[src + j] / divisor
        seen[place] += min(max(counts[i], 1), _COUNT_MAX) if len(counts) else 1


@kernel("i8(f4[::1], i8[::1], i8, f4[::1])")
def take_rows(source: Array, rows: Array, dim: int, target: Array) -> int:
    """Skips the rows that are negative, and returns their number."""
    skipped = 0
    for i in range(len(rows)):
        if i + ROWS_AHEAD < len(rows) and rows[i + ROWS_AHEAD] >= 0:
            prefetch_row(source, rows[i + ROWS_AHEAD] * dim, dim)
        if rows[i] < 0:
            skipped += 1
            continue
        at, src = u64(i * dim), u64(rows[i] * dim)
        for j in range(u64(dim)):
            target[at + j] = source[src + j]
    return skipped


@kernel("void(i8[::1], i8, i8[::1])")
def _find_owners(ids: Array, shards: int, owners: Array) -> None:
    for i in range(len(ids)):
        owners[i] = (partition_of(ids[i]) * shards) >> PARTITION_BITS


@kernel("void(" + ", ".join(["i8[::1]"] * 6) + ")")
def _group(
    distinct: Array, places: Array, bounds: Array, ids: Array, counts: Array, inverse: Array
) -> None:
    """Sorts ids by shard, stably. `places` comes as each id's shard, and leaves as its new
    place."""
    for i in range(len(places)):
        bounds[places[i] + 1] += 1
    start = 0
    for shard in range(1, len(bounds)):
        start, bounds[shard] = start + bounds[shard], start
    for i in range(len(places)):
        shard = places[i] + 1
        places[i] = bounds[shard]
        bounds[shard] += 1
        ids[places[i]] = distinct[i]
    for i in range(len(inverse)):
        inverse[i] = places[inverse[i]]
        counts[inverse[i]] += 1
