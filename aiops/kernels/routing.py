"""What trainers and servers both do with a table's ids and rows. It loads numba, so a client
imports it with its first table. Nothing here holds the GIL for long, or shares any state."""

from __future__ import annotations

import secrets

import numpy as np

from aiops.kernels.compiler import inlined, kernel
from aiops.kernels.primitives import (
    PARTITION_BITS,
    ROWS_AHEAD,
    bits_of,
    mix,
    partition_of,
    prefetch,
)
from aiops.protocol.tables import flat_integers
from wire import Array

# Keeps any set of ids from crowding a hash map. No result depends on it.
SALT = secrets.randbits(63)
_SPARSE_IDS_MAX = 1 << 16

u64 = np.uint64


def shards_of(ids: Array, shards: int) -> Array:
    ids = flat_integers(ids)
    owners = np.empty_like(ids)
    _find_owners(ids, shards, owners)
    return owners


def checksums(values: Array, starts: Array) -> Array:
    """Returns 64 bits for each row. `starts` has where each begins, and where the last one ends."""
    sums = np.empty(len(starts) - 1, np.int64)
    _add_up_bits(values, starts, sums)
    return sums


@inlined
def shard_of(key: int, shards: int) -> int:
    shard: int = (partition_of(key) * shards) >> PARTITION_BITS
    return shard


@kernel("b1(i8[::1], i8, i8)")
def all_belong(ids: Array, shard: int, shards: int) -> bool:
    fine = True
    for i in range(len(ids)):
        fine &= shard_of(ids[i], shards) == shard
    return fine


@kernel("i8(i8)")
def slots_for(ids: int) -> int:
    """Returns how many hash slots `number_ids()` takes. While they fit the cache they stay mostly
    empty, because each collision is a mispredicted branch."""
    slots = 4
    while slots < ids * (4 if ids <= _SPARSE_IDS_MAX else 2):
        slots *= 2
    return slots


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
        # An empty slot leads to the id itself, so a new id, which comes at random, is no branch.
        slot, distinct[u64(count)] = places[i], ids[i]
        while True:
            found = slots[u64(slot)]
            place = found - 1 + ((count + 1) & -np.int64(found == 0))
            if distinct[u64(place)] == ids[i]:
                break
            slot = (slot + 1) & mask
        slots[u64(slot)], places[i] = place + 1, place
        count += found == 0
    return count


@kernel("i8(f4[::1], i8[::1], i8[::1], f4[::1], b1)")
def move_rows(rows: Array, starts: Array, chosen: Array, packed: Array, packs: bool) -> int:
    """Copies the chosen rows to lie end to end in `packed`, or unless `packs`, back from there.
    Returns their size. `packed` may be `rows` if `chosen` rises."""
    at = 0
    for row in chosen:
        for j in range(starts[row], starts[row + 1]):
            if packs:
                packed[u64(at)] = rows[u64(j)]
            else:
                rows[u64(j)] = packed[u64(at)]
            at += 1
    return at


@kernel("void(f4[::1], i8[::1], i8[::1])")
def _add_up_bits(values: Array, starts: Array, sums: Array) -> None:
    for row in range(len(sums)):
        total, start = u64(0), u64(starts[row])
        for j in range(u64(starts[row + 1]) - start):
            total += mix(u64(j) << u64(32) | u64(bits_of(values[start + j])))
        sums[row] = total


@kernel("void(i8[::1], i8, i8[::1])")
def _find_owners(ids: Array, shards: int, owners: Array) -> None:
    for i in range(len(ids)):
        owners[i] = shard_of(ids[i], shards)
