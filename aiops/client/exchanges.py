"""Moves the chunks of collectives, with no thread of its own and without blocking a caller.

A caller sends what the windows allow. The rest waits in queues, and leaves from the receiving
threads as answers make room.
"""

from __future__ import annotations

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from aiops.client.channel import Call, Channel
from aiops.client.cluster import Cluster
from aiops.client.operations import Operation
from aiops.errors import InvalidArgument
from aiops.protocol.collectives import (
    BROADCAST,
    COLLECTIVES_MAX,
    chunk_cost,
    chunk_spans,
    fitting_chunk_bytes,
    window_bytes,
)
from wire import Array, Message
from wire.frames import Descriptor
from wire.outbox import SMALL_BYTES


@dataclass(slots=True, eq=False)
class _Chunk:
    """A span of an operation's array, and the sink for its result."""

    operation: Operation
    index: int  # The operation's number in its exchange.
    number: int
    span: slice
    cost: int

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
        return (self.operation.result.landing(self.span),)

    def landed(self, message: Message) -> None:
        self.operation.result.landed(self.span, message.tensors[0])


@dataclass(slots=True)
class _Lane:
    """An exchange's small chunks for one shard, or its large ones. They leave in order."""

    queued: deque[_Chunk] = field(default_factory=deque)
    unanswered: int = 0


class Exchange(Call):
    """One meeting at the arbiter, and the operations that follow it in one order on all
    trainers. Only `Exchanges` changes it."""

    def __init__(
        self,
        name: str,
        call: str,
        root: int | None,
        is_series: bool,
        on_answer: Callable[[Exchange, Channel, Message], None],
    ) -> None:
        super().__init__()
        self.name, self.call, self.root = name, call, root
        self.is_series = is_series
        self.has_asked = False
        self.meeting: Message | None = None
        self.window_bytes = 0
        self.is_complete = False  # No more operations will start.
        self.started = self.finished = 0  # Operations.
        self.uncut: deque[tuple[int, Operation]] = deque()  # They wait for the meeting.
        self.lanes: defaultdict[tuple[Channel, bool], _Lane] = defaultdict(_Lane)
        self.sent: dict[tuple[Channel, int], tuple[_Lane, _Chunk]] = {}  # By request.
        self._on_answer = on_answer

    def settled(self) -> bool:
        """Having no request under way does not end an exchange, so only an error settles it."""
        return self.error is not None

    def answered(self, channel: Channel, answer: Message) -> None:
        self._on_answer(self, channel, answer)


