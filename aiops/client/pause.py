"""Pauses the job while its state is read or replaced, which is done on a thread of its own."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from aiops.client.channel import Call, Channel
from aiops.client.cluster import Cluster
from aiops.client.window import Window
from aiops.errors import Error, Timeout

T = TypeVar("T")


class Pause:
    """Keeps the shards from beginning a round. Trainers that wait meanwhile do not time out."""

    def __init__(self, cluster: Cluster, doing: str) -> None:
        self.cluster = cluster
        self.doing = doing
        self.clock = 0
        self.loading = False  # Whether it has met a load() that has not ended.
        self.lapsed = False
        self._round = 0
        self._renewed_at = 0.0
        self._cancelled = threading.Event()
        self.window = Window(cluster, doing, self.renew)

    async def run(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Pauses the job, runs `work` on a thread, and lets the job go on however that ends."""

        async def paused_work() -> T:
            # One that was cancelled may still be at work. Each of its waits has a deadline.
            with self.cluster.pausing:
                try:
                    await self._begin()
                    return await work()
                finally:
                    await self._clean_up()

        try:
            return await self.cluster.monitor.run(paused_work, self.cluster.settings.timeout)
        finally:
            self._cancelled.set()

    async def renew(self) -> None:
        """Extends the pause, which lapses unless this is called often. Raises if `run()` was
        cancelled."""
        cluster = self.cluster
        if self._cancelled.is_set():
            raise Error(f"{self.doing} was cancelled")
        cluster.check()
        if time.monotonic() - self._renewed_at > cluster.settings.timeout / 4:
            await self._request_pause(cluster.channels, {"round": self._round}, require=True)

    async def confirm(self, afresh: bool = False) -> None:
        """Extends the pause now. Raises if the job has changed, unless it is taken `afresh`."""
        fields = {"round": self._round, "afresh": afresh}
        await self._request_pause(self.cluster.channels, fields, require=True)

    async def end(self) -> None:
        """Ends the pause. Raises if it has lapsed at any time."""
        cluster = self.cluster
        answers = await cluster.ask_each(cluster.channels, "lift", {}, self.doing)
        if not all(answer.get("held", bool) for answer in answers.values()):
            raise self._lapsed()

    async def _begin(self) -> None:
        arbiter, *others = self.cluster.channels
        call = await self._request_pause([arbiter], {"round": None})
        self._round = call.answers[arbiter].get("round", int)
        verdict = call.interim[0][1].fields if call.interim else None
        answers = [*call.answers.values()]
        answers += (
            await self._request_pause(others, {"round": self._round, "verdict": verdict})
        ).answers.values()
        if not all(answer.get("clean", bool) for answer in answers):
            # An eager round has begun. No shard can get past it before the arbiter lets it end.
            self._round += 1
            call = await self._request_pause([*others, arbiter], {"round": self._round})
        self.loading = any(answer.get("loading", bool) for answer in answers)
        self.clock = call.answers[arbiter].get("clock", int)

    async def _request_pause(
        self, channels: list[Channel], fields: dict[str, Any], require: bool = False
    ) -> Call:
        call, self._renewed_at = Call(), time.monotonic()
        for channel in channels:
            channel.request(call, "hold", fields)
        await self.cluster.wait(call, self.doing, peers=True)
        if require and not all(answer.get("clean", bool) for answer in call.answers.values()):
            raise self._lapsed()
        return call

    async def _clean_up(self) -> None:
        self.window.abandon()
        with contextlib.suppress(Error):
            await self.cluster.ask_each(self.cluster.channels, "lift", {}, self.doing)

    def _lapsed(self) -> Timeout:
        self.lapsed = True
        return Timeout(
            f"the job changed during {self.doing}, which stalled for over "
            f"{self.cluster.settings.timeout:g} s or met a load() or assign_state(); check the "
            "disk, and try again"
        )
