"""Which rows of a table are still alive, and the eviction of the others."""

from __future__ import annotations

import numpy as np

from aiops.kernels import table_rows
from aiops.server.store import slices
from aiops.server.store.tables.index import Index
from wire import Array

EXPIRED_PER_CALL = 16384  # Beyond as many rows as the call itself wrote.
_STAMPS_SAMPLED = 1 << 19


class Ageing:
    """Applies `ttl_steps` and this shard's `share` of `max_rows`.

    An expired row is absent to every call from that step on, so no result depends on how soon its
    room is taken back.
    """

    def __init__(self, index: Index, ttl_steps: int | None, share: int | None) -> None:
        self.share = share
        self._index, self._header = index, index.header.address
        index.header.set(ttl_steps=ttl_steps or -1, share=-1 if share is None else share)

    @property
    def horizon(self) -> int:
        """Rows stamped before this are free or expired."""
        return table_rows.horizon(self._header)

    def has_expired_rows(self) -> bool:
        return table_rows.has_expired_rows(self._header)

    def find(self, ids: Array) -> tuple[Array, int]:
        """Returns each id's row, or -1 unless that is alive, and how many have none."""
        rows = np.empty_like(ids)
        return rows, table_rows.find_alive(self._header, 0, ids, rows)

    def free_expired(self, ids: Array) -> None:
        """Frees any rows that these absent ids still have."""
        if self.has_expired_rows():
            table_rows.free_expired(self._header, ids := np.unique(ids), np.empty_like(ids))

    def remove(self, rows: Array) -> int:
        """Frees rows, which may repeat or be -1, and returns how many there were."""
        rows = np.sort(rows)
        table_rows.free(self._header, rows := rows[np.diff(rows, prepend=-1) > 0])
        return len(rows)

    def remove_expired(self, at_most: int) -> None:
        if self.has_expired_rows():
            self._remove_oldest(0, at_most)

    def remove_all_expired(self) -> None:
        while self.has_expired_rows():
            self._remove_oldest(0, EXPIRED_PER_CALL)

    def touch(self, rows: Array) -> None:
        """Makes these the newest rows."""
        table_rows.touch(self._header, rows, self._index.header.get("step"))

    def evict(self, written: int) -> None:
        """Removes the rows beyond the share and some expired ones, after a write of so many."""
        if self._index.ordered:
            excess = table_rows.excess(self._header)
            self._remove_oldest(excess, max(excess, written + EXPIRED_PER_CALL))

    def evicting(self, written: int) -> slices.Work[None]:
        left, size = written + EXPIRED_PER_CALL, slices.rows_per_slice(0)
        while self._index.ordered:
            excess = table_rows.excess(self._header)
            if not (removed := self._remove_oldest(excess, min(max(excess, left), size))):
                return
            left -= removed
            yield

    def sorting(self, renew: bool) -> slices.Work[None]:
        """Goes on from stamps that were written from outside. To `renew` them keeps their order,
        and counts all rows as updated in this step."""
        if self._index.ordered:
            header = self._index.header
            first = (header.get("step") + 1) << table_rows.STAMP_BITS if renew else None
            header.set(clock=1 + (yield from self._index.sorting(first)))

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

    def _remove_oldest(self, at_least: int, at_most: int) -> int:
        return table_rows.evict(self._header, at_least, at_most, np.empty(at_most, np.int64))
