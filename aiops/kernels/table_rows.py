"""Finds, reads, makes and evicts the rows of tables, given the address of each table's header.

A call for many tables takes `pieces`, a matrix with a row for each table: its ids lie from `START`
on in arrays that all share, and its values from `VALUES` on. Nothing here checks a size.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from aiops.kernels import table_kernels
from aiops.kernels.compiler import inlined, kernel, linked
from aiops.kernels.primitives import ROWS_AHEAD, add_row, array_at, prefetch, prefetch_row
from aiops.kernels.table_changes import mark
from aiops.kernels.table_kernels import TALLY, TALLY_NAMES, take_free_row
from wire import Array

# All that the kernels know of a table. An array is given by its address, which is 0 for none.
HEADER_TYPE = np.dtype(
    [
        *((name, np.int64) for name in TALLY_NAMES),  # First, so the header is also the `tally`.
        *((name, np.int64) for name in ("slots", "directory", "directory_size", "salt")),
        *((name, np.int64) for name in ("keys", "stamps", "links", "fills")),
        # The optimizer's state, in the order of `rules.slots()`. A stride counts in fields.
        *((name, np.int64) for name in ("values", "first", "second", "third")),
        *((name, np.int64) for name in ("dim", "state_width", "stride")),
        *((name, np.int64) for name in ("step", "momentum_steps", "is_sgd")),
        *((name, np.int64) for name in ("clock", "ttl_steps", "share")),  # -1 means no limit.
        *((name, np.int64) for name in ("candidates", "seen", "places")),
        *((name, np.int64) for name in ("first_partition", "buckets_each", "min_count")),
        # For mirrors: a bit for each row that is written, and a log of the ids that are removed.
        *((name, np.int64) for name in ("marks", "removed", "removed_room", "removed_count")),
        ("seed", np.uint64),
        ("init", np.int64),
        *((name, np.float32) for name in ("shift", "scale", "initial_state")),
    ],
    align=True,
)
# `VERSION` is the table's when the piece's rows were found, or 0. The rest belong to updates.
HEADER, SIZE, START, VALUES, VERSION = range(5)
ROOM, ABSENT, VACANT, STORED, STEP, RULE, FINE = range(5, COLUMNS := 12)
STAMP_BITS = 30  # A row's stamp is its last step plus one, above its place within that step.

_find, _insert = linked(table_kernels.find), linked(table_kernels.insert)
_remove, _renumber = linked(table_kernels.remove), linked(table_kernels.renumber)
_restamp, _oldest = linked(table_kernels.restamp), linked(table_kernels.oldest)
_first_value = linked(table_kernels.first_value)


@inlined
def header_at(address: int) -> Any:
    return array_at(address, 1, HEADER_TYPE)[0]


@inlined
def integers_at(address: int) -> Any:
    """Returns an array whose length tells only whether there is one."""
    return array_at(address, 1, np.int64)


@inlined
def floats_at(address: int) -> Any:
    return array_at(address, 1, np.float32)


@inlined
def map_of(table: Any) -> Any:
    directory = array_at(table.directory, table.directory_size, np.int32)
    return integers_at(table.slots), directory, integers_at(table.keys)


@inlined
def _copy_row(address: int, width: int, source: int, target: int) -> None:
    floats = floats_at(address)
    for j in range(width if address else 0):
        floats[target * width + j] = floats[source * width + j]


@kernel("i8(i8)")
def horizon(header: int) -> int:
    """Rows stamped before this are free or expired."""
    table = header_at(header)
    oldest_alive: int = max((table.step - table.ttl_steps + 2) << STAMP_BITS, 1)
    return 1 if table.ttl_steps < 0 else oldest_alive


_horizon = linked(horizon)


@kernel("b1(i8)")
def has_expired_rows(header: int) -> bool:
    table = header_at(header)
    oldest = array_at(table.links, 2, np.int32)[1] if table.ttl_steps >= 0 else 0
    return bool(oldest and integers_at(table.stamps)[oldest - 1] < _horizon(header))


_has_expired_rows = linked(has_expired_rows)


@kernel("i8(i8, i8, i8[::1], i8[::1])")
def find_alive(header: int, version: int, ids: Array, rows: Array) -> int:
    """Writes each id's row, or -1 unless that is alive, and returns how many have none. If the
    table still has that `version`, `rows` is what an earlier call has found, and is not sought."""
    table, absent = header_at(header), 0
    if version != table.version:
        slots, directory, keys = map_of(table)
        _find(slots, directory, keys, table.salt, ids, rows)
    if _has_expired_rows(header):
        stamps, oldest_alive = integers_at(table.stamps), _horizon(header)
        for i in range(len(rows)):
            if i + ROWS_AHEAD < len(rows):
                prefetch(stamps, rows[i + ROWS_AHEAD])
            if rows[i] >= 0 and stamps[rows[i]] < oldest_alive:
                rows[i] = -1
    for i in range(len(rows)):
        absent += rows[i] < 0
    return absent


_find_alive = linked(find_alive)


@kernel("void(i8[:, ::1], i8[::1], i8[::1], f4[::1])")
def gather(pieces: Array, ids: Array, rows: Array, target: Array) -> None:
    """Copies the ids' rows, or writes their first values, and leaves in `rows` where they were."""
    for piece in pieces:
        table, start, size = header_at(piece[HEADER]), piece[START], piece[SIZE]
        found, values, dim = rows[start : start + size], floats_at(table.values), table.dim
        _find_alive(piece[HEADER], piece[VERSION], ids[start : start + size], found)
        piece[VERSION], stride = table.version, table.stride * dim
        for i in range(-ROWS_AHEAD, size):
            if i + ROWS_AHEAD < size and found[i + ROWS_AHEAD] >= 0:
                prefetch_row(values, found[i + ROWS_AHEAD] * stride, dim)
            if i < 0:
                continue
            at = piece[VALUES] + i * dim
            if found[i] >= 0:
                add_row(target, at, values, found[i] * stride, dim, 1.0, False)
            else:
                row = target[at : at + dim]
                _first_value(table.init, table.shift, table.scale, table.seed, ids[start + i], row)


