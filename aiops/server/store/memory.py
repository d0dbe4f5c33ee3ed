"""Accounts for a shard's memory, and reuses the buffers that gradients are received in."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from aiops.errors import LimitExceeded
from aiops.server.store.slices import Work
from wire import Array, DType

_SPARES = 4  # Scratch blocks kept beyond the reservations, for sums and conversions.

Sizes: TypeAlias = Counter[tuple[DType, int]]  # How many buffers of each dtype and length.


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
    buffers that are still in the cache do all the work, and the rest are never touched.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.chores: deque[Work[None]] = deque()  # They free what has been refunded already.
        self._used_bytes = 0
        self._reserved: Sizes = Counter()
        self._free: defaultdict[tuple[DType, int], list[Buffer]] = defaultdict(list)
        self._spares: deque[Buffer] = deque(maxlen=_SPARES)

    @property
    def used_bytes(self) -> int:
        return self._used_bytes

    @property
    def free_bytes(self) -> int:
        return max(0, self.limit_bytes - self._used_bytes)

    def require(self, nbytes: int, what: str) -> None:
        """Raises `LimitExceeded` unless that much more would fit."""
        if self._used_bytes + nbytes > self.limit_bytes:
            raise LimitExceeded(
                f"{what} needs {nbytes} bytes on a server that has {self.free_bytes} of "
                f"{self.limit_bytes} left; add servers, delete a job, or raise the server's "
                "--max-memory"
            )

    def charge(self, nbytes: int) -> None:
        """Counts memory as used. `require()` comes first, while the work can still be refused."""
        self._used_bytes += nbytes

    def refund(self, nbytes: int) -> None:
        self._used_bytes -= nbytes

    def reserve(self, sizes: Sizes) -> None:
        """Adds buffers to the pool, and charges for them."""
        self._reserved.update(sizes)
        for (dtype, count), buffers in sizes.items():
            self.charge(dtype.itemsize * count * buffers)
            self._free[dtype, count][:0] = [self._new(dtype, count) for _ in range(buffers)]

    def release(self, sizes: Sizes) -> None:
        """Undoes `reserve()`."""
        self._reserved.subtract(sizes)
        for key, buffers in sizes.items():
            self.refund(key[0].itemsize * key[1] * buffers)
            del self._free[key][self._reserved[key] :]
            if not self._reserved[key]:
                del self._free[key], self._reserved[key]

    def take(self, dtype: DType, count: int) -> Buffer:
        """Returns a buffer of the pool, or a new one if none is free."""
        if free := self._free.get((dtype, count)):
            return free.pop()
        for index, spare in enumerate(self._spares):
            if spare.values.size == count and spare.values.dtype == dtype:
                del self._spares[index]
                return spare
        return self._new(dtype, count)

    def own(self, buffer: Buffer) -> Buffer:
        """Returns a buffer that may be written and kept: this one, or a copy of a client's."""
        if buffer.owner is self:
            return buffer
        copy = self.take(buffer.values.dtype, buffer.values.size)
        np.copyto(copy.values, buffer.values)
        return copy

    def give(self, buffer: Buffer) -> None:
        """Puts a buffer back into the pool, unless it is a client's."""
        if buffer.owner is not self:
            return
        key = buffer.values.dtype, buffer.values.size
        if len(self._free.get(key, ())) < self._reserved[key]:
            self._free[key].append(buffer)
        else:
            self._spares.appendleft(buffer)

    def may_touch(self) -> bool:
        return True

    def _new(self, dtype: DType, count: int) -> Buffer:
        return Buffer(np.empty(count, dtype), self)
