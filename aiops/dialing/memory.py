"""The memory that a client shares with the servers on its machine."""

from __future__ import annotations

import threading

import numpy as np

from wire import Array
from wire.segment import OwnSegment
from wire.sharing import AREA_BYTES, Sharing


class SharedMemory:
    """One segment, mapped on first use, with an area for each connection and the arrays of
    `Client.empty()`."""

    def __init__(self) -> None:
        self.segment: OwnSegment | None = None
        self.has_arrays = False
        self._lock = threading.Lock()

    def for_channel(self) -> Sharing:
        """Reserves one connection's area. Raises `OSError` or `MemoryError` if there is no room."""
        with self._lock:
            self.segment = self.segment or OwnSegment()
        return Sharing(self.segment, self.segment.reserve(AREA_BYTES), owner=True)

    def allocate(self, nbytes: int) -> Array:
        assert self.segment is not None
        self.has_arrays = True
        return self.segment.allocate(nbytes)

    def offset_of(self, values: object) -> int | None:
        """Returns where an array lies in the segment, or None if it is elsewhere."""
        if not self.has_arrays or self.segment is None or not isinstance(values, np.ndarray):
            return None
        return self.segment.offset_of(values)
