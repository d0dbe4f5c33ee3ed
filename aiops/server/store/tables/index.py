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
LINK_BYTES_PER_ROW = 8
_MERGED_FILL_MAX = PAGE_SLOTS * 3 // 4  # A page splits at 4/5.
_PAGES_PER_SLICE = 256


class Index:
    """A hash map from ids to rows, by extendible hashing over pages of linear probing.

    A full page splits in two, so growth never moves more than one page at a time. A row keeps its
    number until it is removed, or the table is packed.

    A row's *stamp* is zero while it is free. If `ordered`, stamps rise with each touch.
    """

    def __init__(self, header: Header, ordered: bool) -> None:
        self.header, self.ordered = header, ordered
        self.keys, self.stamps = Column(np.int64), Column(np.int64)
        self._links = Column(np.int32, 2)
        self._slots, self._fills = Column(np.int64, PAGE_SLOTS), Column(np.int32)
        self._use(np.zeros(1, np.int32))
        self._depths = [0]  # How many of a tag's high bits each page's entries share.
        self._prefixes = [0]  # What those bits are.
        self.grow(0)

    def __len__(self) -> int:
        return self.header.get("stored")

    @property
    def bytes_per_row(self) -> int:
        return _MAP_BYTES_PER_ROW + 16 + LINK_BYTES_PER_ROW * self.ordered

    @property
    def height(self) -> int:
        """All rows in use lie below it."""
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
        self._grow_pages(_pages_for(rows))

    def shrink(self, rows: int) -> list[Column]:
        """Keeps room for so many rows, and returns the rest of each column."""
        pages = max(_pages_for(rows), len(self._depths))
        sizes = rows, rows, rows + 1, pages, pages
        return [column.shrink(size) for column, size in zip(self.columns, sizes, strict=True)]

    def keep_order(self, rows: int) -> None:
        """Makes an index with room for so many rows `ordered`. `sorting()` must follow at once."""
        self._links.grow(rows + 1)
        self.header.point_to(links=self._links.flat)
        self.ordered = True

    def split(self, tag: int) -> None:
        """Splits the full page that a new id with this tag has met."""
        page, sibling = self._directory.item(tag * len(self._directory) >> 32), len(self._depths)
        depth = self._depths[page] + 1
        assert depth <= 32 - PAGE_BITS
        self._grow_pages(sibling + 1)
        if 1 << depth > len(self._directory):
            self._use(self._directory.repeat(2))
        self._depths.append(0)
        self._prefixes.append(0)
        self._place(page, depth, tag >> (32 - depth) & ~1)
        self._place(sibling, depth, tag >> (32 - depth) | 1)
        self._refile(page)

    def merging(self) -> slices.Work[None]:
        """Joins each two pages that were split from one, where their entries fit in one again."""
        page = visits = 0
        while page < len(self._depths):
            depth, prefix, fills = self._depths[page], self._prefixes[page], self._fills.flat
            sibling = self._directory.reshape(1 << depth, -1).item(prefix ^ bool(depth), 0)
            are_halves = sibling != page and self._depths[sibling] == depth
            if are_halves and fills[page] + fills[sibling] <= _MERGED_FILL_MAX:
                page, spare = sorted((page, sibling))
                self._place(page, depth - 1, prefix >> 1)
                self._refile(spare)
                self._remove_page(spare)
            else:
                page += 1
            if not (visits := visits + 1) % _PAGES_PER_SLICE:
                yield

    def sorting(self, first: int | None = None) -> slices.Work[int]:
        """Puts the rows in the order of stamps that were written from outside, by a radix sort,
        and gives the highest stamp. With `first`, it stamps them anew from that on. Nothing else
        may use the index meanwhile."""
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
            if first is not None:
                stamps[rows[part]] = np.arange(first + part.start, first + part.stop)
            yield
        links[0, 0], links[newest, 1] = newest, 0
        return highest if first is None else first + len(rows) - 1

    def _place(self, page: int, depth: int, prefix: int) -> None:
        """Makes a page the home of the tags that begin with so many bits."""
        self._depths[page], self._prefixes[page] = depth, prefix
        self._directory.reshape(1 << depth, -1)[prefix] = page

    def _refile(self, page: int) -> None:
        """Empties a page into those that the directory now names for its entries."""
        slots = self._slots.rows[page]
        entries = slots[slots != 0]
        slots[:] = self._fills.flat[page] = 0
        table_kernels.refile(self._slots.flat, self._directory, self._fills.flat, entries)

    def _remove_page(self, empty: int) -> None:
        """Lets the last page take the place of an empty one."""
        depth, prefix = self._depths.pop(), self._prefixes.pop()
        if empty < (last := len(self._depths)):
            self._place(empty, depth, prefix)
            self._refile(last)

    def _use(self, directory: Array) -> None:
        self._directory = directory
        self.header.point_to(directory=directory)
        self.header.set(directory_size=len(directory))

    def _grow_pages(self, pages: int) -> None:
        self._slots.grow(pages)
        self.header.point_to(slots=self._slots.flat)
        self._fills.grow(pages)
        self.header.point_to(fills=self._fills.flat)


def _pages_for(rows: int) -> int:
    """Returns so many that no split has to ask for memory."""
    return 4 + 3 * rows // PAGE_SLOTS


def _digits(stamps: Array, shift: int, rows: Array) -> Array:
    digits: Array = stamps[rows] >> shift & (1 << _DIGIT_BITS) - 1
    return digits
