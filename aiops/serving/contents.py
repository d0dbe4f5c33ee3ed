"""Parameters and tables of one step, which go from one step to another at a stroke."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from aiops import checks
from aiops.errors import InvalidArgument, UnknownName
from aiops.protocol import rows_per_chunk
from aiops.protocol.ids import table_ids
from aiops.protocol.rows import row_ids
from aiops.protocol.spec import Spec
from aiops.protocol.tables import TableSpec
from aiops.rows.batch import RowBatch
from aiops.rows.routing import Routing
from aiops.server.store.slices import cut
from aiops.server.store.tables.digest import digest_of
from aiops.serving.changes import Changes
from aiops.serving.parameters import ParameterUpdate
from aiops.serving.tables import LocalTable, TableUpdate
from wire import Array

Update: TypeAlias = ParameterUpdate | TableUpdate


class Contents:
    """Any thread may read, and one at a time may `publish()`. `what` names it in errors."""

    def __init__(self, what: str) -> None:
        self.step = 0
        self.entries: dict[str, Array | LocalTable] = {}
        self._what = what
        self._lock = threading.Lock()  # Held by each lookup, and by each short part of a write.
        self._publishing = threading.Lock()  # While it is free, no table has newer rows aside.

    def update(self, spec: Spec | TableSpec, whole: bool) -> Update:
        """Begins to collect the changes of one name, or its `whole` content."""
        old = self.entries.get(spec.name)
        if isinstance(spec, TableSpec):
            return TableUpdate(spec, old if isinstance(old, LocalTable) else None, whole)
        return ParameterUpdate(spec, old if isinstance(old, np.ndarray) else None, whole)

    def publish(self, step: int, names: Sequence[str], updates: Mapping[str, Update]) -> Changes:
        """Goes to a step that has just these names, of which some have changed."""
        kept = set(names)
        dropped = [name for name in self.entries if name not in kept]
        updated, deleted = _none_of([*names, *dropped]), _none_of([*names, *dropped])
        for name in dropped:
            gone = self.entries[name]
            if isinstance(gone, LocalTable):
                deleted[name] = gone.rows.ids()
            else:
                deleted[name] = np.arange(len(gone) if gone.ndim else 1)
        for name, update in updates.items():
            update.prepare()
            updated[name], deleted[name] = update.updated, update.deleted
        with self._publishing:
            with self._lock:
                entries = self.entries | {name: each.publish() for name, each in updates.items()}
                before, self.entries = self.entries, {name: entries[name] for name in names}
                self.step = step
            del before, entries  # Only now, since freeing a large table takes a while.
            for update in updates.values():
                update.merge(self._lock)
        return Changes(step, updated, deleted, dropped)

    def no_changes(self) -> Changes:
        return Changes(self.step, _none_of(self.entries), _none_of(self.entries), [])

    def pull_all(self, names: Sequence[str]) -> dict[str, Array]:
        with self._lock:
            return {name: self._array(name).copy() for name in names}

    def pull_many(self, wanted: Mapping[str, object]) -> dict[str, Array]:
        with self._lock:
            return {name: self._rows(name, ids) for name, ids in wanted.items()}

    def pull_batch(self, features: Sequence[tuple[str, object]]) -> RowBatch:
        checked = [(name, table_ids(name, ids).reshape(-1)) for name, ids in features]
        with self._lock:
            tables = {name: self._table(name) for name, _ in checked}
            routing = Routing([(tables[name].placement, ids) for name, ids in checked], 1, _floats)
            values = _floats(routing.size)
            for table in tables.values():
                (span,) = routing.spans_of(table.placement)
                table.gather(routing.ids[span], values[routing.values_in(span)])
        return RowBatch(routing, values)

    def count_rows(self, name: str) -> int:
        with self._publishing:
            return self._table(name).rows.count()

    def scan_rows(self, name: str) -> Iterator[tuple[Array, Array]]:
        with self._publishing:
            table = self._table(name)
            known, size = table.rows.ids(), 4 * rows_per_chunk(4 * table.spec.dim)
        for part in cut(len(known), size):
            with self._publishing:
                ids = known[part][self._table(name).rows.has(known[part])]
                values = self._rows(name, ids)
            if len(ids):
                yield ids, values

    def digest(self, name: str) -> str:
        return f"{sum(digest_of(*each) for each in self.scan_rows(name)) % 2**64:016x}"

    def _rows(self, name: str, given: object) -> Array:
        if isinstance(entry := self._entry(name), LocalTable):
            ids, dim = table_ids(name, given), entry.spec.dim
            return entry.gather(ids.reshape(-1), _floats(ids.size * dim)).reshape(*ids.shape, dim)
        if not entry.ndim:
            raise InvalidArgument(f"{name!r} is a scalar, which has no rows; use pull()")
        rows: Array = entry.take(row_ids(name, given, len(entry)), axis=0)
        return rows

    def _entry(self, name: str) -> Array | LocalTable:
        try:
            return self.entries[name]
        except (KeyError, TypeError):
            checks.name("a parameter's name", name)
            raise UnknownName(
                f"{self._what} has no parameter or table {name!r}; names() lists those that it has"
            ) from None

    def _array(self, name: str) -> Array:
        if isinstance(entry := self._entry(name), LocalTable):
            raise InvalidArgument(
                f"{name!r} is a table, which has no whole value; use pull_rows() or scan_rows()"
            )
        return entry

    def _table(self, name: str) -> LocalTable:
        if not isinstance(entry := self._entry(name), LocalTable):
            raise InvalidArgument(f"{name!r} is a parameter, and this call is for tables")
        return entry


def _none_of(names: Iterable[str]) -> dict[str, Array]:
    return {name: np.empty(0, np.int64) for name in names}


def _floats(count: int) -> Array:
    return np.empty(count, np.float32)
