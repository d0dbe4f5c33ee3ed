"""Numbers distinct ids in their order of arrival, with a hash map that grows bit by bit."""

from __future__ import annotations

import numpy as np

from aiops.kernels import routing
from wire import Array

_MOVED_AT_ONCE = 1 << 19
# For each id that is looked up while the map grows. It is then done before it is 3/4 full.
_SLOTS_TOUCHED, _IDS_MOVED = 32, 6


class Numbering:
    """Once a large map is half full, each call also builds a part of one of twice its size."""

    def __init__(self, expected: int) -> None:
        self._slots = routing.empty_slots(expected)
        self._larger: Array | None = None
        self._touched = self._moved = 0

    def number(self, distinct: Array, count: int, ids: Array, places: Array) -> int:
        """Appends the new ids to the `count` distinct ones, notes each id's place among them, and
        returns the new count."""
        if 2 * (most := count + len(ids)) > len(self._slots):
            if count > _MOVED_AT_ONCE and 4 * most <= 3 * len(self._slots):
                self._grow_a_little(distinct[:count], len(ids))
            else:
                self._slots, self._larger = routing.empty_slots(most), None
                _enter(self._slots, distinct[:count], 0)
        return routing.number_ids(self._slots, routing.SALT, distinct, count, ids, places)

    def _grow_a_little(self, known: Array, lookups: int) -> None:
        if self._larger is None:
            self._larger = np.empty(2 * len(self._slots), self._slots.dtype)
            self._touched = self._moved = 0
        if (start := self._touched) < len(self._larger):
            self._touched += _SLOTS_TOUCHED * lookups
            self._larger[start : self._touched] = 0
            return
        start, self._moved = self._moved, min(self._moved + _IDS_MOVED * lookups, len(known))
        _enter(self._larger, known[: self._moved], start)
        if self._moved == len(known):
            self._slots, self._larger = self._larger, None


def _enter(slots: Array, known: Array, start: int) -> None:
    """Enters distinct ids from `start` on, each under its position."""
    new = known[start:]
    routing.number_ids(slots, routing.SALT, known, start, new, np.empty_like(new))
