"""The client's side of barriers, broadcasts and reductions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from aiops import checks
from aiops.client.channel import Call, Channel
from aiops.client.cluster import Cluster
from aiops.client.transfers import Transfers
from aiops.device import Destination, DeviceDestination, HostDestination
from aiops.errors import InvalidArgument, InvalidType
from aiops.protocol import CHUNK_BYTES, COLLECTIVE_WINDOW, COLLECTIVES_MAX, WORLD_SIZE_MAX
from wire import Array, Message
from wire.frames import Descriptor

_Data = HostDestination | DeviceDestination
_BARRIER = ""  # No collective with data can have this name.
_REFUSED_KINDS = {"mean": "biu", "sum": "b", "min": "c", "max": "c"}


class _ChunkSink:
    def __init__(self, destination: Destination, span: slice) -> None:
        self._destination, self._span = destination, span

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
        return (self._destination.landing(self._span),)

    def landed(self, message: Message) -> None:
        self._destination.landed(self._span, message.tensors[0])


class Collectives:
    """Runs each collective in two parts: the trainers meet at the arbiter, and then exchange the
    data in chunks that are spread over the shards."""

    def __init__(self, cluster: Cluster, transfers: Transfers) -> None:
        self._transfers = transfers
        self._cluster = cluster
        self._turns: list[str] = []  # In the order of the calls; the first few may run.
        self.count = 0  # Since the last step.

    async def barrier(self) -> None:
        await self._run(_BARRIER, "barrier()")

    async def elect(self, doing: str, root: int | None) -> int:
        """Waits for all trainers, and returns `root`, or for None the lowest rank present."""
        if self._cluster.settings.dry:
            return 0
        meeting = await self._meet({"name": doing, "call": doing, "root": root}, doing)
        return meeting.get("root", int)

    async def all_reduce(self, name: str, array: object, op: str) -> None:
        checks.name("a collective's name", name)
        checks.choice("op", op, _REFUSED_KINDS)
        data = self._transfers.destination(f"the array of all_reduce({name!r})", array)
        if data.dtype.kind in _REFUSED_KINDS[op]:
            raise InvalidType(
                f"all_reduce({name!r}) cannot keep the {op} of {data.dtype} values in place; "
                "convert them, or choose another op"
            )
        await self._run(name, f"all_reduce({name!r}, {_described(data)}, op={op!r})", data, op)

    async def broadcast(self, name: str, array: object, root: int | None) -> None:
        checks.name("a collective's name", name)
        if root is not None:
            root = checks.integer("root", root, 0, WORLD_SIZE_MAX - 1)
        data = self._transfers.destination(f"the array of broadcast({name!r})", array)
        doing = f"broadcast({name!r}, {_described(data)}, root={root})"
        await self._run(name, doing, data, "broadcast", root)

    async def _run(
        self,
        name: str,
        doing: str,
        data: _Data | None = None,
        op: str = "",
        root: int | None = None,
    ) -> None:
        if name in self._turns:
            raise InvalidArgument(f"{doing} is in progress already; await it, or use another name")
        if self._cluster.settings.dry:
            return
        self._turns.append(name)
        try:
            await self._wait_for_turn(name)
            meeting = await self._meet({"name": name, "call": doing, "root": root}, doing)
            if data is not None:
                await self._exchange(meeting, doing, data, op)
        finally:
            self._turns.remove(name)
            self._cluster.monitor.notify()

    async def _wait_for_turn(self, name: str) -> None:
        def ready() -> bool:
            return name in self._turns[:COLLECTIVES_MAX]

        while not ready():  # Those ahead have deadlines of their own.
            await self._cluster.monitor.wait(ready, self._cluster.settings.timeout)
        self._cluster.check()

    async def _meet(self, fields: dict[str, object], doing: str) -> Message:
        cluster, call = self._cluster, Call()
        try:
            cluster.arbiter.request(call, "meet", fields)
            await cluster.wait(call, doing, peers=True)
        except BaseException as error:
            if error is not call.error:  # Not refused, so the others may be counting on us.
                self._give_up(doing, error)
            raise
        self.count += 1
        return call.answers[cluster.arbiter]

    async def _exchange(self, meeting: Message, doing: str, data: _Data, op: str) -> None:
        cluster, call = self._cluster, Call()
        channels, ticket = cluster.channels, meeting.get("ticket", int)
        size = CHUNK_BYTES // data.dtype.itemsize
        contributes = op != "broadcast" or meeting.get("root", int) == cluster.settings.rank

        def has_room(channel: Channel) -> bool:
            return sum(awaited is channel for awaited, _ in call.pending.copy()) < COLLECTIVE_WINDOW

        try:
            flat = self._transfers.contents(data)
            async with self._transfers.filling([data]):
                for chunk, start in enumerate(range(0, flat.size, size)):
                    channel = channels[(ticket + chunk) % len(channels)]
                    span = slice(start, start + size)
                    await cluster.wait(call, doing, until=partial(has_room, channel), peers=True)
                    channel.request(
                        call,
                        "reduce",
                        {**meeting.fields, "chunk": chunk, "op": op},
                        (flat[span],) if contributes else (),
                        sink=_ChunkSink(data, span),
                        urgent=False,
                    )
                await cluster.wait(call, doing, peers=True)
        except BaseException as error:
            self._give_up(doing, error)
            raise

    def _give_up(self, doing: str, error: BaseException) -> None:
        self._cluster.abort(f"{doing} failed: {error!r}")


def _described(data: Destination) -> str:
    return f"<{data.dtype} array of shape {data.shape}>"
