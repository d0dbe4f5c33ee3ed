"""A session's link to its client, which lasts while connections come and go."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from aiops import errors
from aiops.protocol import RESUME, UNSOLICITED
from aiops.server.job import replicas
from aiops.server.requests.session import Session
from wire import Array, Connection, Ledger, Message, Outbox, WireError
from wire.frames import Descriptor
from wire.ledger import HEARTBEAT_SECONDS, SILENCE_SECONDS
from wire.outbox import release
from wire.sharing import Sharing

if TYPE_CHECKING:
    from aiops.server.service import Service

_FAREWELL_SECONDS = 10.0
_RETURN_SECONDS = 10.0


class ResumableLink:
    """One without an `id` cannot be resumed: it has no receipts, and ends with its connection."""

    def __init__(self, service: Service, id: str | None) -> None:
        self.id = id
        self.session = Session(service.shard, self, service.stats)
        self.ledger = Ledger()
        self.outbox = Outbox(None if id is None else self.ledger)
        self._service = service
        self._connection: Connection | None = None
        self._touching = False
        self._open = True
        self._delivered = False
        self._attempt = 0
        self._patience = 0.0
        self._unheard_seconds = 0.0  # Or, without a connection, how long that has been gone.
        self._since_heartbeat = 0.0

    def greet(self, hello: Message) -> Message:
        """Returns the answer, which is not among the messages that are counted."""
        self.session.handle(hello, time.monotonic())
        (answer,) = self.outbox.withdraw(lambda _: True)
        self._patience = max(hello.fields["timeout"], SILENCE_SECONDS) + HEARTBEAT_SECONDS
        self._service.lines.add(self)
        if self.id is not None:
            answer.fields["features"] = [*answer.fields["features"], RESUME]
            self._service.resumable[self.id] = self
        return answer

    def share(self, offer: object, peer: str) -> dict[str, object]:
        """For the answer to `hello` or `resume`."""
        if self.outbox.sharing is None and self.id is not None:
            if isinstance(outcome := replicas.accept(offer, peer), str):
                return {"shared": False, "why_not": outcome}
            self.outbox.sharing = outcome
        return {"shared": self.outbox.sharing is not None}

    def await_return(self) -> None:
        """For one restored from a state folder, whose client has been trying in vain."""
        assert self.id is not None
        self._unheard_seconds = -_RETURN_SECONDS
        self._service.lines.add(self)
        self._service.resumable[self.id] = self

    def suspend(self) -> None:
        """The server stops, and its next start is to go on with this session."""
        if self.id is None:
            self._finish("was cut off: the server stops")
        elif (connection := self._connection) is not None:
            self._connection = None
            connection.abort()

    def rewind(self, attempt: int, received: int) -> int:
        """Gives up the connection, and returns how many messages were handled until then."""
        if attempt <= self._attempt:  # One that the client gave up on, overtaken by a later one.
            raise WireError(f"attempt {attempt} to resume comes after attempt {self._attempt}")
        release(self.outbox.rewind(received))
        self._attempt = attempt
        if (old := self._connection) is not None:
            self._connection = None
            old.abort()
        return self.ledger.received

    def attach(self, connection: Connection) -> None:
        self._connection, self._unheard_seconds = connection, 0.0
        connection.adopt(self.outbox)
        if not self._open:
            connection.close(_FAREWELL_SECONDS)

    def lose(self, connection: Connection) -> None:
        if connection is self._connection:
            self._connection, self._unheard_seconds = None, 0.0
            if self.id is None:
                self._finish("lost its connection")

    def age(self, seconds: float) -> None:
        """Time counts only as it is reported, so a pause of this server is held against nobody."""
        self._unheard_seconds += seconds
        if (connection := self._connection) is None:
            if self._unheard_seconds > self._service.policy.grace_seconds:
                self._finish("lost its connection")
        elif self.id is not None and self._open:
            self._exchange_heartbeats(connection, seconds)

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array] | None:
        return self.session.destinations(message, wanted) if self._open else None

    def deliver(self, message: Message) -> None:
        if message.op == "goodbye":
            self._finish("closed its connection")
        elif self._open:
            if message.op == "commit":
                self._service.note_commit()
                self._find_replicas(message)
            self.session.handle(message, time.monotonic())
            self._delivered = True

    def after_read(self) -> None:
        if self._delivered:
            self._delivered = False
            self._service.progress(self.session.job)
            if len(self._service.shard.jobs) > 1 and self._connection is not None:
                self._connection.take_turns()

    def flush(self) -> None:
        if self._connection is not None:
            self._connection.flush()

    def expel(self, error: errors.Error, why: str) -> None:
        self.dismiss(error)
        self._end_session(why)

    def shut_down(self) -> None:
        self.session.end(time.monotonic(), "was cut off: the server stops", logging.INFO)

    def send(self, message: Message, *, urgent: bool = False, counted: bool = True) -> None:
        if self._open:
            if message.places is not None:
                self._fill_slot(message)
            self.outbox.put(message, urgent=urgent, counted=counted)
            self._service.unflushed[self] = None

    def stream(
        self, messages: Iterator[Message], held_bytes: int = 0, source: Array | None = None
    ) -> None:
        if self._open:
            self.outbox.put_stream(messages, held_bytes, source)
            self._service.unflushed[self] = None

    def may_touch(self) -> bool:
        if (sharing := self.outbox.sharing) is None:
            return False
        if not self._touching and sharing.enter():
            self._touching = True
            asyncio.get_running_loop().call_soon(self._stop_touching, sharing)
        return self._touching

    def detach(self, memory: Array) -> None:
        if self._connection is not None:
            self._connection.detach(memory)

    def freeze(self, memory: Array) -> None:
        self.outbox.freeze(memory)

    def dismiss(self, error: errors.Error) -> None:
        """A client that is away just now is told when it resumes."""
        if not self._open:
            return
        if not isinstance(error, errors.JobDeleted):
            # A deleted job's weights are final, and a trainer may still be owed its last step.
            release(self.outbox.clear())
        self.send(Message("error", UNSOLICITED, errors.to_fields(error)))
        self._open = False
        if self._connection is not None:
            self._connection.close(_FAREWELL_SECONDS)

    def _stop_touching(self, sharing: Sharing) -> None:
        self._touching = False
        sharing.leave()

    def _fill_slot(self, message: Message) -> None:
        if message.places and (segment := self.outbox.segment) is not None and self.may_touch():
            (values,) = message.tensors
            segment.view(message.places[0][0], values.dtype, values.size)[:] = values
        else:
            message.places = None

    def _find_replicas(self, commit: Message) -> None:
        segment, job, member = self.outbox.segment, self.session.job, self.session.member
        if member is None:
            return
        if "into" not in commit.fields or segment is None or job is None:
            member.replicas = None
        elif member.replicas is None or member.replicas.places != commit.fields["into"]:
            places = commit.get("into", list)
            member.replicas = replicas.Replicas(segment, job.parameters, places, self.may_touch)

    def _exchange_heartbeats(self, connection: Connection, seconds: float) -> None:
        self._since_heartbeat += seconds
        if connection.heard:
            self._unheard_seconds = 0.0
            # Only a client that is heard gets one, so it notices a stall in either direction.
            if self._since_heartbeat >= HEARTBEAT_SECONDS / 2:
                self._since_heartbeat, connection.heard = 0.0, False
                self.ledger.owes_receipt = True
                connection.flush()
        elif self._unheard_seconds > self._patience:
            silence = f"silent for {self._patience:g} s"
            error = errors.Dropped(f"this client was {silence}; connect again, and raise `timeout`")
            self.expel(error, f"was dropped: it was {silence}")
        else:
            connection.listen()

    def _finish(self, why: str) -> None:
        self._open = False
        self.outbox.sharing = None
        self._service.lines.discard(self)
        self._service.collector.note_ending()
        if self.id is not None and self._service.resumable.get(self.id) is self:
            del self._service.resumable[self.id]
        if (connection := self._connection) is not None:
            self._connection = None
            connection.abort()
        release(self.outbox.clear())
        release(self.ledger.confirm(self.ledger.sent))
        self._end_session(why)

    def _end_session(self, why: str) -> None:
        self.session.end(time.monotonic(), why)
        self._service.progress(self.session.job)
