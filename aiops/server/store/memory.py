"""Accounts for a shard's memory, and reuses the buffers that gradients are received in."""

from __future__ import annotations

import contextlib
import os
from collections import Counter, defaultdict, deque
from pathlib import Path
from typing import TypeAlias

import numpy as np

from aiops.errors import LimitExceeded
from wire import Array, DType

_SPARES = 4  # Scratch blocks kept beyond the reservations, for sums and conversions.

Sizes: TypeAlias = Counter[tuple[DType, int]]


def physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or less if a cgroup of this process or one above it says so."""
    limits = [physical_bytes()]
    for file in _limit_files(root):
        with contextlib.suppress(OSError, ValueError):  # Not there, or "max".
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files(root: Path) -> list[Path]:
    files = []
    with contextlib.suppress(OSError, ValueError):
        for entry in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = entry.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount = root / "sys/fs/cgroup" / controllers
            name = "memory.limit_in_bytes" if controllers else "memory.max"  # Version 1, or 2.
            group = Path(path.lstrip("/"))  # In a container, only the top may be visible.
            files += [mount / folder / name for folder in (group, *group.parents)]
    return files


class Memory:
    """The buffer given back last is lent first. So while blocks are applied as they arrive, a
    few buffers that are still in the cache do all the work, and the rest are never touched."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self._reserved: Sizes = Counter()
        self._free: defaultdict[tuple[DType, int], list[Array]] = defaultdict(list)
        self._spares: deque[Array] = deque(maxlen=_SPARES)

    def require(self, nbytes: int, what: str) -> None:
        if self.used_bytes + nbytes > self.limit_bytes:
            raise LimitExceeded(
                f"{what} needs {nbytes} bytes on a server that has "
                f"{max(0, self.limit_bytes - self.used_bytes)} of {self.limit_bytes} left; "
                "add servers, delete a job, or raise the server's --max-memory"
            )

    def reserve(self, sizes: Sizes) -> None:
        self._reserved.update(sizes)
        for (dtype, count), buffers in sizes.items():
            self.used_bytes += dtype.itemsize * count * buffers
            self._free[dtype, count][:0] = [np.empty(count, dtype) for _ in range(buffers)]

    def release(self, sizes: Sizes) -> None:
        self._reserved.subtract(sizes)
        for key, buffers in sizes.items():
            self.used_bytes -= key[0].itemsize * key[1] * buffers
            del self._free[key][self._reserved[key] :]
            if not self._reserved[key]:
                del self._free[key], self._reserved[key]

    def take(self, dtype: DType, count: int) -> Array:
        if free := self._free.get((dtype, count)):
            return free.pop()
        for index, spare in enumerate(self._spares):
            if spare.size == count and spare.dtype == dtype:
                del self._spares[index]
                return spare
        return np.empty(count, dtype)

    def own(self, buffer: Array) -> Array:
        """A copy if it lies in a client's shared memory, and else itself."""
        if buffer.base is None:
            return buffer
        np.copyto(copy := self.take(buffer.dtype, buffer.size), buffer)
        return copy

    def give(self, buffer: Array) -> None:
        if buffer.base is not None:  # A view of a client's shared memory.
            return
        key = buffer.dtype, buffer.size
        if len(self._free.get(key, ())) < self._reserved[key]:
            self._free[key].append(buffer)
        else:
            self._spares.appendleft(buffer)
