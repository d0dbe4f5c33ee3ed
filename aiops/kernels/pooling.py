"""A trainer's kernels for a batch of tables: removing repeats, pooling, and pooling's backward.

A *feature* is some ids of one table. The rows of the batch's distinct ids lie end to end in one
array, each from its entry of `starts` on, and `inverse` has each id's place among the distinct.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from aiops.kernels import routing
from aiops.kernels.compiler import inlined, kernel, linked
from aiops.kernels.primitives import add_row, array_at, prefetch_row
from aiops.kernels.routing import shard_of
from wire import Array

# The columns of `features`. A feature's ids begin at `FIRST`, and are cut into `BAGS` bags at the
# integers that `OFFSETS` points to, counted from the first of those. Without any, each id is a bag.
# `POOLED` points to a row for each bag, `STRIDE` values apart, and `WEIGHTS` to one for each id.
FIRST, IDS, BAGS, OFFSETS, WIDTH, POOLED, STRIDE, WEIGHTS, IS_MEAN = range(COLUMNS := 9)
_IDS_AHEAD = 12

u64 = np.uint64

_slots_for, _number_ids = linked(routing.slots_for), linked(routing.number_ids)


@kernel("i8(i8[:, ::1], i8[::1], i4[::1], i8, i8[::1], i8[::1], i8[:, ::1], i8[::1])")
def remove_repeats(
    features: Array,
    ids: Array,
    slots: Array,
    salt: int,
    distinct: Array,
    inverse: Array,
    sizes: Array,
    firsts: Array,
) -> int:
    """Lists each table's distinct ids, from its entry of `firsts` on, and returns their number.
    `features` has the table, first id and number of ids of each, in the order of the tables.
    `inverse` counts within a table, and `sizes` gets the number for each shard and table."""
    feature = total = 0
    for table in range(sizes.shape[1]):
        stop, most, count = feature, 0, 0
        while stop < len(features) and features[stop, 0] == table:
            stop, most = stop + 1, most + features[stop, 2]
        own_slots, own = slots[: _slots_for(most)], distinct[total:]
        for i in range(len(own_slots)):
            own_slots[i] = 0
        for each in range(feature, stop):
            start, end = features[each, 1], features[each, 1] + features[each, 2]
            count = _number_ids(own_slots, salt, own, count, ids[start:end], inverse[start:end])
        for i in range(count):
            sizes[shard_of(own[i], len(sizes)), table] += 1
        feature, firsts[table], total = stop, total, total + count
    firsts[sizes.shape[1]] = total
    return total


@kernel(
    "void(i8[:, ::1], i8[::1], i8[::1], i8[:, ::1], i8[::1], i8[::1], i8[:, :, ::1], i8[:, ::1])"
)
def deal(
    features: Array,
    distinct: Array,
    inverse: Array,
    sizes: Array,
    firsts: Array,
    widths: Array,
    cursors: Array,
    dealt: Array,
) -> None:
    """Sorts what `remove_repeats()` has found by shard, stably, and brings `inverse` up to date.
    The rows of `dealt` get the ids, how often each occurs, and `starts`."""
    ids, counts, starts, place, start = dealt[0], dealt[1], dealt[2], 0, 0
    for shard in range(len(sizes)):
        for table in range(len(widths)):
            cursors[table, shard, 0], cursors[table, shard, 1] = place, start
            place, start = place + sizes[shard, table], start + sizes[shard, table] * widths[table]
    starts[place] = start
    for table in range(len(widths)):
        for i in range(firsts[table], firsts[table + 1]):
            shard = shard_of(distinct[i], len(sizes))
            place, start = cursors[table, shard, 0], cursors[table, shard, 1]
            cursors[table, shard, 0], cursors[table, shard, 1] = place + 1, start + widths[table]
            ids[u64(place)], counts[u64(place)], starts[u64(place)] = distinct[i], 0, start
            distinct[i] = place
    for feature in features:
        places = distinct[firsts[feature[0]] :]
        for i in range(u64(feature[1]), u64(feature[1] + feature[2])):
            inverse[i] = places[u64(inverse[i])]
            counts[u64(inverse[i])] += 1


@kernel("i8(i8[:, ::1])")
def first_with_bad_offsets(features: Array) -> int:
    """Returns the first feature whose offsets fall, or do not span its ids, or else -1."""
    for number in range(len(features)):
        feature = features[number]
        offsets, fine = array_at(feature[OFFSETS], feature[BAGS] + 1, np.int64), True
        for bag in range(len(offsets) - 1):
            fine &= 0 <= offsets[bag] <= offsets[bag + 1]
        if (
            not fine
            or (offsets[-1] - offsets[0] if len(offsets) else feature[BAGS]) != feature[IDS]
        ):
            return number
    return -1


@inlined
def _arrays(feature: Array, inverse: Array) -> Any:
    return (
        inverse[feature[FIRST] : feature[FIRST] + feature[IDS]],
        array_at(feature[OFFSETS], feature[BAGS] + 1, np.int64),
        array_at(feature[WEIGHTS], feature[IDS], np.float32),
        array_at(feature[POOLED], 1, np.float32),
    )


@inlined
def _end_of(bag: int, offsets: Array, ids: int) -> Any:
    """The limit keeps a caller that changes the offsets meanwhile from crashing the process."""
    return min(offsets[u64(bag + 1)] - offsets[0], ids) if len(offsets) else bag + 1


_BATCH = "i8[:, ::1], i8[::1], i8[::1], f4[::1]"  # features, inverse, starts, rows


@kernel(f"void({_BATCH})")
def pool(features: Array, inverse: Array, starts: Array, rows: Array) -> None:
    """Writes each bag's sum or mean. An empty one gets zeros."""
    for feature in features:
        (places, offsets, weights, pooled), width, i = _arrays(feature, inverse), feature[WIDTH], 0
        for bag in range(feature[BAGS]):
            at, first, stop = bag * feature[STRIDE], i, _end_of(bag, offsets, len(places))
            prefetch_row(pooled, at + _IDS_AHEAD * feature[STRIDE], width)
            if stop <= first:
                for j in range(width):
                    pooled[u64(at + j)] = 0
            while i < stop:
                if i + _IDS_AHEAD < len(places):
                    prefetch_row(rows, starts[u64(places[u64(i + _IDS_AHEAD)])], width)
                start = starts[u64(places[u64(i)])]
                weight = weights[u64(i)] if len(weights) else np.float32(1)
                add_row(pooled, at, rows, start, width, weight, i > first)
                i += 1
            if feature[IS_MEAN] and stop - first > 1:
                for j in range(width):
                    pooled[u64(at + j)] /= np.float32(stop - first)


