"""The meetings of a job's collectives, and the operations that follow each."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator

from aiops.client.channel import Call, Channel
from aiops.client.chunks import Chunk, Windows
from aiops.client.cluster import Cluster
from aiops.client.operations import Operation
from aiops.errors import InvalidArgument
from aiops.protocol.collectives import (
    BROADCAST,
    COLLECTIVES_MAX,
    chunk_spans,
    fitting_chunk_bytes,
    window_bytes,
)
from wire import Message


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
        self.is_complete = False  # No more operations will start.
        self.started = self.finished = 0  # Operations.
        self.uncut: deque[tuple[int, Operation]] = deque()  # They wait for the meeting.
        self._on_answer = on_answer

    def settled(self) -> bool:
        """Having no request under way does not end an exchange, so only an error settles it."""
        return self.error is not None

    def answered(self, channel: Channel, answer: Message) -> None:
        self._on_answer(self, channel, answer)


class Exchanges:
    """A client's exchanges, from their meetings to their last answers."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._lock = threading.Lock()
        self._open: dict[str, Exchange] = {}  # By name.
        # By `is_series`. Each kind has its own limit, as a series stays open around other calls.
        self._running: Counter[bool] = Counter()
        self._waiting: dict[bool, deque[Exchange]] = {False: deque(), True: deque()}
        self._windows = Windows[Operation]("reduce")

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

    def under_way(self) -> list[Exchange]:
        """Returns those whose meeting has been asked for. It takes no lock."""
        return [each for each in self._open.copy().values() if each.has_asked]

    def resume(self) -> None:
        """Asks for the meetings that a resize has held back."""
        with self._lock:
            for is_series in self._waiting:
                self._ask_in_turn(is_series)
        self._cluster.monitor.notify()

    def _ask_in_turn(self, is_series: bool) -> None:
        waiting, gate = self._waiting[is_series], self._cluster.gate
        while waiting and self._running[is_series] < COLLECTIVES_MAX and gate.try_to_enter():
            exchange = waiting.popleft()
            exchange.has_asked = True
            self._running[is_series] += 1
            fields = {"name": exchange.name, "call": exchange.call, "root": exchange.root}
            chunk_bytes = fitting_chunk_bytes(self._cluster.slowest_bytes_per_second())
            self._cluster.arbiter.request(exchange, "meet", {**fields, "chunk_bytes": chunk_bytes})
            gate.leave()

    def _answered(self, exchange: Exchange, channel: Channel, answer: Message) -> None:
        with self._lock:
            if exchange.meeting is not None:
                operation = self._windows.answered(channel, answer)
                operation.root_left |= "root_left" in answer.fields
                operation.chunks_left -= 1
                exchange.finished += not operation.chunks_left
            elif answer.op == "ok":
                # The arbiter's order of meetings is one that all trainers share.
                self._windows.open(exchange, window_bytes(len(answer.get("members", list))))
                exchange.meeting = answer
                self._cut(exchange, answer)
            else:
                self._end(exchange)
            self._end_if_over(exchange)

    def _cut(self, exchange: Exchange, meeting: Message) -> None:
        """Stripes the operations that have been started over the shards, and begins to send."""
        while exchange.uncut:
            self._windows.put(exchange, self._chunks(meeting, *exchange.uncut.popleft()))

    def _chunks(
        self, meeting: Message, index: int, operation: Operation
    ) -> Iterator[Chunk[Operation]]:
        channels, ticket = self._cluster.channels, meeting.get("ticket", int)
        size, itemsize = operation.values.size, operation.values.dtype.itemsize
        spans = chunk_spans(size, itemsize, len(channels), meeting.get("chunk_bytes", int))
        operation.chunks_left = len(spans)
        if operation.root is None:
            operation.root = meeting.get("root", int)
        contributes = operation.op != BROADCAST or operation.root == self._cluster.settings.rank
        values = operation.values if contributes else None
        for number, span in enumerate(spans):
            fields = {
                "ticket": ticket,
                "members": meeting.fields["members"],
                "index": index,
                "chunk": number,
                "op": operation.op,
                "call": operation.call,
            }
            channel = channels[(ticket + index + number) % len(channels)]
            yield Chunk(operation, channel, fields, span, size, itemsize, values, operation.result)

    def _end_if_over(self, exchange: Exchange) -> None:
        has_met = exchange.meeting is not None
        if has_met and exchange.is_complete and exchange.finished == exchange.started:
            self._end(exchange)

    def _end(self, exchange: Exchange) -> None:
        if self._open.get(exchange.name) is not exchange:
            return
        del self._open[exchange.name]
        if exchange.meeting is not None:
            self._windows.close(exchange)
        if exchange.has_asked:
            self._running[exchange.is_series] -= 1
            self._ask_in_turn(exchange.is_series)
        else:
            self._waiting[exchange.is_series].remove(exchange)
