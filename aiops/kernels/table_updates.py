"""Sums the trainers' gradients of any number of tables, and applies the sums.

`aiops.kernels.table_rows` describes `pieces`. The sums lie in `ids`, `counts`, `rows` and `values`,
where each piece has `ROOM` for all the ids that it was sent. Nothing here checks a size.
"""

from __future__ import annotations

import numpy as np

from aiops.kernels import arithmetic, routing, table_kernels, table_rows
from aiops.kernels.compiler import kernel, linked
from aiops.kernels.primitives import ROWS_AHEAD, add_row, array_at, prefetch_row
from aiops.kernels.table_rows import (
    ABSENT,
    FINE,
    HEADER,
    ROOM,
    RULE,
    SIZE,
    START,
    STEP,
    STORED,
    VACANT,
    VALUES,
    VERSION,
    floats_at,
    header_at,
)
from wire import Array

# A *segment* is one message's rows of one table. It has the addresses of their arrays, of which
# the counts may be 0, and the rows that its ids were found in when the table had `FOUND_AT`.
PIECE, LENGTH, IDS, COUNTS, FOUND, FOUND_AT, GRADIENT, SPOILED = range(SEGMENT_COLUMNS := 8)
_COUNT_MAX = 1 << 31

_slots_for, _number_ids = linked(routing.slots_for), linked(routing.number_ids)
_all_finite, _sum_of_squares = linked(arithmetic.all_finite), linked(arithmetic.sum_of_squares)
_update, _update_ftrl = linked(arithmetic.update), linked(arithmetic.update_ftrl)
_update_rowwise, _admit = linked(arithmetic.update_rowwise), linked(table_kernels.admit)
_find_alive, _create = linked(table_rows.find_alive), linked(table_rows.create)
_free_expired, _touch = linked(table_rows.free_expired), linked(table_rows.touch)
_excess, _evict = linked(table_rows.excess), linked(table_rows.evict)

_SUMS = "i8[:, ::1], i8[::1], i8[::1], i8[::1], f4[::1]"  # pieces, ids, counts, rows, values


@kernel(f"void({_SUMS}, i8[:, ::1], f4[::1], i4[::1], b1, i8[::1])")
def add_segments(
    pieces: Array,
    ids: Array,
    counts: Array,
    rows: Array,
    values: Array,
    segments: Array,
    scales: Array,
    slots: Array,
    clears: bool,
    places: Array,
) -> None:
    """Adds each segment, divided by its scale, to its piece. Rows with NaN or infinity are left
    out, and mark the segment. A piece's segments must follow each other, since all use the same
    `slots`. Those are zeros at first, unless it `clears` them. `counts` are zeros at first."""
    for number in range(len(segments)):
        segment, scale = segments[number], scales[number]
        piece, length = pieces[segment[PIECE]], segment[LENGTH]
        table, start = header_at(piece[HEADER]), piece[START]
        own_slots, dim = slots[: _slots_for(piece[ROOM])], table.dim
        if not piece[SIZE]:
            piece[VERSION] = segment[FOUND_AT]
            for i in range(len(own_slots) if clears else 0):
                own_slots[i] = 0
        elif piece[VERSION] != segment[FOUND_AT]:
            piece[VERSION] = 0
        keys = array_at(segment[IDS], length, np.int64)
        seen = array_at(segment[COUNTS], length, np.int64)
        found = array_at(segment[FOUND], length, np.int64)
        grad = array_at(segment[GRADIENT], length * dim, np.float32)
        segment[SPOILED] = not _all_finite(grad)
        run = 1 if segment[SPOILED] else max(length, 1)
        for first in range(0, length, run):
            if segment[SPOILED] and not _all_finite(grad[first * dim : (first + 1) * dim]):
                continue
            some = keys[first : first + run]
            piece[SIZE] = _number_ids(own_slots, table.salt, ids[start:], piece[SIZE], some, places)
            for i in range(first, first + run):
                place = places[i - first]
                at, place = piece[VALUES] + place * dim, start + place
                if scale != 1:
                    for j in range(dim):
                        share = grad[np.uint64(i * dim + j)] / scale
                        to = np.uint64(at + j)
                        values[to] = values[to] + share if counts[place] else share
                else:
                    add_row(values, at, grad, i * dim, dim, 1.0, counts[place] > 0)
                counts[place] += min(max(seen[i], 1), _COUNT_MAX) if len(seen) else 1
                rows[place] = found[i]


@kernel("void(i8[:, ::1], f4[::1], f8[::1])")
def squared_norms(pieces: Array, values: Array, norms: Array) -> None:
    for number in range(len(pieces)):
        piece = pieces[number]
        size = piece[SIZE] * header_at(piece[HEADER]).dim
        norms[number] = _sum_of_squares(values[piece[VALUES] : piece[VALUES] + size])


@kernel("void(i8[:, ::1], i8[::1], i8[::1])")
def find(pieces: Array, ids: Array, rows: Array) -> None:
    """Finds the rows, and fills in `ABSENT`, `STORED`, and the `STEP` as the optimizer counts."""
    for piece in pieces:
        table, start, stop = header_at(piece[HEADER]), piece[START], piece[START] + piece[SIZE]
        found = rows[start:stop]
        piece[ABSENT] = _find_alive(piece[HEADER], piece[VERSION], ids[start:stop], found)
        piece[VERSION], piece[STORED], piece[VACANT] = table.version, table.stored, piece[ABSENT]
        # As in torch, the first gradient after momentum is switched on is not dampened.
        piece[STEP] = 1 + (table.momentum_steps if table.is_sgd else table.step)


