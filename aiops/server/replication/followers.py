"""A primary's backups: sends them its log, and knows how much of that they all have."""

from __future__ import annotations

import functools
import logging
import math
from collections import deque
from collections.abc import Callable
from typing import Any

from aiops.protocol.routes import own_name
from aiops.protocol.shard_map import Copy
from aiops.server.replication import transfer
from aiops.server.replication.bond import Bond
from aiops.server.replication.council import Council
from aiops.server.replication.logged_link import MESSAGE_BYTES
from aiops.server.replication.machine import Machine
from aiops.server.replication.ports import Host, Pipe, PipeEnd
from aiops.server.replication.retries import Retry
from wire import Message
from wire.outbox import payload_bytes

log = logging.getLogger("aiops.server")

ACK, REFUSED, WHOLE = "ack", "refused", "whole"
STALL_SECONDS = 3.0  # A little longer than the council waits for a silent server.
_CAUGHT_UP_BYTES = 4 << 20
_BACKLOG_BYTES_MAX = 64 << 20  # Or the shard's own size, for a backup that is being made.


class Follower:
    """One backup. Replies wait for it once it has caught up, and until no map can name it."""

    def __init__(self, copy: Copy, position: int, on_change: Callable[[], None]) -> None:
        self.copy, self.acked = copy, position
        self.bond: Bond
        self.is_awaited = self.is_offered = self.is_dropped = False
        self.awaited_from = position
        self.is_whole = False  # It has said so.
        self.held: list[Message] | None = None  # The log, while its snapshot is on the way.
        self.behind_bytes = 0
        self.allowed_bytes = math.inf  # Of `behind_bytes`, while it catches up.
        self.silent_seconds = 0.0
        self.room: tuple[int, int] | None = None  # Its server's limit, and what it may grow to.
        self.refusal: str | None = None
        self.early: list[Message] = []  # Its own log, if it has learned of a swap first.
        self._sizes: deque[tuple[int, int]] = deque()
        self._on_change = on_change

    def send(self, message: Message, position: int) -> None:
        """`position` is that of the entry which the message is, or belongs to."""
        if not self.bond.is_open:
            return
        self._sizes.append((position, nbytes := MESSAGE_BYTES + payload_bytes(message)))
        self.behind_bytes += nbytes
        if self.held is None:
            self.bond.send(message)
        else:
            self.held.append(message)

    def is_too_far_behind(self, most_bytes: float) -> bool:
        if not self.is_awaited:
            most_bytes = min(most_bytes, self.allowed_bytes)
        return self.behind_bytes > most_bytes and self.bond.is_open

    def end_snapshot(self) -> None:
        held, self.held = self.held or [], None
        for message in (Message(WHOLE, 0, {}), *held):
            self.bond.send(message)
        self.bond.flush()

    def receive(self, message: Message) -> None:
        self.silent_seconds = 0.0
        if message.op == REFUSED:
            self.refusal = message.get("why", str)
            self.bond.close()
            self._on_change()
        elif message.op == ACK:
            self.acked, self.is_whole = message.get("position", int), message.get("whole", bool)
            self.room = message.get("limit", int), message.get("ceiling", int)
            before = self.behind_bytes
            while self._sizes and self._sizes[0][0] <= self.acked:
                self.behind_bytes -= self._sizes.popleft()[1]
            # The log may grow half as fast as it is run, or a slower backup would never catch up.
            allowed = min(self.allowed_bytes, before) - (before - self.behind_bytes) / 2
            self.allowed_bytes = max(allowed, _CAUGHT_UP_BYTES / 2) if self.is_whole else math.inf
        else:
            self.early.append(message)

    def after_read(self) -> None:
        self._on_change()

    def closed(self) -> None:
        self._on_change()


