"""Barriers, broadcasts and reductions.

Trainers first meet at the arbiter, which fixes who takes part in one collective, or in a whole
series of them. Then each shard combines its share of the chunks.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from aiops.errors import Error, InvalidArgument, Mismatch, Timeout
from aiops.protocol import CHUNK_BYTES
from aiops.protocol.collectives import (
    BROADCAST,
    COLLECTIVES_MAX,
    KINDS_BY_OP,
    WINDOW_BYTES_MAX,
    chunk_cost,
)
from aiops.protocol.spec import sum_dtype
from aiops.server.job.link import Reply, name_ranks
from aiops.server.job.members import Member, Roster
from aiops.server.job.standby import Standby
from aiops.server.store.store import Store
from wire import Array, WireError
from wire.outbox import SMALL_BYTES

COMBINERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}

_MEETINGS_MAX = 2 * COLLECTIVES_MAX  # A trainer's single collectives, and its series.
# Beyond the window, a single collective may have one chunk, and a series two.
HELD_BYTES_MAX = WINDOW_BYTES_MAX + 3 * COLLECTIVES_MAX * CHUNK_BYTES


@dataclass
class _Meeting:
    call: str  # In words, with shape and dtype: all trainers must make the same one.
    root: int | None
    chunk_bytes: int = CHUNK_BYTES  # The least that any of them has asked for.
    replies: dict[Member, Reply] = field(default_factory=dict)


class Meetings:
    """The collectives that wait at the arbiter for their trainers. Calls are matched by name, so
    concurrent ones may come in any order."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._open: dict[str, _Meeting] = {}
        self.standby = Standby(roster)
        self.tickets = 0  # How many meetings have taken place, which numbers them.

    def arrive(
        self, member: Member, name: str, call: str, root: int | None, chunk_bytes: int, reply: Reply
    ) -> None:
        attended = [key for key, meeting in self._open.items() if member in meeting.replies]
        if name in attended or len(attended) >= _MEETINGS_MAX:
            raise WireError("too many collectives at once, or two of one name")
        meeting = self._open.setdefault(name, _Meeting(call, root))
        meeting.replies[member] = reply
        meeting.chunk_bytes = min(meeting.chunk_bytes, chunk_bytes)
        if (call, root) != (meeting.call, meeting.root):
            first = next(iter(meeting.replies))
            self._fail(name, _mismatch(first, meeting.call, member, call))
        self.reconsider()

    def forget(self, member: Member) -> None:
        self.standby.forget(member)
        for name, meeting in list(self._open.items()):
            meeting.replies.pop(member, None)
            if not meeting.replies:
                del self._open[name]
        self.reconsider()

    def reconsider(self) -> None:
        self.standby.reconsider()
        for name, meeting in list(self._open.items()) if self._open else ():
            if not self._roster.formed:
                return
            # A joiner lands anywhere in the others' loop, and neither side may wait for the other
            # in a different call: that would last until somebody is dropped.
            present = [member for member in self._roster if member in meeting.replies]
            absent = [member for member in self._roster if member not in meeting.replies]
            is_lost = all(member.newcomer for member in present) and self._are_elsewhere(absent)
            if is_lost and not self.standby.leaves_the_work_to(present):
                fault = "the other trainers are past it; after joining, call step() first"
                self._fail(name, InvalidArgument(f"{meeting.call} failed: {fault}"))
                continue
            if not all((each.newcomer and each.voted) or each in self.standby for each in absent):
                continue
            if meeting.root is not None and self._roster.of_rank(meeting.root) not in present:
                fault = f"its root, rank {meeting.root}, is not among the trainers that call it"
                self._fail(name, InvalidArgument(f"{meeting.call} failed: {fault}"))
                continue
            for member in present:
                member.newcomer = self.standby.stays_newcomer(member)
            leader = min(present, key=lambda member: member.precedence)
            fields = {
                "ticket": self.next_ticket(),
                "members": [member.id for member in present],
                "root": leader.rank if meeting.root is None else meeting.root,
                "chunk_bytes": meeting.chunk_bytes,
                "ranks": [member.rank for member in present],
                "standing_by": self.standby.pass_over(),
                "lacking": self.standby.lacking(),
            }
            for reply in self._open.pop(name).replies.values():
                reply.send(fields)

    def next_ticket(self) -> int:
        self.tickets += 1
        return self.tickets

    def replies(self) -> list[tuple[Member, Reply]]:
        return [each for meeting in self._open.values() for each in meeting.replies.items()]

    def expire(self, now: float) -> None:
        self.standby.expire(now)
        for name, meeting in list(self._open.items()):
            late = [member for member, reply in meeting.replies.items() if now > reply.deadline]
            if late:
                absent = [member.rank for member in self._roster if member not in meeting.replies]
                missing = name_ranks(absent + self._roster.ranks_never_seen())
                waited = f"waited {late[0].timeout:g} s for {missing}"
                self._fail(name, Timeout(f"{meeting.call} {waited}; every trainer must call it"))

    def _are_elsewhere(self, members: list[Member]) -> bool:
        """Says whether those of them that are not newcomers all wait in another call."""
        meeting = {member for each in self._open.values() for member in each.replies}
        meeting.update(member for member in members if member in self.standby)
        established = [member for member in members if not member.newcomer]
        return bool(established) and all(each.voted or each in meeting for each in established)

    def _fail(self, name: str, error: Error) -> None:
        for reply in self._open.pop(name).replies.values():
            reply.fail(error)


