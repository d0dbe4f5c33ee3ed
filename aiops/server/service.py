"""The asyncio side of a shard: sockets, the clock, and taking turns."""

from __future__ import annotations

import asyncio
import contextlib
import os
import resource
import socket
import time
from collections.abc import AsyncIterator
from typing import Any

from aiops import errors
from aiops.heap import keep_freed_buffers
from aiops.protocol import POLL_SECONDS
from aiops.server.garbage import Collector
from aiops.server.job.job import Job
from aiops.server.job.report import report
from aiops.server.job.shard import Shard
from aiops.server.links import ResumableLink
from aiops.server.peer import Peer
from aiops.server.persistence.folder import StateFolder
from aiops.server.persistence.snapshotter import Snapshotter
from aiops.server.policy import STRANGERS_MAX, Policy
from aiops.server.store.memory import Memory

_TICK_SECONDS = 0.05
_AGE_SECONDS = 0.25


class Service:
    def __init__(self, policy: Policy) -> None:
        keep_freed_buffers()
        self.collector = Collector()
        self.policy = policy
        self.shard = Shard(Memory(policy.memory_bytes))
        self.peers: set[Peer] = set()
        self.strangers: dict[Peer, None] = {}  # Peers without a session, oldest first.
        self.lines: set[ResumableLink] = set()
        self.resumable: dict[str, ResumableLink] = {}
        self.unflushed: dict[ResumableLink, None] = {}
        self.closed_bytes_sent = self.closed_bytes_received = 0
        self._loop = asyncio.get_running_loop()
        self._busy_jobs: set[Job] = set()
        self._update_seconds = 0.0
        self._last_commit = 0.0
        self._polling = False
        self._keeper: Snapshotter | None = None
        if policy.state_dir is not None:
            self._keeper = Snapshotter(self, StateFolder(policy.state_dir), policy.snapshot_seconds)
            self._keeper.restore()

    @contextlib.asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        server = await self._loop.create_server(
            lambda: Peer(self).connection, sock=listener, backlog=1024
        )
        self._tick()
        self._age()
        try:
            yield
        finally:
            self._timer.cancel()
            self._ageing.cancel()
            server.close()
            if self._keeper is not None:
                self._suspend(self._keeper)
            # All are told before any leaves, so that no round goes on without its trainers.
            for line in self.lines:
                line.dismiss(errors.ConnectionLost("the server was stopped"))
            for line in self.lines:
                line.shut_down()
            for peer in list(self.peers):
                peer.connection.abort()
            await asyncio.sleep(0)

    def meet(self, peer: Peer) -> None:
        """The oldest stranger makes room: a real client is through in a few round trips."""
        if len(self.strangers) >= STRANGERS_MAX:
            del self.strangers[oldest := next(iter(self.strangers))]
            oldest.turn_away(f"{STRANGERS_MAX} others are connecting")
        self.peers.add(peer)
        self.strangers[peer] = None

    def part(self, peer: Peer) -> None:
        self.peers.discard(peer)
        self.collector.note_ending()
        self.strangers.pop(peer, None)
        self.closed_bytes_sent += peer.connection.bytes_sent
        self.closed_bytes_received += peer.connection.bytes_received

    def progress(self, job: Job | None) -> None:
        """Gives the job a turn, then sends what is queued: a block leaves while still cached."""
        if job is not None:
            start = time.perf_counter()
            if job.work() and job not in self._busy_jobs:
                self._busy_jobs.add(job)
                self._loop.call_soon(self._resume, job)
            self._update_seconds += time.perf_counter() - start
            if self._keeper is not None:
                self._keeper.note(job)
        while self.unflushed:
            self.unflushed.popitem()[0].flush()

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

    def stats(self) -> dict[str, Any]:
        connections = [peer.connection for peer in self.peers]
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return {
            "jobs": len(self.shard.jobs),
            "connections": len(connections),
            "bytes_sent": self.closed_bytes_sent + sum(c.bytes_sent for c in connections),
            "bytes_received": self.closed_bytes_received
            + sum(c.bytes_received for c in connections),
            "reserved_bytes": self.shard.memory.used_bytes,
            "update_seconds": self._update_seconds,
            "cpu_seconds": usage.ru_utime + usage.ru_stime,
            **({} if self.policy.group is None else {"group": self.policy.group}),
        }

    def report(self) -> dict[str, Any]:
        return report(self.shard, self.stats())

    def _suspend(self, keeper: Snapshotter) -> None:
        for line in sorted(self.lines, key=lambda line: line.id is None):
            line.suspend()
        keeper.stop()
        self.lines.clear()
        self.shard.jobs.clear()
        self._keeper = None

    def _resume(self, job: Job) -> None:
        self._busy_jobs.remove(job)
        self.progress(job)

    def _tick(self) -> None:
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)
        now = time.monotonic()
        for job in list(self.shard.jobs.values()):
            if job.roster or job.holds:
                job.expire(now)
                self.progress(job)
        if self._keeper is not None:
            self._keeper.tick(now)

    def _age(self) -> None:
        self._ageing = self._loop.call_later(_AGE_SECONDS, self._age)
        self.collector.age(_AGE_SECONDS)  # First, while no loop variable holds what has ended.
        for peer in list(self.strangers):
            peer.age(_AGE_SECONDS)
        for line in list(self.lines):
            line.age(_AGE_SECONDS)
