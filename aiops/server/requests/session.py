"""One client's session: who it is, and what it may ask. Bad requests end this session alone."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

from aiops.errors import Error, InvalidArgument, LimitExceeded
from aiops.server.job.arbiter import Arbiter
from aiops.server.job.job import Job
from aiops.server.job.link import Link, Reply
from aiops.server.job.members import Member
from aiops.server.job.shard import Shard
from aiops.server.requests import REQUESTS
from aiops.server.store.parameter import Parameter
from wire import Array, DType, Message, WireError
from wire.frames import Descriptor


class Session:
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
        self.now = 0.0
        self.unanswered: dict[int, Message] = {}
        self._lent: Array | None = None

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array] | None:
        """The decoder refuses the message unless these match what it announced."""
        if self.done:
            return None
        request = REQUESTS.get(message.op)
        if request is None or request.landing is None:
            raise WireError(f"{message.op[:64]!r} cannot carry tensors")
        return request.landing(self, message, wanted)

    def handle(self, message: Message, now: float) -> None:
        self.now, self._lent = now, None
        if self.done:
            return
        if not self.greeted and message.op != "hello":
            raise WireError("the first message must be 'hello'")
        request = REQUESTS.get(message.op)
        try:
            if request is None:
                raise InvalidArgument(f"this server does not know the request {message.op[:64]!r}")
            request.handler(self, message)
            if request.changes and self.job is not None:
                self.job.changes += 1
        except MemoryError:
            self._refuse(message, LimitExceeded("the server is out of memory; add servers"))
        except Error as error:
            self._refuse(message, error)

    def end(self, now: float, why: str, level: int = logging.WARNING) -> None:
        if self._lent is not None:
            self.shard.memory.give(self._lent)
        self._lent = None
        if self.job is not None:
            self.job.links.discard(self.link)
            self.job.lift(self.link, now)
            if self.member is not None:
                self.job.remove(self.member, now, why, level)

    def lend(self, dtype: DType, count: int) -> Array:
        """A buffer for the message being received. Its handler gives it back to `Memory`."""
        self._lent = self.shard.memory.take(dtype, count)
        return self._lent

    def caller(self, message: Message) -> Reply:
        self.unanswered[message.request] = message
        return Reply(self.link, message.request, self.now + self.timeout, self.unanswered)

    def find_job(self) -> Job | None:
        """A readonly client may come before its job does."""
        if self.servers is None:
            raise WireError("'join' or 'observe' must come first")
        if self.job is None:
            self.job = self.shard.find(self.job_name, self.servers)
            if self.job is not None:
                self.job.links.add(self.link)
        return self.job

    def trainer(self) -> tuple[Job, Member]:
        job, member = self.job, self.member
        if job is None or member is None or not member.present or job.is_joining(member):
            raise WireError("only a trainer that has joined may ask this")
        return job, member

    def arbiter(self) -> Arbiter:
        if self.job is None or self.job.arbiter is None:
            raise WireError("only the server with the lowest id answers this")
        return self.job.arbiter

    def parameter(self, message: Message) -> Parameter:
        job, param = self.find_job(), message.get("param", int)
        if job is None or param not in job.parameters:
            raise WireError(f"parameter {param} is not on this server")
        return job.parameters[param]

    def _refuse(self, message: Message, error: Error) -> None:
        request = REQUESTS.get(message.op)
        if not self.greeted or (request is not None and not request.answered):
            raise WireError(str(error))
        self.caller(message).fail(error)
