"""Keeps a client's calls out while its job moves."""

from __future__ import annotations

import threading
from typing import Protocol, TypeAlias

from aiops.client.channel import Call
from aiops.client.waiting import Condition, Monitor

Wait: TypeAlias = tuple[Call | None, Condition]  # What a call waits for, and whether it is there.

_LOOK_SECONDS = 1.0


class Watch(Protocol):
    """What the gate needs to know of a client that follows a move."""

    def waits_if_still(self, waits: list[Wait]) -> list[int] | None:
        """Returns the client's open requests, if only the old arbiter's answer to one of them could
        make it do anything. All its calls are in these `waits`."""

    def is_open(self) -> bool:
        """Says whether the client is. In a forked child it is not, and a lock may be taken."""

    def is_answered(self, requests: list[int]) -> bool: ...

    def is_awaited(self) -> bool:
        """Says whether the other trainers may be in a collective with this one."""


class Gate:
    """Counts the calls that are at work. During a move, it shuts once all of them wait for the
    arbiter, and then the client is *still*. Outside a move it takes no lock.

    Until the gate is `latched`, an answer opens it again: the others may need this trainer.
    """

    def __init__(self, monitor: Monitor) -> None:
        self.watch: Watch | None = None  # During a move.
        self._calls: list[None] = []  # A list, as appending and popping are atomic.
        self.latched = False
        self._monitor = monitor
        self._waits: dict[object, Wait] = {}
        self._lock = threading.Lock()
        self._still: list[int] | None = None
        self._mark = 0  # How often it has shut.

    @property
    def is_shut(self) -> bool:
        if (still := self._still) is None or (watch := self.watch) is None or not watch.is_open():
            return False
        return self.latched or not watch.is_answered(still)

    def try_to_enter(self) -> bool:
        self._calls.append(None)
        if (watch := self.watch) is None or not watch.is_open():
            return True
        with self._lock:
            if is_shut := self.is_shut:
                self._calls.pop()
            else:
                self._still = None
        return not is_shut

    async def enter(self) -> None:
        """Waits while the gate is shut. The move's own waits have the deadlines."""
        while not self.try_to_enter():
            await self._monitor.wait(lambda: not self.is_shut, _LOOK_SECONDS)

    async def __aenter__(self) -> None:
        await self.enter()

    async def __aexit__(self, *_: object) -> None:
        self.leave()

    async def enter_last(self, unless: Condition) -> None:
        """Enters for work in the background, which would else never leave a moment of stillness."""

        def may_try() -> bool:
            return (watch := self.watch) is None or watch.is_awaited() or bool(unless())

        while not (may_try() and self.try_to_enter()):
            await self._monitor.wait(lambda: may_try() and not self.is_shut, _LOOK_SECONDS)

    def leave(self) -> None:
        self._calls.pop()
        if (watch := self.watch) is not None and watch.is_open():
            self.try_to_shut()

    async def wait(self, call: Call | None, ready: Condition, seconds: float) -> None:
        """Has a call wait for answers, or with None for work in the background."""
        self._waits[key := object()] = call, ready
        try:
            if self.watch is not None:
                self.try_to_shut()
            await self._monitor.wait(ready, seconds)
        finally:
            del self._waits[key]

    def try_to_shut(self) -> tuple[int, list[int] | None]:
        """Returns how often the gate has shut, and if it is shut now, the open requests."""
        with self._lock:
            if not self.is_shut and (watch := self.watch) is not None:
                waits = self._waits.copy()
                still = watch.waits_if_still([*waits.values()])
                # Counted last, so that a wait which has ended meanwhile is noticed.
                is_all = (
                    len(self._calls) <= len(waits) and self._waits.copy().keys() == waits.keys()
                )
                self._still = still if is_all else None
                self._mark += self._still is not None
            return self._mark, self._still

    def latch(self) -> bool:
        """Keeps the gate shut until `open()`, if it is shut."""
        with self._lock:
            self.latched = self.is_shut
            return self.latched

    def open(self) -> None:
        with self._lock:
            self.watch = self._still = None
            self.latched = False
        self._monitor.notify()
