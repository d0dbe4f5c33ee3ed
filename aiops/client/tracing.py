"""AIOPS_TRACE: subclasses that record what happens to each parameter.

They are chosen at `connect()`, so a client without the variable runs none of this.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aiops.client.channel import Channel
from aiops.client.cluster import Cluster
from aiops.client.gradients import Gradient
from aiops.client.modes.stepper import Stepper, StepResult
from aiops.client.timeline import Timeline, now, timeline_for
from aiops.errors import StorageError
from aiops.protocol.placement import Placement
from wire import Array, Message
from wire.frames import Descriptor
from wire.outbox import payload_bytes

VARIABLE = "AIOPS_TRACE"


def is_on() -> bool:
    return bool(os.environ.get(VARIABLE))


def traced(stepper: type[Stepper]) -> type[Stepper]:
    """Checks the path now, before the client has joined anything."""
    path = Path(os.environ[VARIABLE]).absolute()
    writable = os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)
    if not writable or (os.path.exists(path) and not os.path.isfile(path)):
        raise StorageError(f"{VARIABLE} must name a file in a writable folder, got {str(path)!r}")
    base: Any = stepper

    class Traced(base):  # type: ignore[misc]
        def __init__(self, cluster: Cluster, *others: Any) -> None:
            self._timeline, names = timeline_for(path, cluster.settings.rank), dict[int, str]()
            for channel in cluster.channels:
                if isinstance(channel, TracedChannel):
                    channel.timeline, channel.names = self._timeline, names
            super().__init__(cluster, *others)

        async def send(self, gradient: Gradient) -> None:
            start = now()
            await super().send(gradient)
            name = gradient.placement.spec.name
            self._timeline.add("staging", name, start, bytes=gradient.nbytes)

        async def step(self, skip: bool, scale: float) -> StepResult:
            start, name = now(), f"step {self.step_count + 1}"
            try:
                result: StepResult = await super().step(skip, scale)
            finally:
                self._timeline.add("step", name, start)
            return result

        async def flush(self) -> None:
            start = now()
            await super().flush()
            self._timeline.add("step", "flush", start)

    return Traced


@dataclass
class _Push:
    """One gradient's messages to one shard."""

    placement: Placement
    urgent: bool
    unsent: int
    unstaged: int
    queued_at: int = field(default_factory=now)
    ready_at: int = 0  # When its first message was on the host.
    began_at: int = 0
    nbytes: int = 0


class TracedChannel(Channel):
    """A large message counts as sent when the server has confirmed it, a small one when written."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.timeline: Timeline | None = None  # Once the client knows its rank.
        self.names: dict[int, str] = {}
        self._trace_lock = threading.Lock()
        self._link_free_at = self._arriving_since = 0
        self._sent_at: dict[int, int] = {}

    def send(self, messages: Sequence[Message], *, urgent: bool = False, **_: bool) -> None:
        if messages and isinstance(placement := messages[0].tag, Placement):
            push = _Push(placement, urgent, len(messages), len(messages))
            for message in messages:
                message.release = functools.partial(self._sent, push, payload_bytes(message))
        super().send(messages, urgent=urgent)

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array] | None:
        self._arriving_since = now()
        id = self._subject(message)
        if (sent_at := self._sent_at.pop(id, None)) is not None:
            self._add("waiting", id, sent_at)
        return super().destinations(message, wanted)

    def deliver(self, message: Message) -> None:
        id = self._subject(message)
        if message.tensors:
            self._add("return", id, self._arriving_since, bytes=payload_bytes(message))
        elif id >= 0 and type(name := message.fields.get("name")) is str:
            self.names[id] = name  # The arbiter's answer to a declaration or a look-up.
        super().deliver(message)

    def _send_staged(
        self, message: Message, urgent: bool, copy: Array, release: Callable[[], None]
    ) -> None:
        if not isinstance(sent := message.release, functools.partial):
            super()._send_staged(message, urgent, copy, release)
            return
        push: _Push = sent.args[0]
        push.unstaged, push.ready_at = push.unstaged - 1, push.ready_at or now()
        if not push.unstaged:
            self._add("staging", push.placement.id, push.queued_at, device="gpu")

        def both() -> None:
            release()
            sent()

        super()._send_staged(message, urgent, copy, both)

    def _sent(self, push: _Push, nbytes: int) -> None:
        with self._trace_lock:
            # Its turn came when the message before it was through, unless it overtook that.
            turn = 0 if push.urgent else self._link_free_at
            push.began_at = push.began_at or max(push.queued_at, push.ready_at, turn)
            push.unsent, push.nbytes = push.unsent - 1, push.nbytes + nbytes
            if not push.urgent:
                self._link_free_at = now()
            if not push.unsent:
                self._sent_at[id := push.placement.id] = now()
                queued = push.began_at - push.queued_at
                self._add("sending", id, push.began_at, bytes=push.nbytes, queued_us=queued)

    def _subject(self, message: Message) -> int:
        """The parameter or table that it is about, or that its request was about. Else -1."""
        request = self._requests.get(message.request)
        for fields in (message.fields, request[2].fields if request else {}):
            if type(id := fields.get("param", fields.get("table"))) is int:
                return id
        return -1

    def _add(self, phase: str, id: int, start: int, **details: Any) -> None:
        if self.timeline is not None and id in self.names:
            self.timeline.add(phase, self.names[id], start, shard=self.address, **details)
