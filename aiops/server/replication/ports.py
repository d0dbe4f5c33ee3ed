"""What the copies of a replicated job need of the process around them, which does all the I/O."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from random import Random
from typing import Any, Protocol

from aiops.server.job.job import Job
from aiops.server.job.shard import Shard
from aiops.server.store.memory import Memory
from aiops.server.store.store import Reader
from wire import Message


class Pipe(Protocol):
    """One ordered connection between two servers. It is never resumed."""

    @property
    def queued_bytes(self) -> int: ...

    def send(self, message: Message) -> None:
        """Queues a message, without copying its tensors."""

    def flush(self) -> None: ...

    def close(self) -> None: ...


class PipeEnd(Protocol):
    """Takes what comes out of a `Pipe`. An exception closes that."""

    def receive(self, message: Message) -> None: ...

    def after_read(self) -> None: ...

    def closed(self) -> None: ...


class Outlet(Reader, Protocol):
    """One connection of a client to a primary. It sends in order."""

    @property
    def queued_bytes(self) -> int: ...

    def send(self, messages: list[Message], received: int) -> None:
        """Sends replies, and lets receipts cover so many of the client's messages."""

    def hold_reading(self, held: bool) -> None: ...

    def age(self, seconds: float) -> None: ...

    def close(self) -> None:
        """Closes once all is sent."""

    def hang_up(self) -> None:
        """Closes at once, and delivers nothing more."""


class Keeper(Protocol):
    """Takes one copy's snapshots for the state folder."""

    def note(self, job: Job) -> None: ...

    def tick(self, now: float) -> None: ...

    def discard(self) -> None: ...


class Host(Protocol):
    """The process that holds some copies of one job's shards."""

    @property
    def memory(self) -> Memory: ...

    @property
    def random(self) -> Random: ...

    def now(self) -> float: ...

    def soon(self, action: Callable[[], None]) -> None: ...

    def stats(self) -> dict[str, Any]: ...

    def open_pipe(self, server: int, fields: dict[str, Any], end: PipeEnd) -> Pipe: ...

    def send_snapshot(
        self, messages: Callable[[], Iterator[Message]], pipe: Pipe, done: Callable[[], None]
    ) -> None:
        """Sends what `messages()` would yield right now, as the pipe has room."""

    def keep(self, shard: int, token: str, part: Shard) -> Keeper | None: ...
