"""Copies whole spans from a GPU into ordinary arrays, in the background."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable

import numpy as np

from aiops.device.buffers import pieces
from aiops.device.libraries import DeviceSpan
from aiops.device.uploader import Uploader
from wire import Array


class Fetch:
    """An array on the host that is being filled from a GPU."""

    def __init__(self, span: DeviceSpan) -> None:
        self.values = np.empty(span.size, span.dtype)
        self.missing = span.size  # Elements.


class Fetcher:
    """Fills `Fetch`es in the order of the calls. Its one thread starts with the first."""

    def __init__(self) -> None:
        self.failure: Exception | None = None
        self._uploader: Uploader | None = None
        self._closed = False
        self._lock = threading.Lock()

    def start(self, span: DeviceSpan, notify: Callable[[], None]) -> Fetch:
        """Queues a copy. `notify` is called when it is whole, and when a copy has failed."""
        fetch = Fetch(span)

        def failed(error: Exception) -> None:
            self.failure = error
            notify()

        def arrived(piece: slice, copy: Array, release: Callable[[], None] | None) -> None:
            assert release is not None
            fetch.values[piece] = copy
            release()
            fetch.missing -= len(copy)
            if not fetch.missing:
                notify()

        with self._lock:
            if not self._closed:
                self._uploader = self._uploader or Uploader("aiops", failed)
                for piece in pieces(span.size, span.dtype):
                    self._uploader.submit(span[piece], fetch, functools.partial(arrived, piece))
        return fetch

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._uploader is not None:
                self._uploader.close()
