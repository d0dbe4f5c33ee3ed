"""Streams a checkpoint to a job's servers, however many there are."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator

import numpy as np

from aiops import checks, errors
from aiops.checkpoint import PARAMETER, TABLE, Entry, Part, Reader
from aiops.checkpoint.content import is_whole
from aiops.checkpoint.disk import PathLike
from aiops.client import lazy_imports
from aiops.client.cluster import Cluster
from aiops.client.collectives import Collectives
from aiops.client.parameters import Parameters
from aiops.client.pause import Pause
from aiops.errors import BadCheckpoint, Error, Mismatch
from aiops.protocol.modes import Async
from aiops.protocol.pieces import Piece
from aiops.protocol.placement import Placement
from aiops.protocol.spec import Spec
from aiops.protocol.tables import TablePlacement, TableSpec
from wire import WireError

log = logging.getLogger("aiops.client")

_OUTCOME_BYTES = 64 << 10  # Room for any error's message, escaped.


async def load(
    cluster: Cluster, parameters: Parameters, collectives: Collectives, path: PathLike
) -> int:
    """Loads a checkpoint, and returns its step. One trainer reads it, and broadcasts the
    outcome."""
    root = await collectives.elect(
        "load()", None if isinstance(cluster.settings.mode, Async) else 0
    )
    outcome, failure = np.zeros(_OUTCOME_BYTES, np.uint8), None
    if cluster.settings.rank == root:
        pause = Pause(cluster, "load()")
        try:
            report = {"step": await pause.run(lambda: _Loader(pause, parameters).load(path))}
        except Error as error:
            if cluster.closed:
                raise
            failure, report = error, errors.to_fields(error)
        text = json.dumps(report, ensure_ascii=False).encode(errors="replace")
        outcome[: len(text)] = np.frombuffer(text, np.uint8)
    await collectives.broadcast("the outcome of load()", outcome, root)
    report = json.loads(outcome.tobytes().rstrip(b"\0"))
    if "step" not in report:
        raise failure or errors.from_code(str(report["code"]), str(report["message"]))
    return int(report["step"])


class _Loader:
    def __init__(self, pause: Pause, parameters: Parameters) -> None:
        self._pause, self._cluster, self._parameters = pause, pause.cluster, parameters

    async def load(self, path: PathLike) -> int:
        with Reader(path) as reader:
            step, specs = _step_and_specs(reader)
            await self._require_fit(reader, specs)
            for _ in reader.parts():  # Every byte is checked before anything changes.
                await self._pause.renew()
            drafts: list[Placement] = []
            try:
                placed = {spec.name: await self._declare(spec, drafts) for spec in specs}
                await self._tell_all("begin_load", {})
                await self._upload(reader, placed)
                while drafts:
                    await self._parameters.publish(drafts.pop(0), self._pause.doing)
            finally:
                for draft in drafts:
                    self._parameters.retract(draft)
        await self._tell_all("end_load", {"clock": step})
        return step

    async def _require_fit(self, reader: Reader, specs: list[Spec | TableSpec]) -> None:
        present = dict.fromkeys(await self._parameters.names())
        for spec in specs:
            if present.pop(spec.name, False) is False:
                continue
            placement = await self._parameters.find(spec.name)
            try:
                if isinstance(placement, TablePlacement) and isinstance(spec, TableSpec):
                    placement.table.require_same(spec)
                elif isinstance(spec, Spec) and not isinstance(placement, TablePlacement):
                    placement.spec.require_same(spec)
                else:
                    raise Mismatch(f"{spec.name!r} is a table in one, and a parameter in the other")
            except Mismatch as error:
                raise Mismatch(f"{str(reader.folder)!r} does not fit the job: {error}") from None
        if present:
            log.warning(
                "%r has nothing for %r (and %d more), which stay as they are",
                *(str(reader.folder), next(iter(present)), len(present) - 1),
            )

    async def _declare(self, spec: Spec | TableSpec, drafts: list[Placement]) -> Placement:
        await self._pause.renew()
        if isinstance(spec, TableSpec):
            await self._parameters.create_table(spec)
            return await self._parameters.find(spec.name)
        placement, is_draft = await self._parameters.declare(spec, self._pause.doing, bind=False)
        if is_draft:
            drafts.append(placement)
        return placement

    async def _upload(self, reader: Reader, placed: dict[str, Placement]) -> None:
        tables = [each for each in placed.values() if isinstance(each, TablePlacement)]
        for table in tables:
            await self._tell_all("clear_table", {"table": table.id})
        progress = {}
        for part in reader.parts(_is_server_state):
            placement = placed[part.entry.name]
            if not isinstance(placement, TablePlacement):
                for block, piece in _by_block(placement, part):
                    await self._send(
                        placement.shards[block],
                        "load_block",
                        piece,
                        param=placement.id,
                        block=block,
                    )
            elif "ids" in part.rows:
                await self._send_rows(placement, part)
            else:
                progress[placement] = part.meta
        await self._pause.wait_for_requests()
        for table, meta in progress.items():
            await self._tell_all("finish_table", {"table": table.id, "progress": meta})

    async def _send_rows(self, table: TablePlacement, part: Part) -> None:
        routing = await lazy_imports.load(self._cluster.monitor, "aiops.kernels.routing")
        owners = routing.shards_of(part.rows["ids"], len(table.shards))
        for shard in table.shards:
            rows = {name: each[owners == shard] for name, each in part.rows.items()}
            await self._send(shard, "load_rows", Piece(rows, 0, {}), table=table.id)

    async def _send(self, shard: int, op: str, piece: Piece, **where: int) -> None:
        for fields, tensors in piece.messages():
            channel, nbytes = self._cluster.channels[shard], sum(each.nbytes for each in tensors)
            await self._pause.request(channel, op, fields | where, nbytes, tensors)

    async def _tell_all(self, op: str, fields: dict[str, object]) -> None:
        await self._cluster.ask_each(self._cluster.channels, op, fields, self._pause.doing)


def _is_server_state(entry: Entry) -> bool:
    return entry.kind in (PARAMETER, TABLE)


def _step_and_specs(reader: Reader) -> tuple[int, list[Spec | TableSpec]]:
    folder = repr(str(reader.folder))
    if not is_whole(reader.shard):
        raise BadCheckpoint(
            f"{folder} holds one server's share of a job; start the servers from their "
            "--state-dir, and save() the job"
        )
    try:
        step = checks.integer("its step", reader.meta.get("step", 0), 0, 1 << 62)
        specs = [
            entry.parameter if entry.kind == PARAMETER else TableSpec.from_fields(entry.spec)
            for entry in filter(_is_server_state, reader.entries)
        ]
    except (Error, WireError) as error:
        raise BadCheckpoint(f"{folder} is not a job's checkpoint: {error}") from None
    names = [entry.name for entry in filter(_is_server_state, reader.entries)]
    if names != list({spec.name: None for spec in specs}):
        raise BadCheckpoint(f"{folder} is not a job's checkpoint: its names contradict each other")
    return step, specs


def _by_block(placement: Placement, part: Part) -> Iterator[tuple[int, Piece]]:
    piece, bounds = Piece(part.rows, part.start, part.meta), placement.bounds
    for block in range(placement.block_at(piece.start), len(placement.shards)):
        if bounds[block] >= piece.start + piece.length:
            return
        start, stop = max(0, bounds[block] - piece.start), bounds[block + 1] - piece.start
        yield block, piece.cut(start, stop)
