"""A table in this process. It is stored as on a server, so absent ids get the same values."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager

import numpy as np

from aiops.protocol import rows_per_chunk
from aiops.protocol.tables import TablePlacement, TableSpec
from aiops.server.store.memory import Memory
from aiops.server.store.slices import cut, finish
from aiops.server.store.tables import RowBatch, Table
from wire import Array

_NO_IDS = np.empty(0, np.int64)


class LocalTable:
    """Rows, and while an update is being merged into them, the newer rows that hide some."""

    def __init__(self, spec: TableSpec) -> None:
        self.spec = TableSpec(spec.name, spec.dim, init=spec.init, seed=spec.seed)
        self.placement = TablePlacement(0, self.spec, 1)
        self.memory = Memory(1 << 62)
        self.rows = Table(self.spec, self.memory)
        self.newer: Table | None = None

    def gather(self, ids: Array, target: Array) -> Array:
        """Fills flat `target` with the rows of flat `ids`."""
        RowBatch([self.rows], [len(ids)], ids).gather(target)
        if self.newer is not None and len(hidden := np.flatnonzero(self.newer.has(ids))):
            target.reshape(-1, self.spec.dim)[hidden] = _rows_of(self.newer, ids[hidden])
        return target


class TableUpdate:
    """Collects changes aside, so that lookups see none of them or all. If it is `whole`, it
    replaces `old`, and else it changes that."""

    def __init__(self, spec: TableSpec, old: LocalTable | None, whole: bool) -> None:
        self._old, self._new, self._whole = old, LocalTable(spec), whole
        self._removed: list[Array] = []
        self.updated = self.deleted = _NO_IDS

    def add(self, ids: Array, values: Array, removed: Array = _NO_IDS) -> None:
        rows = self._new.rows
        if len(removed):
            rows.delete(removed)
            self._removed += [] if self._whole else [removed]
        rows.assign(ids, values)

    def prepare(self) -> None:
        """Works out `updated` and `deleted`, and does all that can come before `publish()`."""
        old, new = self._old, self._new.rows
        if old is None:
            self.updated = new.ids()
        elif self._whole:
            self.updated = np.concatenate([_differing(*each, old.rows) for each in _chunks(new)])
            self.deleted = (ids := old.rows.ids())[~new.has(ids)]
        else:
            self.updated, ids = new.ids(), np.unique(np.concatenate([_NO_IDS, *self._removed]))
            self.deleted = ids = ids[old.rows.has(ids) & ~new.has(ids)]
            new.assign(ids, _rows_of(new, ids))  # Their first values hide the old rows.

    def publish(self) -> LocalTable:
        """Returns the table as it is with the changes. No lookup may run beside it."""
        if self._old is None or self._whole:
            return self._new
        self._old.newer = self._new.rows
        return self._old

    def merge(self, lock: AbstractContextManager[object]) -> None:
        """Moves the published changes into the table, and holds `lock` for a short while each."""
        if (old := self._old) is None or self._whole:
            return
        for ids, values in _chunks(self._new.rows):
            with lock:
                old.rows.assign(ids, values)
        for part in cut(len(self.deleted), rows_per_chunk(4 * old.spec.dim)):
            with lock:
                old.rows.delete(self.deleted[part])
        tidying, is_tidy = old.rows.tidying(), False
        while not is_tidy:
            with lock:
                old.newer, is_tidy = None, next(tidying, True) is True
        while old.memory.chores:
            finish(old.memory.chores.pop())


def _rows_of(table: Table, ids: Array) -> Array:
    flat = RowBatch([table], [len(ids)], ids).gather(np.empty(len(ids) * table.dim, np.float32))
    return flat.reshape(-1, table.dim)


def _chunks(table: Table) -> Iterator[tuple[Array, Array]]:
    cursor: int | None = 0
    while cursor is not None:
        chunk, cursor = table.scan(cursor, rows_per_chunk(4 * table.dim))
        yield chunk["ids"], chunk["values"]


def _differing(ids: Array, values: Array, old: Table) -> Array:
    if old.dim != values.shape[1]:
        return ids
    differs = (values.view(np.uint32) != _rows_of(old, ids).view(np.uint32)).any(axis=1)
    found: Array = ids[differs | ~old.has(ids)]
    return found
