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

_ARRAYS_MAX = 5  # A block's values, master weights and up to three arrays of optimizer state.


class _PartSink:
    def __init__(self, entry: Entry, parts: deque[Part]) -> None:
        self._entry, self._parts = entry, parts

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
        return pieces.landing(wanted)

    def landed(self, message: Message) -> None:
        self._parts.append(Part(self._entry, *Piece.read(message)))


async def save(cluster: Cluster, parameters: Parameters, path: PathLike) -> None:
    pause = Pause(cluster, "save()")

    async def work() -> None:
        with Writer(path) as writer:
            saver = _Saver(pause, writer)
            for name in await parameters.names():
                placement = await parameters.find(name)
                if isinstance(placement, TablePlacement):
                    await saver.save_table(placement)
                else:
                    await saver.save_parameter(placement)
            await pause.wait_for_requests()
            await pause.end()
            saver.write_received()
            writer.commit({"step": pause.clock})

    await pause.run(work)


class _Saver:
    def __init__(self, pause: Pause, writer: Writer) -> None:
        self._pause, self._writer = pause, writer
        self._parts: deque[Part] = deque()

    async def save_parameter(self, placement: Placement) -> None:
        self._writer.add(entry := Entry(PARAMETER, placement.spec.name, placement.spec.to_fields()))
        sink, channels = _PartSink(entry, self._parts), self._pause.cluster.channels
        element_bytes = _ARRAYS_MAX * max(4, placement.spec.dtype.itemsize)
        for block, shard in enumerate(placement.shards):
            fields = {"param": placement.id, "block": block}
            nbytes = (placement.bounds[block + 1] - placement.bounds[block]) * element_bytes
            await self._pause.request(channels[shard], "save_block", fields, nbytes, sink=sink)
            self.write_received()

    async def save_table(self, table: TablePlacement) -> None:
        cluster, entry = self._pause.cluster, Entry(TABLE, table.spec.name, table.table.to_fields())
        sink, cursors = _PartSink(entry, self._parts), dict.fromkeys(cluster.channels, 0)
        progress: list[dict[str, Any]] = []
        while cursors:
            await self._pause.renew()
            call = Call()
            for channel, cursor in cursors.items():
                channel.request(call, "save_rows", {"table": table.id, "cursor": cursor}, sink=sink)
            self.write_received()
            await cluster.wait(call, self._pause.doing)
            for channel, answer in call.answers.items():
                if answer.fields.get("cursor") is None:
                    progress.append(answer.get("progress", dict))
                    del cursors[channel]
                else:
                    cursors[channel] = answer.get("cursor", int)
        self._parts.append(Part(entry, meta=max(progress, key=lambda each: int(each["step"]))))

    def write_received(self) -> None:
        while self._parts:
            self._writer.write(self._parts.popleft())
