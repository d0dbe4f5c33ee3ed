"""Which row each id has, and which rows were updated longest ago."""

from __future__ import annotations

import functools

import numpy as np

from aiops.kernels import table_kernels
from aiops.kernels.table_kernels import PAGE_BITS, PAGE_SLOTS
from aiops.server.store import slices
from aiops.server.store.tables.column import Column
from aiops.server.store.tables.header import Header
from wire import Array

ROWS_MAX = 1 << 30  # With more, a page's number would need the bits of a tag that choose its slot.
_DIGIT_BITS = 12
_MAP_BYTES_PER_ROW = 15  # Slots of 8 bytes, in pages that are 55% full on average.


class Index:
    """A hash map from ids to rows, by extendible hashing over pages of linear probing.

    A full page splits in two, so growth never moves more than one page at a time. A row keeps its
    number until it is removed.

    A row's *stamp* is zero while it is free. If `ordered`, stamps rise with each touch.
    """

    def __init__(self, header: Header, ordered: bool) -> None:
        self.header, self.ordered = header, ordered
        self.bytes_per_row = _MAP_BYTES_PER_ROW + (24 if ordered else 16)
        self.keys, self.stamps = Column(np.int64), Column(np.int64)
        self._links = Column(np.int32, 2)
        self._slots, self._fills = Column(np.int64, PAGE_SLOTS), Column(np.int32)
        self._use(np.zeros(1, np.int32))
        self._depths = [0]  # How many of a tag's high bits each page's entries share.
        self.grow(0)

    def __len__(self) -> int:
        return self.header.get("stored")

    @property
    def height(self) -> int:
        """One more than the highest row that was ever used."""
        return self.header.get("height")

    @property
    def columns(self) -> list[Column]:
        return [self.keys, self.stamps, self._links, self._slots, self._fills]

    def grow(self, rows: int) -> None:
        keys, stamps, links = self.keys, self.stamps, self._links
        try:
            keys.grow(rows)
            stamps.grow(rows)
            if self.ordered:
                links.grow(rows + 1)
        finally:  # Some may have moved before another was refused.
            self.header.point_to(keys=keys.flat, stamps=stamps.flat, links=links.flat)
        self._grow_pages(4 + 3 * rows // PAGE_SLOTS)  # So that no split has to ask for memory.

    def split(self, tag: int) -> None:
        """Splits the full page that a new id with this tag has met."""
        page, sibling = self._directory.item(tag * len(self._directory) >> 32), len(self._depths)
        depth = self._depths[page] + 1
        assert depth <= 32 - PAGE_BITS
        self._grow_pages(sibling + 1)
        if 1 << depth > len(self._directory):
            self._use(self._directory.repeat(2))
        self._directory.reshape(1 << depth, -1)[tag >> (32 - depth) | 1] = sibling
        self._depths[page] = depth
        self._depths.append(depth)
        slots = self._slots.rows[page]
        entries = slots[slots != 0]
        slots[:] = self._fills.flat[page] = 0
        table_kernels.refile(self._slots.flat, self._directory, self._fills.flat, entries)

    def sorting(self) -> slices.Work[int]:
        """Puts the rows in the order of stamps that were written from outside, by a radix sort,
        and gives the highest stamp. Nothing else may use the index meanwhile."""
        stamps, links = self.stamps.flat[: self.height], self._links.rows
        highest = differing = 0
        for part in slices.cut_flat(len(stamps), stamps.itemsize):
            highest = max(highest, int(stamps[part].max()))
            differing |= int(np.bitwise_or.reduce(stamps[part] ^ stamps[0]))
            yield
        rows: Array | int = len(stamps)
        while isinstance(rows, int) or differing:
            shift = max((differing & -differing).bit_length() - 1, 0)
            differing &= -1 << shift + _DIGIT_BITS
            digits = functools.partial(_digits, stamps, shift)
            rows, _ = yield from slices.grouping(rows, digits, 1 << _DIGIT_BITS)
        rows, newest = rows[len(stamps) - len(self) :], 0
        for part in slices.cut(len(rows), slices.rows_per_slice(0)):
            ring = np.concatenate([[newest], rows[part] + 1])
            links[ring[1:], 0], links[ring[:-1], 1], newest = ring[:-1], ring[1:], ring[-1]
            yield
        links[0, 0], links[newest, 1] = newest, 0
        return highest

    def _use(self, directory: Array) -> None:
        self._directory = directory
        self.header.point_to(directory=directory)
        self.header.set(directory_size=len(directory))

    def _grow_pages(self, pages: int) -> None:
        self._slots.grow(pages)
        self.header.point_to(slots=self._slots.flat)
        self._fills.grow(pages)
        self.header.point_to(fills=self._fills.flat)


def _digits(stamps: Array, shift: int, rows: Array) -> Array:
    digits: Array = stamps[rows] >> shift & (1 << _DIGIT_BITS) - 1
    return digits
