"""A session of a replicated shard, as all its copies have it."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from typing import Any

from aiops import errors
from aiops.protocol import UNSOLICITED
from aiops.protocol.spec import INT64
from aiops.server.job.shard import Shard
from aiops.server.persistence.states import LinkState
from aiops.server.replication.ports import Outlet
from aiops.server.requests.session import Session
from wire import Array, DType, Ledger, Message, Outbox
from wire.outbox import payload_bytes

MESSAGE_BYTES = 512  # What a message counts as, beside its tensors.


class LoggedLink:
    """Queues a session's replies. The log says when they are *taken*, which fixes their order, so
    that a client's receipts mean the same to every copy. The ledger keeps them from then on."""

    def __init__(self, id: str, with_replies: dict[LoggedLink, None]) -> None:
        self.id = id
        self.outlet: Outlet | None = None  # On the primary, while the client is connected.
        self.is_open = self.is_heard = True
        self.patience = 0.0
        self.session: Session
        self._with_replies = with_replies

    def begin(self, shard: Shard, stats: Callable[[], dict[str, Any]]) -> None:
        self.session, self.ledger = Session(shard, self, stats), Ledger()
        self.outbox = Outbox(self.ledger)

    def take(self, nbytes: int, digest: int) -> int:
        """Takes replies until they have that many bytes. Returns `digest` continued over what
        would show that two copies differ, short of reading all values."""
        ledger = self.ledger
        stop = ledger.sent_bytes + nbytes
        for message in self.outbox.take_all():
            size = payload_bytes(message)
            ledger.keep(message, MESSAGE_BYTES + size)
            is_refused = message.fields.get("refusal") is not None
            digest = zlib.crc32(
                f"{message.op}{message.request} {size}{is_refused}".encode(), digest
            )
            if message.tensors and message.tensors[0].dtype == INT64:
                digest = zlib.crc32(message.tensors[0].data, digest)
            if ledger.sent_bytes >= stop:
                break
        ledger.trim()
        if not self.outbox:
            self._with_replies.pop(self, None)
        return digest

    def taken(self, start: int, stop: int) -> list[Message]:
        """Returns the unconfirmed replies between two counts."""
        kept, sent = self.ledger.kept, self.ledger.sent
        return [kept[number - sent][0] for number in range(start, stop)]

    def export(self) -> LinkState:
        return LinkState(self.id, 0, self.patience, self.is_open)

    def send(self, message: Message, *, urgent: bool = False, counted: bool = True) -> None:
        if self.is_open:
            message.release = None  # It outlives its connection, so its buffer is never reused.
            self.outbox.put(message, urgent=urgent, counted=counted)
            self._with_replies[self] = None

    def stream(
        self, messages: Iterator[Message], kept_bytes: int = 0, source: Array | None = None
    ) -> None:
        if self.is_open:
            self.outbox.put_stream(messages, kept_bytes, source)
            self._with_replies[self] = None

    def may_touch(self) -> bool:
        return True  # It owns the arrays of its log entries, which handlers may only read.

    def shared_array(self, offset: int, dtype: DType, count: int) -> Array | None:
        return None

    def is_alive(self) -> bool:
        return self.is_heard

    def detach(self, memory: Array) -> None:
        if self.outlet is not None:
            self.outlet.detach(memory)

    def freeze(self, memory: Array) -> None:
        self.outbox.freeze(memory)
        if self.outlet is not None:
            self.outlet.freeze(memory)

    def dismiss(self, error: errors.Error) -> None:
        if self.is_open:
            if not isinstance(error, errors.JobDeleted):  # A trainer may be owed its last step.
                self.outbox.clear()
            self.send(Message("error", UNSOLICITED, errors.to_fields(error)))
            self.is_open = False
