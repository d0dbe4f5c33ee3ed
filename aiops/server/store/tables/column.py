"""An array that grows without being copied: Linux moves its pages to a longer address range."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike

from aiops.errors import LimitExceeded
from aiops.server.store import slices
from aiops.server.store.memory import Memory
from wire import Array, mappings

_HUGE_PAGE_BYTES = 2 << 20
_UNMAPPED_AT_ONCE = 32 * _HUGE_PAGE_BYTES


class Column:
    """`width` numbers for each row, zero at first and not resident until they are written.

    A view of `flat` points at nothing once the column has grown or gone: hand out copies only.
    """

    def __init__(self, dtype: DTypeLike, width: int = 1) -> None:
        self.flat: Array = np.empty(0, dtype)
        self.width = width
        self._address = self._mapped_bytes = 0
        self._unmap = mappings.unmap  # The module's names may go before this object does.

    def __del__(self) -> None:
        if self._mapped_bytes:
            self._unmap(self._address, self._mapped_bytes)

    @property
    def rows(self) -> Array:
        return self.flat.reshape(-1, self.width)

    def grow(self, rows: int) -> None:
        nbytes = rows * self.width * self.flat.itemsize
        if nbytes <= self.flat.nbytes:
            return
        if nbytes > self._mapped_bytes:
            self._move(nbytes + nbytes // 4)
        mapped = (ctypes.c_char * self._mapped_bytes).from_address(self._address)
        self.flat = np.frombuffer(memoryview(mapped), self.flat.dtype, rows * self.width)

    def shrink(self, rows: int) -> Column:
        """Keeps so many rows, and returns a column with the pages behind them, for `discard()`."""
        tail, self.flat = Column(self.flat.dtype), self.flat[: rows * self.width]
        nbytes = max(self.flat.nbytes, 1)
        nbytes += -nbytes % _page_for(nbytes)
        if nbytes < self._mapped_bytes:
            tail._address, tail._mapped_bytes = self._address + nbytes, self._mapped_bytes - nbytes
            self._mapped_bytes = nbytes
        return tail

    def unmapping(self) -> slices.Work[None]:
        """Gives its pages back to the system, which leaves it without rows."""
        self.flat = np.empty(0, self.flat.dtype)
        while nbytes := min(self._mapped_bytes, _UNMAPPED_AT_ONCE):
            self._mapped_bytes -= nbytes
            self._unmap(self._address + self._mapped_bytes, nbytes)
            yield

    def _move(self, nbytes: int) -> None:
        page = _page_for(nbytes)
        nbytes += -nbytes % page
        address = _map_aligned(nbytes, page)
        if self._mapped_bytes and mappings.CAN_MOVE:
            if not mappings.move(self._address, self._mapped_bytes, address, nbytes):
                raise _refused(nbytes)  # The target may be unmapped already, so it is left alone.
        elif self._mapped_bytes:
            ctypes.memmove(address, self._address, self.flat.nbytes)
            self._unmap(self._address, self._mapped_bytes)
        self._address, self._mapped_bytes = address, nbytes
        if page == _HUGE_PAGE_BYTES:
            mappings.prefer_huge_pages(address, nbytes)


def discard(columns: Iterable[Column], memory: Memory) -> None:
    """Has the large ones among these unused columns unmapped over several turns."""
    for column in columns:
        if column._mapped_bytes > _UNMAPPED_AT_ONCE:
            memory.chores.append(column.unmapping())


def _page_for(nbytes: int) -> int:
    """Huge pages spare a large table most of its TLB misses. They survive only aligned moves."""
    return _HUGE_PAGE_BYTES if nbytes >= _HUGE_PAGE_BYTES else mmap.PAGESIZE


def _map_aligned(nbytes: int, page: int) -> int:
    if (start := mappings.map_zeros(nbytes + page)) is None:
        raise _refused(nbytes)
    skipped = -start % page
    if skipped:
        mappings.unmap(start, skipped)
    mappings.unmap(start + skipped + nbytes, page - skipped)
    return start + skipped


def _refused(nbytes: int) -> LimitExceeded:
    return LimitExceeded(
        f"the system refused a server {nbytes} bytes for a table "
        f"({os.strerror(ctypes.get_errno())}); add servers, or give the table max_rows"
    )
