"""A session's link to its client, which lasts while connections come and go."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from aiops import errors
from aiops.protocol import RESUME, UNSOLICITED
from aiops.server.garbage import Collector
from aiops.server.job.replicas import Replicas
from aiops.server.job.shard import Shard
from aiops.server.persistence.states import LinkState
from aiops.server.requests import dispatch
from aiops.server.requests.session import Session
from aiops.server.scheduler import Scheduler
from wire import Array, Connection, DType, Ledger, Message, Outbox, WireError
from wire.frames import Descriptor, field
from wire.ledger import HEARTBEAT_SECONDS, SILENCE_SECONDS
from wire.outbox import release
from wire.segment import Segment
from wire.sharing import Sharing

_FAREWELL_SECONDS = 10.0
_RETURN_SECONDS = 10.0
_TURN_SECONDS = 0.01  # A client that has had this much of the server's time lets the others in.


class Links:
    """A shard's links, and what they all use."""

    def __init__(
        self,
        shard: Shard,
        scheduler: Scheduler,
        collector: Collector,
        grace_seconds: float,
        stats: Callable[[], dict[str, Any]],
    ) -> None:
        self.shard, self.scheduler, self.collector = shard, scheduler, collector
        self.grace_seconds, self.stats = grace_seconds, stats
        self.all: set[ResumableLink] = set()
        self.resumable: dict[str, ResumableLink] = {}

    def add(self, link: ResumableLink) -> None:
        self.all.add(link)
        if link.id is not None:
            self.resumable[link.id] = link

    def remove(self, link: ResumableLink) -> None:
        self.all.discard(link)
        self.collector.note_ending()
        if link.id is not None and self.resumable.get(link.id) is link:
            del self.resumable[link.id]

    def restored(self, state: LinkState) -> ResumableLink:
        """Returns a link from a state folder, which waits for its client to come back."""
        self.add(link := ResumableLink(self, state.id))
        link.restore(state)
        return link


class ResumableLink:
    """Queues a session's messages, and keeps them until the client has confirmed them.

    One without an `id` cannot be resumed: it has no receipts, and ends with its connection.
    """

    def __init__(self, links: Links, id: str | None) -> None:
        self.id = id
        self.session = Session(links.shard, self, links.stats)
        self.ledger = Ledger()
        self.outbox = Outbox(None if id is None else self.ledger)
        self._links, self._scheduler = links, links.scheduler
        self._connection: Connection | None = None
        self._touching = False
        self._open = True
        self._read_at: float | None = None  # When the first message of this read came.
        self._served_seconds = 0.0
        self._attempt = 0
        self._patience = 0.0
        self._unheard_seconds = 0.0  # Or, without a connection, how long that has been gone.
        self._since_heartbeat = 0.0

    def greet(self, hello: Message) -> Message:
        """Opens the session, and returns the answer to `hello`, which receipts do not count."""
        dispatch.handle(self.session, hello, time.monotonic())
        (answer,) = self.outbox.withdraw(lambda _: True)
        self._patience = max(hello.fields["timeout"], SILENCE_SECONDS) + HEARTBEAT_SECONDS
        self._links.add(self)
        if self.id is not None:
            answer.fields["features"] = [*answer.fields["features"], RESUME]
        return answer

    def share(self, offer: object, peer: str) -> dict[str, object]:
        """Maps the memory that a client offers, and returns the answer's fields about that."""
        if self.outbox.sharing is None and self.id is not None:
            if isinstance(outcome := _map_offer(offer, peer), str):
                return {"shared": False, "why_not": outcome}
            self.outbox.sharing = outcome
        return {"shared": self.outbox.sharing is not None}

    def export(self) -> LinkState:
        assert self.id is not None
        return LinkState(self.id, self._attempt, self._patience, self._open)

    def restore(self, state: LinkState) -> None:
        _, self._attempt, self._patience, self._open = state
        self._unheard_seconds = -_RETURN_SECONDS  # Its client has backed off meanwhile.

    def suspend(self) -> None:
        """Closes the connection for a stop, after which the next start goes on with the session."""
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
        """Lets time pass, for heartbeats and for the grace period. Only this time counts, so a
        server that was frozen blames no client for it."""
        self._unheard_seconds += seconds
        if (connection := self._connection) is None:
            if self._unheard_seconds > self._links.grace_seconds:
                self._finish("lost its connection")
        elif self.id is not None and self._open:
            self._exchange_heartbeats(connection, seconds)

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array] | None:
        return dispatch.destinations(self.session, message, wanted) if self._open else None

    def deliver(self, message: Message) -> None:
        if message.op == "goodbye":
            self._finish("closed its connection")
        elif self._open:
            if message.op == "commit":
                self._scheduler.note_commit()
                self._find_replicas(message)
            dispatch.handle(self.session, message, now := time.monotonic())
            if self._read_at is None:
                self._read_at = now

    def after_read(self) -> None:
        if (read_at := self._read_at) is None:
            return
        self._read_at = None
        self._scheduler.progress(self.session.job)
        self._served_seconds += time.monotonic() - read_at
        if len(self._links.shard.jobs) > 1 or self._served_seconds > _TURN_SECONDS:
            self._served_seconds = 0.0
            if self._connection is not None:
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
            self._scheduler.unflushed[self] = None

    def stream(
        self, messages: Iterator[Message], kept_bytes: int = 0, source: Array | None = None
    ) -> None:
        if self._open:
            self.outbox.put_stream(messages, kept_bytes, source)
            self._scheduler.unflushed[self] = None

    def is_alive(self) -> bool:
        return self._connection is not None and self._unheard_seconds < SILENCE_SECONDS

    def may_touch(self) -> bool:
        if (sharing := self.outbox.sharing) is None:
            return False
        if not self._touching and sharing.enter():
            self._touching = True
            asyncio.get_running_loop().call_soon(self._stop_touching, sharing)
        return self._touching

    def shared_array(self, offset: int, dtype: DType, count: int) -> Array | None:
        segment = self.outbox.segment
        return None if segment is None else segment.view(offset, dtype, count)

    def detach(self, memory: Array) -> None:
        if self._connection is not None:
            self._connection.detach(memory)

    def freeze(self, memory: Array) -> None:
        self.outbox.freeze(memory)

    def dismiss(self, error: errors.Error) -> None:
        """Ends the session with an error. A client that is away just now gets it on resuming."""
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
            bound = {
                id: each for id, each in job.store.parameters.items() if id in member.gradients
            }
            member.replicas = Replicas(segment, bound, places, self.may_touch)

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
        self._links.remove(self)
        if (connection := self._connection) is not None:
            self._connection = None
            connection.abort()
        release(self.outbox.clear())
        release(self.ledger.confirm(self.ledger.sent))
        self._end_session(why)

    def _end_session(self, why: str) -> None:
        self.session.end(time.monotonic(), why)
        self._scheduler.progress(self.session.job)


def _map_offer(offer: object, peer: str) -> Sharing | str:
    """Maps a client's shared memory, or says why not. A client behind a proxy or a tunnel is meant
    to use that."""
    if type(offer) is not dict:
        return "none was offered"
    if offer.get("port") is not None and not peer.endswith(f":{field(offer, 'port', int)}"):
        return "the connection is not a direct one"
    try:
        return Sharing(Segment.attach(offer), field(offer, "area", int), owner=False)
    except (OSError, AttributeError) as error:
        return f"the server cannot map it: {getattr(error, 'strerror', None) or error}"
