"""The background of Async and Geo: one thread sends what is queued, another fetches changes."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from aiops.client.channel import Call, Channel
from aiops.client.cluster import Cluster
from aiops.client.faults import Faults
from aiops.client.modes.inbox import Inbox
from aiops.client.modes.merging import Merger, merger_for
from aiops.client.parameters import Parameters
from aiops.client.uplink import Uplink
from aiops.client.waiting import Condition, run_blocking
from aiops.errors import ClientClosed, Error
from aiops.protocol.modes import Async
from aiops.protocol.placement import Placement
from wire import Message

_JOIN_SECONDS = 5.0

_Work: TypeAlias = Callable[[], Coroutine[Any, Any, object]]


@dataclass
class _Batch:
    """Entries of the queue that leave as one push for each parameter."""

    opened_at: float
    merged: dict[Placement, Merger] = field(default_factory=dict)
    entries: int = 0
    clock: int = 0


class Exchange:
    """An *entry* is a step of Async, an exchange of Geo, or a flush. They are counted from 1.

    A *clock* is a number of steps. `seen` is the clock up to which the values fetched so far
    include every trainer's steps.
    """

    def __init__(
        self, cluster: Cluster, parameters: Parameters, uplink: Uplink, pace: Async, clock: int
    ) -> None:
        self.inbox = Inbox()
        self.entered = self.sent = self.fetched = 0
        self.depth = self.depth_max = 0
        self.seen = 0 if pace.staleness is not None else clock
        self.trainers = cluster.settings.world_size or 1
        self.lowest_rank = 0
        self.leader: int | None = None  # Until the arbiter has answered.
        self._cluster, self._parameters, self._uplink = cluster, parameters, uplink
        self._pace = pace
        self._lock = threading.Lock()
        self._batches: deque[_Batch] = deque()
        self._spare: dict[Placement, list[Merger]] = {}
        self._clock = self.sent_clock = clock
        self._slowest = self.seen
        self._wanted_entry = self._wanted_clock = 0  # What the training thread waits for.
        self._faults = Faults()
        self._failure: Error | None = None
        self._threads = [
            threading.Thread(target=self._run, args=work, name=f"aiops {name}", daemon=True)
            for name, *work in (
                ("pusher", self._until_a_batch_is_due, self._send_next),
                ("fetcher", lambda: self._until(self._fetch_is_due), self._fetch_next),
            )
        ]
        for thread in self._threads:
            thread.start()

    @contextlib.contextmanager
    def entry(self, clock: int) -> Iterator[Callable[[Placement], Merger]]:
        """Gives the sum that a parameter's share of the next entry is to be added to."""
        with self._lock:
            if not self._batches or self._batches[-1].entries >= self._pace.max_merge:
                self._batches.append(_Batch(time.monotonic()))
            batch = self._batches[-1]

            def sum_for(placement: Placement) -> Merger:
                if placement not in batch.merged:
                    spare = self._spare.get(placement)
                    batch.merged[placement] = spare.pop() if spare else merger_for(placement)
                return batch.merged[placement]

            yield sum_for
            batch.entries += 1
            batch.clock = self._clock = clock
            self.entered += 1
            self.depth += 1
            self.depth_max = max(self.depth_max, self.depth)
        self._cluster.monitor.notify()

    async def wait_for_room(self) -> bool:
        return await self._wait(lambda: self.depth < self._pace.queue_size)

    async def wait_until_fetched(self) -> bool:
        """Waits until every entry is applied, and the resulting values are in the inbox."""
        self._wanted_entry = self.entered
        return await self._wait(lambda: self.fetched >= self._wanted_entry)

    async def wait_until_seen(self, clock: int) -> bool:
        self._wanted_clock = clock
        return await self._wait(lambda: self.seen >= clock)

    async def flush(self) -> None:
        await self.wait_for_room()
        with self.entry(self._clock):
            pass
        await self.wait_until_fetched()

    def rewind(self, clock: int) -> None:
        """Sets the clocks to `clock`. Call it only after a flush, when the threads are idle."""
        self._wanted_clock = 0
        self._clock = self.sent_clock = self._slowest = self.seen = clock
        self.inbox.take()

    def forget(self, placement: Placement) -> None:
        self.inbox.drop(placement)
        with self._lock:
            self._spare.pop(placement, None)

    def take_faults(self) -> Faults:
        if not self._faults:  # In a forked child, the lock may be taken for good.
            return Faults()
        with self._lock:
            faults, self._faults = self._faults, Faults()
        return faults

    def check(self) -> None:
        if self._cluster.closed:
            for thread in self._threads:  # The one that closed it has yet to say why.
                thread.join(_JOIN_SECONDS)
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure

    async def _wait(self, ready: Condition) -> bool:
        """Waits for the threads, and says whether it had to. Their own waits have the deadlines."""
        if ready():
            return False
        cluster = self._cluster
        cluster.monitor.notify()
        while not (cluster.closed or ready()):
            await cluster.gate.wait(
                None, lambda: cluster.closed or ready(), cluster.settings.timeout
            )
        if cluster.closed:
            self.check()
            cluster.check()
        return True

    async def _until(self, ready: Condition) -> bool:
        cluster = self._cluster
        while not (cluster.closed or ready()):
            await cluster.monitor.wait(lambda: cluster.closed or ready(), cluster.settings.timeout)
        return not cluster.closed

    def _run(self, until_due: _Work, work: _Work) -> None:
        cluster = self._cluster
        try:
            while run_blocking(until_due()):
                run_blocking(cluster.gate.enter_last(lambda: cluster.closed))
                try:
                    run_blocking(work())
                finally:
                    cluster.gate.leave()
                cluster.monitor.notify()
        except ClientClosed:
            pass
        except Exception as error:
            if not isinstance(error, Error):
                cause, error = error, Error(f"a background exchange failed: {error!r}")
                error.__cause__ = cause
            self._failure = self._failure or error
            self._cluster.abort(str(error))

    async def _until_a_batch_is_due(self) -> bool:
        if is_open := await self._until(lambda: self.depth):
            await self._wait_for_more(self._batches[0])
        return is_open

    async def _send_next(self) -> None:
        with self._lock:
            batch = self._batches.popleft()
            self.depth -= batch.entries
        self._cluster.monitor.notify()
        for merged in filter(None, batch.merged.values()):
            self._uplink.push(merged.gradients(), merged.steps)
        self._uplink.flush()
        self._uplink.send_tables()
        if self._cluster.settings.dry:
            self._slowest = batch.clock
        else:
            # The arbiter comes last: a step counts for staleness once every shard has it.
            await self._advance(self._cluster.channels[1:], batch.clock)
            self._record_progress(*await self._advance([self._cluster.arbiter], batch.clock))
        self._uplink.applied(1.0)
        with self._lock:
            for placement, merged in batch.merged.items():
                merged.clear()
                self._spare.setdefault(placement, []).append(merged)
        self.sent_clock = batch.clock
        self.sent += batch.entries

    async def _wait_for_more(self, batch: _Batch) -> None:
        pace, cluster = self._pace, self._cluster

        def is_due() -> bool:
            awaited = self._wanted_entry > self.sent or self._wanted_clock > self.sent_clock
            full = batch.entries >= min(pace.max_merge, pace.queue_size)
            return awaited or full or cluster.closed

        if (left := batch.opened_at + pace.merge_wait - time.monotonic()) > 0:
            await cluster.monitor.wait(is_due, left)

    async def _advance(self, channels: list[Channel], clock: int) -> list[Message]:
        call = Call()
        for channel in channels:
            channel.request(call, "advance", {"clock": clock}, urgent=False)  # Behind the pushes.
        await self._cluster.wait(call, f"sending step {clock}")
        with self._lock:
            for answer in call.answers.values():
                self._faults.read(answer)
        return list(call.answers.values())

    def _record_progress(self, answer: Message) -> None:
        with self._lock:
            self._slowest = max(self._slowest, answer.get("slowest", int))
        self.trainers = answer.get("trainers", int)
        self.lowest_rank, self.leader = answer.get("lowest_rank", int), answer.get("leader", int)

    def _fetch_is_due(self) -> bool:
        return (
            self.sent - self.fetched >= self._pace.pull_every
            or self.fetched < self._wanted_entry <= self.sent
            or self.seen < self._wanted_clock <= self.sent_clock
        )

    async def _fetch_next(self) -> None:
        cluster = self._cluster
        if self._slowest < (clock := self._wanted_clock) <= self.sent_clock:
            if cluster.settings.dry:
                self._slowest = clock
            else:
                doing = f"waiting for the slowest trainer to finish step {clock}"
                ask = cluster.ask(
                    cluster.arbiter, "await_slowest", {"clock": clock}, doing, peers=True
                )
                self._record_progress(await ask)
        sent, slowest = self.sent, self._slowest
        if not cluster.settings.dry:
            replicas = self._parameters.registered.copy().values()
            self.inbox.expected = {each.placement.id: each.placement for each in replicas}
            call, fields = Call(), {"params": list(self.inbox.expected)}
            for channel in cluster.channels:
                channel.request(call, "refresh", fields, sink=self.inbox)
            for placement in self.inbox.take_missed():
                for shard in placement.blocks_by_shard:
                    channel = cluster.channels[shard]
                    channel.request(call, "pull", {"param": placement.id}, sink=self.inbox)
            await cluster.wait(call, "fetching fresh values")
        self.fetched, self.seen = sent, slowest
