"""AIOPS_TRACE: records what happens to each parameter, by watching the client and its channels.

Nothing here changes a message or how it is sent.
"""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aiops.client.timeline import Timeline, now, timeline_for
from aiops.errors import StorageError
from aiops.protocol.placement import Placement
from wire import Message
from wire.frames import items
from wire.outbox import SMALL_BYTES, payload_bytes

VARIABLE = "AIOPS_TRACE"


def tracer_from_environment() -> Tracer | None:
    """Returns a tracer if the variable is set. Checks its path now, before any job is joined."""
    if not os.environ.get(VARIABLE):
        return None
    path = Path(os.environ[VARIABLE]).absolute()
    writable = os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)
    if not writable or (os.path.exists(path) and not os.path.isfile(path)):
        raise StorageError(f"{VARIABLE} must name a file in a writable folder, got {str(path)!r}")
    return Tracer(path)


class Tracer:
    """Writes one client's spans to the timeline of its rank."""

    def __init__(self, path: Path) -> None:
        self.names: dict[int, str] = {}  # Of parameters and tables, by id.
        self._path = path
        self._timeline: Timeline | None = None

    def start(self, rank: int | None) -> None:
        """Opens the file. Its name has the rank, which is known only once the job is joined."""
        self._timeline = timeline_for(self._path, rank)

    def add(self, phase: str, name: str, start: int, **details: Any) -> None:
        """Writes a span that ends now."""
        if self._timeline is not None:
            self._timeline.add(phase, name, start, **details)


@dataclass
class _Push:
    """One gradient's messages to one shard, or one pack."""

    tag: Placement | tuple[Placement, ...]
    urgent: bool
    counted: bool
    unsent: int
    on_gpu: int
    queued_at: int = field(default_factory=now)
    ready_at: int = 0  # When its first message was on the host.
    began_at: int = 0
    nbytes: int = 0

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self.tag if isinstance(self.tag, tuple) else (self.tag,)


class ChannelObserver:
    """Turns one channel's events into spans. Any of the channel's threads may report one."""

    def __init__(self, tracer: Tracer, address: str) -> None:
        self._tracer = tracer
        self._address = address
        self._lock = threading.Lock()
        self._queued: dict[int, _Push] = {}  # By each message's request number.
        self._in_frame: list[tuple[_Push, int]] = []  # Being written, with their sizes.
        self._sent_at: dict[int, int] = {}  # By the parameter's id.
        self._link_free_at = self._arriving_since = 0

    def queued(self, messages: Sequence[Message], urgent: bool, counted: bool) -> None:
        """Notes the messages of a gradient, before they are queued. Ignores all others."""
        for tag, group in itertools.groupby(messages, lambda message: message.tag):
            if isinstance(tag, Placement | tuple):
                own = list(group)
                push = _Push(tag, urgent, counted, len(own), len(own))
                with self._lock:
                    self._queued.update((message.request, push) for message in own)

    def withdrawn(self, unwanted: Callable[[object], bool]) -> None:
        """Forgets the messages that were taken back."""
        with self._lock:
            self._queued = {n: p for n, p in self._queued.items() if not unwanted(p.tag)}

    def copied_from_gpu(self, message: Message) -> None:
        """Ends a "staging" span if this was its gradient's last message on the GPU."""
        if (push := self._queued.get(message.request)) is not None:
            push.on_gpu, push.ready_at = push.on_gpu - 1, push.ready_at or now()
            for placement in () if push.on_gpu else push.placements:
                self._add("staging", placement.id, push.queued_at, device="gpu")

    def framed(self, message: Message) -> None:
        """Notes that a message is about to be written."""
        with self._lock:
            if (push := self._queued.pop(message.request, None)) is None:
                return
            if (nbytes := payload_bytes(message)) > SMALL_BYTES and push.counted:
                self._in_frame.append((push, nbytes))
            else:  # Little goes through the socket, and maybe with no `frame_sent()` to follow.
                self._sent(push, nbytes)

    def frame_sent(self) -> None:
        """Notes that the framed messages have been written."""
        with self._lock:
            while self._in_frame:
                self._sent(*self._in_frame.pop(0))

    def arriving(self, message: Message, request: Message | None) -> None:
        """Ends a "waiting" span, since the tensors of `message` are about to be received."""
        ids = _subjects(message, request)
        if any(each.id in ids for push, _ in self._in_frame.copy() for each in push.placements):
            self.frame_sent()  # The answer may be quicker than the sending thread's report.
        self._arriving_since = now()
        for id in ids:
            if (sent_at := self._sent_at.pop(id, None)) is not None:
                self._add("waiting", id, sent_at)

    def arrived(self, message: Message, request: Message | None) -> None:
        """Ends a "return" span, or learns a name from the answer to a declaration or look-up."""
        ids = _subjects(message, request)
        named = message if request is None or "sizes" in message.fields else request
        if message.tensors or (request is not None and "into" in request.fields):
            sizes = named.fields.get("sizes", [1])
            for id, nbytes in zip(ids, _shares(payload_bytes(message), sizes), strict=False):
                self._add(
                    "return", id, self._arriving_since if message.tensors else now(), bytes=nbytes
                )
        elif ids and type(name := message.fields.get("name")) is str:
            self._tracer.names[ids[0]] = name

    def _sent(self, push: _Push, nbytes: int) -> None:
        # Its turn came when the message before it had been written, unless it overtook that.
        turn = 0 if push.urgent else self._link_free_at
        push.began_at = push.began_at or max(push.queued_at, push.ready_at, turn)
        push.unsent, push.nbytes = push.unsent - 1, push.nbytes + nbytes
        if not push.urgent:
            self._link_free_at = now()
        if not push.unsent:
            queued, placements = push.began_at - push.queued_at, push.placements
            sizes = [each.size for each in placements] if len(placements) > 1 else [1]
            for placement, share in zip(placements, _shares(push.nbytes, sizes), strict=True):
                self._sent_at[placement.id] = now()
                self._add("sending", placement.id, push.began_at, bytes=share, queued_us=queued)

    def _add(self, phase: str, id: int, start: int, **details: Any) -> None:
        if (name := self._tracer.names.get(id)) is not None:
            self._tracer.add(phase, name, start, shard=self._address, **details)


def _subjects(message: Message, request: Message | None) -> list[int]:
    """Returns the ids of the parameters or tables that a message or its request is about."""
    if "sizes" in message.fields:
        return items(message.fields, "params", int)
    for fields in (message.fields, request.fields if request else {}):
        if "tables" in fields and "sizes" in fields:
            return items(fields, "tables", int)
        if type(id := fields.get("param", fields.get("table"))) is int:
            return [id]
    return []


def _shares(nbytes: int, sizes: list[int]) -> list[int]:
    """Divides a pack's bytes among its parameters."""
    total = max(sum(sizes), 1)
    return [nbytes * size // total for size in sizes]
