"""Gradient rows of a table, added up by id."""

from __future__ import annotations

import numpy as np

from aiops.kernels import arithmetic, routing
from aiops.protocol.tables import TableSpec, flat_integers, flat_rows
from aiops.server.store.memory import Memory
from wire import Array

_SLOT_BYTES_PER_ID = 32  # The most that `routing.empty_slots()` takes.


class IdSums:
    """Distinct ids in order of arrival, with their sums and how often they occurred. It grows as
    far as `memory` allows. `ids`, `values` and `counts` hold until the next change."""

    def __init__(self, spec: TableSpec, memory: Memory) -> None:
        self._name, self._dim, self._memory = spec.name, spec.dim, memory
        self._bytes_per_id = 4 * spec.dim + 16 + _SLOT_BYTES_PER_ID
        self._count = 0
        self._ids, self._counts = np.empty((2, 0), np.int64)
        self._sums = np.empty(0, np.float32)
        self._slots = routing.empty_slots(0)

    def __len__(self) -> int:
        return self._count

    @property
    def ids(self) -> Array:
        return self._ids[: self._count]

    @property
    def values(self) -> Array:
        return self._sums[: self._count * self._dim]

    @property
    def counts(self) -> Array:
        return self._counts[: self._count]

    def all_finite(self) -> bool:
        return arithmetic.all_finite(self.values)

    def reserve(self, count: int) -> None:
        """Makes room to add `count` more ids, or raises `LimitExceeded` and changes nothing."""
        needed, room = self._count + count, len(self._ids)
        if needed <= room:
            return
        memory = self._memory
        memory.require((needed - room) * self._bytes_per_id, f"a gradient of {self._name!r}")
        spare = memory.free_bytes // self._bytes_per_id
        self._resize(max(needed, room + min(room, spare // 2)))

    def add(
        self, ids: Array, values: Array, counts: Array | None = None, divisor: float = 1.0
    ) -> None:
        """Adds `values / divisor`. Without `counts`, each row is one occurrence."""
        ids = flat_integers(ids)
        values = flat_rows(values, len(ids), self._dim)
        counts = routing.NO_COUNTS if counts is None else flat_integers(counts, len(ids))
        self.reserve(len(ids))
        places = self._number(ids)
        routing.add_rows(self._sums, self._counts, places, values, counts, self._dim, divisor)

    def divide(self, divisor: float) -> None:
        if divisor != 1.0:
            with np.errstate(all="ignore"):  # The update refuses what overflows.
                np.divide(self.values, np.float32(divisor), out=self.values)

    def clear(self) -> None:
        """Forgets the sums, and keeps their room."""
        if self._count:
            self._slots = routing.empty_slots(self._count)
            self.counts.fill(0)
            self._count = 0

    def release(self) -> None:
        self._count = 0
        self._slots = routing.empty_slots(0)
        self._resize(0)

    def _number(self, ids: Array) -> Array:
        if 2 * (self._count + len(ids)) > len(self._slots):
            self._slots, known = routing.empty_slots(self._count + len(ids)), self.ids
            routing.number_ids(self._slots, routing.SALT, known, 0, known, np.empty_like(known))
        places = np.empty_like(ids)
        self._count = routing.number_ids(
            self._slots, routing.SALT, self._ids, self._count, ids, places
        )
        return places

    def _resize(self, room: int) -> None:
        ids, counts = np.zeros((2, room), np.int64)
        sums = np.empty(room * self._dim, np.float32)
        ids[: self._count], counts[: self._count] = self.ids, self.counts
        sums[: self.values.size] = self.values
        self._memory.refund(len(self._ids) * self._bytes_per_id)
        self._memory.charge(room * self._bytes_per_id)
        self._ids, self._counts, self._sums = ids, counts, sums