class Part(NamedTuple):
    """One trainer's message for one chunk."""

    call: str  # In words. In a series, the meeting has not compared these.
    op: str
    data: Array | None
    reply: Reply

    @property
    def cost(self) -> int:
        return chunk_cost(0 if self.data is None else self.data.nbytes)

    def answer(self, result: Array | Error | None, receives: bool) -> None:
        if isinstance(result, Error):
            self.reply.fail(result)
        elif result is None:  # No error, as the rest of a series can go on.
            self.reply.send({"root_left": True}, urgent=True)
        else:
            # An answer without values makes room in its trainer's window, and delays nobody.
            urgent = not receives or result.nbytes <= SMALL_BYTES
            self.reply.send({}, (result,) if receives else (), urgent=urgent)


@dataclass
class _Chunk:
    missing: set[Member]
    parts: dict[Member, Part] = field(default_factory=dict)


@dataclass
class _Exchange:
    """The chunks that wait under one meeting's ticket."""

    members: list[Member]  # In rank order.
    timeout: float
    # Each finished chunk renews it: a slow trainer is not a silent one. None: it starts anew.
    deadline: float | None
    chunks: dict[tuple[int, int], _Chunk] = field(default_factory=dict)


class Reductions:
    """The chunks of collectives that wait on this shard. Each is combined once, in rank order,
    so all trainers get the same bits."""

    def __init__(self, roster: Roster, store: Store) -> None:
        self._roster, self._store = roster, store
        self._exchanges: dict[int, _Exchange] = {}
        self._held: Counter[Member] = Counter()

    def add(
        self, member: Member, ticket: int, member_ids: list[int], key: tuple[int, int], part: Part
    ) -> None:
        """Takes a trainer's part of the chunk `key`: a collective's number under its ticket, and
        the chunk's in that."""
        if (exchange := self._exchanges.get(ticket)) is None:
            ids = set(member_ids)
            members = [other for other in self._roster if other.id in ids]
            exchange = _Exchange(members, member.timeout, part.reply.deadline)
        if (chunk := exchange.chunks.get(key)) is None:
            chunk = _Chunk({other for other in exchange.members if other.present})
        if member not in chunk.missing or not fits(chunk.parts.values(), part):
            raise WireError("a chunk that does not fit its collective")
        if (held := self._held[member] + part.cost) > HELD_BYTES_MAX:
            raise WireError("too many chunks of collectives at once")
        self._exchanges[ticket], exchange.chunks[key], chunk.parts[member] = exchange, chunk, part
        self._held[member] = held
        chunk.missing.remove(member)
        if not chunk.missing:
            exchange.deadline = part.reply.deadline
            self._finish(ticket, key)

    def forget(self, member: Member) -> None:
        """Stops waiting for a member that has gone. The parts that it has sent still count."""
        for ticket, exchange in list(self._exchanges.items()):
            for key, chunk in list(exchange.chunks.items()):
                chunk.missing.discard(member)
                if not chunk.missing:
                    exchange.deadline = None  # The rest were held up, and are not to blame.
                    self._finish(ticket, key)
        self._held.pop(member, None)

    def overdue(self, now: float) -> list[Member]:
        """Returns those who hold up the oldest chunk of a meeting that has made no progress."""
        late: set[Member] = set()
        for exchange in self._exchanges.values():
            if exchange.deadline is None:
                exchange.deadline = now + exchange.timeout
            elif now > exchange.deadline:
                late |= exchange.chunks[min(exchange.chunks)].missing
        return [member for member in self._roster if member in late] if late else []

    def terms_of(self, member: Member) -> list[Part]:
        """Returns a member's parts that wait to be combined with others."""
        parts = (chunk.parts.get(member) for chunk in self._chunks())
        return [part for part in parts if part is not None and part.op != BROADCAST]

    def keep_terms(self, members: Collection[Member]) -> None:
        """Leaves all other members' parts out of what is yet to be combined."""
        for chunk in self._chunks():
            parts = chunk.parts.items()
            chunk.parts = {m: part for m, part in parts if m in members or part.op == BROADCAST}

    def _chunks(self) -> list[_Chunk]:
        return [chunk for each in self._exchanges.values() for chunk in each.chunks.values()]

    def _finish(self, ticket: int, key: tuple[int, int]) -> None:
        exchange = self._exchanges[ticket]
        arrived = exchange.chunks.pop(key).parts
        if not exchange.chunks:
            del self._exchanges[ticket]
        parts = {member: arrived[member] for member in exchange.members if member in arrived}
        result, relay = combined(parts) if parts else None, self._store.relay
        is_sum = isinstance(result, np.ndarray) and next(iter(parts.values())).op != BROADCAST
        if relay is not None and is_sum:
            assert isinstance(result, np.ndarray)
            if relay.is_primary:
                relay.share(result)
            else:
                (result,) = relay.take((result.dtype, result.size))
        for member, part in parts.items():
            if member.present:
                self._held[member] -= part.cost
                part.answer(result, receives=part.op != BROADCAST or part.data is None)


