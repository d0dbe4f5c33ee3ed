"""The client's side of barriers, broadcasts and reductions."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence

from aiops import checks
from aiops.client import operations
from aiops.client.cluster import Cluster
from aiops.client.exchanges import Exchange, Exchanges
from aiops.client.operations import Operation
from aiops.client.standby import Attendance
from aiops.client.transfers import Transfers
from aiops.errors import RootLeft, Timeout
from aiops.protocol.collectives import COLLECTIVES_MAX

_BARRIER = ""  # No collective with data can have this name.


class Collectives:
    """Runs collectives: the trainers meet at the arbiter, and then exchange the data in chunks
    that are striped over the shards. A series has one meeting for any number of collectives."""

    def __init__(self, cluster: Cluster, transfers: Transfers) -> None:
        self.transfers, self.gate = transfers, cluster.gate
        self.count = 0  # Of those that have ended since the last step. A series counts as one.
        self._cluster = cluster
        self.exchanges = Exchanges(cluster)

    async def attendance(self, exchange: Exchange | None) -> Attendance:
        if exchange is None:
            return Attendance([self._cluster.settings.rank or 0], [])
        if exchange.meeting is None:
            await self.wait(exchange, [])
        assert exchange.meeting is not None
        return Attendance.of(exchange.meeting)

    async def barrier(self) -> None:
        await self._run(_BARRIER, "barrier()")

    async def elect(self, doing: str, root: int | None) -> int:
        """Waits for all trainers, and returns `root`, or for None the lowest rank present."""
        exchange = await self._run(doing, doing, root)
        return exchange.meeting.get("root", int) if exchange and exchange.meeting else 0

    async def all_reduce(self, name: str, array: object, op: str) -> None:
        checks.name("a collective's name", name)
        operation = operations.reduction(self.transfers, name, array, op)
        await self._run(name, operation.call, None, operation)

    async def broadcast(self, name: str, array: object, root: int | None) -> None:
        checks.name("a collective's name", name)
        operation = operations.broadcast(self.transfers, name, array, root)
        await self._run(name, operation.call, operation.root, operation)

    def open_series(self, name: str, call: str) -> Exchange | None:
        """Asks for a series' meeting. A dry run has none."""
        if self._cluster.settings.dry:
            return None
        exchange = self.exchanges.open(name, call, None, is_series=True)
        self._cluster.arbiter.connection.resume_receiver()  # The caller is not about to poll.
        return exchange

    def start(self, exchange: Exchange, operation: Operation | None, is_last: bool) -> None:
        with self._giving_up(exchange):
            if operation is not None:
                self.transfers.begin([operation.result])
                self.exchanges.start(exchange, operation)
            if is_last:
                self.exchanges.complete(exchange)

    async def wait(self, exchange: Exchange, wanted: Sequence[Operation]) -> None:
        """Waits for an exchange's meeting, and for the results of these operations."""

        def is_over() -> bool:
            unfinished = any(operation.chunks_left for operation in reversed(wanted))
            return exchange.meeting is not None and not unfinished

        with self._giving_up(exchange):
            async with self.transfers.filling([operation.result for operation in wanted]):
                await self._wait_for_turn(exchange)
                await self._cluster.wait(exchange, exchange.call, until=is_over, peers=True)
        for operation in wanted:
            if operation.root_left:
                operation.root_left = False  # It is raised once, and a series goes on.
                raise RootLeft(
                    f"{operation.call} failed: its root, rank {operation.root}, left before it "
                    "had sent everything"
                )

    async def _run(
        self, name: str, call: str, root: int | None = None, operation: Operation | None = None
    ) -> Exchange | None:
        if self._cluster.settings.dry:
            return None
        exchange = self.exchanges.open(name, call, root, is_series=False)
        self.start(exchange, operation, is_last=True)
        await self.wait(exchange, [] if operation is None else [operation])
        self.count += 1
        return exchange

    async def _wait_for_turn(self, exchange: Exchange) -> None:
        """Single collectives ahead have deadlines of their own. A series may never be ended."""
        cluster, timeout = self._cluster, self._cluster.settings.timeout

        def ready() -> bool:
            is_broken = any(channel.failure for channel in cluster.channels)
            return exchange.has_asked or exchange.settled() or is_broken

        while not (exchange.has_asked or exchange.settled()):
            start = time.monotonic()
            await cluster.monitor.wait(ready, timeout)
            cluster.check()
            is_idle = all(each.connection.last_progress < start for each in cluster.channels)
            if exchange.is_series and is_idle and not ready():
                raise Timeout(
                    f"{exchange.call} waited {timeout:g} s for one of the {COLLECTIVES_MAX} series "
                    "that were opened before it; end() one of those first"
                )

    @contextlib.contextmanager
    def _giving_up(self, exchange: Exchange) -> Iterator[None]:
        """On an error, closes the client if the others may be counting on it, so that they see
        it go."""
        try:
            yield
        except BaseException as error:
            if not self.exchanges.cancel(exchange, error):
                self._cluster.abort(f"{exchange.call} failed: {error!r}")
            raise
