"""Runs Python's collector soon after a connection or a session has ended, and seldom otherwise."""

from __future__ import annotations

import gc
import time

_OBJECTS_PER_COLLECTION = 20_000  # A round makes many, and frees them without the collector.
_PAUSE_SECONDS_MIN = 2.0
_SHARE_OF_TIME_MAX = 0.002


class Collector:
    """Decides when to collect.

    Python counts objects, not bytes. An ended session is a cycle of few objects that may hold
    large buffers, so by count alone hundreds would pile up.
    """

    def __init__(self) -> None:
        gc.freeze()  # Else each full collection walks all of numba's objects, and stalls the loop.
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        self._seconds_left = _PAUSE_SECONDS_MIN
        self._due = False

    def note_ending(self) -> None:
        self._due = True

    def age(self, seconds: float) -> None:
        self._seconds_left -= seconds
        if self._due and self._seconds_left <= 0:
            self._due, start = False, time.thread_time()
            gc.collect()
            cost = time.thread_time() - start
            self._seconds_left = max(_PAUSE_SECONDS_MIN, cost / _SHARE_OF_TIME_MAX)
