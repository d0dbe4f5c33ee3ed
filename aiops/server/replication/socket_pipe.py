"""A pipe between two copies of a shard, over a connection of its own."""

from __future__ import annotations

import asyncio
import contextlib
import math
import socket
from collections.abc import Callable, Sequence

import numpy as np

from aiops.server.replication.calls import Call, Endpoint
from aiops.server.replication.ports import PipeEnd
from wire import Array, Connection, Message, Outbox
from wire.frames import LAST, Descriptor
from wire.outbox import release

OWN = -1  # The request number of messages that are about a pipe, and not for its ends.

_GREETING_SECONDS = 5.0
_FAREWELL_SECONDS = 2.0
_LISTEN_SECONDS = 1.0
_PROBE_SECONDS, _DEAD_SECONDS = 5, 20
# Every reply waits for the log, which with an even share would fall behind the gradients.
_WEIGHT = 8


class SocketPipe:
    """Queues messages from the start, and sends them once it has a connection.

    However it closes, `end.closed()` follows once, in a later turn of the loop.
    """

    def __init__(self, pipes: set[SocketPipe]) -> None:
        self.end: PipeEnd | None = None
        self.is_open = True
        self.on_change: Callable[[], None] | None = None  # It has sent more, or has closed.
        self.on_problem: Callable[[str], None] | None = None
        self._pipes = pipes
        self._outbox = Outbox()
        self._since_listening = 0.0
        self._call: Call | None = None
        self._connection: Connection | None = None
        pipes.add(self)

    @property
    def queued_bytes(self) -> int:
        return self._outbox.queued_bytes

    def dial(self, endpoint: Endpoint, address: str) -> None:
        self._call = Call(endpoint, address, self)

    def age(self, seconds: float) -> None:
        if self._call is not None and self._connection is None:
            self._call.age(seconds, _GREETING_SECONDS)
        self._since_listening += seconds
        # A tensor that trickles in is a sign of life too.
        if self._connection is not None and self._since_listening >= _LISTEN_SECONDS:
            self._since_listening = 0.0
            self._connection.listen()

    def send(self, message: Message) -> None:
        if self.is_open:
            message.priority = LAST  # Or it could overtake.
            self._outbox.put(message)
        else:
            release([message])

    def flush(self) -> None:
        if self._connection is not None and self._outbox:
            self._connection.flush()
            self._changed()

    def close(self) -> None:
        """Sends what the socket takes at once, and drops the rest."""
        if not self.is_open:
            return
        self.is_open = False
        self._pipes.discard(self)
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.on_drained = None
            connection.flush()
        is_sent = connection is not None and not connection.is_sending
        release(self._outbox.clear())
        if connection is not None:
            connection.close(_FAREWELL_SECONDS) if is_sent else connection.abort()
        elif self._call is not None:
            self._call.hang_up()
        self._call = None
        self._changed()
        if (end := self.end) is not None:
            asyncio.get_running_loop().call_soon(end.closed)
        self.end = self.on_change = self.on_problem = None

    def attach(self, connection: Connection) -> None:
        self._connection = connection
        connection.on_drained = self._changed
        connection.queued_bytes_max = math.inf  # Acknowledgements must be read meanwhile.
        connection.weigh(_WEIGHT)
        if (sock := connection.raw_socket) is not None:
            _notice_dead_peer(sock)
        connection.adopt(self._outbox)
        self._changed()

    def answered(self, connection: Connection, greeting: Message) -> None:
        self.attach(connection)

    def broke(self, why: str, refused: bool) -> None:
        if self._connection is None and self.on_problem is not None:
            self.on_problem(why)
        elif self._connection is not None:
            self._connection.abort()
        self.close()

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array] | None:
        return [np.empty(count, dtype) for dtype, count in wanted] if self.is_open else None

    def deliver(self, message: Message) -> None:
        if self.end is None:
            return
        if message.request != OWN:
            self.end.receive(message)
            return
        if self.on_problem is not None:
            self.on_problem(f"it says: {message.get('message', str)}")
        self.close()

    def after_read(self) -> None:
        if self.end is not None:
            self.end.after_read()
        if self._connection is not None:
            self._connection.take_turns()

    def _changed(self) -> None:
        if self.on_change is not None:
            self.on_change()


def _notice_dead_peer(sock: socket.socket) -> None:
    """Has the kernel end a connection whose other end has gone without a word."""
    with contextlib.suppress(OSError, AttributeError):  # Not every system has these.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _DEAD_SECONDS)