def _mismatch(first: Member, first_call: str, other: Member, other_call: str) -> Mismatch:
    return Mismatch(
        f"rank {first.rank} called {first_call}, but rank {other.rank} called {other_call}; "
        "every trainer must make the same call"
    )


def fits(others: Iterable[Part], part: Part) -> bool:
    """Says whether a part can be combined with those that have come for the same call."""
    data = part.data
    kinds = KINDS_BY_OP.get(part.op, "")
    if part.op != BROADCAST and (data is None or data.dtype.kind not in kinds):
        return False
    for other in others:
        if other.call != part.call:
            continue
        if other.op != part.op:
            return False
        if data is not None and other.data is not None:
            alike = (other.data.dtype, other.data.size) == (data.dtype, data.size)
            return alike and part.op != BROADCAST
    return True


def combined(parts: dict[Member, Part]) -> Array | Error | None:
    """Returns the result of a chunk, given its parts in rank order, or None for a broadcast whose
    root has left without sending it."""
    first, (call, op, *_) = next(iter(parts.items()))
    for member, part in parts.items():
        if part.call != call:
            return _mismatch(first, call, member, part.call)
    if arrays := [part.data for part in parts.values() if part.data is not None]:
        return _combine(op, arrays)
    return None


def _combine(op: str, arrays: list[Array]) -> Array:
    if len(arrays) == 1:
        return arrays[0]
    dtype = arrays[0].dtype
    total = arrays[0].astype(sum_dtype(dtype), copy=False)
    with np.errstate(all="ignore"):  # Collectives pass NaN and infinity through.
        for array in arrays[1:]:
            COMBINERS[op](total, array.astype(total.dtype, copy=False), out=total)
        if op == "mean":
            total /= len(arrays)
        return total.astype(dtype, copy=False)
