"""This process's part in one replicated job: its council, its copies, and what those need."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from random import Random
from typing import Any

from aiops import errors
from aiops.protocol.routes import own_name
from aiops.protocol.shard_map import ShardMap
from aiops.server.job.job import Job
from aiops.server.job.shard import Shard
from aiops.server.replication.calls import Endpoint
from aiops.server.replication.copies import Copies
from aiops.server.replication.council import Council
from aiops.server.replication.lines import Line
from aiops.server.replication.ports import Pipe, PipeEnd
from aiops.server.replication.relay import Relay
from aiops.server.replication.socket_pipe import OWN, SocketPipe
from aiops.server.replication.stored import CopyKeeper, StoredCopy, StoredPart
from aiops.server.store.memory import Memory
from wire import Message

log = logging.getLogger("aiops.server")

_PROBLEM_SECONDS = 10.0
_ABANDONED_SECONDS = 15.0  # Longer than connect() waits while there is a problem.
_UNNEEDED_SECONDS = 3.0  # Long enough to hear of a newer map, which may name a stored copy.


@dataclass
class Process:
    """What the replicated jobs of one process share."""

    shard: Shard  # That of its plain jobs, for its ids and its memory.
    endpoint: Endpoint
    stats: Callable[[], dict[str, Any]]
    line_to: Callable[[str], Line]
    pipes: set[SocketPipe] = field(default_factory=set)
    is_stopping: bool = False


@dataclass
class _Idle:
    """A stored copy that no live one writes to."""

    copy: StoredCopy
    tried: set[str]  # The tokens under which it has been offered, or has lived, in this process.
    unneeded_seconds: float = 0.0


class JobHost:
    """The `Host` of one job's copies. It must be started."""

    def __init__(
        self, process: Process, map: ShardMap, index: int, stored: StoredPart | None
    ) -> None:
        self.memory: Memory = process.shard.memory
        self.random = Random()
        self.index, self.failovers = index, 0
        self._process, self._stored = process, stored
        self._loop = asyncio.get_running_loop()
        self._subject = f"job {own_name(map.job)!r}"
        self._closed = self._had_majority = False
        self._age = 0.0
        self._problem, self._problem_seconds = (
            "",
            0.0,
        )  # The last, and how long it still counts.
        self._unstored: dict[str, Any] | None = None
        self._keepers: list[CopyKeeper] = []
        self._idle: list[_Idle] = []
        self.copies = Copies(self, index, process.shard.incarnation)
        arguments = map, index, process.shard.id, self.copies, self._send, self.random
        if stored is None:
            self.council = Council(*arguments)
        else:
            self._idle = [_Idle(copy, set()) for copy in stored.read_copies(len(map.shards))]
            with stored.council() as state:
                self.council = Council(*arguments, self._store, state)
        self._seen = self.council.map

    @property
    def map(self) -> ShardMap:
        return self.council.map

    @property
    def is_abandoned(self) -> bool:
        """Whether its servers have never reached each other, and nobody waits for that any more.
        It may end without a vote: shard 0 has had no backup, so no other server has begun it."""
        if self._had_majority or self._age < _ABANDONED_SECONDS:
            return False
        arbiter = self.copies.primary(0)
        return arbiter is not None and not arbiter.clients and arbiter.machine.job is None

    def start(self) -> None:
        self.copies.start(self.council)
        self._review_stored(0.0)
        self.council.tick(0.0)

    def tick(self, seconds: float) -> None:
        self._age += seconds
        self._problem_seconds -= seconds
        if self._unstored is not None:
            self._store(self._unstored)
        self.council.tick(seconds)
        self.note_news()
        if not self.map.ended:
            self.copies.tick(seconds)
            self._review_stored(seconds)

    def note_news(self) -> None:
        """Follows the council, and counts the failovers that a new map has brought."""
        old, new = self._seen, self.map
        self._had_majority |= self.council.has_majority or new.epoch > 0
        if old is new:
            return
        self._seen = new
        for shard, (was, now) in enumerate(zip(old.primaries, new.primaries, strict=True)):
            if was != now and was != new.backups[shard]:  # Else the two have swapped roles.
                self.failovers += 1
                address = new.servers[now.server].address
                log.warning("%s: shard %d has failed over to %s", self._subject, shard, address)

    def standing(self) -> dict[str, Any]:
        standing = self.council.standing()
        problems = self._unreached(), None if standing["survives"] else self._hindrance()
        return standing | {
            "has_majority": self.council.has_majority,
            "failovers": self.failovers,
            "problem": "; ".join(filter(None, problems)) or None,
        }

    def is_lost_for_good(self, shard: int) -> bool:
        """Says whether a shard has no copy left, not even in a state folder."""
        map, own = self.map, self._stored is not None
        # Before its servers have met, a refusal may be no more than a wrong address.
        return (
            self._had_majority
            and self.council.is_lost(shard)
            and not any(
                own if copy.server == self.index else self._line(copy.server).is_durable
                for copy in (map.primaries[shard], map.backups[shard])
                if copy is not None
            )
        )

    def write_last_snapshots(self) -> None:
        failure = None
        for keeper in self._keepers:
            try:
                keeper.stop()
            except errors.StorageError as error:
                failure = error
        if failure is not None:
            raise failure

    def close(self) -> None:
        self._closed = True
        self.copies.close()
        for keeper in self._keepers:
            keeper.discard()
        if self._stored is not None:
            self._stored.remove()

    def now(self) -> float:
        return time.monotonic()

    def soon(self, action: Callable[[], None]) -> None:
        self._loop.call_soon(self._unless_stopping, action)

    def stats(self) -> dict[str, Any]:
        return self._process.stats()

    def open_pipe(self, server: int, fields: dict[str, Any], end: PipeEnd) -> Pipe:
        address, pipe = self.map.servers[server].address, SocketPipe(self._process.pipes)

        pipe.end = end
        pipe.on_problem = lambda why: self._note_problem(f"cannot send a copy to {address}: {why}")
        opening = self._envelope(server, fields) | {"map": self.map.to_fields()}
        pipe.send(Message("pipe", OWN, opening))
        pipe.dial(self._process.endpoint, address)
        return pipe

    def send_snapshot(
        self, messages: Callable[[], Iterator[Message]], pipe: Pipe, done: Callable[[], None]
    ) -> None:
        assert isinstance(pipe, SocketPipe)
        try:
            Relay(messages, pipe, done, self._subject)
        except OSError as error:
            self._note_problem(f"cannot start a snapshot: {error}")
            log.error("%s: no snapshot could be started: %s", self._subject, error)
            pipe.close()

    def keep(self, shard: int, token: str, part: Shard) -> CopyKeeper | None:
        if self._stored is None:
            return None
        for idle in self._idle:
            if token in idle.copy.tokens:  # It has been revived from there.
                self._idle.remove(idle)
                copy = idle.copy
                break
        else:
            copy = self._stored.new_copy(shard, token)
        seconds = self._process.endpoint.policy.snapshot_seconds
        self._keepers.append(keeper := CopyKeeper(part, copy, seconds))
        return keeper

    def _unless_stopping(self, action: Callable[[], None]) -> None:
        if not self._process.is_stopping:
            action()

    def _line(self, server: int) -> Line:
        return self._process.line_to(self.map.servers[server].address)

    def _envelope(self, server: int, body: dict[str, Any]) -> dict[str, Any]:
        return {"uid": self.map.uid, "from": self.index, "to": server, "body": body}

    def _send(self, server: int, body: dict[str, Any]) -> None:
        if self._unstored is None and not self._closed and not self._process.is_stopping:
            self._line(server).send(self.map, self._envelope(server, body))

    def _store(self, state: dict[str, Any]) -> None:
        """While its votes cannot be stored, the council is silent, and so counts as lost."""
        assert self._stored is not None
        try:
            self._stored.store_council(state)
        except errors.StorageError as error:
            if self._unstored is None:
                log.error("%s: %s", self._subject, error)
            self._unstored = state
            self._note_problem(str(error))
        else:
            self._unstored = None

    def _unreached(self) -> str | None:
        for index, server in enumerate(self.map.servers):
            if index != self.index and (why := self._line(index).problem) is not None:
                return f"cannot reach {server.address}: {why}"
        return None

    def _hindrance(self) -> str | None:
        problems = self.copies.problem, self._problem_seconds > 0 and self._problem
        return "; ".join(each for each in problems if each) or None

    def _note_problem(self, problem: str) -> None:
        self._problem, self._problem_seconds = problem, _PROBLEM_SECONDS

    def _review_stored(self, seconds: float) -> None:
        """Offers the stored copies that the map names, and removes those that nobody needs."""
        for keeper in [keeper for keeper in self._keepers if not keeper.is_active]:
            self._keepers.remove(keeper)
            self._idle.append(_Idle(keeper.copy, set(keeper.copy.tokens)))
        for idle in list(self._idle):
            shard = idle.copy.shard
            named = self.map.primaries[shard], self.map.backups[shard]
            tokens = [each.token for each in named if each and each.token in idle.copy.tokens]
            is_unneeded = not tokens and self._has_live_primary(shard)
            idle.unneeded_seconds = idle.unneeded_seconds + seconds if is_unneeded else 0.0
            if idle.unneeded_seconds > _UNNEEDED_SECONDS:
                self._idle.remove(idle)
                idle.copy.remove()
            elif tokens and tokens[0] not in idle.tried:
                idle.tried.add(tokens[0])
                self._revive(idle, tokens[0])

    def _has_live_primary(self, shard: int) -> bool:
        council, server = self.council, self.map.primaries[shard].server
        return council.has_majority and council.is_alive(server) and not council.is_lost(shard)

    def _revive(self, idle: _Idle, token: str) -> None:
        def read(memory: Memory) -> Job | None:
            # The epoch that has decided a revival is later than that of any before.
            return idle.copy.read(memory, self.map.epoch)

        try:
            if idle.copy.is_whole:
                idle.tried.add(successor := self.copies.revive(idle.copy.shard, token, read))
                idle.copy.add_token(successor)
        except errors.StorageError as error:
            log.error("%s: %s", self._subject, error)
