"""Streams a job's state from its servers into a checkpoint."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

from aiops.checkpoint import PARAMETER, TABLE, Entry, Part, Writer
from aiops.checkpoint.disk import PathLike
from aiops.client.channel import Call
from aiops.client.cluster import Cluster
from aiops.client.parameters import Parameters
from aiops.client.pause import Pause
from aiops.protocol import pieces
from aiops.protocol.pieces import Piece
from aiops.protocol.placement import Placement
from aiops.protocol.tables import TablePlacement
from wire import Array, Message
from wire.frames import Descriptor

_ARRAYS_MAX = 5  # Of a block, as a rule: values, master weights and three of the optimizer's.


class _Collector:
    def __init__(self, entry: Entry, parts: deque[Part]) -> None:
        self._entry, self._parts = entry, parts

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
        return pieces.landing(wanted)

    def landed(self, message: Message) -> None:
        self._parts.append(Part(self._entry, *Piece.read(message)))


async def save(cluster: Cluster, parameters: Parameters, path: PathLike) -> None:
    hold = Pause(cluster, "save()")

    async def work() -> None:
        with Writer(path) as writer:
            saver = _Saver(hold, writer)
            for name in await parameters.names():
                placement = await parameters.find(name)
                if isinstance(placement, TablePlacement):
                    await saver.save_table(placement)
                else:
                    await saver.save_parameter(placement)
            await hold.settle()
            await hold.lift()
            saver.write_what_has_come()
            writer.commit({"step": hold.clock})

    await hold.run(work)


class _Saver:
    def __init__(self, hold: Pause, writer: Writer) -> None:
        self._hold, self._writer = hold, writer
        self._parts: deque[Part] = deque()

    async def save_parameter(self, placement: Placement) -> None:
        self._writer.add(entry := Entry(PARAMETER, placement.spec.name, placement.spec.to_fields()))
        sink, channels = _Collector(entry, self._parts), self._hold.cluster.channels
        element_bytes = _ARRAYS_MAX * max(4, placement.spec.dtype.itemsize)
        for block, shard in enumerate(placement.shards):
            fields = {"param": placement.id, "block": block}
            nbytes = (placement.bounds[block + 1] - placement.bounds[block]) * element_bytes
            await self._hold.request(channels[shard], "save_block", fields, nbytes, sink=sink)
            self.write_what_has_come()

    async def save_table(self, table: TablePlacement) -> None:
        cluster, entry = self._hold.cluster, Entry(TABLE, table.spec.name, table.table.to_fields())
        sink, cursors = _Collector(entry, self._parts), dict.fromkeys(cluster.channels, 0)
        progress: list[dict[str, Any]] = []
        while cursors:
            await self._hold.renew()
            call = Call()
            for channel, cursor in cursors.items():
                channel.request(call, "save_rows", {"table": table.id, "cursor": cursor}, sink=sink)
            self.write_what_has_come()
            await cluster.wait(call, self._hold.doing)
            for channel, answer in call.answers.items():
                if answer.fields.get("cursor") is None:
                    progress.append(answer.get("progress", dict))
                    del cursors[channel]
                else:
                    cursors[channel] = answer.get("cursor", int)
        self._parts.append(Part(entry, meta=max(progress, key=lambda each: int(each["step"]))))

    def write_what_has_come(self) -> None:
        while self._parts:
            self._writer.write(self._parts.popleft())
