"""Brings a mirror from one step of a job to a later one, while training goes on.

Each shard notes what the mirror lacks. A large backlog comes in a *pass*, whose rows are of no one
step. The rest comes in a *cut*: all shards copy it before one round that the mirror names.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from aiops.client.channel import Call, Channel
from aiops.client.cluster import Cluster
from aiops.client.recovery import Recovery, has_moved
from aiops.client.state import ClientState
from aiops.errors import ClientClosed, ConnectionLost, Error, LimitExceeded, Timeout, UnknownName
from aiops.protocol import pieces
from aiops.protocol.placement import Placement
from aiops.protocol.tables import TablePlacement
from aiops.serving.changes import Changes
from aiops.serving.contents import Contents, Update
from aiops.serving.tables import TableUpdate
from wire import Array, Message, WireError
from wire.frames import Descriptor

_CUT_BYTES = 64 << 20  # A shard answers nobody while it copies, so more than this comes in a pass.
_SHRINKAGE = 0.75  # Another pass is worth it if the last has left less than this share.
_POLL_SECONDS = 0.05
_ROUND_SECONDS_MAX = 10.0  # How long a cut waits for a round that has begun.
_LEAD_SECONDS_MIN = 0.25  # And for rounds that have not, as training may have stopped.

_Answers = list[dict[str, Any]]  # By shard.


class _Arrivals:
    def __init__(self) -> None:
        self.messages: deque[Message] = deque()
        self.count = 0

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
        return pieces.landing(wanted)

    def landed(self, message: Message) -> None:
        self.messages.append(message)
        self.count += 1


class Follower:
    """One mirror's feeds on all shards, and the changes that it has fetched but not published."""

    def __init__(self, state: ClientState, recovery: Recovery, names: list[str] | None) -> None:
        self.contents = Contents(f"this mirror of job {state.settings.job!r}")
        self._state, self._recovery, self._wanted = state, recovery, names
        self._feed = state.feeds.open(self)
        self._followed: dict[int, Placement] = {}
        self._identities: dict[str, object] = {}
        self._updates: dict[str, Update] = {}
        # For each shard, numbers that change with the job's names. None has the feeds opened anew.
        self._names_seen: list[list[int]] | None = None
        self._unreported: Changes | None = None
        self._advancing, self._reporting = threading.Lock(), threading.Lock()
        self._is_closed = False

    async def refresh(self) -> Changes:
        """Works on a thread, which a cancellation leaves to finish."""
        await self._cluster.monitor.run(self._advance_once, self._cluster.settings.timeout)
        with self._reporting:
            changes, self._unreported = self._unreported, None
        return changes or self.contents.no_changes()  # Another caller has reported them.

    def close(self) -> None:
        self._is_closed = True
        self._state.feeds.close(self._feed, self._cluster)

    @property
    def _cluster(self) -> Cluster:
        return self._state.cluster

    async def _advance_once(self) -> None:
        with self._advancing:
            step, may_reconnect = None, True
            while step is None:
                cluster = self._cluster
                try:
                    async with self._state.gate:
                        step = await self._fetch(cluster)
                except (ConnectionLost, ClientClosed):
                    if self._is_closed or not (may_reconnect or has_moved(cluster)):
                        raise
                    if not await self._recovery.reconnect(cluster):
                        raise
                    may_reconnect = False
            updates, self._updates = self._updates, {}
            try:
                changes = self.contents.publish(step, [*self._identities], updates)
            except BaseException:
                self._names_seen = None
                raise
            with self._reporting:
                earlier = self._unreported
                self._unreported = changes if earlier is None else earlier._then(changes)

    async def _fetch(self, cluster: Cluster) -> int:
        """Fetches changes until they are all of one step, and returns that."""
        timeout = cluster.settings.timeout
        deadline, backlog = time.monotonic() + timeout, math.inf
        lead = misses = 0
        while True:
            start, found = time.monotonic(), await self._ask(cluster, "feed_status")
            trip_seconds, behind = time.monotonic() - start, max(each["behind"] for each in found)
            failure: Error = self._late(cluster, "its names to stop changing")
            if any(each["loading"] for each in found):
                failure = self._late(cluster, "a load() to end; if that has failed, load() again")
                await cluster.monitor.wait(lambda: cluster.closed, _POLL_SECONDS)
            elif [each["names"] for each in found] != self._names_seen or not all(
                map(_is_whole, found)
            ):
                await self._follow(cluster, found)
            elif _CUT_BYTES < behind < _SHRINKAGE * backlog:
                await self._pass(cluster, with_hot=False)
                deadline, backlog = time.monotonic() + timeout, behind
            else:
                wanted = max(each["round"] for each in found) + lead
                seconds = _LEAD_SECONDS_MIN + 8 * trip_seconds if lead else _ROUND_SECONDS_MAX
                cuts = await self._cut(cluster, found, wanted, min(seconds, timeout / 2))
                if _are_of_one_step(found, cuts):
                    return int(max(each["step"] for each in cuts))
                failure = self._late(cluster, "a step to end on all servers")
                if any(each.get("full") for each in cuts):
                    failure = _no_room(cluster, found)
                    await self._pass(cluster, with_hot=True)
                # One miss is bad luck. After more, rounds are shorter than the way to the servers.
                passed = max(each["round"] for each in cuts) - wanted
                misses += passed > 0
                lead = 2 * (lead + passed) if passed > 0 and misses > 1 else 0
            if time.monotonic() > deadline:
                raise failure

    async def _follow(self, cluster: Cluster, found: _Answers) -> None:
        """Looks up the names, and begins anew with those that are new, replaced or lost."""
        parameters = self._state.parameters
        anew = self._names_seen is None or any(each["lost"] is None for each in found)
        lost = {id for each in found for id in each["lost"] or ()}
        names = await parameters.names() if self._wanted is None else self._wanted
        try:
            placements = await parameters.find_all(names)
        except UnknownName:
            if self._wanted is None:  # It was dropped just now.
                return
            raise
        identities = {each.spec.name: _identity(each) for each in placements}
        starting = [
            each
            for each in placements
            if anew
            or each.id in lost
            or identities[each.spec.name] != self._identities.get(each.spec.name)
        ]
        followed = {each.id: each for each in placements}
        fields = {"anew": anew, "ids": [each.id for each in starting]}
        self._names_seen = None
        await self._ask(
            cluster, "follow", {**fields, "forget": [*self._followed.keys() - followed]}
        )
        self._updates = {name: each for name, each in self._updates.items() if name in identities}
        for each in starting:
            self._updates[each.spec.name] = self._new_update(each, whole=True)
        self._followed, self._identities = followed, identities
        self._names_seen = [each["names"] for each in found]

    async def _pass(self, cluster: Cluster, with_hot: bool) -> None:
        asked = {channel: {"hot": with_hot} for channel in cluster.channels}
        while asked:
            answers = await self._receive(cluster, "catch_up", asked)
            asked = {each: asked[each] for each, answer in answers.items() if answer["more"]}

    async def _cut(self, cluster: Cluster, found: _Answers, round: int, seconds: float) -> _Answers:
        when = {"round": round if len(found) > 1 else None, "seconds": seconds}
        pairs = zip(cluster.channels, found, strict=True)
        asked = {channel: {**when, "names": each["names"]} for channel, each in pairs}
        answers = await self._receive(cluster, "cut", asked)
        return [
            {**each, "parts": None} if self._names_seen is None else each
            for each in answers.values()
        ]

    async def _ask(
        self, cluster: Cluster, op: str, fields: dict[str, Any] | None = None
    ) -> _Answers:
        self._check(cluster)
        asked = {"feed": self._feed, **(fields or {})}
        answers = await cluster.ask_each(cluster.channels, op, asked, "refresh()")
        return [answers[channel].fields for channel in cluster.channels]

    async def _receive(
        self, cluster: Cluster, op: str, asked: dict[Channel, dict[str, Any]]
    ) -> dict[Channel, dict[str, Any]]:
        """Makes a request that brings changes. A shard forgets what it has sent, so unless all of
        them are taken in, the feeds must be opened anew."""
        self._check(cluster)
        call, sinks = Call(), {channel: _Arrivals() for channel in asked}
        seen, self._names_seen = self._names_seen, None
        for channel, fields in asked.items():
            channel.request(call, op, {"feed": self._feed, **fields}, sink=sinks[channel])
        await cluster.wait(call, "refresh()")
        for sink in sinks.values():
            while sink.messages:
                self._take(sink.messages.popleft())
        answers = {channel: call.answers[channel].fields for channel in asked}
        if all(sinks[each].count == (answer.get("parts") or 0) for each, answer in answers.items()):
            self._names_seen = seen
        return answers

    def _take(self, message: Message) -> None:
        placement = self._followed.get(
            message.get("table" if "table" in message.fields else "param", int)
        )
        if placement is None:
            raise WireError("a server has sent changes that this mirror does not follow")
        if (update := self._updates.get(placement.spec.name)) is None:
            update = self._updates[placement.spec.name] = self._new_update(placement, whole=False)
        if isinstance(update, TableUpdate):
            update.add(*message.tensors)
        elif "block" in message.fields:
            update.add(placement.span_in(message), *message.tensors)
        else:
            update.add(*message.tensors)

    def _new_update(self, placement: Placement, whole: bool) -> Update:
        spec = placement.table if isinstance(placement, TablePlacement) else placement.spec
        return self.contents.update(spec, whole)

    def _check(self, cluster: Cluster) -> None:
        if self._is_closed:
            raise ClientClosed("this mirror is closed; get another from mirror()")
        cluster.check()

    def _late(self, cluster: Cluster, awaited: str) -> Timeout:
        settings = cluster.settings
        return Timeout(
            f"refresh() of job {settings.job!r} waited {settings.timeout:g} s for {awaited}"
        )


def _identity(placement: Placement) -> object:
    """Returns what must stay the same for changes to apply."""
    if isinstance(placement, TablePlacement):
        return placement.id, placement.table.dim, placement.table.init, placement.table.seed
    return placement.id, placement.spec.shape, placement.spec.dtype


def _is_whole(answer: dict[str, Any]) -> bool:
    return bool(answer["lost"] == [])


def _are_of_one_step(before: _Answers, cuts: _Answers) -> bool:
    if not all(each.get("parts") is not None and _is_whole(each) for each in cuts):
        return False
    rounds = [each["round"] for each in cuts]
    # Trainers that all die in mid-step leave the shards apart, until others come.
    stands_still = all(each["idle"] for each in cuts) and rounds == [b["round"] for b in before]
    return len(set(rounds)) == 1 or stands_still


def _no_room(cluster: Cluster, found: _Answers) -> LimitExceeded:
    nbytes = max(each["behind"] + each["hot"] for each in found)
    return LimitExceeded(
        f"a server has no room to copy the {nbytes} bytes of job {cluster.settings.job!r} that "
        "change while a mirror fetches them; mirror fewer names, add servers, or raise --max-memory"
    )
