"""Sends a parameter's or a table's state to its shards, for `load()` and `assign_state()`."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

import numpy as np

from aiops import checks
from aiops.client import lazy_imports
from aiops.client.cluster import Cluster
from aiops.client.reading import CANDIDATES, TABLE_COUNTERS, State
from aiops.client.replicas import require_shape
from aiops.client.window import Window
from aiops.device import host
from aiops.errors import BadCheckpoint, InvalidArgument, Mismatch
from aiops.protocol import rows_per_chunk
from aiops.protocol.ids import table_ids
from aiops.protocol.pieces import OUTER, Piece
from aiops.protocol.placement import Placement
from aiops.protocol.spec import FLOAT32, INT64, sum_dtype
from aiops.protocol.tables import TablePlacement
from wire import Array

BY_ROW_WITHOUT_OPTIMIZER = "ids", "values", "stamps", "counts"
_CLEARING_BYTES = 16 << 20  # What clearing the state of one block counts as in a window.


class StateWriter:
    """Sends pieces through a window. Tables are staged beside the live ones."""

    def __init__(self, window: Window) -> None:
        self._window, self._cluster = window, window.cluster

    async def tell_all(self, op: str, fields: dict[str, Any]) -> None:
        """Sends a request to every shard, behind the pieces so far."""
        await self._window.wait_for_requests()
        await self._cluster.ask_each(self._cluster.channels, op, fields, self._window.doing)

    @contextlib.asynccontextmanager
    async def staging(self) -> AsyncIterator[None]:
        """Frees the staged tables if it is left with an error."""
        try:
            yield
        except BaseException:
            self._window.abandon()
            for channel in self._cluster.channels:
                channel.send([channel.message("unstage", {})])
            raise

    async def send_block(self, op: str, placement: Placement, piece: Piece) -> None:
        """Sends a run of a parameter's elements, which may span blocks."""
        for block, part in _by_block(placement, piece):
            await self._send(placement.shards[block], op, part, param=placement.id, block=block)

    async def send_rows(self, table: TablePlacement, rows: Mapping[str, Array]) -> None:
        routing = await lazy_imports.load(self._cluster.monitor, "aiops.kernels.routing")
        owners = routing.shards_of(rows["ids"], len(table.shards))
        keys = [key for key in rows if table.optimizer or key in BY_ROW_WITHOUT_OPTIMIZER]
        for shard in table.shards:
            own = Piece({key: rows[key][owners == shard] for key in keys}, 0, {})
            size = rows_per_chunk(table.width)  # More would keep a server from answering others.
            for start in range(0, own.length, size):
                part = Piece(own.cut(start, start + size).rows, 0, {})
                await self._send(shard, "load_rows", part, table=table.id)

    async def _send(self, shard: int, op: str, piece: Piece, **where: int) -> None:
        for fields, tensors in piece.messages():
            channel, nbytes = self._cluster.channels[shard], sum(each.nbytes for each in tensors)
            await self._window.request(channel, op, fields | where, nbytes, tensors)


async def assign_state(
    cluster: Cluster, placement: Placement, state: State, order: list[int] | None
) -> None:
    async with Window(cluster, f"assign_state({placement.spec.name!r})") as window:
        try:
            if isinstance(placement, TablePlacement):
                await _assign_table(StateWriter(window), placement, state, order)
            else:
                await _assign_parameter(window, placement, state)
        except BadCheckpoint as error:
            raise InvalidArgument(f"{window.doing} was refused: {error}") from None


