"""A client's connection to the primary of a replicated shard."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from aiops import errors
from aiops.server.replication.clients import Client
from aiops.server.replication.primary import Primary
from aiops.server.replication.refill import Refill
from aiops.server.requests.joining import require_version
from wire import Array, Connection, Ledger, Message, Outbox
from wire.frames import Descriptor
from wire.ledger import HEARTBEAT_SECONDS, SILENCE_SECONDS

log = logging.getLogger("aiops.server")

_FAREWELL_SECONDS = 10.0


class _Receiver:
    """Receives into new arrays. A handler's own would depend on when the header has come."""

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array] | None:
        return [np.empty(count, dtype) for dtype, count in wanted]


class ReplicatedLink(_Receiver):
    """The `Outlet` of one connection. The session itself is in the shard's log."""

    def __init__(self, primary: Primary, client: Client, received: int) -> None:
        self._primary, self._client, self._first = primary, client, received
        # What is told lags behind what has come, by the backup's acknowledgement.
        self._told, self._arrived = Ledger(), Ledger()
        self._told.sent = self._told.confirmed = received
        self._told.received = self._told.told = self._arrived.received = client.safe_received
        self._asked_at: int | None = None  # The count that the client wants a receipt for.
        self._outbox = Outbox(self._told)
        self._connection: Connection
        self._is_live = True
        self._is_held = self._has_read = False
        self._unheard_seconds = self._since_heartbeat = 0.0

    @property
    def queued_bytes(self) -> int:
        return self._outbox.queued_bytes

    def attach(self, connection: Connection) -> None:
        self._connection = connection
        connection.adopt(self._outbox)
        connection.decoder.count_in(self._arrived, self._take_receipt)
        connection.on_drained = self._primary.progress
        if self._is_live:
            self._primary.attach(self._client, self, self._first)

    def lose(self, connection: Connection) -> None:
        self._is_live = False
        self._primary.lose(self._client, self)

    def deliver(self, message: Message) -> None:
        if self._is_live:
            self._has_read = True
            self._primary.deliver(self._client, message)

    def after_read(self) -> None:
        if self._arrived.owes_receipt:
            self._arrived.owes_receipt, self._asked_at = False, self._arrived.received
            self.send([], self._client.safe_received)
        if self._has_read:
            self._has_read = False
            self._primary.progress()
            self._connection.take_turns()

    def expel(self, error: errors.Error, why: str) -> None:
        if self._is_live:
            self._primary.expel(self._client, error, why)

    def send(self, messages: list[Message], received: int) -> None:
        self._told.received = received
        if self._asked_at is not None and received >= self._asked_at:
            self._told.owes_receipt, self._asked_at = True, None
        for message in messages:
            self._outbox.put(message, urgent=True)
        if self._outbox:
            self._connection.flush()

    def hold_reading(self, held: bool) -> None:
        if held != self._is_held:
            self._is_held = held
            self._connection.hold_reading(held)

    def age(self, seconds: float) -> None:
        connection, patience = self._connection, self._client.link.patience
        self._unheard_seconds += seconds
        self._since_heartbeat += seconds
        # A client whose replies are all sent cannot be heard while the backup holds things up.
        if connection.heard or (self._is_held and not self._outbox):
            self._unheard_seconds = 0.0
            if self._since_heartbeat >= HEARTBEAT_SECONDS / 2:
                self._since_heartbeat, connection.heard = 0.0, False
                self._told.owes_receipt = True
                connection.flush()
        elif self._unheard_seconds <= patience:
            connection.listen()
        elif self._client.link.is_open:
            silence = f"silent for {patience:g} s"
            error = errors.Dropped(f"this client was {silence}; connect again, and raise `timeout`")
            self.expel(error, f"was dropped: it was {silence}")
        else:
            self.close()
        if self._is_live:
            self._primary.note_heard(self._client, self._unheard_seconds < SILENCE_SECONDS)

    def detach(self, memory: Array) -> None:
        self._connection.detach(memory)

    def freeze(self, memory: Array) -> None:
        self._outbox.freeze(memory)

    def close(self) -> None:
        self._connection.close(_FAREWELL_SECONDS)

    def hang_up(self) -> None:
        self._is_live = False
        self._connection.abort()

    def _take_receipt(self, count: int) -> None:
        self._told.confirm(count)
        if self._is_live and count > self._first:
            self._client.receipt = self._first = count


class RefillLink(_Receiver):
    """A connection on which a trainer sends the open round's gradients again."""

    def __init__(self, primary: Primary, client: Client, refill: Refill) -> None:
        self._primary, self._client, self._refill = primary, client, refill
        self._attempt = client.attempt
        self._connection: Connection

    def attach(self, connection: Connection) -> None:
        self._connection = connection
        connection.flush()

    def lose(self, connection: Connection) -> None:
        return

    def deliver(self, message: Message) -> None:
        if not self._primary.awaits_refill(self._client, self._attempt):
            self._connection.abort()
        elif message.op != "refilled":
            self._refill.take(message)
        else:
            self._primary.refilled(self._client, self._refill)
            self._say(Message("ok", message.request, {}))

    def after_read(self) -> None:
        self._primary.awaits_refill(self._client, self._attempt)
        self._connection.listen()  # On a slow link, a whole tensor takes longer than the grace.

    def expel(self, error: errors.Error, why: str) -> None:
        self._say(Message("error", 0, errors.to_fields(error)))

    def _say(self, last: Message) -> None:
        self._connection.outbox.put(last)
        self._connection.close(_FAREWELL_SECONDS)


Enter: TypeAlias = Callable[[ReplicatedLink | RefillLink, Message], None]


def admit(primary: Primary, greeting: Message, enter: Enter) -> None:
    """Serves a `hello` or a `resume`. `enter` takes the link and the answer, perhaps later."""
    require_version(greeting)
    if greeting.op != "resume":
        primary.open(greeting, lambda new, answer: enter(ReplicatedLink(primary, new, 0), answer))
        return
    client, refill = primary.resume(greeting)
    fields = {"received": client.safe_received, "incarnation": primary.machine.shard.incarnation}
    answer = Message("ok", greeting.request, {**fields, "shared": False})
    answer.fields["map"] = primary.council.map.to_fields()
    if refill is None:
        enter(ReplicatedLink(primary, client, greeting.get("received", int)), answer)
    else:
        answer.fields["refill"] = True
        enter(RefillLink(primary, client, refill), answer)
