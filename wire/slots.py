"""Places in shared memory that carry a tensor to the peer, and its answer back.

An answer that overwrites its request finds that memory in the CPU's caches. Sent through the other
ring buffer, each cache line would move between cores twice more.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from wire.dtypes import Array
from wire.segment import OwnSegment


class Slots:
    """A pool of slots. The one returned last is lent first, so while answers come promptly a few do
    all the work. Threads may take and give back at the same time."""

    def __init__(self, segment: OwnSegment) -> None:
        self._segment = segment
        self._free: defaultdict[int, list[Array]] = defaultdict(list)
        self._lent: dict[int, Array] = {}

    def take(self, nbytes: int) -> int | None:
        """Lends a free slot and returns its offset, or None if the segment is full."""
        slot = self.take_out(nbytes)
        return None if slot is None else self.lend(slot)

    def take_out(self, nbytes: int) -> Array | None:
        """Returns a free slot's bytes, for the caller to fill and `lend()`, or to `put_in()`."""
        size = 1 << (nbytes - 1).bit_length()  # Pages that no tensor reaches cost nothing.
        try:
            return self._free[size].pop()
        except IndexError:
            pass
        try:
            return self._segment.allocate(size)
        except MemoryError:
            return None

    def put_in(self, slot: Array) -> None:
        self._free[len(slot)].append(slot)

    def lend(self, slot: Array) -> int:
        self._lent[offset := self._segment.offset_of(slot) or 0] = slot
        return offset

    def is_lent(self, offset: int) -> bool:
        return offset in self._lent

    def give_back(self, offset: int) -> None:
        if (slot := self._lent.pop(offset, None)) is not None:
            self.put_in(slot)

    def give_all_back(self) -> None:
        """Returns every slot to the pool, once the peer has finished with them, answered or not."""
        while self._lent:
            self.give_back(next(reversed(self._lent)))

    def free(self, others: Iterable[object], *, reusable: bool) -> None:
        """Frees all slots. Unless `reusable`, the lent ones and the `others` are retired for good,
        since a frozen peer may yet write to them."""
        if not reusable:
            self._segment.retired += [*self._lent.values(), *others]
        self._lent.clear()
        self._free.clear()
