"""A group's collectives and messages, as one shard sees them.

A group's members are fixed, so they need no meeting, and nothing goes on without one of them.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from aiops.errors import Error, LimitExceeded, MemberLost, Timeout
from aiops.protocol.collectives import BROADCAST, POSTS_MAX
from aiops.server.job.collectives import HELD_BYTES_MAX, Part, combined, fits
from aiops.server.job.link import Reply, name_ranks
from aiops.server.job.members import Member, Roster
from wire import WireError


class Key(NamedTuple):
    """Tells one chunk from all others of its group."""

    is_message: bool  # Messages and collectives are numbered apart.
    number: int
    sender: int | None  # None stands for all ranks.
    receiver: int | None
    chunk: int


class Post(NamedTuple):
    """One side of a message, which waits at the arbiter for the other."""

    member: Member
    sender: int | None  # None if the receiver takes it from any rank.
    receiver: int
    tag: int
    reply: Reply

    @property
    def sends(self) -> bool:
        return self.sender == self.member.rank


@dataclass
class _Chunk:
    missing: set[int]
    since: float
    timeout: float
    parts: dict[Member, Part] = field(default_factory=dict)


class Group:
    """Passes each chunk from its senders to its receivers, and pairs the sides of messages.

    A member that leaves of its own accord fails only what still needs it. One that dies or gives
    up fails all that waits, now or later.
    """

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._fault: Error | None = None
        self._chunks: dict[Key, _Chunk] = {}
        self._held: Counter[Member] = Counter()
        self._progress = {False: 0.0, True: 0.0}  # When a chunk last ended, by `is_message`.
        self._posts: defaultdict[tuple[int, int], deque[Post]] = defaultdict(deque)
        self._posted: Counter[Member] = Counter()
        self._watchers: dict[Member, Reply] = {}

    def add(self, member: Member, key: Key, part: Part, timeout: float, now: float) -> None:
        if (chunk := self._chunks.get(key)) is None:
            is_pair = key.sender is not None and key.receiver is not None
            ranks = (key.sender, key.receiver) if is_pair else range(self._roster.world_size)
            chunk = _Chunk({rank for rank in ranks if rank is not None}, now, timeout)
        sends, copies = key.sender in (None, member.rank), key.sender is not None
        is_due = sends == (part.data is not None) and copies == (part.op == BROADCAST)
        if member.rank not in chunk.missing or not is_due or not fits(chunk.parts.values(), part):
            raise WireError("a chunk that does not fit its collective")
        if self._held[member] + part.cost > HELD_BYTES_MAX:
            raise WireError("too many chunks of collectives at once")
        if (error := self._obstacle(chunk.missing)) is not None:
            raise error
        self._chunks[key], chunk.parts[member] = chunk, part
        self._held[member] += part.cost
        chunk.missing.remove(member.rank)
        chunk.timeout = min(chunk.timeout, timeout)
        if not chunk.missing:
            self._progress[key.is_message] = now
            self._finish(key)

    def post(self, post: Post, next_number: Callable[[], int]) -> None:
        """Pairs one side of a message with the oldest other side that fits, or keeps it."""
        if (error := self._obstacle_to(post)) is not None:
            raise error
        waiting = self._posts.get(place := (post.receiver, post.tag), ())
        for other in waiting:
            send, receive = (post, other) if post.sends else (other, post)
            if send.sends and not receive.sends and receive.sender in (None, send.sender):
                self._unpost(other)
                fields = {"number": next_number(), "sender": send.sender}
                for side in (send, receive):
                    side.reply.send(fields, urgent=True)
                return
        if self._posted[post.member] >= POSTS_MAX:
            raise LimitExceeded(f"{POSTS_MAX} messages of this rank wait already; wait for some")
        self._posted[post.member] += 1
        self._posts[place].append(post)

    def watch(self, member: Member, reply: Reply) -> None:
        """Keeps a request that is answered only if the group fails."""
        if member in self._watchers:
            raise WireError("a member watches its group only once")
        if (error := self._obstacle(())) is not None:
            raise error
        self._watchers[member] = reply

    def fail(self, error: Error) -> None:
        self._fault = self._fault or error
        self._reconsider()

    def forget(self, member: Member, why: str) -> None:
        self._watchers.pop(member, None)
        if member.rank in self._roster.finished:
            self._reconsider()
        else:
            self.fail(MemberLost(f"rank {member.rank} is gone: it {why}"))

    def expire(self, now: float) -> None:
        """Fails the group if a chunk has waited its time, and no other has ended meanwhile."""
        for key, chunk in self._chunks.items():
            if now > max(chunk.since, self._progress[key.is_message]) + chunk.timeout:
                call = next(iter(chunk.parts.values())).call
                waited = f"waited {chunk.timeout:g} s for {name_ranks(chunk.missing)}"
                self.fail(Timeout(f"{call} {waited}; every rank must call it, within the timeout"))
                return

    def _obstacle(self, needed: Collection[int]) -> Error | None:
        """Returns why something that needs these ranks can never end."""
        roster = self._roster
        if self._fault is not None:
            return type(self._fault)(*self._fault.args)
        if roster.formed and len(roster) + len(roster.finished) < roster.world_size:
            # They went before this server's restart, which has kept only the roster.
            return MemberLost(f"{name_ranks({*roster.absent_ranks()} - roster.finished)} is gone")
        if left := roster.finished.intersection(needed) if roster.finished else ():
            return MemberLost(f"{name_ranks(left)} has left the group without making this call")
        return None

    def _obstacle_to(self, post: Post) -> Error | None:
        if (peer := post.receiver if post.sends else post.sender) is not None:
            return self._obstacle([peer])
        is_alone = len(self._roster.finished) == self._roster.world_size - 1
        return self._obstacle(self._roster.finished if is_alone else ())

    def _reconsider(self) -> None:
        for key, chunk in list(self._chunks.items()):
            if (error := self._obstacle(chunk.missing)) is not None:
                for part in self._take(key).values():
                    part.reply.fail(error)
        for post in [post for waiting in self._posts.values() for post in waiting]:
            if not post.member.present:
                self._unpost(post)
            elif (error := self._obstacle_to(post)) is not None:
                self._unpost(post)
                post.reply.fail(error)
        while self._fault is not None and self._watchers:
            self._watchers.popitem()[1].fail(self._fault)

    def _unpost(self, post: Post) -> None:
        self._posted[post.member] -= 1
        self._posts[place := (post.receiver, post.tag)].remove(post)
        if not self._posts[place]:
            del self._posts[place]

    def _take(self, key: Key) -> dict[Member, Part]:
        """Forgets a chunk, and returns the parts that are owed an answer."""
        parts = self._chunks.pop(key).parts
        for member, part in parts.items():
            self._held[member] -= part.cost
        return {member: part for member, part in parts.items() if member.present}

    def _finish(self, key: Key) -> None:
        in_rank_order = sorted(self._chunks[key].parts.items(), key=lambda each: each[0].rank)
        result = combined(dict(in_rank_order))
        for member, part in self._take(key).items():
            part.answer(result, key.receiver in (None, member.rank) and member.rank != key.sender)