class Followers:
    """Usually one backup, and a second while that is being made on a better server."""

    def __init__(
        self,
        host: Host,
        council: Council,
        number: int,
        machine: Machine,
        on_change: Callable[[], None],
    ) -> None:
        self.all: list[Follower] = []
        self.problem: str | None = None  # Why the last backup could not be made.
        self._host, self._council, self._number, self._machine = host, council, number, machine
        self._on_change = on_change
        self._retries: dict[int, Retry] = {}  # By server.

    @property
    def safe_position(self) -> int:
        """How many entries would outlast this server, or else need not."""
        position = self._machine.position
        for follower in self.all:
            if follower.is_awaited:
                position = min(position, max(follower.acked, follower.awaited_from))
        return position

    @property
    def is_stalled(self) -> bool:
        return any(each.is_awaited and each.silent_seconds > STALL_SECONDS for each in self.all)

    @property
    def is_backlogged(self) -> bool:
        most = max(_BACKLOG_BYTES_MAX, self._machine.memory.own_bytes)
        return any(each.is_too_far_behind(most) for each in self.all)

    @property
    def only_backup(self) -> Follower | None:
        """The one that the map names, if all is well with it and there is no other."""
        named = self._council.map.backups[self._number]
        if [each.copy for each in self.all if each.bond.is_open] != [named] or self.all[1:]:
            return None
        return self.all[0]

    def forward(self, message: Message) -> None:
        for follower in self.all:
            follower.send(message, self._machine.position)

    def flush(self) -> None:
        for follower in self.all:
            follower.bond.flush()

    def wanted_server(self) -> int | None:
        """Returns where to make a backup now, if anywhere."""
        named = self._council.map.backups[self._number]
        if any(each.copy != named or not each.bond.is_open for each in self.all):
            return None
        avoided = [server for server, retry in self._retries.items() if not retry.is_due]
        return self._council.choose_backup(self._number, avoided)

    def add(self, server: int) -> None:
        """Sends a snapshot of the settled shard. The log from here on follows it."""
        host, machine = self._host, self._machine
        copy = Copy(server, host.random.randbytes(12).hex())
        follower = Follower(copy, machine.position, self._on_change)
        follower.bond, follower.held = Bond(follower), []
        fields = {
            **self._opening(),
            "token": copy.token,
            "incarnation": machine.shard.incarnation,
            "position": machine.position,
        }
        self.all.append(follower)
        follower.bond.pipe = pipe = host.open_pipe(server, fields, follower.bond)
        host.send_snapshot(lambda: transfer.snapshot(machine.job), pipe, follower.end_snapshot)

    def take_over(self, copy: Copy, bond: Bond | None) -> None:
        """Goes on with the former primary as backup, which has run the same entries."""
        follower = Follower(copy, self._machine.position, self._on_change)
        follower.is_awaited = follower.is_offered = follower.is_whole = True
        follower.bond = bond or Bond(follower)
        follower.bond.listener, follower.bond.is_open = follower, bond is not None and bond.is_open
        self.all.append(follower)

    def age(self, seconds: float) -> None:
        for server, retry in self._retries.items():
            retry.age(seconds, functools.partial(self._could_use, server))
        for follower in self.all:
            follower.silent_seconds += seconds
            if follower.silent_seconds > STALL_SECONDS:
                follower.bond.close()

    def review(self) -> None:
        """Tells the council of backups that have caught up or failed, and forgets those that it
        can no longer name."""
        council, number = self._council, self._number
        for follower in [*self.all]:
            copy = follower.copy
            if follower.is_offered:
                if not (follower.bond.is_open or follower.is_dropped):
                    follower.is_dropped = True
                    council.drop_backup(number, copy)
                if not council.may_name(number, copy):
                    self._remove(follower)
            elif not follower.bond.is_open:
                self._note_failure(follower)
                self._remove(follower)
            elif follower.is_whole:
                if not follower.is_awaited and follower.behind_bytes < _CAUGHT_UP_BYTES:
                    follower.is_awaited, follower.awaited_from = True, self._machine.position
                if follower.is_awaited and follower.acked >= follower.awaited_from:
                    follower.is_offered, self.problem = True, None
                    self._retries.pop(copy.server, None)
                    council.offer_backup(number, copy)

    def close(self) -> None:
        while self.all:
            self.all.pop().bond.close()
        while self._retries:
            self._retries.popitem()[1].close()

    def _opening(self) -> dict[str, Any]:
        map = self._council.map
        return {
            "shard": self._number,
            "epoch": map.epoch,
            "primary": map.primaries[self._number].token,
            "bytes": self._machine.memory.own_bytes,
        }

    def _open_probe(self, server: int, end: PipeEnd) -> Pipe:
        return self._host.open_pipe(server, {**self._opening(), "probe": True}, end)

    def _could_use(self, server: int) -> bool:
        others = self._retries.keys() - {server}
        return self._council.choose_backup(self._number, others) == server

    def _note_failure(self, follower: Follower) -> None:
        server = follower.copy.server
        address = self._council.map.servers[server].address
        problem = f"shard {self._number} has no backup at {address}: "
        problem += follower.refusal or "the connection to it failed"
        if follower.refusal is not None and problem != self.problem:
            log.warning("job %r: %s", own_name(self._council.map.job), problem)
        self.problem, retry = problem, Retry(functools.partial(self._open_probe, server))
        self._retries.setdefault(server, retry).note_failure()

    def _remove(self, follower: Follower) -> None:
        if follower in self.all:
            self.all.remove(follower)
        follower.bond.close()
