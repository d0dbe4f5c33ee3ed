"""Sends the chunks of collectives, with no thread of its own and without blocking a caller.

A caller sends what the windows allow. The rest waits in queues, and leaves from the receiving
threads as answers make room.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from aiops.client.channel import Call, Channel
from aiops.client.transfers import AnyDestination
from aiops.device import Flat
from aiops.protocol.collectives import chunk_cost
from wire import Array, Message
from wire.frames import Descriptor
from wire.outbox import SMALL_BYTES

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class Chunk(Generic[T]):
    """The request for a span of an array, and the sink for its result."""

    owner: T
    channel: Channel
    fields: dict[str, Any]
    span: slice
    size: int  # Of the whole array.
    itemsize: int
    values: Flat | None
    result: AnyDestination | None

    @property
    def cost(self) -> int:
        return chunk_cost((self.span.stop - self.span.start) * self.itemsize)

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
        return () if self.result is None else (self.result.landing(self.span),)

    def landed(self, message: Message) -> None:
        if self.result is not None:
            self.result.landed(self.span, message.tensors[0])


@dataclass(slots=True)
class _Lane(Generic[T]):
    """A call's chunks for one shard, of small arrays or of large ones. They leave in order."""

    queued: deque[Chunk[T]] = field(default_factory=deque)
    unanswered: int = 0


class Windows(Generic[T]):
    """The calls of one client share a window on each shard, which bounds that shard's memory.

    Trainers may run calls in different orders, and one that fills the window may wait for a
    trainer that is held up in another. So each lane may always have one chunk unanswered.
    The owner has the lock.
    """

    def __init__(self, op: str) -> None:
        self._op = op
        self._calls: dict[Call, tuple[int, defaultdict[tuple[Channel, bool], _Lane[T]]]] = {}
        self._sent: dict[tuple[Channel, int], tuple[_Lane[T], Chunk[T]]] = {}  # By request.
        self._unanswered_bytes: Counter[Channel] = Counter()

    def open(self, call: Call, window_bytes: int) -> None:
        """Adds a call, whose chunks give way to those of earlier ones."""
        self._calls[call] = window_bytes, defaultdict(_Lane)

    def close(self, call: Call) -> None:
        del self._calls[call]

    def put(self, call: Call, chunks: Iterable[Chunk[T]]) -> None:
        """Queues chunks, in an order that all trainers share, and begins to send."""
        used: dict[Channel, None] = {}
        _, lanes = self._calls[call]
        for chunk in chunks:
            lanes[chunk.channel, chunk.size * chunk.itemsize <= SMALL_BYTES].queued.append(chunk)
            used[chunk.channel] = None
        for channel in used:
            self._send(channel)

    def answered(self, channel: Channel, answer: Message) -> T:
        """Sends what an answer has made room for, and returns the owner of its chunk."""
        lane, chunk = self._sent.pop((channel, answer.request))
        lane.unanswered -= 1
        self._unanswered_bytes[channel] -= chunk.cost
        self._send(channel)
        return chunk.owner

    def _send(self, channel: Channel) -> None:
        for call, (window_bytes, lanes) in self._calls.items():
            for is_small in (True, False):  # Small ones overtake: they delay nobody.
                lane = lanes.get((channel, is_small))
                while lane is not None and lane.queued:
                    nbytes = self._unanswered_bytes[channel] + lane.queued[0].cost
                    if lane.unanswered and nbytes > window_bytes:
                        break
                    self._unanswered_bytes[channel] = nbytes
                    lane.unanswered += 1
                    chunk = lane.queued.popleft()
                    tensors = () if chunk.values is None else (chunk.values[chunk.span],)
                    number = channel.request(
                        call, self._op, chunk.fields, tensors, sink=chunk, urgent=is_small
                    )
                    self._sent[channel, number] = lane, chunk
