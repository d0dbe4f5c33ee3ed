"""Gradient rows of a table, added up by id."""

from __future__ import annotations

import sys

import numpy as np

from aiops.kernels import arithmetic, routing
from aiops.protocol.tables import TableSpec, flat_integers, flat_rows
from aiops.server.store import slices
from aiops.server.store.memory import Memory
from aiops.server.store.tables.column import Column, discard
from aiops.server.store.tables.numbering import Numbering
from wire import Array

_SLOT_BYTES_PER_ID = 32  # The most that a `Numbering` takes.
_KEPT_BYTES_MAX, _KEPT_SHARE = 64 << 20, 16  # Room stays up to this, and this part of the limit.


class IdSums:
    """Distinct ids in order of arrival, with their sums and how often they occurred. It grows as
    far as `memory` allows. `ids`, `values` and `counts` hold until the next change."""

    def __init__(self, spec: TableSpec, memory: Memory) -> None:
        self._name, self._dim, self._memory = spec.name, spec.dim, memory
        self._bytes_per_id = 4 * spec.dim + 16 + _SLOT_BYTES_PER_ID
        self._count = self._room = 0
        self._start_empty()

    def __len__(self) -> int:
        return self._count

    @property
    def ids(self) -> Array:
        return self._ids.flat[: self._count]

    @property
    def values(self) -> Array:
        return self._sums.flat[: self._count * self._dim]

    @property
    def counts(self) -> Array:
        return self._counts.flat[: self._count]

    def all_finite(self) -> bool:
        return arithmetic.all_finite(self.values)

    def reserve(self, count: int) -> None:
        """Makes room to add `count` more ids, or raises `LimitExceeded` and changes nothing."""
        if (needed := self._count + count) > self._room:
            self._grow(needed)

    def add(
        self, ids: Array, values: Array, counts: Array | None = None, divisor: float = 1.0
    ) -> None:
        """Adds `values / divisor`. Without `counts`, each row is one occurrence."""
        ids = flat_integers(ids)
        values = flat_rows(values, len(ids), self._dim)
        counts = routing.NO_COUNTS if counts is None else flat_integers(counts, len(ids))
        self.reserve(len(ids))
        places = np.empty_like(ids)
        self._count = self._numbering.number(self._ids.flat, self._count, ids, places)
        sums, seen = self._sums.flat, self._counts.flat
        routing.add_rows(sums, seen, places, values, counts, self._dim, divisor)

    def divide(self, divisor: float, part: slice = slice(None)) -> None:
        if divisor != 1.0:
            values = self.values.reshape(-1, self._dim)[part]
            with np.errstate(all="ignore"):  # The update refuses what overflows.
                np.divide(values, np.float32(divisor), out=values)

    def cut(self) -> list[slice]:
        return slices.cut(self._count, slices.rows_per_slice(4 * self._dim))

    def entries(self, part: slice) -> tuple[Array, Array, Array]:
        """Returns views of some ids, their values and their counts, as `add()` takes them."""
        return self._ids.flat[part], self._sums.rows[part], self._counts.flat[part]

    def screening(self) -> slices.Work[bool]:
        """Drops the ids whose sums hold NaN or infinity, and says whether there were none. It
        drops single ones, so that the result does not depend on the number of servers."""
        for part in slices.cut_flat(self.values.size, 4):
            if not arithmetic.all_finite(self.values[part]):
                break
            yield
        else:
            return True
        parts = self.cut()
        self._numbering, self._count = Numbering(0), 0
        for part in parts:
            ids, values, counts = self.entries(part)
            finite = np.isfinite(values).all(axis=1)
            kept = ids[finite], values[finite], counts[finite]
            counts.fill(0)
            self.add(*kept)
            yield
        return False

    def clear(self, keep_room: bool = True) -> None:
        """Forgets the sums. It keeps their room for the next step, unless that is large."""
        nbytes, memory = self._room * self._bytes_per_id, self._memory
        if not keep_room or nbytes > _KEPT_BYTES_MAX or nbytes * _KEPT_SHARE > memory.limit_bytes:
            memory.refund(nbytes)
            self._count = self._room = 0
            discard([self._ids, self._counts, self._sums], memory)
            self._start_empty()
        elif self._count:
            self.counts.fill(0)
            self._numbering, self._count = Numbering(self._count), 0

    def release(self) -> None:
        """Ends its charge. The sums stay whole for an update that has begun to use them."""
        self._memory.refund(self._room * self._bytes_per_id)
        self._memory = Memory(sys.maxsize)

    def _start_empty(self) -> None:
        self._ids, self._counts = Column(np.int64), Column(np.int64)
        self._sums = Column(np.float32, self._dim)
        self._numbering = Numbering(0)

    def _grow(self, needed: int) -> None:
        memory, room, each = self._memory, self._room, self._bytes_per_id
        memory.require((needed - room) * each, f"a gradient of {self._name!r}")
        room = max(needed, room + min(room, memory.free_bytes // each // 2))
        for column in (self._ids, self._counts, self._sums):
            column.grow(room)
        memory.charge((room - self._room) * each)
        self._room = room
