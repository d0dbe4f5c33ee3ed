"""A pipe between a primary and a backup, which outlasts an exchange of their roles."""

from __future__ import annotations

from aiops.server.replication.ports import Pipe, PipeEnd
from wire import Message


class Bond:
    """Passes what comes out of a pipe to whoever is its `listener` now."""

    def __init__(self, listener: PipeEnd) -> None:
        self.listener = listener
        self.pipe: Pipe
        self.is_open = True

    def send(self, message: Message) -> None:
        if self.is_open:
            self.pipe.send(message)

    def flush(self) -> None:
        if self.is_open:
            self.pipe.flush()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.pipe.close()

    def receive(self, message: Message) -> None:
        if self.is_open:
            self.listener.receive(message)

    def after_read(self) -> None:
        if self.is_open:
            self.listener.after_read()

    def closed(self) -> None:
        if self.is_open:
            self.is_open = False
            self.listener.closed()
