"""Barriers, broadcasts and reductions.

Trainers first meet at the arbiter, which fixes who takes part before any data moves. Then each
shard combines its share of the chunks.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from aiops.errors import ConnectionLost, Error, InvalidArgument, Mismatch, Timeout
from aiops.protocol import COLLECTIVE_WINDOW, COLLECTIVES_MAX
from aiops.protocol.spec import sum_dtype
from aiops.server.job.link import Reply, name_ranks
from aiops.server.job.members import Member, Roster
from wire import Array, WireError

COMBINERS = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}
BROADCAST = "broadcast"


@dataclass
class _Meeting:
    call: str  # In words, with shape and dtype: all trainers must make the same one.
    root: int | None
    replies: dict[Member, Reply] = field(default_factory=dict)


class Meetings:
    """The collectives that wait at the arbiter for their trainers. Calls are matched by name, so
    concurrent ones may come in any order."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._open: dict[str, _Meeting] = {}
        self.tickets = 0  # How many meetings have taken place, which numbers them.

    def arrive(self, member: Member, name: str, call: str, root: int | None, reply: Reply) -> None:
        attended = [key for key, meeting in self._open.items() if member in meeting.replies]
        if name in attended or len(attended) >= COLLECTIVES_MAX:
            raise WireError("too many collectives at once, or two of one name")
        meeting = self._open.setdefault(name, _Meeting(call, root))
        meeting.replies[member] = reply
        if (call, root) != (meeting.call, meeting.root):
            first = next(iter(meeting.replies))
            self._fail(
                name,
                Mismatch(
                    f"rank {first.rank} called {meeting.call}, but rank {member.rank} called "
                    f"{call}; every trainer must make the same call"
                ),
            )
        self.reconsider()

    def forget(self, member: Member) -> None:
        for name, meeting in list(self._open.items()):
            meeting.replies.pop(member, None)
            if not meeting.replies:
                del self._open[name]
        self.reconsider()

    def reconsider(self) -> None:
        for name, meeting in list(self._open.items()) if self._open else ():
            if not self._roster.formed:
                return
            # A joiner lands anywhere in the others' loop, and neither side may wait for the other
            # in a different call: that would last until somebody is dropped.
            present = [member for member in self._roster if member in meeting.replies]
            absent = [member for member in self._roster if member not in meeting.replies]
            if not all(member.newcomer and member.voted for member in absent):
                if all(member.newcomer for member in present) and self._are_elsewhere(absent):
                    fault = "the other trainers are past it; after joining, call step() first"
                    self._fail(name, InvalidArgument(f"{meeting.call} failed: {fault}"))
                continue
            if meeting.root is not None and self._roster.of_rank(meeting.root) not in present:
                fault = f"its root, rank {meeting.root}, is not among the trainers that call it"
                self._fail(name, InvalidArgument(f"{meeting.call} failed: {fault}"))
                continue
            for member in present:
                member.newcomer = False
            self.tickets += 1
            leader = min(present, key=lambda member: member.precedence)
            fields = {
                "ticket": self.tickets,
                "members": [member.id for member in present],
                "root": leader.rank if meeting.root is None else meeting.root,
            }
            for reply in self._open.pop(name).replies.values():
                reply.send(fields)

    def replies(self) -> list[tuple[Member, Reply]]:
        return [each for meeting in self._open.values() for each in meeting.replies.items()]

    def expire(self, now: float) -> None:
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
        established = [member for member in members if not member.newcomer]
        return bool(established) and all(each.voted or each in meeting for each in established)

    def _fail(self, name: str, error: Error) -> None:
        for reply in self._open.pop(name).replies.values():
            reply.fail(error)


@dataclass
class _Chunk:
    op: str
    members: list[Member]
    deadline: float
    parts: dict[Member, tuple[Reply, Array | None]] = field(default_factory=dict)

    def missing(self) -> list[Member]:
        return [member for member in self.members if member.present and member not in self.parts]


class Reductions:
    """The chunks of collectives that wait on this shard. Each is combined once, in rank order,
    so all trainers get the same bits."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._chunks: dict[tuple[int, int], _Chunk] = {}
        self._waiting: Counter[Member] = Counter()

    def add(
        self,
        member: Member,
        key: tuple[int, int],
        op: str,
        member_ids: list[int],
        data: Array | None,
        reply: Reply,
    ) -> None:
        chunk = self._chunks.get(key)
        if chunk is None:
            ids = set(member_ids)
            chunk = _Chunk(op, [other for other in self._roster if other.id in ids], reply.deadline)
        if member not in chunk.missing() or op != chunk.op or not _fits(chunk, data):
            raise WireError("a chunk that does not fit its collective")
        if self._waiting[member] >= COLLECTIVES_MAX * COLLECTIVE_WINDOW:
            raise WireError("too many chunks of collectives at once")
        self._waiting[member] += 1
        self._chunks[key] = chunk
        chunk.parts[member] = reply, data
        self._finish_if_complete(key)

    def forget(self, member: Member) -> None:
        for key in list(self._chunks):
            self._finish_if_complete(key)
        self._waiting.pop(member, None)

    def overdue(self, now: float) -> set[Member]:
        late = [chunk for chunk in self._chunks.values() if now > chunk.deadline]
        return {member for chunk in late for member in chunk.missing()}

    def _finish_if_complete(self, key: tuple[int, int]) -> None:
        if self._chunks[key].missing():
            return
        chunk = self._chunks.pop(key)
        parts = [chunk.parts[member][1] for member in chunk.members if member in chunk.parts]
        arrays = [part for part in parts if part is not None]
        result = _combine(chunk.op, arrays) if arrays else None
        for member, (reply, data) in chunk.parts.items():
            if not member.present:
                continue
            self._waiting[member] -= 1
            if result is None:
                reply.fail(
                    ConnectionLost("the root of the broadcast left before it had sent everything")
                )
            else:
                reply.send({}, () if chunk.op == BROADCAST and data is not None else (result,))


def _fits(chunk: _Chunk, data: Array | None) -> bool:
    other = next((part for _, part in chunk.parts.values() if part is not None), None)
    if chunk.op == BROADCAST:
        return data is None or other is None
    if data is None or chunk.op not in COMBINERS:
        return False
    if chunk.op == "mean" and data.dtype.kind in "biu":
        return False
    return other is None or (other.dtype, other.size) == (data.dtype, data.size)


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
