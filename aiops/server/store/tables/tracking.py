"""Which rows of a table have changed or gone, for each mirror that follows it."""

from __future__ import annotations

from collections import deque

import numpy as np

from aiops.kernels import table_changes
from aiops.kernels.table_changes import WORD_BITS
from aiops.server.store.tables.column import Column
from aiops.server.store.tables.index import Index
from wire import Array

# The log has room for this part of the table. With more gone, a new copy costs little more.
_REMOVED_SHARE, REMOVED_MIN = 4, 1 << 14


class ChangedRows:
    """What one mirror lacks of a table: a mark for each row, and the ids that were removed."""

    def __init__(self, height: int) -> None:
        self.marks = np.full(_words(height), 2**WORD_BITS - 1, np.uint64)
        self.marked = len(self.marks) * WORD_BITS
        self.removed: deque[Array] = deque()
        self.removed_count = 0
        self.is_lost = False  # It no longer tells all that has changed.
        self._next_word = 0  # Of the sweep under way, which only goes forward, so that it ends.

    def add(self, marks: Array) -> None:
        if len(marks) > len(self.marks):
            self.marks = np.pad(self.marks, (0, len(marks) - len(self.marks)))
        self.marked += table_changes.add(self.marks, marks)

    def move(self, sources: Array, targets: Array) -> None:
        self.marked -= table_changes.move(self.marks, sources, targets)

    def begin_sweep(self) -> None:
        self._next_word = 0

    def take_rows(self, limit: int) -> Array:
        """Returns the sweep's next marked rows. Some may be free, or lie above the table."""
        rows = np.empty(min(limit, self.marked), np.int64)
        count = table_changes.take(self.marks, self._next_word, rows) if len(rows) else 0
        self.marked -= count
        self._next_word = rows.item(-1) // WORD_BITS if count == limit else len(self.marks)
        return rows[:count]

    def take_removed(self, limit: int) -> Array:
        if not self.removed:
            return np.empty(0, np.int64)
        ids = self.removed.popleft()
        if len(ids) > limit:
            self.removed.appendleft(ids[limit:])
        self.removed_count -= len(ids := ids[:limit])
        return ids


class Tracker:
    """While a table has followers, its kernels mark the rows that they write and log the ids that
    they remove. They do so once for all followers, which get their share when any of them asks."""

    def __init__(self, index: Index) -> None:
        self._index, self._header = index, index.header
        self._followers: set[ChangedRows] = set()
        self._marks, self._log = Column(np.uint64), np.empty(0, np.int64)
        self._room = 0

    @property
    def nbytes(self) -> int:
        return self._marks.flat.nbytes + self._log.nbytes

    def follow(self) -> ChangedRows:
        """Returns a new follower, which lacks all rows."""
        self.collect()
        self._marks.grow(_words(self._room))
        self._followers.add(follower := ChangedRows(self._index.height))
        self._header.point_to(marks=self._marks.flat)
        self.collect_removed()
        return follower

    def unfollow(self, follower: ChangedRows) -> None:
        follower.is_lost = True
        follower.removed.clear()
        self._followers.discard(follower)
        if not self._followers:
            self._header.set(marks=0, removed=0, removed_room=0, removed_count=0)
            self._marks, self._log = Column(np.uint64), np.empty(0, np.int64)

    def lose_all(self) -> None:
        for follower in list(self._followers):
            self.unfollow(follower)

    def grow(self, rows: int) -> None:
        if self._followers:
            self._marks.grow(_words(rows))
            self._header.point_to(marks=self._marks.flat)
        self._room = rows

    def move(self, sources: Array, targets: Array) -> None:
        table_changes.move(self._marks.flat, sources, targets)
        for follower in self._followers:
            follower.move(sources, targets)

    def collect(self) -> None:
        """Tells the followers of all changes so far."""
        self.collect_removed()
        marks = self._marks.flat[: _words(self._index.height)]
        for follower in self._followers:
            follower.add(marks)
        marks[:] = 0

    def collect_removed(self) -> None:
        """Tells them of the removed ids alone, and gives up those that lack too many."""
        room = max(REMOVED_MIN, len(self._index) // _REMOVED_SHARE)
        if (count := self._header.get("removed_count")) > len(self._log):
            self.lose_all()
        elif count:
            removed = self._log[:count].copy()
            for follower in list(self._followers):
                follower.removed.append(removed)
                follower.removed_count += count
                if follower.removed_count > len(self._log):
                    self.unfollow(follower)
        if self._followers:
            if not room <= len(self._log) <= 2 * room:
                self._log = np.empty(room + room // 4, np.int64)
            self._header.point_to(removed=self._log)
            self._header.set(removed_room=len(self._log), removed_count=0)


def _words(rows: int) -> int:
    return -(-rows // WORD_BITS)
