"""Gives jobs their turns on the loop, and sends what each turn has queued."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable
from typing import Protocol

from aiops.protocol import POLL_SECONDS
from aiops.server.job.job import Job
from aiops.server.store.memory import Memory

_SHORT_BYTES = 256 << 10  # Work on this much takes about as long as a turn of the loop.


class Flushable(Protocol):
    """A link that can send what it has queued."""

    def flush(self) -> None: ...


class Scheduler:
    """A job works for a short while, and then the sockets and the other jobs have their turn."""

    def __init__(self) -> None:
        self.unflushed: dict[Flushable, None] = {}  # Links with new messages to send.
        self.update_seconds = 0.0
        self.after_turn: Callable[[Job], None] | None = None  # Before any client hears of it.
        self._loop = asyncio.get_running_loop()
        self._busy_jobs: set[Job] = set()
        self._tidying = False
        self._last_commit = 0.0
        self._polling = False

    def progress(self, job: Job | None) -> None:
        """Gives the job a turn, then sends what is queued: a block leaves while still cached."""
        if job is not None:
            start = time.perf_counter()
            # Long work gets one slice for each turn of the loop, however many requests come.
            due = job not in self._busy_jobs or not job.midway
            # What is queued, such as a verdict, must not wait for a whole slice of work.
            waits = bool(self.unflushed) and job.round.next_bytes > _SHORT_BYTES
            if due and (waits or job.work()) and job not in self._busy_jobs:
                self._busy_jobs.add(job)
                self._loop.call_soon(self._resume, job)
            self.update_seconds += time.perf_counter() - start
            if job.store.memory.chores:
                self.start_chores(job.store.memory)
            if self.after_turn is not None:
                self.after_turn(job)
        while self.unflushed:
            self.unflushed.popitem()[0].flush()

    def start_chores(self, memory: Memory) -> None:
        if memory.chores and not self._tidying:
            self._tidying = True
            self._loop.call_soon(self._tidy, memory)

    def note_commit(self) -> None:
        """Keeps the loop awake while small rounds come fast: waking takes as long as one."""
        now = time.monotonic()
        if now - self._last_commit < POLL_SECONDS and not self._polling:
            self._polling = True
            self._loop.call_soon(self._stay_awake)
        self._last_commit = now

    def _stay_awake(self) -> None:
        self._polling = time.monotonic() - self._last_commit < POLL_SECONDS
        if self._polling:
            os.sched_yield()
            self._loop.call_soon(self._stay_awake)

    def _tidy(self, memory: Memory) -> None:
        for _ in memory.chores[0]:
            break
        else:
            memory.chores.popleft()
        self._tidying = bool(memory.chores)
        if self._tidying:
            self._loop.call_soon(self._tidy, memory)

    def _resume(self, job: Job) -> None:
        self._busy_jobs.remove(job)
        self.progress(job)
