"""A client's connections to all shards of its job, and the deadline on every wait for them."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Iterable
from typing import Any

from aiops.client import exiting
from aiops.client.channel import Call, Channel, Sink
from aiops.client.membership import Membership
from aiops.client.resizing.gate import Gate
from aiops.client.settings import Settings
from aiops.client.tracing import Tracer
from aiops.client.waiting import Condition, Monitor
from aiops.device import Staging
from aiops.errors import ClientClosed, ConnectionLost, Error, JobMoved, Timeout, to_fields
from aiops.heap import keep_freed_buffers
from aiops.protocol import POLL_SECONDS
from aiops.protocol.modes import Sync
from aiops.protocol.placement import Placement
from aiops.protocol.routes import Route
from aiops.spawn import ServerProcess
from wire import Message

# A wait for other trainers is timed by the server, which can name them. Give it time to do so.
_GRACE_SECONDS = 1.0

_open_clusters: weakref.WeakSet[Cluster] = weakref.WeakSet()


class Cluster:
    """The channels to all shards of a job. If one fails for good, all are closed."""

    def __init__(self, settings: Settings, monitor: Monitor, tracer: Tracer | None = None) -> None:
        keep_freed_buffers()
        self.settings = settings
        self.monitor = monitor
        self.tracer = tracer
        self.channels: list[Channel] = []  # By rising server id, so the first is the arbiter.
        self.route = Route(settings.job, settings.servers, [])  # A resize changes both.
        self.moved: JobMoved | None = None  # The answer that has closed it, if that was one.
        self.has_joined = False
        self.gate = Gate(monitor)
        self.replicas: dict[int, Sink] = {}
        self.membership = Membership(settings.job)
        self.pausing = threading.Lock()  # A link has one pause, so they take turns.
        self.staging = Staging()
        self.polls = isinstance(settings.mode, Sync)
        self.embedded: ServerProcess | None = None
        self.ended = threading.Event()
        self.is_inherited = False  # By a forked child, where no thread brings any answers.
        self._why_closed: str | None = None
        _open_clusters.add(self)

    @property
    def arbiter(self) -> Channel:
        return self.channels[0]

    @property
    def closed(self) -> bool:
        return self._why_closed is not None

    def check(self) -> None:
        """Raises unless the client can be used."""
        if self._why_closed is not None:
            raise ClientClosed(f"this client is closed ({self._why_closed}); connect again")
        for channel in self.channels:
            if channel.failure is not None:
                self.abort(str(channel.failure))
                raise channel.failure

    async def ask(
        self, channel: Channel, op: str, fields: dict[str, Any], doing: str, *, peers: bool = False
    ) -> Message:
        # In a resize, the new arbiter may answer for the old one.
        return (await self.ask_each([channel], op, fields, doing, peers=peers)).popitem()[1]

    async def ask_each(
        self,
        channels: Iterable[Channel],
        op: str,
        fields: dict[str, Any],
        doing: str,
        *,
        peers: bool = False,
    ) -> dict[Channel, Message]:
        """Sends one request to each channel, and returns their answers."""
        call = Call()
        for channel in channels:
            channel.request(call, op, fields)
        await self.wait(call, doing, peers=peers)
        return call.answers

    async def wait(
        self,
        call: Call,
        doing: str,
        *,
        until: Condition | None = None,
        peers: bool = False,
        beside: bool = False,
    ) -> None:
        """Waits for all answers to `call`, or for `until` if that is sooner. Times out when a shard
        that has yet to answer has moved no data for `timeout`. `peers` says that the answers depend
        on other trainers, and `beside` that it is no call of the client that waits."""
        ready: Condition = call.settled if until is None else lambda: call.settled() or until()
        patience = self.settings.timeout + _GRACE_SECONDS * peers
        start, left = time.monotonic(), patience
        try:
            # Receiving for a GPU may have to wait for it, and a background thread would only
            # take the GIL from the training thread.
            polls = self.polls and not (self.staging.in_use or beside)
            self._poll(ready, start + POLL_SECONDS * polls)
            while not ready():
                if beside:
                    await self.monitor.wait(ready, left)
                else:
                    await self.gate.wait(call, ready, left)
                if not ready():
                    awaited = {channel for channel, _ in call.pending.copy()}
                    left = self._time_left(awaited, start, patience, doing)
            quick = polls and time.monotonic() - start < POLL_SECONDS
            for channel in self.channels:
                channel.answers_quickly = quick
            if call.error is not None:
                raise call.error
        except BaseException as error:
            self.abandon(call)
            self.moved = error if isinstance(error, JobMoved) else self.moved
            is_lost = isinstance(error, ConnectionLost) or any(
                error is c.failure for c in self.channels
            )
            if is_lost and (self.has_joined or error is not self.moved):  # A joiner goes on there.
                self.abort(str(error))
            raise

    async def wait_for_room(self, nbytes: int, limit: int, doing: str) -> None:
        """Waits until `nbytes` more fit under `limit` in the send queues, or they are empty."""

        def ready() -> bool:
            queued = self.queued_bytes()
            return not queued or queued + nbytes <= limit

        def ready_or_failed() -> bool:
            return ready() or any(channel.failure for channel in self.channels)

        start = time.monotonic()
        patience = left = self.settings.timeout
        while not ready():
            await self.monitor.wait(ready_or_failed, left)
            self.check()
            awaited = {channel for channel in self.channels if channel.queued_bytes}
            left = self._time_left(awaited, start, patience, doing)

    def queued_bytes(self) -> int:
        total = 0
        for channel in self.channels:
            total += channel.queued_bytes
        return total

    def slowest_bytes_per_second(self) -> float | None:
        """Returns the lowest rate that has been measured on a connection over a network."""
        channels = (channel for channel in self.channels if not channel.shares_memory)
        rates = (channel.connection.bytes_per_second for channel in channels)
        return min(filter(None, rates), default=None)

    def abandon(self, call: Call) -> None:
        call.abandoned = not call.runs_to_its_end
        for channel in self.channels if call.abandoned else ():
            channel.abandon(call)

    def abort(self, why: str) -> None:
        """Closes all channels at once. On return, none of the user's arrays is read or written."""
        if self._why_closed is not None:
            return
        self._why_closed = why
        self.ended.set()
        exiting.forget(self)
        for channel in self.channels:
            channel.close(ClientClosed(f"this client was closed meanwhile ({why})"))
        self.monitor.notify()
        if self.embedded is not None:
            self.embedded.stop()
        self.staging.close()

    async def leave(self, seconds: float, failed: bool, why: Error | None = None) -> None:
        """Tells the shards that this client leaves, waits up to `seconds`, and closes. Never
        fails. If it has `failed`, the other members of a group raise `why`."""
        call = Call()
        fields = {"failed": failed, **(to_fields(why) if failed and why else {})}
        try:
            for channel in self.channels:
                channel.withdraw(lambda tag: isinstance(tag, Placement | tuple))
                channel.dialer.awaits_server = False
                channel.request(call, "leave", fields)
                channel.connection.resume_receiver()
            await self.monitor.wait(call.settled, seconds)
        finally:
            self.abort("close() was called")

    def forget_in_child(self) -> None:
        self._why_closed = "it belongs to the process that this one was forked from"
        self.is_inherited = True
        for channel in self.channels:
            channel.connection.forget()

    def _poll(self, ready: Condition, deadline: float) -> None:
        """Reads the sockets on this thread until `deadline`, which is faster than being woken when
        answers come quickly."""
        try:
            while time.monotonic() < deadline and not ready():
                heard = False
                for channel in self.channels:
                    before = channel.connection.bytes_received
                    if not channel.connection.poll():
                        return
                    heard |= channel.connection.bytes_received != before
                if not heard:
                    os.sched_yield()
        finally:
            if not ready():
                for channel in self.channels:
                    channel.connection.resume_receiver()

    def _time_left(self, awaited: set[Channel], start: float, patience: float, doing: str) -> float:
        now, left = time.monotonic(), patience
        for channel in awaited:
            if channel.connection.reconnecting:  # Reconnecting has its own deadline.
                continue
            left = min(left, max(start, channel.connection.last_progress) + patience - now)
            if left <= 0:
                silent = f"{self.settings.timeout:g} s"
                raise Timeout(
                    f"{doing} timed out: nothing came from {channel.address} for {silent}; "
                    "check that it runs"
                )
        return left


def _close_in_child() -> None:
    """Closes a forked child's copies of the sockets, which would hide the parent's death."""
    for cluster in list(_open_clusters):
        cluster.forget_in_child()


os.register_at_fork(after_in_child=_close_in_child)