@kernel("i8(i8, i8[::1], i8[::1], f4[::1])")
def read(header: int, rows: Array, ids: Array, target: Array) -> int:
    """Copies the ids and values of those among these rows that are alive, and counts them."""
    table, count, oldest_alive = header_at(header), 0, _horizon(header)
    keys, stamps = integers_at(table.keys), integers_at(table.stamps)
    values, dim, stride = floats_at(table.values), table.dim, table.stride * table.dim
    for i in range(len(rows)):
        if i + ROWS_AHEAD < len(rows):
            prefetch(keys, rows[i + ROWS_AHEAD])
            prefetch(stamps, rows[i + ROWS_AHEAD])
            prefetch_row(values, rows[i + ROWS_AHEAD] * stride, dim)
        if rows[i] < table.height and stamps[rows[i]] >= oldest_alive:
            ids[count] = keys[rows[i]]
            add_row(target, count * dim, values, rows[i] * stride, dim, 1.0, False)
            count += 1
    return count


@kernel("void(i8, i8[::1], f4[::1])")
def write(header: int, rows: Array, source: Array) -> None:
    table = header_at(header)
    values, dim, stride = floats_at(table.values), table.dim, table.stride * table.dim
    for i in range(len(rows)):
        if i + ROWS_AHEAD < len(rows):
            prefetch_row(values, rows[i + ROWS_AHEAD] * stride, dim)
        add_row(values, rows[i] * stride, source, i * dim, dim, 1.0, False)


@kernel("UniTuple(i8, 2)(i8, i8[::1], i8[::1], b1)")
def create(header: int, ids: Array, rows: Array, with_values: bool) -> tuple[int, int]:
    """Gives new ids rows with fresh state, as far as `table_kernels.insert()` gets, and returns
    what that does. There must be room, and `touch()` must follow."""
    table, tally = header_at(header), array_at(header, TALLY, np.int64)
    (slots, directory, keys), fills = map_of(table), array_at(table.fills, 1, np.int32)
    count, tag = _insert(slots, directory, keys, table.salt, fills, tally, ids, rows)
    for i in range(count):
        place = rows[i] * table.stride
        if not table.links:
            integers_at(table.stamps)[rows[i]] = 1
        for state in (table.first, table.second, table.third):
            for j in range(table.state_width if state else 0):
                floats_at(state)[place * table.state_width + j] = table.initial_state
        if with_values:
            row = array_at(table.values + 4 * place * table.dim, table.dim, np.float32)
            _first_value(table.init, table.shift, table.scale, table.seed, ids[i], row)
    return count, tag


