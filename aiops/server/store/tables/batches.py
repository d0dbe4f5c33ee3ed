"""Ids of several tables, end to end, and their rows. No table costs a Python call of its own."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from operator import attrgetter, mul

import numpy as np

from aiops.kernels import routing, table_rows
from aiops.kernels.table_rows import COLUMNS, HEADER, SIZE, START, VALUES
from aiops.server.store.tables.table import Table
from wire import Array

_DIM, _HEADER = attrgetter("dim"), attrgetter("header.address")


class RowBatch:
    """Has `sizes[i]` ids of `tables[i]`. `pieces` describes them to the kernels, and `found` has
    the row that each id had when it was last looked up."""

    def __init__(self, tables: Sequence[Table], sizes: Sequence[int], ids: Array) -> None:
        self.tables, self.sizes, self.ids = tables, sizes, ids
        self.found = np.empty(len(ids), np.int64)
        self.starts = [*itertools.accumulate(sizes, initial=0)]
        self.first_values = [*itertools.accumulate(map(mul, sizes, map(_DIM, tables)), initial=0)]
        self.size = self.first_values[-1]  # The number of values.
        self.pieces = pieces = np.zeros((len(tables), COLUMNS), np.int64)
        pieces[:, SIZE], pieces[:, START] = sizes, self.starts[:-1]
        pieces[:, VALUES] = self.first_values[:-1]

    def current_pieces(self) -> Array:
        """Returns `pieces`, with the headers that the tables have now. A load replaces those."""
        self.pieces[:, HEADER] = [*map(_HEADER, self.tables)]
        return self.pieces

    def gather(self, target: Array) -> Array:
        """Copies the rows to `target`. An id without one gives its first value, and gets no row."""
        assert target.size == self.size
        table_rows.gather(self.current_pieces(), self.ids, self.found, target)
        return target

    def gather_changed(self, checksums: Array) -> tuple[Array, Array]:
        """Returns the positions of the ids whose rows have other checksums now, and those rows."""
        widths = np.repeat([0] + [table.dim for table in self.tables], [1, *self.sizes])
        rows, starts = self.gather(np.empty(self.size, np.float32)), widths.cumsum()
        changed = np.flatnonzero(routing.checksums(rows, starts) != checksums)
        return changed, rows[: routing.move_rows(rows, starts, changed, rows, True)]
