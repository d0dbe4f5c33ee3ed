"""Lets the client wait for what the I/O threads do.

The client is written once, as coroutines, and all their waiting is done here. A `LoopMonitor`
suspends them; a `ThreadMonitor` blocks instead, so they run to their end without any loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
Condition = Callable[[], object]


class Monitor(ABC):
    """A condition variable for coroutines: they wait for a condition, and threads notify them."""

    def __init__(self) -> None:
        self._waiters: dict[Callable[[], object], Condition] = {}

    def notify(self) -> None:
        """Wakes the waiters whose condition is now true. Any thread calls it after a change."""
        if not self._waiters:
            return
        for wake, ready in self._waiters.copy().items():
            if ready() and self._waiters.pop(wake, None) is not None:
                wake()

    @abstractmethod
    async def wait(self, ready: Condition, seconds: float) -> None:
        """Returns when `ready()` has been true, or after `seconds`."""

    async def run(self, work: Callable[[], Coroutine[Any, Any, T]], seconds: float) -> T:
        """Runs a coroutine on a thread of its own, which goes on if the caller is cancelled. Each
        of its waits must have a deadline, since this one is renewed every so many `seconds`."""
        running = self.start(lambda: run_blocking(work()))
        while not running.done():
            await self.wait(running.done, seconds)
        return running.result()

    def start(self, function: Callable[[], T]) -> Future[T]:
        """Runs a blocking function on a thread of its own, and notifies when it is done."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)
            self.notify()

        threading.Thread(target=run, name="aiops helper", daemon=True).start()
        return future


class ThreadMonitor(Monitor):
    """Waits by blocking the thread."""

    async def wait(self, ready: Condition, seconds: float) -> None:
        woken = threading.Lock()
        woken.acquire()
        wake = woken.release
        self._waiters[wake] = ready
        try:
            if not ready():
                woken.acquire(timeout=seconds)
        finally:
            self._waiters.pop(wake, None)


class LoopMonitor(ThreadMonitor):
    """Waits by suspending the coroutine, or by blocking on a thread that has no event loop."""

    async def wait(self, ready: Condition, seconds: float) -> None:
        if (loop := asyncio._get_running_loop()) is None:  # One of the client's own threads.
            await super().wait(ready, seconds)
            return
        woken = loop.create_future()

        def resolve() -> None:
            if not woken.done():
                woken.set_result(None)

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(resolve)

        self._waiters[wake] = ready
        timer = loop.call_later(seconds, resolve)
        try:
            if not ready():
                await woken
        finally:
            timer.cancel()
            self._waiters.pop(wake, None)


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that waits only on a `ThreadMonitor`."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    raise AssertionError("a blocking client's coroutine tried to suspend")