@kernel("void(i8, i8[::1], i8)")
def touch(header: int, rows: Array, step: int) -> None:
    """Makes these the newest rows, as of that step. Every write of a row ends here."""
    table = header_at(header)
    if table.marks:
        marks = array_at(table.marks, 1, np.uint64)
        for row in rows:
            mark(marks, row)
    if table.links:
        table.clock = max(table.clock, (step + 1) << STAMP_BITS)
        _restamp(array_at(table.links, 1, np.int32), integers_at(table.stamps), rows, table.clock)
        table.clock += len(rows)


@kernel("void(i8, i8[::1])")
def free(header: int, rows: Array) -> None:
    """Frees these rows, which must be distinct and in use."""
    table, tally = header_at(header), array_at(header, TALLY, np.int64)
    (slots, directory, keys), stamps = map_of(table), integers_at(table.stamps)
    if table.links:
        _restamp(array_at(table.links, 1, np.int32), stamps, rows, 0)
    for row in rows:
        stamps[row] = 0
    for row in rows[: len(rows) if table.removed else 0]:
        if table.removed_count < table.removed_room:
            integers_at(table.removed)[table.removed_count] = keys[row]
        table.removed_count += 1
    _remove(slots, directory, keys, table.salt, array_at(table.fills, 1, np.int32), tally, rows)


_free = linked(free)


@kernel("void(i8, i8[::1], i8[::1])")
def free_expired(header: int, ids: Array, scratch: Array) -> None:
    """Frees the rows that these distinct ids still have, although they are not alive."""
    if _has_expired_rows(header):
        table, count = header_at(header), 0
        slots, directory, keys = map_of(table)
        _find(slots, directory, keys, table.salt, ids, scratch)
        for i in range(len(ids)):
            scratch[count] = scratch[i]
            count += scratch[i] >= 0
        _free(header, scratch[:count])


@kernel("i8(i8)")
def excess(header: int) -> int:
    """Returns how many rows a table has beyond its share of `max_rows`."""
    table = header_at(header)
    beyond: int = max(table.stored - table.share, 0)
    return 0 if table.share < 0 else beyond


@kernel("i8(i8, i8, i8, i8[::1])")
def evict(header: int, at_least: int, at_most: int, scratch: Array) -> int:
    """Frees the `at_least` oldest rows and then expired ones, `at_most` in all. Counts them."""
    table, done = header_at(header), 0
    links, stamps = array_at(table.links, 1, np.int32), integers_at(table.stamps)
    while table.links and done < at_most:
        rows = scratch[: at_most - done]
        count = _oldest(links, stamps, at_least - done, _horizon(header), rows)
        if not count:
            break
        _free(header, rows[:count])
        done += count
    return done


@kernel("i8(i8, i8[::1], i8[::1])")
def pack(header: int, sources: Array, targets: Array) -> int:
    """Lowers the height by at most `len(sources)`, and moves the rows on top into free ones below.
    Lists and counts those moves."""
    table, tally, count = header_at(header), array_at(header, TALLY, np.int64), 0
    (slots, directory, keys), stamps = map_of(table), integers_at(table.stamps)
    links = array_at(table.links, 1, np.int32)
    for _ in range(min(len(sources), table.height - table.stored)):
        top = table.height - 1
        if stamps[top]:
            row = take_free_row(keys, tally)
            _renumber(slots, directory, keys, table.salt, top, row)
            stamps[row], stamps[top] = stamps[top], 0
            if table.links:
                older, newer = links[2 * top + 2], links[2 * top + 3]
                links[2 * row + 2], links[2 * row + 3] = older, newer
                links[2 * older + 1] = links[2 * newer] = row + 1
            _copy_row(table.values, table.dim, top * table.stride, row * table.stride)
            for state in (table.first, table.second, table.third):
                _copy_row(state, table.state_width, top * table.stride, row * table.stride)
            sources[count], targets[count] = top, row
            count += 1
        table.height -= 1
    if table.height == table.stored:
        table.first_free = 0
    table.version += 1
    return count
