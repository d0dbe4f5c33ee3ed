"""The asyncio side of a shard: sockets, the clock, and taking turns."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import resource
import socket
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from aiops import errors
from aiops.protocol import POLL_SECONDS, UNSOLICITED
from aiops.server.job import Job
from aiops.server.memory import Memory, physical_bytes
from aiops.server.session import Session
from aiops.server.shard import Shard
from wire import Array, Connection, Message, WireError
from wire.frames import Descriptor

log = logging.getLogger("aiops.server")

CONNECTIONS_MAX = 4096
GREETING_BYTES_MAX = 4096
GREETING_SECONDS = 10.0
_TICK_SECONDS = 0.05
_FAREWELL_SECONDS = 10.0


class Service:
    def __init__(self) -> None:
        self.shard = Shard(Memory(physical_bytes()))
        self.peers: set[Peer] = set()
        self.unflushed: dict[Connection, None] = {}
        self.closed_bytes_sent = self.closed_bytes_received = 0
        self._loop = asyncio.get_running_loop()
        self._busy_jobs: set[Job] = set()
        self._update_seconds = 0.0
        self._last_commit = 0.0
        self._polling = False

    @contextlib.asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        server = await self._loop.create_server(
            lambda: Peer(self).connection, sock=listener, backlog=1024
        )
        self._tick()
        try:
            yield
        finally:
            self._timer.cancel()
            server.close()
            # All are told before any leaves, so that no round goes on without its trainers.
            for peer in self.peers:
                peer.dismiss(errors.ConnectionLost("the server was stopped"))
            for peer in list(self.peers):
                peer.shut_down()
            await asyncio.sleep(0)

    def progress(self, job: Job | None) -> None:
        """Gives the job a turn, then sends what is queued: a block leaves while still cached."""
        if job is not None:
            start = time.perf_counter()
            if job.work() and job not in self._busy_jobs:
                self._busy_jobs.add(job)
                self._loop.call_soon(self._resume, job)
            self._update_seconds += time.perf_counter() - start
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
        }

    def _resume(self, job: Job) -> None:
        self._busy_jobs.remove(job)
        self.progress(job)

    def _tick(self) -> None:
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)
        now = time.monotonic()
        for job in list(self.shard.jobs.values()):
            if job.roster:
                job.expire(now)
                self.progress(job)


class Peer:
    """Joins a connection to its session: the handler of the one, and the link of the other."""

    def __init__(self, service: Service) -> None:
        self.connection = Connection(self)
        self.connection.decoder.frame_bytes_max = GREETING_BYTES_MAX
        self._service = service
        self._session = Session(service.shard, self, service.stats)
        self._open = True
        self._delivered = False
        self._greeting_timer: asyncio.TimerHandle | None = None

    def connected(self) -> None:
        if len(self._service.peers) >= CONNECTIONS_MAX:
            log.warning("refused %s: already %d connections", self.connection.peer, CONNECTIONS_MAX)
            self.connection.abort()
            return
        self._service.peers.add(self)
        loop = asyncio.get_running_loop()
        self._greeting_timer = loop.call_later(GREETING_SECONDS, self.connection.abort)

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array] | None:
        return self._session.destinations(message, wanted) if self._open else None

    def deliver(self, message: Message) -> None:
        if not self._open:
            return
        self._session.handle(message, time.monotonic())
        self._delivered = True
        if message.op == "commit":
            self._service.note_commit()
        if self._greeting_timer is not None and self._session.greeted:
            self._greeting_timer.cancel()
            self._greeting_timer = self.connection.decoder.frame_bytes_max = None

    def after_read(self) -> None:
        if self._delivered:
            self._delivered = False
            self._service.progress(self._session.job)

    def failed(self, error: Exception) -> None:
        if isinstance(error, WireError | errors.Error):
            log.warning("closing the connection of %s: %s", self.connection.peer, error)
        else:
            log.error("closing the connection of %s", self.connection.peer, exc_info=error)
        self.dismiss(errors.ProtocolError(f"the server closed the connection: {error}"))
        self._end("broke the protocol")

    def disconnected(self) -> None:
        self._open = False
        if self._greeting_timer is not None:
            self._greeting_timer.cancel()
        self._service.peers.discard(self)
        self._service.closed_bytes_sent += self.connection.bytes_sent
        self._service.closed_bytes_received += self.connection.bytes_received
        self._end("lost its connection")

    def shut_down(self) -> None:
        self._session.end(time.monotonic(), "was cut off: the server stops", logging.INFO)
        self.connection.abort()

    def send(self, message: Message, *, urgent: bool = False, counted: bool = True) -> None:
        if self._open:
            self.connection.outbox.put(message, urgent=urgent, counted=counted)
            self._service.unflushed[self.connection] = None

    def stream(
        self, messages: Iterator[Message], held_bytes: int = 0, source: Array | None = None
    ) -> None:
        if self._open:
            self.connection.outbox.put_stream(messages, held_bytes, source)
            self._service.unflushed[self.connection] = None

    def detach(self, memory: Array) -> None:
        self.connection.detach(memory)

    def freeze(self, memory: Array) -> None:
        self.connection.outbox.freeze(memory)

    def dismiss(self, error: errors.Error) -> None:
        if not self._open:
            return
        if not isinstance(error, errors.JobDeleted):
            # A deleted job's weights are final, and a trainer may still be owed its last step.
            self.connection.outbox.clear()
        self.send(Message("error", UNSOLICITED, errors.to_fields(error)))
        self._open = False
        self.connection.close(_FAREWELL_SECONDS)

    def _end(self, why: str) -> None:
        self._session.end(time.monotonic(), why)
        self._service.progress(self._session.job)