class Exchanges:
    """A client's exchanges. They share a window on each shard, which bounds that shard's memory.

    Trainers may run exchanges in different orders, and one that fills the window may wait for a
    trainer that is held up in another. So each lane may always have one chunk unanswered.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._lock = threading.Lock()
        self._open: dict[str, Exchange] = {}  # By name.
        # By `is_series`. Each kind has its own limit, as a series stays open around other calls.
        self._running: Counter[bool] = Counter()
        self._waiting: dict[bool, deque[Exchange]] = {False: deque(), True: deque()}
        self._met: list[Exchange] = []  # In the arbiter's order, which all trainers share.
        self._unanswered_bytes: Counter[Channel] = Counter()

    def open(self, name: str, call: str, root: int | None, is_series: bool) -> Exchange:
        """Asks the arbiter for a meeting, now or once few enough exchanges are in progress."""
        exchange = Exchange(name, call, root, is_series, self._answered)
        with self._lock:
            if name in self._open:
                raise InvalidArgument(
                    f"{call} is in progress already; await it, or use another name"
                )
            self._open[name] = exchange
            self._waiting[is_series].append(exchange)
            self._ask_in_turn(is_series)
        return exchange

    def start(self, exchange: Exchange, operation: Operation) -> None:
        with self._lock:
            exchange.uncut.append((exchange.started, operation))
            exchange.started += 1
            if exchange.meeting is not None:
                self._cut(exchange, exchange.meeting)

    def complete(self, exchange: Exchange) -> None:
        """Frees the exchange's name and its turn, as soon as its operations are over."""
        with self._lock:
            exchange.is_complete = True
            self._end_if_over(exchange)

    def cancel(self, exchange: Exchange, error: BaseException) -> bool:
        """Takes back an exchange if no other trainer can be counting on it, and says so."""
        with self._lock:
            was_refused = error is exchange.error and exchange.meeting is None
            if exchange.has_asked and not was_refused:
                return False
            exchange.error = exchange.error or InvalidArgument(f"{exchange.call} was given up")
            self._end(exchange)
        self._cluster.monitor.notify()
        return True

    def _ask_in_turn(self, is_series: bool) -> None:
        waiting = self._waiting[is_series]
        while waiting and self._running[is_series] < COLLECTIVES_MAX:
            exchange = waiting.popleft()
            exchange.has_asked = True
            self._running[is_series] += 1
            fields = {"name": exchange.name, "call": exchange.call, "root": exchange.root}
            chunk_bytes = fitting_chunk_bytes(self._cluster.slowest_bytes_per_second())
            self._cluster.arbiter.request(exchange, "meet", {**fields, "chunk_bytes": chunk_bytes})

    def _answered(self, exchange: Exchange, channel: Channel, answer: Message) -> None:
        with self._lock:
            if exchange.meeting is not None:
                lane, chunk = exchange.sent.pop((channel, answer.request))
                lane.unanswered -= 1
                self._unanswered_bytes[channel] -= chunk.cost
                self._send(channel)
                chunk.operation.root_left |= "root_left" in answer.fields
                chunk.operation.chunks_left -= 1
                exchange.finished += not chunk.operation.chunks_left
            elif answer.op == "ok":
                self._met.append(exchange)
                exchange.window_bytes = window_bytes(len(answer.get("members", list)))
                exchange.meeting = answer
                self._cut(exchange, answer)
            else:
                self._end(exchange)
            self._end_if_over(exchange)

    def _cut(self, exchange: Exchange, meeting: Message) -> None:
        """Stripes the operations that have been started over the shards, and begins to send."""
        channels, ticket = self._cluster.channels, meeting.get("ticket", int)
        chunk_bytes = meeting.get("chunk_bytes", int)
        used: dict[Channel, None] = {}
        while exchange.uncut:
            index, operation = exchange.uncut.popleft()
            values, itemsize = operation.values, operation.values.dtype.itemsize
            spans = chunk_spans(values.size, itemsize, len(channels), chunk_bytes)
            operation.chunks_left = len(spans)
            if operation.root is None:
                operation.root = meeting.get("root", int)
            for number, span in enumerate(spans):
                channel = channels[(ticket + index + number) % len(channels)]
                cost = chunk_cost((span.stop - span.start) * itemsize)
                lane = exchange.lanes[channel, values.nbytes <= SMALL_BYTES]
                lane.queued.append(_Chunk(operation, index, number, span, cost))
                used[channel] = None
        for channel in used:
            self._send(channel)

    def _send(self, channel: Channel) -> None:
        for exchange in self._met:
            for is_small in (True, False):  # Small ones overtake: they delay nobody.
                lane = exchange.lanes.get((channel, is_small))
                while lane is not None and lane.queued:
                    nbytes = self._unanswered_bytes[channel] + lane.queued[0].cost
                    if lane.unanswered and nbytes > exchange.window_bytes:
                        break
                    self._unanswered_bytes[channel] = nbytes
                    lane.unanswered += 1
                    chunk = lane.queued.popleft()
                    number = self._request(exchange, channel, chunk, is_small)
                    exchange.sent[channel, number] = lane, chunk

    def _request(self, exchange: Exchange, channel: Channel, chunk: _Chunk, urgent: bool) -> int:
        assert exchange.meeting is not None
        operation, meeting = chunk.operation, exchange.meeting.fields
        fields = {
            "ticket": meeting["ticket"],
            "members": meeting["members"],
            "index": chunk.index,
            "chunk": chunk.number,
            "op": operation.op,
            "call": operation.call,
        }
        contributes = operation.op != BROADCAST or operation.root == self._cluster.settings.rank
        tensors = (operation.values[chunk.span],) if contributes else ()
        return channel.request(exchange, "reduce", fields, tensors, sink=chunk, urgent=urgent)

    def _end_if_over(self, exchange: Exchange) -> None:
        has_met = exchange.meeting is not None
        if has_met and exchange.is_complete and exchange.finished == exchange.started:
            self._end(exchange)

    def _end(self, exchange: Exchange) -> None:
        if self._open.get(exchange.name) is not exchange:
            return
        del self._open[exchange.name]
        if exchange.meeting is not None:
            self._met.remove(exchange)
        if exchange.has_asked:
            self._running[exchange.is_series] -= 1
            self._ask_in_turn(exchange.is_series)
        else:
            self._waiting[exchange.is_series].remove(exchange)
