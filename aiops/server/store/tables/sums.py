"""The trainers' gradients of some tables, added up by id."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from aiops.kernels import routing, table_updates
from aiops.kernels.table_rows import ROOM, SIZE
from aiops.server.store import slices
from aiops.server.store.memory import Buffer
from aiops.server.store.tables.batches import RowBatch
from aiops.server.store.tables.table import Table
from wire import Array
from wire.dtypes import address_of


class Push:
    """One message's gradient rows. Without `counts`, each id has occurred once."""

    __slots__ = ("addresses", "batch", "counts", "request", "values")

    def __init__(
        self, batch: RowBatch, counts: Array | None, values: Buffer, request: int | None = None
    ) -> None:
        self.batch, self.counts, self.values, self.request = batch, counts, values, request
        seen = 0 if counts is None else address_of(counts)
        self.addresses = (
            address_of(batch.ids),
            seen,
            address_of(batch.found),
            address_of(values.values),
        )


# One table's rows in a push: their number, the first id and value, and the version they were found
# at. It is a plain tuple, because making a named one costs a call.
Segment: TypeAlias = tuple[Push, int, int, int, int]


class Sums:
    """For each table, the distinct ids in order of arrival, their sums and how often they occurred.
    A table has room for `sizes[i]` ids, and its piece says how many there are."""

    def __init__(self, tables: Sequence[Table], sizes: Sequence[int]) -> None:
        self.batch = batch = RowBatch(tables, sizes, np.empty(sum(sizes), np.int64))
        self.counts = np.zeros(len(batch.ids), np.int64)
        self.values = np.empty(batch.size, np.float32)
        self.scratch = np.empty((4, max(sizes)), np.int64)  # Here, so that no step fails half-way.
        batch.pieces[:, ROOM], batch.pieces[:, SIZE] = sizes, 0

    @property
    def arrays(self) -> tuple[Array, Array, Array, Array]:
        """Those that the kernels take after the pieces."""
        return self.batch.ids, self.counts, self.batch.found, self.values

    def adding(
        self, segments: list[tuple[int, Segment]], scales: list[float], in_slices: bool
    ) -> slices.Work[list[int]]:
        """Adds each segment, divided by its scale, to the table at that position, where those of
        one table follow each other. Gives the positions of the segments that had rows with NaN or
        infinity. Single rows are left out, so that no result depends on the number of servers."""
        if not segments:
            return []
        slots = np.empty(routing.slots_for(max(self.batch.sizes)), np.int32)
        for part in slices.cut_flat(len(slots), slots.itemsize) if in_slices else ():
            slots[part] = 0
            yield
        rows, lengths = [], []
        for piece, (push, length, first, first_value, version) in segments:
            ids, counts, found, values = push.addresses
            at = 8 * first
            addresses = ids + at, counts and counts + at, found + at
            rows.append((piece, length, *addresses, version, values + 4 * first_value, 0))
            lengths.append(length)
        matrix, divisors = np.array(rows, np.int64), np.array(scales, np.float32)
        places, size = self.scratch[0], self.batch.tables[0].rows_per_slice
        for part in slices.fill(lengths, size) if in_slices else [slice(None)]:
            pieces, some = self.batch.current_pieces(), (matrix[part], divisors[part])
            table_updates.add_segments(pieces, *self.arrays, *some, slots, not in_slices, places)
            if in_slices:
                yield
        spoiled: list[int] = matrix[:, table_updates.SPOILED].nonzero()[0].tolist()
        return spoiled

    def squared_norms(self) -> list[float]:
        norms = np.empty(len(self.batch.tables))
        table_updates.squared_norms(self.batch.current_pieces(), self.values, norms)
        found: list[float] = norms.tolist()
        return found

    def of_table(self, position: int) -> tuple[Array, Array, Array]:
        """Returns views of one table's ids, values and counts."""
        size, start = self.batch.pieces.item(position, SIZE), self.batch.starts[position]
        first = self.batch.first_values[position]
        values = self.values[first : first + size * self.batch.tables[position].dim]
        return self.batch.ids[start : start + size], values, self.counts[start : start + size]

    def packed(self) -> tuple[Array, Array, Array, Array]:
        """Returns copies of each table's number of ids, and of all ids, values and counts."""
        columns = zip(*map(self.of_table, range(len(self.batch.tables))), strict=True)
        ids, values, counts = map(np.concatenate, columns)
        return self.batch.pieces[:, SIZE].copy(), ids, values, counts

    @classmethod
    def restored(
        cls, tables: Sequence[Table], sizes: Sequence[int], ids: Array, values: Array, counts: Array
    ) -> Sums:
        """Takes over what `packed()` or `of_table()` gave."""
        sums = cls(tables, sizes)
        sums.batch.ids[:], sums.counts[:] = ids, counts
        sums.values = np.require(values.reshape(sums.values.shape), np.float32, ["C", "A", "W"])
        sums.batch.pieces[:, SIZE] = sizes
        return sums