async def _assign_parameter(window: Window, placement: Placement, state: State) -> None:
    spec, rows = placement.spec, {}
    # Without a count, the first update would overwrite the momentum.
    meta = {"step": int("momentum_buffer" in state)}
    for key, array in state.items():
        what = f"{key} of {spec.name!r}"
        if key.removeprefix(OUTER) == "step":
            meta[key] = _count(what, array)
        else:
            require_shape(what, spec.shape, array.shape)
            dtype = spec.dtype if key == "values" else sum_dtype(spec.dtype)
            rows[key] = host.flattened(what, array, dtype)
    (piece := Piece(rows, 0, meta)).require_state_of(spec)
    writer, channels = StateWriter(window), window.cluster.channels
    arrays = {"params": [placement.id], "arrays": [len(rows.keys() - {"values"})], "bytes": 0}
    owners = [channels[shard] for shard in placement.blocks_by_shard]
    await window.cluster.ask_each(owners, "reserve", arrays, window.doing)
    for block, shard in enumerate(placement.shards):
        if rows:  # Copies, since a block that has begun to leave does so even if this is cancelled.
            span = placement.span(block)
            copies = {key: array[span].copy() for key, array in rows.items()}
            await writer.send_block(
                "assign_state", placement, Piece(copies, span.start, piece.meta)
            )
        else:
            fields = {"param": placement.id, "block": block, "meta": meta}
            await window.request(channels[shard], "assign_state", fields, _CLEARING_BYTES)


async def _assign_table(
    writer: StateWriter, table: TablePlacement, state: State, order: list[int] | None
) -> None:
    name, rest = table.spec.name, dict(state)
    progress = {key: _count(f"{key} of {name!r}", rest.pop(key, 0)) for key in TABLE_COUNTERS}
    seed = table.table.seed
    if "seed" in rest:
        require_shape(what := f"seed of {name!r}", (), rest["seed"].shape)
        seed = checks.integer(what, rest.pop("seed").item(), -(2**63), 2**64 - 1) % 2**64
    counted = {key: rest.pop(CANDIDATES[key]) for key in CANDIDATES if CANDIDATES[key] in rest}
    chunks = [
        _by_row(table, each, key) for each, key in ((rest, "values"), (counted, "counts")) if each
    ]
    async with writer.staging():
        await writer.tell_all("clear_table", {"table": table.id, "seed": seed})
        size = 16 * rows_per_chunk(4 * table.width)
        for rows in chunks:
            for start in range(0, len(rows["ids"]), size):
                await writer.send_rows(table, Piece(rows, 0, {}).cut(start, start + size).rows)
        await writer.tell_all("finish_table", {"table": table.id, "progress": progress})
        ordered = {} if order is None else {"order": order}
        await writer.tell_all("swap_tables", {"tables": [table.id], **ordered})


def _by_row(table: TablePlacement, state: State, needed: str) -> State:
    """Returns arrays that have an entry for each id, in the dtypes that the servers take."""
    name = table.spec.name
    if not {"ids", needed} <= state.keys():
        raise Mismatch(f"the state of table {name!r} needs ids and {needed}, got {sorted(state)}")
    rows: State = {"ids": table_ids(name, state["ids"]).ravel()}
    for key, array in state.items():
        what, is_integer = f"{key} of table {name!r}", key in ("ids", "stamps", "counts")
        if key != "ids":
            width = () if is_integer else (table.width,) if key == "values" else array.shape[1:2]
            require_shape(what, (len(rows["ids"]), *width), array.shape)
            rows[key] = host.flattened(what, array, INT64 if is_integer else FLOAT32)
            rows[key] = rows[key].reshape(array.shape)
    return rows


def _count(what: str, value: object) -> int:
    """Returns a step count, which torch keeps as a float."""
    number = np.asarray(value).item() if np.asarray(value).size == 1 else value
    whole = int(number) if isinstance(number, float) and number.is_integer() else number
    return checks.integer(what, whole, 0, 1 << 62)


def _by_block(placement: Placement, piece: Piece) -> Iterator[tuple[int, Piece]]:
    bounds = placement.bounds
    for block in range(placement.block_at(piece.start), len(placement.shards)):
        if bounds[block] >= piece.start + piece.length:
            return
        start, stop = max(0, bounds[block] - piece.start), bounds[block + 1] - piece.start
        yield block, piece.cut(start, stop)
