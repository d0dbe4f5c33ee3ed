"""Which rows of a table are still alive, and the eviction of the others."""

from __future__ import annotations

import numpy as np

from aiops.server.store import slices
from aiops.server.store.tables.index import Index
from wire import Array

STAMP_BITS = 30  # A row's stamp is its last step plus one, above its place within that step.
_EXPIRED_PER_CALL = 16384  # Beyond as many rows as the call itself wrote.
_STAMPS_SAMPLED = 1 << 19


class Ageing:
    """Counts a table's steps, and applies `ttl_steps` and this shard's `share` of `max_rows`.

    An expired row is absent to every call from that step on, so no result depends on how soon its
    room is taken back.
    """

    def __init__(self, index: Index, ttl_steps: int | None, share: int | None) -> None:
        self.step = self._clock = 0
        self.share = share
        self._index, self._ttl_steps = index, ttl_steps

    @property
    def horizon(self) -> int:
        """Rows stamped before this are free or expired."""
        if self._ttl_steps is None:
            return 1
        return max((self.step - self._ttl_steps + 2) << STAMP_BITS, 1)

    def has_expired_rows(self) -> bool:
        return self._ttl_steps is not None and len(self._index.oldest(0, self.horizon, 1)) > 0

    def find(self, ids: Array) -> tuple[Array, int]:
        """Returns each id's row, or -1 unless that is alive, and how many have none."""
        rows, absent = self._index.find(ids)
        if self.has_expired_rows():
            rows[self._index.stamps.flat[rows] < self.horizon] = -1
            absent = int(np.count_nonzero(rows < 0))
        return rows, absent

    def without_rows(self, ids: Array, rows: Array) -> Array:
        """Returns the positions of the absent ids, and removes any expired rows that they had."""
        places = np.flatnonzero(rows < 0)
        if self.has_expired_rows():
            self.remove(self._index.find(ids[places])[0])
        return places

    def remove(self, rows: Array) -> int:
        """Frees rows, which may repeat or be -1, and returns how many there were."""
        rows = np.sort(rows)
        self._index.remove(rows := rows[np.diff(rows, prepend=-1) > 0])
        return len(rows)

    def remove_expired(self, at_most: int) -> None:
        if self.has_expired_rows():
            self._index.remove(self._index.oldest(0, self.horizon, at_most))

    def touch(self, rows: Array, step: int) -> None:
        """Makes these the newest rows, as of that step."""
        self._clock = max(self._clock, (step + 1) << STAMP_BITS)
        self._index.touch(rows, self._clock)
        self._clock += len(rows)

    def evict(self, written: int) -> None:
        """Removes the rows beyond the share and some expired ones, after a write of so many."""
        if self._index.ordered:
            self._remove_oldest(max(self._excess(), written + _EXPIRED_PER_CALL))

    def evicting(self, written: int) -> slices.Work[None]:
        left, size = written + _EXPIRED_PER_CALL, slices.rows_per_slice(0)
        while self._index.ordered and (at_most := min(max(self._excess(), left), size)):
            if not (removed := self._remove_oldest(at_most)):
                return
            left -= removed
            yield

    def sorting(self) -> slices.Work[None]:
        """Goes on from stamps that were loaded."""
        if self._index.ordered:
            self._clock = 1 + (yield from self._index.sorting())
            yield from self.evicting(0)

    def estimate(self) -> int:
        """Returns the number of live rows, from a sample if a large table has expired ones."""
        index = self._index
        if not self.has_expired_rows():
            return len(index)
        sample = index.stamps.flat[: index.height : -(-index.height // _STAMPS_SAMPLED)]
        return int(np.count_nonzero(sample >= self.horizon)) * index.height // len(sample)

    def counting(self) -> slices.Work[int]:
        index, count = self._index, 0
        if not self.has_expired_rows():
            return len(index)
        for part in slices.cut_flat(index.height, 8):
            if part.start:
                yield
            count += int(np.count_nonzero(index.stamps.flat[part] >= self.horizon))
        return count

    def _excess(self) -> int:
        return 0 if self.share is None else max(len(self._index) - self.share, 0)

    def _remove_oldest(self, at_most: int) -> int:
        self._index.remove(rows := self._index.oldest(self._excess(), self.horizon, at_most))
        return len(rows)
