"""Runs the user's callbacks, which must not hold up a receiving thread."""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Callable

log = logging.getLogger("aiops.client")

_JOIN_SECONDS = 5.0


class Callbacks:
    """A pool that adds a thread whenever all are busy, since one callback may wait for another.
    Unlike the standard library's, it still works while the process exits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle = 0

    def submit(self, callback: Callable[[], object]) -> None:
        with self._lock:
            self._queue.put(callback)
            if self._idle:
                self._idle -= 1
            else:
                thread = threading.Thread(target=self._run, name="aiops callbacks", daemon=True)
                self._threads.append(thread)
                thread.start()

    def close(self) -> None:
        """Waits for the callbacks, as one that is in native code at exit aborts the process."""
        with self._lock:
            threads, self._threads = self._threads, []
            for _ in threads:
                self._queue.put(None)
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(_JOIN_SECONDS)

    def _run(self) -> None:
        while (callback := self._queue.get()) is not None:
            try:
                callback()
            except Exception:
                log.exception("the callback of a collective failed")
            del callback  # It refers to the user's arrays.
            with self._lock:
                self._idle += 1
