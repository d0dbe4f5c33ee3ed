"""The connections that carry the councils' messages: one from each server to each other one.

They carry no data, so a heartbeat never waits behind any.
"""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from aiops import errors
from aiops.protocol import UNSOLICITED
from aiops.protocol.shard_map import ShardMap
from aiops.server.replication.calls import Call, Endpoint
from aiops.server.replication.socket_pipe import OWN, SocketPipe
from wire import Array, Connection, Message, WireError
from wire.frames import Descriptor

log = logging.getLogger("aiops.server")

_PING_SECONDS = 0.5
_SILENCE_SECONDS = 2.0
_ABANDONED_SECONDS = 10.0
_FAREWELL_SECONDS = 1.0
_BACKOFF_SECONDS_MIN, _BACKOFF_SECONDS_MAX = 0.005, 0.25
_WAITING_MAX = 64
_QUEUED_BYTES_MAX = 1 << 20  # Beyond it messages are dropped, which a council allows for.


class Jobs(Protocol):
    """The process's replicated jobs."""

    def hear(self, message: Message) -> bool:
        """Takes a council's message. Returns False if its job has ended."""

    def introduction(self, map: ShardMap) -> dict[str, Any]:
        """Returns the fields that tell of a job, for a server that may not know it."""

    def accept_pipe(self, opening: Message, pipe: SocketPipe) -> None: ...

    def note_gone(self, address: str) -> None: ...

    def note_ended(self, uid: str) -> None: ...


class Line:
    """The way to one server. It is dialed again whenever it breaks or falls silent."""

    def __init__(self, endpoint: Endpoint, address: str, jobs: Jobs) -> None:
        self.problem: str | None = None  # Why the last attempt has failed.
        self.unused_seconds = 0.0
        # Whether that server has a state folder. Until it has said so, it is taken to be alike.
        self.is_durable = endpoint.policy.state_dir is not None
        self._endpoint, self._address, self._jobs = endpoint, address, jobs
        self._connection: Connection | None = None
        self._waiting: deque[tuple[ShardMap, dict[str, Any]]] = deque(maxlen=_WAITING_MAX)
        self._introduced: set[str] = set()  # The jobs whose map this connection has carried.
        self._since_ping = self._backoff = 0.0
        self._retry: asyncio.TimerHandle | None = None
        self._call: Call | None = Call(endpoint, address, self)

    def send(self, map: ShardMap, fields: dict[str, Any]) -> None:
        self.unused_seconds = 0.0
        if (connection := self._connection) is None:
            self._waiting.append((map, fields))
        elif connection.outbox.queued_bytes < _QUEUED_BYTES_MAX:
            if map.uid not in self._introduced:
                self._introduced.add(map.uid)
                fields = fields | self._jobs.introduction(map)
            _say(connection, "council", fields)

    def forget(self, uid: str) -> None:
        self._introduced.discard(uid)

    def age(self, seconds: float) -> None:
        self.unused_seconds += seconds
        self._since_ping += seconds
        if self._call is not None:
            self._call.age(seconds, _SILENCE_SECONDS)
        if self._connection is not None and self._since_ping >= _PING_SECONDS:
            self._since_ping = 0.0
            _say(self._connection, "ping", {})

    def close(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
        if self._call is not None:
            self._call.hang_up()
        self._call = self._connection = None

    def answered(self, connection: Connection, greeting: Message) -> None:
        self.is_durable = greeting.get("durable", bool)
        if self.problem is not None:
            log.info("the server at %s is reached again", self._address)
        self._connection, self.problem, self._since_ping = connection, None, _PING_SECONDS
        while self._waiting:
            self.send(*self._waiting.popleft())

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array] | None:
        raise WireError(f"{message.op[:64]!r} cannot carry tensors")

    def deliver(self, message: Message) -> None:
        if message.op == "pong":
            self._backoff = 0.0
        elif message.op == "ended":
            self._jobs.note_ended(message.get("uid", str))
        else:
            raise WireError(f"it says: {message.get('message', str)}")

    def after_read(self) -> None:
        pass

    def broke(self, why: str, refused: bool) -> None:
        if self.problem is None:
            log.warning("cannot reach the server at %s: %s", self._address, why)
        self._call = self._connection = None
        self.problem = why
        self._waiting.clear()
        self._introduced.clear()
        self._retry = asyncio.get_running_loop().call_later(self._backoff, self._dial)
        self._backoff = min(max(2 * self._backoff, _BACKOFF_SECONDS_MIN), _BACKOFF_SECONDS_MAX)
        if refused:
            self._jobs.note_gone(self._address)

    def _dial(self) -> None:
        self._call = Call(self._endpoint, self._address, self)


class Visitor:
    """A connection from another server: its `Line`, or if it begins with `pipe`, one of those."""

    def __init__(
        self, endpoint: Endpoint, jobs: Jobs, visitors: set[Visitor], pipes: set[SocketPipe]
    ) -> None:
        self._endpoint, self._jobs, self._visitors, self._pipes = endpoint, jobs, visitors, pipes
        self._connection: Connection
        self._pipe: SocketPipe | None = None
        self._silent_seconds = 0.0
        self._is_new = self._open = True

    def attach(self, connection: Connection) -> None:
        self._connection = connection
        self._visitors.add(self)
        self._endpoint.connections.add(connection)
        connection.flush()

    def age(self, seconds: float) -> None:
        self._silent_seconds += seconds
        if self._connection.heard:
            self._silent_seconds, self._connection.heard = 0.0, False
        elif self._silent_seconds > _ABANDONED_SECONDS:
            self._connection.abort()

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array] | None:
        if not self._open:
            return None
        raise WireError(f"{message.op[:64]!r} cannot carry tensors")

    def deliver(self, message: Message) -> None:
        is_first, self._is_new = self._is_new, False
        if not self._open:
            return
        if message.op == "ping":
            _say(self._connection, "pong", {})
        elif message.op == "council":
            if not self._jobs.hear(message):
                _say(self._connection, "ended", {"uid": message.fields["uid"]})
        elif message.op == "pipe" and is_first:
            self._become_pipe(message)
        else:
            raise WireError(f"{message.op[:64]!r} is no message between servers")

    def after_read(self) -> None:
        if self._pipe is not None:
            self._pipe.after_read()

    def expel(self, error: errors.Error, why: str) -> None:
        farewell = Message("error", OWN, errors.to_fields(error))
        self._open = False
        if self._pipe is None:
            self._connection.outbox.put(farewell)
            self._connection.close(_FAREWELL_SECONDS)
        else:
            self._pipe.send(farewell)
            self._pipe.close()

    def lose(self, connection: Connection) -> None:
        self._visitors.discard(self)
        self._endpoint.remove(connection)
        if self._pipe is not None:
            self._pipe.close()

    def _become_pipe(self, opening: Message) -> None:
        self._visitors.discard(self)
        self._pipe = self._connection.decoder.receiver = pipe = SocketPipe(self._pipes)
        pipe.attach(self._connection)
        try:
            self._jobs.accept_pipe(opening, pipe)
        except errors.Error as error:
            self.expel(error, "was refused")


def _say(connection: Connection, op: str, fields: dict[str, Any]) -> None:
    connection.outbox.put(Message(op, UNSOLICITED, fields))
    connection.flush()
