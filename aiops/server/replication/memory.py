"""The memory of one copy of a replicated shard."""

from __future__ import annotations

from aiops.errors import LimitExceeded
from aiops.server.store.memory import Memory


class CopyMemory(Memory):
    """Charges its server for what it uses. What is free comes from the log, so that all copies
    refuse the same requests, as soon as one of their servers lacks the room."""

    def __init__(self, server: Memory) -> None:
        super().__init__(server.limit_bytes)
        self.own_bytes = 0
        self._server = server
        self.allow(server.limit_bytes, server.free_bytes)

    def allow(self, limit_bytes: int, free_bytes: int) -> None:
        self.limit_bytes, self._used_bytes = limit_bytes, limit_bytes - free_bytes
        super().charge(0)  # Loans may have to end.

    def require(self, nbytes: int, what: str, spare_bytes: int = 0) -> None:
        if self._used_bytes + nbytes + spare_bytes > self.limit_bytes:
            raise LimitExceeded(
                f"{what} needs {nbytes} bytes for a shard and as many for its backup, and one of "
                f"their servers has {max(0, self.free_bytes - spare_bytes)} left for each copy "
                "that it holds; add servers, delete rows or a job, raise --max-memory, or use "
                "replicas=1"
            )

    def charge(self, nbytes: int) -> None:
        self.own_bytes += nbytes
        self._server.charge(nbytes)
        super().charge(nbytes)

    def refund(self, nbytes: int) -> None:
        self.own_bytes -= nbytes
        self._server.refund(nbytes)
        super().refund(nbytes)

    def tidy(self) -> None:
        """Leaves the freeing of pages to the server's own chores."""
        self._server.chores.extend(self.chores)
        self.chores.clear()

    def close(self) -> None:
        self.tidy()
        self.refund(self.own_bytes)
