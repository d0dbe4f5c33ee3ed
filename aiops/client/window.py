"""Streams many large requests, with a bound on the bytes in flight."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self

from aiops.client.channel import Call, Channel, Sink
from aiops.client.cluster import Cluster
from wire import Array

_WINDOW_BYTES = 64 << 20
_REQUEST_BYTES_MIN = 256 << 10  # What a smaller one counts as.


class Window:
    """Requests that are under way. As a context, it awaits them all, or on an error drops them."""

    def __init__(
        self, cluster: Cluster, doing: str, before_each: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        self.cluster, self.doing = cluster, doing
        self._before_each = before_each
        self._calls: deque[tuple[Call, int]] = deque()
        self._bytes_in_flight = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                await self.wait_for_requests()
        finally:
            self.abandon()

    async def request(
        self,
        channel: Channel,
        op: str,
        fields: dict[str, Any],
        nbytes: int,
        tensors: Sequence[Array] = (),
        sink: Sink | None = None,
    ) -> None:
        """Sends a request that moves up to `nbytes` either way, once few enough bytes are in
        flight."""
        nbytes = max(nbytes, _REQUEST_BYTES_MIN)
        await self.wait_for_requests(max(0, _WINDOW_BYTES - nbytes))
        if self._before_each is not None:
            await self._before_each()
        self._calls.append((call := Call(), nbytes))
        self._bytes_in_flight += nbytes
        channel.request(call, op, fields, tensors, sink=sink, urgent=False)

    async def wait_for_requests(self, bytes_in_flight: int = 0) -> None:
        """Waits for the oldest requests, until at most `bytes_in_flight` remain."""
        while self._bytes_in_flight > bytes_in_flight:
            call, nbytes = self._calls.popleft()
            self._bytes_in_flight -= nbytes
            await self.cluster.wait(call, self.doing)

    def abandon(self) -> None:
        while self._calls:
            self.cluster.abandon(self._calls.pop()[0])
        self._bytes_in_flight = 0
