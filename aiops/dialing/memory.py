"""The memory that a client shares with the servers on its machine."""

from __future__ import annotations

import threading

import numpy as np

from wire import Array
from wire.segment import OwnSegment
from wire.sharing import AREA_BYTES, Sharing


class SharedMemory:
    def __init__(self) -> None:
        self.segment: OwnSegment | None = None
        self.has_arrays = False
        self._lock = threading.Lock()

    def for_channel(self) -> Sharing:
        """Raises `OSError` or `MemoryError` where the system has none to give."""
        with self._lock:
            self.segment = self.segment or OwnSegment()
        return Sharing(self.segment, self.segment.reserve(AREA_BYTES), owner=True)

    def allocate(self, nbytes: int) -> Array:
        assert self.segment is not None
        self.has_arrays = True
        return self.segment.allocate(nbytes)

    def offset_of(self, values: object) -> int | None:
        if not self.has_arrays or self.segment is None or not isinstance(values, np.ndarray):
            return None
        return self.segment.offset_of(values)
