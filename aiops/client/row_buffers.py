"""Memory for the rows of a batch, which the servers on this machine use in place."""

from __future__ import annotations

import contextlib
import weakref
from collections import deque

import numpy as np

from aiops.client.cluster import Cluster
from wire import Array

_SHARED_BYTES_MIN = 4 << 10
_IDLE_MAX, _IDLE_BYTES_MAX = 8, 64 << 20  # How many blocks are kept, and the largest of them.


class RowBuffers:
    """Hands out float32 arrays, and reuses the memory of one once its last view has gone. So a
    step meets no new pages, and the block that it gets is still in the cache."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._idle: deque[Array] = deque(maxlen=_IDLE_MAX)  # Any thread may add to it.

    @property
    def are_shared(self) -> bool:
        return any(channel.shares_memory for channel in self._cluster.channels)

    def take(self, count: int) -> Array:
        if 4 * count > _SHARED_BYTES_MIN and self.are_shared:
            with contextlib.suppress(MemoryError):
                # Pages that no row reaches cost nothing.
                block = self._block(1 << (4 * count - 1).bit_length())
                values = np.frombuffer(block.data, np.float32, count)
                if len(block) <= _IDLE_BYTES_MAX:
                    weakref.finalize(values, self._idle.append, block).atexit = False
                return values
        return np.empty(count, np.float32)

    def _block(self, nbytes: int) -> Array:
        passed, block = [], None
        with contextlib.suppress(IndexError):
            while block is None:
                if nbytes <= len(latest := self._idle.pop()) <= 2 * nbytes:
                    block = latest
                else:
                    passed.append(latest)
        self._idle.extend(reversed(passed))
        return self._cluster.settings.memory.allocate(nbytes) if block is None else block
