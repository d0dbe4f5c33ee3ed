"""The asyncio side of a shard: its listener, its timers and its stop."""

from __future__ import annotations

import asyncio
import contextlib
import resource
import socket
import time
from collections.abc import AsyncIterator
from typing import Any

from aiops import errors
from aiops.heap import keep_freed_buffers
from aiops.server.acceptor import Acceptor
from aiops.server.garbage import Collector
from aiops.server.job.report import report
from aiops.server.job.shard import Shard
from aiops.server.links import Links
from aiops.server.peer import Peers
from aiops.server.persistence.folder import StateFolder
from aiops.server.persistence.snapshotter import Snapshotter
from aiops.server.policy import Policy
from aiops.server.replication.registry import Registry
from aiops.server.scheduler import Scheduler
from aiops.server.store.memory import Memory

_TICK_SECONDS = 0.05
_AGE_SECONDS = 0.25


class Service:
    """Puts a shard's parts together, and runs their timers."""

    def __init__(self, policy: Policy) -> None:
        keep_freed_buffers()
        self.policy = policy
        self.shard = Shard(Memory(policy.memory_bytes))
        self._loop = asyncio.get_running_loop()
        self._collector = Collector()
        self._scheduler = Scheduler()
        self._links = Links(
            self.shard, self._scheduler, self._collector, policy.grace_seconds, self.stats
        )
        self._snapshotter: Snapshotter | None = None
        self._folder = folder = None if policy.state_dir is None else StateFolder(policy.state_dir)
        self._registry = self.shard.replicated = Registry(policy, self._links, folder)
        self._peers = Peers(policy, self._links, self._registry)
        if folder is not None:
            self._snapshotter = Snapshotter(self.shard, folder, policy.snapshot_seconds)
            self._snapshotter.restore(self._links.restored)
            self._scheduler.after_turn = self._snapshotter.note
            self._registry.restore()

    @contextlib.asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        acceptor = Acceptor(listener, self._peers)
        self._tick()
        self._age()
        try:
            yield
        finally:
            self._timer.cancel()
            self._ageing.cancel()
            acceptor.close()
            if self._folder is not None:
                self._folder.announce_stop()
            await self._leave_replicated_jobs()
            try:
                if self._snapshotter is not None:
                    self._suspend(self._snapshotter)
            finally:
                self._registry.write_last_snapshots()
            # All are told before any leaves, so that no round goes on without its trainers.
            for link in self._links.all:
                link.dismiss(errors.ConnectionLost("the server was stopped"))
            for link in self._links.all:
                link.shut_down()
            for peer in list(self._peers.all):
                peer.connection.abort()
            await asyncio.sleep(0)

    def stats(self) -> dict[str, Any]:
        connections = [peer.connection for peer in self._peers.all]
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return {
            "jobs": len(self.shard.jobs) + sum(1 for _ in self._registry.primaries()),
            "connections": len(connections),
            "bytes_sent": self._peers.closed_bytes_sent + sum(c.bytes_sent for c in connections),
            "bytes_received": self._peers.closed_bytes_received
            + sum(c.bytes_received for c in connections),
            **self._registry.endpoint.stats(),
            "reserved_bytes": self.shard.memory.used_bytes,
            "update_seconds": self._scheduler.update_seconds,
            "cpu_seconds": usage.ru_utime + usage.ru_stime,
            **({} if self.policy.group is None else {"group": self.policy.group}),
        }

    def report(self) -> dict[str, Any]:
        return report(self.shard, self.stats())

    async def _leave_replicated_jobs(self) -> None:
        """Hangs up before the last snapshots are written, so that the backups take over at once."""
        self._registry.disconnect()
        if self._registry.names():
            for peer in [*self._peers.of_copies, *self._peers.greeting]:
                peer.connection.abort()
            await asyncio.sleep(0)  # The loop closes a socket in its next turn.

    def _suspend(self, snapshotter: Snapshotter) -> None:
        """Writes the jobs and the sessions to the state folder, for the next start."""
        links = self._links
        for link in sorted(links.all, key=lambda link: link.id is None):
            link.suspend()
        snapshotter.stop(links.resumable.values())
        links.all.clear()
        self.shard.jobs.clear()
        self._snapshotter = self._scheduler.after_turn = None

    def _tick(self) -> None:
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)
        now = time.monotonic()
        for job in list(self.shard.jobs.values()):
            if job.roster or job.pauses or job.boundaries.waiting:
                job.expire(now)
                self._scheduler.progress(job)
        self.shard.sweep()
        if self._snapshotter is not None:
            self._snapshotter.tick(now)
        self._registry.tick(_TICK_SECONDS)
        self._scheduler.start_chores(self.shard.memory)

    def _age(self) -> None:
        self._ageing = self._loop.call_later(_AGE_SECONDS, self._age)
        self._collector.age(_AGE_SECONDS)  # First, while no loop variable holds what has ended.
        for peer in list(self._peers.greeting):
            peer.age(_AGE_SECONDS)
        for link in list(self._links.all):
            link.age(_AGE_SECONDS)
        for job in list(self.shard.jobs.values()):
            if job.store.tables:
                job.tidy_shrunken_tables()
                self._scheduler.progress(job)
