"""Reads a job's state from its servers, all of one step."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from aiops.client.channel import Call
from aiops.client.cluster import Cluster
from aiops.client.parameters import Parameters
from aiops.client.pause import Pause
from aiops.client.replicas import Replica
from aiops.client.scanning import scanning
from aiops.device import HostDestination
from aiops.errors import InvalidArgument, Timeout
from aiops.protocol import pieces
from aiops.protocol.pieces import OUTER, Piece
from aiops.protocol.placement import Placement
from aiops.protocol.tables import TablePlacement
from wire import Array, Message
from wire.frames import Descriptor

T = TypeVar("T")
State: TypeAlias = dict[str, Array]

_ARRAYS_MAX = 5  # A block's values, master weights and up to three arrays of optimizer state.
_LOAD_POLL_SECONDS = 0.05

# The keys of a table's state that are not by row.
CANDIDATES = {"ids": "candidate_ids", "counts": "candidate_counts"}
TABLE_COUNTERS = "step", "momentum_steps"


class _PieceSink:
    def __init__(self, placement: Placement, arrived: deque[tuple[Placement, Piece]]) -> None:
        self._placement, self._arrived = placement, arrived

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
        return pieces.landing(wanted)

    def landed(self, message: Message) -> None:
        self._arrived.append((self._placement, Piece.read(message)))


class StateReader:
    """Streams parameters and tables to `take`, a piece at a time. A table's last piece has no
    rows, and its step counts in `meta`."""

    def __init__(self, pause: Pause, take: Callable[[Placement, Piece], None]) -> None:
        self._pause, self._take = pause, take
        self._arrived: deque[tuple[Placement, Piece]] = deque()

    async def read(self, placement: Placement) -> None:
        if isinstance(placement, TablePlacement):
            async with scanning(self._pause.cluster, placement, self._pause.doing):
                await self._read_table(placement)
        else:
            for block in range(len(placement.shards)):
                await self.read_block(placement, block)

    async def read_block(self, placement: Placement, block: int) -> None:
        sink, window = _PieceSink(placement, self._arrived), self._pause.window
        channel = window.cluster.channels[placement.shards[block]]
        elements = placement.bounds[block + 1] - placement.bounds[block]
        nbytes = elements * _ARRAYS_MAX * max(4, placement.spec.dtype.itemsize)
        fields = {"param": placement.id, "block": block}
        await window.request(channel, "save_block", fields, nbytes, sink=sink)
        self._hand_over()

    async def drain(self) -> None:
        """Waits for the pieces so far, and has them taken while the job stays paused."""
        await self._pause.window.wait_for_requests()
        self._hand_over()

    async def finish(self) -> None:
        """Waits for the last pieces, and lets the job go on before they are taken."""
        await self._pause.window.wait_for_requests()
        await self._pause.end()
        self._hand_over()

    async def _read_table(self, table: TablePlacement) -> None:
        cluster, sink = self._pause.cluster, _PieceSink(table, self._arrived)
        cursors = dict.fromkeys(cluster.channels, 0)
        progress: list[dict[str, Any]] = []
        while cursors:
            await self._pause.renew()
            call = Call()
            for channel, cursor in cursors.items():
                channel.request(call, "save_rows", {"table": table.id, "cursor": cursor}, sink=sink)
            self._hand_over()
            await cluster.wait(call, self._pause.doing)
            for channel, answer in call.answers.items():
                if answer.fields.get("cursor") is None:
                    progress.append(answer.get("progress", dict))
                    del cursors[channel]
                else:
                    cursors[channel] = answer.get("cursor", int)
        latest = max(progress, key=lambda each: int(each["step"]))
        self._arrived.append((table, Piece({}, 0, latest)))

    def _hand_over(self) -> None:
        while self._arrived:
            self._take(*self._arrived.popleft())


async def pull_all(cluster: Cluster, parameters: Parameters, names: list[str]) -> dict[str, Array]:
    async def pull(pause: Pause) -> dict[str, Array]:
        values = {}
        for name in names:
            placement = await parameters.find_parameter(name, "pull_state()")
            values[name] = array = np.empty(placement.spec.shape, placement.spec.dtype)
            sink, fields = Replica(placement, HostDestination(name, array)), {"param": placement.id}
            for shard in placement.blocks_by_shard:
                nbytes = array.nbytes // len(placement.blocks_by_shard)
                await pause.window.request(
                    cluster.channels[shard], "pull", fields, nbytes, sink=sink
                )
        await pause.window.wait_for_requests()
        await pause.end()
        return values

    return await _between_loads(cluster, "pull_all()", pull)


async def pull_state(
    cluster: Cluster, parameters: Parameters, names: list[str]
) -> dict[str, State]:
    async def pull(pause: Pause) -> dict[str, State]:
        found: dict[Placement, list[Piece]] = {}
        reader = StateReader(pause, lambda placement, piece: found[placement].append(piece))
        for name in dict.fromkeys(names):
            placement = await parameters.find(name, fresh=name not in parameters.registered)
            found[placement] = []
            await reader.read(placement)
        await reader.finish()
        return {each.spec.name: _joined(each, found.pop(each)) for each in list(found)}

    return await _between_loads(cluster, "pull_state()", pull)


async def _between_loads(
    cluster: Cluster, doing: str, work: Callable[[Pause], Coroutine[Any, Any, T]]
) -> T:
    """Runs `work` on the paused job, and again if a load() gets in its way."""
    deadline = time.monotonic() + cluster.settings.timeout
    while time.monotonic() < deadline:
        pause = Pause(cluster, doing)

        async def attempt(pause: Pause = pause) -> list[T]:
            try:
                return [] if pause.loading else [await work(pause)]
            except InvalidArgument:
                await pause.end()  # If a load has begun meanwhile, this raises.
                raise

        try:
            for result in await pause.run(attempt):
                return result
        except Timeout:
            if not pause.lapsed:
                raise
        await cluster.monitor.wait(lambda: cluster.closed, _LOAD_POLL_SECONDS)
    raise Timeout(
        f"{doing} waited {cluster.settings.timeout:g} s for a load() into job "
        f"{cluster.settings.job!r} to end; if that has failed, call load() again"
    )


def _joined(placement: Placement, parts: list[Piece]) -> State:
    if isinstance(placement, TablePlacement):
        return _table_state(placement, parts)
    spec = placement.spec
    flat = {"values": np.empty(placement.size, spec.dtype)}
    for rows, start, _ in parts:
        for key, array in rows.items():
            if key not in flat:
                flat[key] = np.zeros(placement.size, array.dtype)
            flat[key][start : start + len(array)] = array
    state = {key: array.reshape(spec.shape) for key, array in flat.items()}
    for prefix in ("", OUTER):
        if (step := max((part.step(prefix) for part in parts), default=0)) or not prefix:
            state[prefix + "step"] = np.array(step, np.int64)
    return state


def _table_state(table: TablePlacement, parts: list[Piece]) -> State:
    state: State = {"ids": np.empty(0, np.int64), "values": np.empty((0, table.width), np.float32)}
    if stored := [part.rows for part in parts if "values" in part.rows]:
        order = np.argsort(np.concatenate([rows["ids"] for rows in stored]))
        state = {key: np.concatenate([rows[key] for rows in stored])[order] for key in stored[0]}
    if counted := [part.rows for part in parts if "counts" in part.rows]:
        for key, name in CANDIDATES.items():
            state[name] = np.concatenate([rows[key] for rows in counted])
    state |= {key: np.array(parts[-1].meta[key], np.int64) for key in TABLE_COUNTERS}
    state["seed"] = np.array(table.table.seed, np.uint64).view(np.int64)
    return state
