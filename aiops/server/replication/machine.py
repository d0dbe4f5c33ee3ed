"""One copy of a replicated shard, which changes only by running the entries of its log.

Every copy runs the same entries through the ordinary handlers, and so has the same weights,
sessions and replies. Whatever differs between processes, such as the time, is in the entries.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from random import Random
from typing import Any

import numpy as np

from aiops import errors
from aiops.protocol.collectives import BROADCAST
from aiops.server.job.job import Job
from aiops.server.job.shard import Shard
from aiops.server.persistence.states import LinkState
from aiops.server.replication import transfer
from aiops.server.replication.logged_link import LoggedLink
from aiops.server.replication.memory import CopyMemory
from aiops.server.replication.ports import Host, Keeper
from aiops.server.replication.sums import Diverged, LogRelay
from aiops.server.requests import dispatch
from aiops.server.requests.session import Session
from wire import Message, WireError
from wire.dtypes import CODES, DTYPES
from wire.frames import LASTING, PAYLOAD_BYTES_MAX
from wire.ledger import HEARTBEAT_SECONDS, SILENCE_SECONDS

log = logging.getLogger("aiops.server")

_PUSHES = frozenset({"push", "push_rows", "push_ids"})


class Machine:
    """`position` counts the entries that it has run, in the life of the whole shard."""

    def __init__(self, host: Host, id: str, incarnation: str, position: int = 0) -> None:
        self.memory, self.relay = CopyMemory(host.memory), LogRelay()
        self.shard = shard = Shard(self.memory)
        shard.id, shard.incarnation, shard.relay = id, incarnation, self.relay
        shard.random = Random(incarnation)
        self.links: dict[str, LoggedLink] = {}
        self.with_replies: dict[LoggedLink, None] = {}
        self.position, self.now = position, 0.0
        self.lacks_values = False  # It has had gradients without their values.
        self.keeper: Keeper | None = None
        self._stats = host.stats
        self._handlers: dict[str, Callable[[Message], Any]] = {
            "open": self._open,
            "request": self._request,
            "work": self._work,
            "take": self._take,
            "tick": self._tick,
            "heard": self._heard,
            "end": self._end,
            "expel": self._expel,
            "settle": self._settle,
            "restart": self._restart,
        }

    @property
    def job(self) -> Job | None:
        return next(iter(self.shard.jobs.values()), None)

    def run(self, entry: Message) -> Any:
        self.position += 1
        return self._handlers[entry.op](entry)

    def entries_for(
        self, link: LoggedLink, message: Message, now: float, receipt: int | None
    ) -> tuple[Message, Message]:
        """Returns the entry that a primary runs for a client's message, and the one that it
        forwards. That lacks the values of a gradient which is to be summed with others."""
        fields = {"link": link.id, "op": message.op, "fields": message.fields, "now": now}
        if receipt is not None:
            fields["receipt"] = receipt
        entry = Message("request", message.request, fields, message.tensors)
        if message.op in _PUSHES:
            is_term = link.session.job is not None and link.session.job.has_rounds
        else:
            is_term = message.op == "reduce" and message.fields.get("op") != BROADCAST
        if not (is_term and message.tensors):
            return entry, entry
        *others, values = message.tensors
        fields = {**fields, "without": [CODES[values.dtype], values.size]}
        return entry, Message("request", message.request, fields, others)

    def note(self) -> None:
        """Tells the state folder how far the job has come, which must precede any reply."""
        if self.keeper is not None and (job := self.job) is not None:
            self.keeper.note(job)

    def close(self) -> None:
        if (job := self.job) is not None:
            job.delete(errors.ServerUnavailable("this server no longer has that shard"))
        self.shard.jobs.clear()
        self.links.clear()
        self.with_replies.clear()
        self.memory.close()

    def _link(self, entry: Message) -> LoggedLink:
        return self.links[entry.get("link", str)]

    def _open(self, entry: Message) -> Message:
        """Returns the answer to `hello`. If that is refused, it raises and changes nothing."""
        hello = Message("hello", entry.request, entry.get("fields", dict))
        link = LoggedLink(hello.get("session", str), self.with_replies)
        link.begin(self.shard, self._stats)
        dispatch.handle(link.session, hello, self.now)
        (answer,) = link.outbox.withdraw(lambda _: True)
        del self.with_replies[link]
        link.patience = max(link.session.timeout, SILENCE_SECONDS) + HEARTBEAT_SECONDS
        self.links[link.id] = link
        return answer

    def _request(self, entry: Message) -> None:
        link, self.now = self._link(entry), entry.get("now", float)
        message = Message(entry.get("op", str), entry.request, entry.get("fields", dict))
        link.ledger.received += 1
        if "receipt" in entry.fields:
            link.ledger.confirm(entry.get("receipt", int))
        if not link.is_open:
            return
        try:
            if self._land(link.session, message, entry):
                dispatch.handle(link.session, message, self.now)
        except Diverged:
            raise
        except Exception as error:
            is_expected = isinstance(error, WireError | errors.Error)
            log.warning("closing a connection: %s", error, exc_info=not is_expected)
            link.dismiss(errors.ProtocolError(f"the server closed the connection: {error}"))
            link.session.end(self.now, "broke the protocol")
        message.shared = message.places = None

    def _land(self, session: Session, message: Message, entry: Message) -> bool:
        """Gives the message its tensors, and says whether it is to be handled. They count as the
        client's own memory, so that a gradient stays where it is."""
        tensors = [*entry.tensors]
        if "without" in entry.fields:
            code, size = entry.get("without", list)
            if DTYPES[code].itemsize * size > PAYLOAD_BYTES_MAX:
                raise Diverged("a gradient is larger than any message")
            # Only rows are added up without their values, which must then be finite.
            make = np.zeros if message.op == "push_rows" else np.empty
            tensors.append(make(size, DTYPES[code]))
            self.lacks_values = True
        if not tensors:
            return True
        message.shared, message.places = tensors, [(0, LASTING)] * len(tensors)
        wanted = [(each.dtype, each.size) for each in tensors]
        if (targets := dispatch.destinations(session, message, wanted)) is None:
            return False
        if (found := [(each.dtype, each.size) for each in targets]) != wanted:
            raise WireError(f"{message.op!r} takes tensors {found}, got {wanted}")
        for target, tensor in zip(targets, tensors, strict=True):
            if target is not tensor:
                target[:] = tensor
        message.tensors = targets
        return True

    def _work(self, entry: Message) -> bool:
        return (job := self.job) is not None and job.work()

    def _take(self, entry: Message) -> None:
        """Drops confirmed replies, and takes further ones. The primary adds their digest."""
        for id, count in entry.get("receipts", list):
            self.links[id].ledger.confirm(count)
        digest = 0
        for id, nbytes in entry.get("budgets", list):
            digest = self.links[id].take(nbytes, digest)
        if entry.fields.setdefault("digest", digest) != digest:
            raise Diverged("its replies are not the primary's")

    def _tick(self, entry: Message) -> None:
        self.now = entry.get("now", float)
        self.memory.allow(entry.get("limit", int), entry.get("free", int))
        if (job := self.job) is not None:
            job.expire(self.now)
            if entry.get("tidy", bool):
                job.tidy_shrunken_tables()
        self.shard.sweep()

    def _heard(self, entry: Message) -> None:
        self._link(entry).is_heard = entry.get("heard", bool)

    def _end(self, entry: Message) -> None:
        link = self.links.pop(entry.get("link", str))
        link.is_open = False
        link.outbox.clear()
        self.with_replies.pop(link, None)
        link.session.end(self.now, entry.get("why", str))

    def _expel(self, entry: Message) -> None:
        link = self._link(entry)
        link.dismiss(errors.from_code(entry.get("code", str), entry.get("message", str)))
        link.session.end(self.now, entry.get("why", str))

    def _settle(self, entry: Message) -> None:
        transfer.settle(self.shard, self.links.values())

    def _restart(self, entry: Message) -> None:
        """Sets all but the weights to what the primary has exported. The primary does so too, so
        that a new copy, which has only the weights, equals the others in every detail."""
        transfer.settle(self.shard, self.links.values())
        if self.relay.is_primary:
            self.relay.share(*(arrays := transfer.export(self.shard, [*self.links.values()])))
        else:
            arrays = [*self.relay.take()]
        self.now, self.lacks_values = entry.get("now", float), False
        self.shard.random = Random(entry.get("seed", int))
        self.memory.allow(1 << 62, 1 << 62)  # All that is restored had its room before.
        old, self.links = self.links, {}
        self.with_replies.clear()

        def new_link(state: LinkState) -> LoggedLink:
            link = self.links[state.id] = old.get(state.id) or LoggedLink(
                state.id, self.with_replies
            )
            link.begin(self.shard, self._stats)
            link.patience, link.is_open = state.patience, state.open
            link.is_heard = state.id in entry.get("heard", list)
            return link

        transfer.restore(self.shard, arrays, new_link, self.now)
        self.with_replies |= {link: None for link in self.links.values() if link.outbox}
        self.memory.allow(entry.get("limit", int), entry.get("free", int))
