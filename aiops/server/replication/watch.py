"""What heartbeats tell one server of the others, and of their copies. Safety never rests on it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from aiops.protocol.shard_map import Copy, ShardMap
from aiops.server.replication.layout import Fate
from wire.frames import WireError, field, items

SUSPECT_SECONDS = 2.5
STEADY_SECONDS = 2.0  # How long a server must have been there before anything is moved to it.
GAP_SECONDS = 1.0  # A longer silence begins that time anew.


class Heartbeat(NamedTuple):
    tokens: list[str]  # Of the sender's live copies.
    links: list[int]  # The servers that it hears, and that hear it.
    quiet: float | None  # How long it has not heard the receiver, if it ever has.
    age: float  # Of its council.

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Heartbeat:
        quiet = None if fields.get("quiet") is None else field(fields, "quiet", float)
        age = field(fields, "age", float)
        if not (age >= 0 and (quiet is None or quiet >= 0)):
            raise WireError("a heartbeat's times must not be negative")
        return cls(items(fields, "tokens", str), items(fields, "links", int), quiet, age)


@dataclass(slots=True)
class _Peer:
    id: str = ""
    epoch: int = -1
    beat: Heartbeat = Heartbeat([], [], None, 0.0)  # noqa: RUF009 (never changed)
    heard_at: float = -math.inf
    linked_at: float = -math.inf  # When each was last known to hear the other.
    steady_since: float = 0.0
    awaited_since: float = 0.0
    refused_at: float | None = None
    refused_in: int = -1  # The epoch. A refusal says nothing of the copies that came later.


class Watch:
    """A link counts only if it works both ways, so that both ends judge a one-way cut alike."""

    def __init__(self, map: ShardMap, index: int, id: str, tokens: Callable[[], list[str]]) -> None:
        self.now = 0.0
        self.has_majority = False
        self.links: list[int] = []
        self._index, self._id, self._tokens = index, id, tokens
        self._peers = {i: _Peer() for i in range(len(map.servers)) if i != index}
        self._majority_since = 0.0
        self._named_in: dict[Copy | str, int] = {}  # Since when the map has each copy and id.
        self._gone: set[Copy] = set()
        self.adopt(map)

    def adopt(self, map: ShardMap) -> None:
        for index, peer in self._peers.items():
            id = map.servers[index].id
            if self._named_in and id not in self._named_in and id != peer.id:
                self._peers[index] = _Peer(awaited_since=self.now)  # That one has been replaced.
        self._map = map
        self._voters = map.voters
        self._copies = [copy for copy in (*map.primaries, *map.backups) if copy is not None]
        named: list[Copy | str] = [*self._copies, *(server.id for server in map.servers)]
        self._named_in = {each: self._named_in.get(each, map.epoch) for each in named}
        self._gone.intersection_update(self._copies)
        self._count()

    def tick(self, seconds: float) -> None:
        self.now += seconds
        self._count()

    def heartbeat(self, to: int, tokens: list[str]) -> dict[str, Any]:
        heard_at = self._peers[to].heard_at
        quiet = None if heard_at == -math.inf else self.now - heard_at
        return {"tokens": tokens, "links": self.links, "quiet": quiet, "age": self.now}

    def hear(self, sender: int, id: str, epoch: int, beat: Heartbeat) -> bool:
        """Returns whether there is news: the sender is back, or a copy is gone."""
        peer, now = self._peers[sender], self.now
        if id != peer.id:
            named = self._map.servers[sender].id
            if id != named and epoch < self._named_in[named]:
                return False  # It may be the last word of the process that was there before.
            if peer.id or id != named:
                peer = self._peers[sender] = _Peer()
            peer.id = id
        is_news = now - peer.heard_at >= SUSPECT_SECONDS
        peer.heard_at = now
        if epoch >= peer.epoch:
            peer.epoch, peer.beat = epoch, beat
        # What was sent before the map named a copy may be older than the copy.
        for copy in self._copies:
            is_missing = copy.server == sender and copy.token not in beat.tokens
            if is_missing and epoch >= self._named_in[copy] and copy not in self._gone:
                self._gone.add(copy)
                is_news = True
        if beat.quiet is None:
            return is_news
        linked_at = now - beat.quiet
        if peer.refused_at is not None:
            if linked_at <= peer.refused_at:
                return is_news
            peer.refused_at, peer.refused_in, peer.steady_since = None, -1, now
        if now - peer.linked_at > GAP_SECONDS:
            peer.steady_since = now
        peer.steady_since = max(peer.steady_since, now - beat.age)
        peer.linked_at = max(peer.linked_at, linked_at)
        if sender not in self.links:
            self._count()
            return is_news or sender in self.links
        return is_news

    def note_refusal(self, index: int) -> bool:
        """Returns whether it is news."""
        peer = self._peers.get(index)
        if peer is None or peer.refused_at is not None:
            return False
        peer.refused_at, peer.refused_in = self.now, self._map.epoch
        self._count()
        return True

    def may_lack_map(self, index: int) -> bool:
        peer = self._peers[index]
        is_quiet = peer.refused_at is not None or self.now - peer.heard_at > GAP_SECONDS
        return is_quiet or peer.epoch < self._map.epoch

    def is_behind(self) -> bool:
        return any(peer.epoch > self._map.epoch for peer in self._peers.values())

    def is_suspect(self, index: int, seconds: float = SUSPECT_SECONDS) -> bool:
        """Silence counts only while this server has a majority: else it is the one cut off."""
        peer = self._peers[index]
        if peer.refused_at is not None:
            return True
        silence = self.now - max(peer.linked_at, peer.awaited_since, self._majority_since)
        return self.has_majority and silence >= seconds

    def fate(self, copy: Copy) -> Fate:
        if copy.server == self._index:
            return Fate.LIVE if copy.token in self._tokens() else Fate.GONE
        peer = self._peers[copy.server]
        if copy in self._gone or peer.refused_in >= self._named_in[copy]:
            return Fate.GONE
        if copy.server in self.links:
            return Fate.LIVE if copy.token in peer.beat.tokens else Fate.UNSURE
        return Fate.SILENT if self.is_suspect(copy.server) else Fate.UNSURE

    def is_gone_for_good(self, copy: Copy) -> bool:
        """A refusal may be a firewall's, so it counts only if nobody else hears that server."""
        if copy.server == self._index or copy in self._gone:
            return self.fate(copy) is Fate.GONE
        return self._peers[copy.server].refused_at is not None and self._is_absent(copy.server)

    def arrived(self) -> dict[int, str]:
        """The processes that have no vote, though they are linked with a majority."""
        ids = ((i, self._peers[i].id) for i in self.links)
        return {i: id for i, id in ids if self._voters.get(i) != id and self._has_majority(i)}

    def absent(self) -> list[int]:
        """The voters that no server of this majority is linked with. So none has `arrived`."""
        unlinked = (i for i in self._voters if i != self._index and i not in self.links)
        return [i for i in unlinked if self._is_absent(i)]

    def present(self) -> list[int]:
        """The other voters that this server is linked with."""
        return [i for i in self.links if self._voters.get(i) == self._peers[i].id]

    def steady(self) -> list[int]:
        return [
            i
            for i in self.present()
            if self.now - self._peers[i].steady_since >= STEADY_SECONDS
            and self.now - self._peers[i].linked_at <= GAP_SECONDS
            and self._has_majority(i)
        ]

    def _is_absent(self, index: int) -> bool:
        is_heard = any(index in self._peers[i].beat.links for i in self.links)
        return not is_heard and self.is_suspect(index)

    def _has_majority(self, index: int) -> bool:
        linked = self._voters.keys() & {index, *self._peers[index].beat.links}
        return 2 * len(linked) > len(self._voters)

    def _count(self) -> None:
        since = self.now - SUSPECT_SECONDS
        self.links = [
            i
            for i, peer in self._peers.items()
            if peer.linked_at > since and peer.refused_at is None
        ]
        votes = len(self.present()) + (self._voters.get(self._index) == self._id)
        had_majority, self.has_majority = self.has_majority, 2 * votes > len(self._voters)
        if not had_majority:
            self._majority_since = self.now
