"""Queues messages and turns them into frames, without doing any I/O."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import msgpack
import numpy as np

from wire import frames
from wire.dtypes import Array, byte_view
from wire.frames import Message

SMALL_BYTES = 32 << 10  # Copying this much is cheaper than a system call of its own.
_BOOKKEEPING_BYTES = 512  # Charged per entry, so that a queue of empty messages is bounded too.


@dataclass(slots=True)
class _Stream:
    messages: Iterator[Message]
    source: Array | None


_Lane: TypeAlias = deque[tuple[Message | _Stream, int]]


class Frame:
    """What is left to write of one frame. Its views may point into the sender's arrays."""

    __slots__ = ("borrowed", "messages", "views")

    def __init__(
        self, views: list[memoryview], borrowed: list[Array], messages: list[Message]
    ) -> None:
        self.messages = messages
        self.views = views
        self.borrowed = borrowed

    def advance(self, nbytes: int) -> bool:
        """Drops the bytes that were written, and says whether that was all of them."""
        views = self.views
        while views and nbytes >= len(views[0]):
            nbytes -= len(views.pop(0))
        if views:
            views[0] = views[0][nbytes:]
        return not views

    def detach(self, memory: Array) -> None:
        """Copies the rest of the frame if it points into `memory`, which is about to change."""
        if any(np.may_share_memory(tensor, memory) for tensor in self.borrowed):
            self.views = [memoryview(b"".join(self.views))]
            self.borrowed = []


class Outbox:
    """Two lanes, each in order: urgent messages overtake the others between frames.

    Tensors are not copied, so they are sent as they are when their turn comes.
    """

    def __init__(self) -> None:
        self.queued_bytes = 0
        self._urgent: _Lane = deque()
        self._bulk: _Lane = deque()
        self._packer = msgpack.Packer()

    def __bool__(self) -> bool:
        return bool(self._urgent or self._bulk)

    def put(self, message: Message, *, urgent: bool = False, counted: bool = True) -> None:
        """With `counted=False` its tensors exist anyway, and add nothing to `queued_bytes`."""
        cost = _BOOKKEEPING_BYTES + (payload_bytes(message) if counted else 0)
        (self._urgent if urgent else self._bulk).append((message, cost))
        self.queued_bytes += cost

    def put_stream(
        self, messages: Iterator[Message], held_bytes: int = 0, source: Array | None = None
    ) -> None:
        """Queues messages that are made one at a time, as the link has room for them."""
        cost = _BOOKKEEPING_BYTES + held_bytes
        self._bulk.append((_Stream(messages, source), cost))
        self.queued_bytes += cost

    def withdraw(self, unwanted: Callable[[Message], bool]) -> list[Message]:
        """Takes back queued messages. A frame that has begun is always finished."""
        withdrawn = []
        for lane in (self._urgent, self._bulk):
            for _ in range(len(lane)):
                entry, cost = lane.popleft()
                if isinstance(entry, Message) and unwanted(entry):
                    withdrawn.append(entry)
                    self.queued_bytes -= cost
                else:
                    lane.append((entry, cost))
        return withdrawn

    def clear(self) -> None:
        self._urgent.clear()
        self._bulk.clear()
        self.queued_bytes = 0

    def freeze(self, memory: Array) -> None:
        """Makes queued messages, and streams whose `source` it is part of, carry what `memory`
        holds now, whatever happens to it later."""
        for _ in range(len(self._bulk)):
            entry, cost = self._bulk.popleft()
            if isinstance(entry, Message):
                messages = [entry]
            elif entry.source is not None and np.may_share_memory(entry.source, memory):
                messages = list(entry.messages)
            else:
                self._bulk.append((entry, cost))
                continue
            for message in messages:
                message.tensors = [
                    tensor.copy() if np.may_share_memory(tensor, memory) else tensor
                    for tensor in message.tensors
                ]
                self._bulk.append((message, cost))
                cost = 0
            self.queued_bytes -= cost

    def next_frame(self) -> Frame | None:
        """A run of small messages packed together, or one large message that is not copied."""
        entries: list[bytes] = []
        messages: list[Message] = []
        views: list[memoryview] = []
        header_bytes = tensor_bytes = 0
        while len(entries) < frames.MESSAGES_MAX:
            lane = self._urgent or self._bulk
            message = self._peek(lane) if lane else None
            if message is None:
                break
            entry, nbytes = frames.pack_entry(self._packer, message), payload_bytes(message)
            large = len(entry) + nbytes > 2 * SMALL_BYTES or nbytes > SMALL_BYTES
            if large and entries:
                break
            self.queued_bytes -= lane.popleft()[1]
            entries.append(entry)
            messages.append(message)
            views += [byte_view(tensor) for tensor in message.tensors if tensor.size]
            if large:
                head = frames.pack_head(entries, nbytes, 0)
                return Frame([memoryview(head), *views], list(message.tensors), messages)
            header_bytes += len(entry)
            tensor_bytes += nbytes
            if header_bytes + tensor_bytes > frames.PACKED_BYTES_MAX // 2:
                break
        if not entries:
            return None
        head = frames.pack_head(entries, tensor_bytes, frames.PACKED)
        return Frame([memoryview(b"".join([head, *views]))], [], messages)

    def _peek(self, lane: _Lane) -> Message | None:
        while lane:
            entry, cost = lane[0]
            if isinstance(entry, Message):
                return entry
            message = next(entry.messages, None)
            if message is None:
                lane.popleft()
                self.queued_bytes -= cost
            else:
                lane.appendleft((message, 0))
        return None


def payload_bytes(message: Message) -> int:
    total = 0
    for tensor in message.tensors:
        total += tensor.nbytes
    return total
