"""One client's session: who it is, and what it may ask."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

from aiops.errors import JobNotFound, ServerUnavailable, UnknownName
from aiops.protocol.routes import StoredName
from aiops.server.job.arbiter import Arbiter
from aiops.server.job.job import Job
from aiops.server.job.link import Link, Reply
from aiops.server.job.members import Member
from aiops.server.job.shard import Shard
from aiops.server.store.feed import Feed
from aiops.server.store.memory import Buffer
from aiops.server.store.parameter import Parameter
from aiops.server.store.plan import Bucket
from aiops.server.store.tables import Table
from wire import Array, Message, WireError


class SessionState(NamedTuple):
    """What a `Session` keeps across a stop, apart from its job and its member."""

    greeted: bool
    done: bool
    job_name: str
    timeout: float
    servers: list[str] | None
    admin: bool = False
    move: dict[str, Any] | None = None
    following: dict[str, Any] | None = None


class Session:
    """What the handlers know of one client, and the checks of what it may ask."""

    def __init__(self, shard: Shard, link: Link, stats: Callable[[], dict[str, Any]]) -> None:
        self.shard = shard
        self.link = link
        self.shard_stats = stats
        self.greeted = False
        self.done = False  # It has left or deleted its job. What that overtook is ignored.
        self.job_name = ""
        self.timeout = 0.0
        self.servers: list[str] | None = None
        self.job: Job | None = None
        self.member: Member | None = None
        self.admin = False  # It may write without being a trainer.
        self.move: dict[str, Any] | None = None  # The resize that it makes; see `moving`.
        self.following: dict[str, Any] | None = None  # Its last report on another's.
        self.feeds: dict[int, Feed] = {}  # By the number that its mirror has given.
        self.scans: Counter[Table] = Counter()  # Those under way.
        self.now = 0.0
        self.unanswered: dict[int, Message] = {}
        self.receiving: Buffer | None = None  # That of the message on its way in.
        self.bucket: Bucket | None = None  # What that message names, if it is a push.

    def end(self, now: float, why: str, level: int = logging.WARNING) -> None:
        """Takes the client out of its job. `why` completes a line of the log."""
        if self.receiving is not None:
            self.shard.memory.give(self.receiving)
        self.receiving = self.bucket = None
        for number in list(self.feeds):
            self.close_feed(number)
        for table in list(self.scans.elements()):
            self.end_scan(table)
        if self.job is not None:
            for table in self.job.store.tables.values() if self.admin else ():
                table.unclaim(self.link)
            self.job.links.discard(self.link)
            self.job.lift(self.link, now)
            if self.member is not None:
                self.job.remove(self.member, now, why, level)

    def close_feed(self, number: int) -> None:
        if (feed := self.feeds.pop(number, None)) is not None and self.job is not None:
            self.job.boundaries.waiting.pop(feed, None)
            feed.close()

    def begin_scan(self, table: Table) -> None:
        self.scans[table] += 1
        table.scans += 1

    def end_scan(self, table: Table) -> None:
        """Rows that were deleted during the last scan give their room back now."""
        if table in self.scans and self.job is not None:
            self.scans -= Counter([table])
            table.scans -= 1
            if not table.scans and table.storage.is_worth_packing:
                self.job.tidy(table)

    def receive_in(self, buffer: Buffer) -> Sequence[Array]:
        """Returns the destinations for a message whose block is to land in this buffer."""
        self.receiving = buffer
        return (buffer.values,)

    def take_received(self, message: Message) -> Buffer:
        """Hands a handler the buffer of its message, for `Memory.give()` after its use."""
        buffer, self.receiving = self.receiving, None
        if buffer is None or len(message.tensors) != 1:
            raise WireError(f"{message.op!r} takes one tensor, got {len(message.tensors)}")
        return buffer

    def reply(self, message: Message) -> Reply:
        self.unanswered[message.request] = message
        return Reply(self.link, message.request, self.now + self.timeout, self.unanswered)

    def find_job(self) -> Job | None:
        """Returns the session's job, or None for a readonly client that has come before it."""
        if self.servers is None:
            raise WireError("'join' or 'observe' must come first")
        if self.job is None:
            if (job := self.shard.find(self.job_name, self.servers)) is not None:
                if self.admin:
                    require_no_move(job)
                job.links.add(self.link)
            self.job = job
        return self.job

    def trainer(self) -> tuple[Job, Member]:
        job, member = self.job, self.member
        if job is None or member is None or not member.present or member in job.joining:
            raise WireError("only a trainer that has joined may ask this")
        return job, member

    def writer(self) -> Job:
        """Returns the job of a trainer or of an administrator."""
        if not self.admin:
            return self.trainer()[0]
        if (job := self.find_job()) is None:
            raise JobNotFound(f"the servers have no job {self.job_name!r}")
        return job

    def filler(self) -> Job:
        """Returns the job that this session brings here in a resize."""
        if self.job is None or self.move is None or not self.job.residence.arriving:
            raise WireError("'begin_arrival' must come first")
        return self.job

    def loader(self) -> Job:
        """Returns the job of a trainer, or of a session that fills it."""
        return self.trainer()[0] if self.move is None else self.filler()

    def arbiter(self) -> Arbiter:
        if self.job is None or self.job.arbiter is None:
            raise WireError("only the server with the lowest id answers this")
        return self.job.arbiter

    def parameter(self, message: Message) -> Parameter:
        job, param = self.find_job(), message.get("param", int)
        if job is None or param not in job.store.parameters:
            self.require_not_dropped(param)
            raise WireError(f"parameter {param} is not on this server")
        return job.store.parameters[param]

    def require_not_dropped(self, id: int) -> None:
        if self.job is not None and id in self.job.store.dropped:
            raise UnknownName(f"job {self.job_name!r} has dropped that parameter or table")

    def export(self) -> SessionState:
        standing = self.greeted, self.done, self.job_name, self.timeout, self.servers, self.admin
        return SessionState(*standing, self.move, self.following)

    def restore(self, state: SessionState) -> None:
        self.greeted, self.done, self.job_name = (
            state.greeted,
            state.done,
            StoredName(state.job_name),
        )
        self.timeout, self.servers, self.admin = state.timeout, state.servers, state.admin
        self.move, self.following = state.move, state.following


class _SessionLink(Protocol):
    session: Session


def sessions_in(job: Job) -> list[Session]:
    """Returns them in no order. Every link that a handler has given a job has a session."""
    return [cast("_SessionLink", link).session for link in job.links]


def mover_of(job: Job) -> Session | None:
    """Returns the session that is resizing a job, on its old arbiter."""
    sessions = (cast("_SessionLink", link).session for link in job.pauses.by_link)
    return next((session for session in sessions if session.move is not None), None)


def require_no_move(job: Job) -> None:
    """Has a new trainer or admin ask again, since it could change what is being copied."""
    if mover_of(job) is not None:
        raise ServerUnavailable(f"job {job.name!r} is being resized; try again")