@kernel(f"UniTuple(i8, 2)({_SUMS}, i8[:, ::1], i8[::1])")
def admit(
    pieces: Array,
    ids: Array,
    counts: Array,
    rows: Array,
    values: Array,
    scratch: Array,
    progress: Array,
) -> tuple[int, int]:
    """Gives rows to the absent ids that have occurred often enough, and takes the others out of
    their pieces. Beyond `VACANT` new rows it does that too, and sets `VACANT` to -1.

    Returns -1 when it is done. Or it returns a piece and a tag whose page is full, and goes on in
    the next call. `scratch` has four rows, and `progress` two zeros at first."""
    new_ids, new_rows, places = scratch[0], scratch[1], scratch[2]
    for number in range(len(pieces)):
        piece = pieces[number]
        if not piece[ABSENT]:
            continue
        header, start, (count, done) = piece[HEADER], piece[START], (progress[0], progress[1])
        table = header_at(header)
        if not count:
            for i in range(start, start + piece[SIZE]):
                if rows[i] < 0:
                    new_ids[count], places[count], scratch[3, count] = ids[i], i, counts[i]
                    count += 1
            _free_expired(header, new_ids[:count], new_rows)
            if table.places:
                enough, absent, count = array_at(new_rows.ctypes.data, count, np.bool_), count, 0
                _admit(
                    array_at(table.candidates, table.places, np.int64),
                    array_at(table.seen, table.places, np.int32),
                    table.first_partition,
                    table.buckets_each,
                    table.min_count,
                    new_ids[:absent],
                    scratch[3],
                    enough,
                )
                for i in range(absent):
                    new_ids[count], places[count] = new_ids[i], places[i]
                    count += enough[i]
            if count > piece[VACANT]:
                count, piece[VACANT] = piece[VACANT], -1
        made, tag = _create(header, new_ids[done:count], new_rows[done:count], True)
        if done + made < count:
            progress[0], progress[1] = count, done + made
            return number, tag
        for i in range(count):
            rows[places[i]] = new_rows[i]
        if count < piece[ABSENT]:
            kept, first, dim = 0, piece[VALUES], table.dim
            for i in range(piece[SIZE]):
                if rows[start + i] >= 0:
                    rows[start + kept] = rows[start + i]
                    add_row(values, first + kept * dim, values, first + i * dim, dim, 1.0, False)
                    kept += 1
            piece[SIZE] = kept
        piece[ABSENT] = progress[0] = progress[1] = 0
    return -1, 0


@kernel("void(i8[:, ::1], i8[::1], f4[::1], f4[:, ::1], i8[::1])")
def update(pieces: Array, rows: Array, values: Array, rules: Array, starts: Array) -> None:
    """Applies each piece with its `RULE`, a row of `rules` that `rules.table_rule()` has made.
    `FINE` is cleared where elements would not have been finite, and were left alone."""
    for piece in pieces:
        table, rule = header_at(piece[HEADER]), rules[piece[RULE]]
        own, grad = rows[piece[START] : piece[START] + piece[SIZE]], values[piece[VALUES] :]
        kind, c, dim, w = int(rule[0]), rule[4:], table.dim, floats_at(table.values)
        first = floats_at(table.first if rule[1] else 0)
        second = floats_at(table.second if rule[2] else 0)
        third = floats_at(table.third if rule[3] else 0)
        places, unit = starts[: len(own)], 1 if kind >= arithmetic.ROWWISE_ADAGRAD else dim
        for i in range(len(own)):
            places[i] = own[i] * table.stride * unit
            if i < ROWS_AHEAD:  # The kernels below prefetch only later ones.
                prefetch_row(w, own[i] * table.stride * dim, table.stride * dim)
        if kind == arithmetic.ROWWISE_ADAGRAD:
            piece[FINE] = _update_rowwise(c, grad, w, first, places, dim)
        elif kind == arithmetic.FTRL:
            piece[FINE] = _update_ftrl(c, grad, w, first, second, places, dim)
        else:
            piece[FINE] = _update(kind, c, grad, w, first, second, third, places, dim)
        _touch(piece[HEADER], own, table.step + 1)


@kernel("void(i8[:, ::1], f4[:, ::1], i8, i8[::1])")
def end_step(pieces: Array, rules: Array, expired: int, scratch: Array) -> None:
    """Counts the step. Unless `expired` is negative, it then evicts the rows beyond each table's
    share, and so many more expired ones than the piece has rows."""
    for piece in pieces:
        table = header_at(piece[HEADER])
        table.step += 1
        if table.momentum_steps or rules[piece[RULE], 0] == arithmetic.MOMENTUM:
            table.momentum_steps += 1
        if expired >= 0:
            excess = _excess(piece[HEADER])
            _evict(piece[HEADER], excess, max(excess, piece[SIZE] + expired), scratch)