@kernel(f"void({_BATCH}, b1[::1])")
def spread(features: Array, inverse: Array, starts: Array, sums: Array, begun: Array) -> None:
    """Adds each bag's gradient to the sums of its ids, in order. `begun` is false at first."""
    for feature in features:
        (places, offsets, weights, grad), width, i = _arrays(feature, inverse), feature[WIDTH], 0
        for bag in range(feature[BAGS]):
            at, stop = bag * feature[STRIDE], _end_of(bag, offsets, len(places))
            share = np.float32(1) / np.float32(stop - i) if feature[IS_MEAN] else np.float32(1)
            prefetch_row(grad, at + _IDS_AHEAD * feature[STRIDE], width)
            while i < stop:
                if i + _IDS_AHEAD < len(places):
                    prefetch_row(sums, starts[u64(places[u64(i + _IDS_AHEAD)])], width)
                place = u64(places[u64(i)])
                weight = weights[u64(i)] * share if len(weights) else share
                add_row(sums, starts[place], grad, at, width, weight, begun[place])
                begun[place] = True
                i += 1


@kernel(f"void({_BATCH})", fastmath={"reassoc"})
def weigh(features: Array, inverse: Array, starts: Array, rows: Array) -> None:
    """Writes the gradient of each id's weight to `WEIGHTS`."""
    for feature in features:
        (places, offsets, products, grad), i = _arrays(feature, inverse), 0
        for bag in range(feature[BAGS]):
            at, stop = u64(bag * feature[STRIDE]), _end_of(bag, offsets, len(places))
            while i < stop:
                start, total = u64(starts[places[i]]), np.float32(0)
                for j in range(u64(feature[WIDTH])):
                    total += grad[at + j] * rows[start + j]
                products[i] = total
                i += 1
