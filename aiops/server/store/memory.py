"""Accounts for a shard's memory, and reuses the buffers that gradients are received in."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from aiops.errors import LimitExceeded
from aiops.server.store.slices import Work
from wire import Array, DType

OUT_OF_MEMORY = "the server is out of memory; add servers"  # The system has refused some.
_SPARE_BYTES = 16 << 20  # Kept beyond the reservations, for sums and conversions.
# New rows leave this part of the limit free, so that a full server has room for gradients.
_HEADROOM_SHARE, _HEADROOM_BYTES_MAX = 16, 1 << 30


class Owner(Protocol):
    """Whose memory a buffer is: the server's `Memory`, or a client that shares its own."""

    def may_touch(self) -> bool:
        """Says whether the memory may be used now. A client can take its own back."""


@dataclass(slots=True, eq=False)
class Buffer:
    """Received values and their owner. Those of a client are only for reading."""

    values: Array
    owner: Owner


class Memory:
    """A shard's memory limit, and its pool of buffers.

    The buffer given back last is taken first. So while blocks are applied as they arrive, a few
    buffers that are still in the cache do all the work, and no others are made.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.chores: deque[Work[None]] = deque()  # They free what has been refunded already.
        self._used_bytes = 0
        self._reserved_bytes = self._idle_bytes = self._lent_bytes = 0
        self._loans: dict[Callable[[], None], int] = {}
        self._idle: dict[tuple[DType, int], list[Buffer]] = {}  # By dtype and length.

    @property
    def used_bytes(self) -> int:
        return self._used_bytes

    @property
    def free_bytes(self) -> int:
        return max(0, self.limit_bytes - self._used_bytes)

    @property
    def headroom_bytes(self) -> int:
        return min(self.limit_bytes // _HEADROOM_SHARE, _HEADROOM_BYTES_MAX)

    def require(self, nbytes: int, what: str, spare_bytes: int = 0) -> None:
        """Raises `LimitExceeded` unless that much more would fit, with `spare_bytes` left over."""
        if self._used_bytes + nbytes + spare_bytes > self.limit_bytes:
            raise LimitExceeded(
                f"{what} needs {nbytes} bytes on a server that has "
                f"{max(0, self.free_bytes - spare_bytes)} of {self.limit_bytes} left; add servers, "
                "delete rows or a job, or raise the server's --max-memory"
            )

    def charge(self, nbytes: int) -> None:
        """Counts memory as used. `require()` comes first, while the work can still be refused."""
        self._used_bytes += nbytes
        while self._loans and self._used_bytes + self._lent_bytes > self.limit_bytes:
            revoke = max(self._loans, key=self._loans.__getitem__)
            self.lend(revoke, 0)
            revoke()

    def lend(self, revoke: Callable[[], None], nbytes: int) -> bool:
        """Sets the size of a loan of free memory, and says whether there was enough. It never
        stands in a job's way: `revoke()` must free it when that needs it."""
        growth = nbytes - self._loans.get(revoke, 0)
        if growth > 0 and self._lent_bytes + growth > self.free_bytes:
            return False
        self._lent_bytes += growth
        self._loans[revoke] = nbytes
        if not nbytes:
            del self._loans[revoke]
        return True

    def refund(self, nbytes: int) -> None:
        self._used_bytes -= nbytes

    def reserve(self, nbytes: int) -> None:
        """Charges for buffers, which the pool then keeps once they have been needed."""
        self._reserved_bytes += nbytes
        self.charge(nbytes)

    def release(self, nbytes: int) -> None:
        """Undoes `reserve()`."""
        self._reserved_bytes -= nbytes
        self.refund(nbytes)
        self._shrink_to(self._reserved_bytes + _SPARE_BYTES)

    def take(self, dtype: DType, count: int) -> Buffer:
        """Returns a buffer of the pool, or else a new one, for which idle ones make way."""
        if (idle := self._idle.get(key := (dtype, count))) is None:
            self._shrink_to(max(self._idle_bytes - count * dtype.itemsize, _SPARE_BYTES))
            return Buffer(np.empty(count, dtype), self)
        if len(idle) == 1:
            del self._idle[key]
        self._idle_bytes -= count * dtype.itemsize
        return idle.pop()

    def copy_of(self, values: Array) -> Buffer:
        copy = self.take(values.dtype, values.size)
        np.copyto(copy.values, values)
        return copy

    def own(self, buffer: Buffer) -> Buffer:
        """Returns a buffer that may be written and kept: this one, or a copy of a client's."""
        return buffer if buffer.owner is self else self.copy_of(buffer.values)

    def give(self, buffer: Buffer) -> None:
        """Puts a buffer back into the pool, unless it is a client's."""
        if buffer.owner is self:
            values = buffer.values
            self._idle.setdefault((values.dtype, values.size), []).append(buffer)
            self._idle_bytes += values.nbytes
            if self._idle_bytes > self._reserved_bytes + _SPARE_BYTES:
                self._shrink_to(self._reserved_bytes + _SPARE_BYTES)

    def may_touch(self) -> bool:
        return True

    def _shrink_to(self, idle_bytes: int) -> None:
        while self._idle_bytes > idle_bytes:
            idle = self._idle[key := next(iter(self._idle))]
            self._idle_bytes -= idle.pop().values.nbytes
            if not idle:
                del self._idle[key]
