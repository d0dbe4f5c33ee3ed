"""Streams a checkpoint to a job's servers, however many there are."""

from __future__ import annotations

import contextlib
import json
import logging
from collections import Counter
from typing import Any

import numpy as np

from aiops import checks, errors
from aiops.checkpoint import PARAMETER, TABLE, Entry, Part, Reader
from aiops.checkpoint.content import is_whole
from aiops.checkpoint.disk import PathLike
from aiops.client.channel import Call
from aiops.client.cluster import Cluster
from aiops.client.collectives import Collectives
from aiops.client.parameters import Parameters
from aiops.client.pause import Pause
from aiops.client.writing import StateWriter
from aiops.errors import BadCheckpoint, Error, InvalidArgument, Mismatch
from aiops.optim import optimizers
from aiops.protocol.model_layout import is_bookkeeping
from aiops.protocol.modes import Async, Sync
from aiops.protocol.pieces import Piece
from aiops.protocol.placement import Placement
from aiops.protocol.spec import Spec
from aiops.protocol.tables import TablePlacement, TableSpec
from wire import WireError

log = logging.getLogger("aiops.client")

_OUTCOME_BYTES = 64 << 10  # Room for any error's message, escaped.


async def load(
    cluster: Cluster, parameters: Parameters, collectives: Collectives, path: PathLike, late: bool
) -> int | None:
    """Loads a checkpoint, and returns its step. One trainer reads it, and broadcasts the outcome.
    For a trainer that has joined `late` it returns None, unless the others load too."""
    mode = cluster.settings.mode
    if late and not isinstance(mode, Sync):  # Nothing would tell it soon that the others train on.
        return None
    try:
        root = await collectives.elect("load()", None if isinstance(mode, Async) else 0)
    except InvalidArgument:
        if late:
            return None
        raise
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
    """Does all that can fail before it changes anything: it checks every byte, makes the new
    names, finds room, and loads the tables beside the live ones."""

    def __init__(self, pause: Pause, parameters: Parameters) -> None:
        self._pause, self._cluster, self._parameters = pause, pause.cluster, parameters
        self._writer = StateWriter(pause.window)
        self._placed: dict[str, Placement] = {}
        self._outdated: list[Placement] = []  # Those that the checkpoint has in another shape.
        self._retuned: dict[str, dict[str, Any]] = {}  # The script's optimizers, where they differ.
        self._drafts: list[Placement] = []
        self._new_tables: list[Placement] = []

    async def load(self, path: PathLike) -> int:
        with Reader(path) as reader:
            step, specs = _step_and_specs(reader)
            await self._match(reader, specs)
            arrays = await self._check_parts(reader)
            tables = [spec for spec in specs if isinstance(spec, TableSpec)]
            try:
                async with self._writer.staging():
                    await self._make_missing(specs)
                    await self._stage(reader, tables)
                    await self._reserve(specs, arrays)
                    await self._writer.tell_all("begin_load", {})
                    await self._overwrite(reader, specs)
                    ids = [self._placed[spec.name].id for spec in tables]
                    await self._writer.tell_all("end_load", {"clock": step, "tables": ids})
            except BaseException:
                await self._undo()
                raise
        return step

    async def _match(self, reader: Reader, specs: list[Spec | TableSpec]) -> None:
        """Finds the job's counterpart of each entry, or raises if they do not fit."""
        present, folder = dict.fromkeys(await self._parameters.names()), repr(str(reader.folder))
        unwanted = [s.name for s in specs if isinstance(s, TableSpec) and s.name not in present]
        if present and unwanted:
            raise Mismatch(
                f"{folder} has the table {unwanted[0]!r}, and the job has not; create it before "
                "load(), and if it is no longer wanted, drop() it afterwards"
            )
        for spec in specs:
            if present.pop(spec.name, False) is not False:
                try:
                    await self._match_one(await self._parameters.find(spec.name, fresh=True), spec)
                except Mismatch as error:
                    raise Mismatch(f"{folder} does not fit the job: {error}") from None
        if lacking := [name for name in present if not is_bookkeeping(name)]:
            log.warning(
                "%s has nothing for %r (and %d more), which stay as they are",
                *(folder, lacking[0], len(lacking) - 1),
            )

    async def _match_one(self, placement: Placement, saved: Spec | TableSpec) -> None:
        name = saved.name
        if isinstance(placement, TablePlacement) and isinstance(saved, TableSpec):
            # The script may leave out the optimizer and the seed, so it is the one that is checked.
            saved.require_same(placement.table, retuned=True)
        elif isinstance(placement, TablePlacement) or isinstance(saved, TableSpec):
            raise Mismatch(f"{name!r} is a table in one, and a parameter in the other")
        elif placement.spec != saved and await self._may_replace(placement, saved):
            self._outdated.append(placement)
            return
        else:
            placement.spec.require_same(saved, retuned=True)
        self._placed[name] = placement
        wanted = placement.optimizer
        if wanted is not None and wanted != saved.optimizer:
            self._retuned[name] = optimizers.to_fields(wanted)

    async def _may_replace(self, placement: Placement, saved: Spec) -> bool:
        """Says whether a parameter is plain state that no trainer has an array for."""
        if placement.optimizer or saved.optimizer or saved.name in self._parameters.registered:
            return False
        try:
            await self._parameters.drop(placement, check_only=True)
        except InvalidArgument:
            return False
        return True

    async def _check_parts(self, reader: Reader) -> Counter[str]:
        """Returns how many arrays each parameter has beside its values."""
        arrays: Counter[str] = Counter()
        for part in reader.parts():
            await self._pause.renew()
            if part.entry.kind == PARAMETER:
                spec, piece = part.entry.parameter, Piece(part.rows, part.start, part.meta)
                try:
                    piece.require_state_of(spec)
                    if spec.optimizer is not None:
                        piece.optimizer(spec.optimizer)
                except (Error, WireError) as error:
                    raise BadCheckpoint(f"{str(reader.folder)!r} is not whole: {error}") from None
                arrays[spec.name] = max(arrays[spec.name], len(part.rows) - 1)
        return arrays

    async def _make(self, spec: Spec | TableSpec) -> None:
        await self._pause.renew()
        placement: Placement
        if isinstance(spec, TableSpec):
            self._new_tables.append(
                placement := await self._parameters.create_table(spec, alone=True)
            )
        else:
            placement, is_draft = await self._parameters.declare(
                spec, self._pause.doing, alone=True
            )
            if is_draft:
                self._drafts.append(placement)
        self._placed[spec.name] = placement

    async def _stage(self, reader: Reader, tables: list[TableSpec]) -> None:
        for spec in tables:
            fields = {"table": self._placed[spec.name].id, "seed": spec.seed}
            await self._writer.tell_all("clear_table", fields)
        progress = {}
        for part in reader.parts(lambda entry: entry.kind == TABLE):
            table = self._placed[part.entry.name]
            assert isinstance(table, TablePlacement)
            if "ids" in part.rows:
                await self._writer.send_rows(table, part.rows)
            else:
                progress[table.id] = self._meta(part)
        for id, meta in progress.items():
            await self._writer.tell_all("finish_table", {"table": id, "progress": meta})

    async def _reserve(self, specs: list[Spec | TableSpec], arrays: Counter[str]) -> None:
        """Has each shard check that it has room for the parameters' state."""
        unplaced = [
            spec for spec in specs if isinstance(spec, Spec) and spec.name not in self._placed
        ]
        nbytes = sum(spec.nbytes * (2 + arrays[spec.name]) for spec in unplaced)
        call = Call()
        for shard, channel in enumerate(self._cluster.channels):
            own = {
                each.id: arrays[name]
                for name, each in self._placed.items()
                if shard in each.blocks_by_shard and not isinstance(each, TablePlacement)
            }
            fields = {"params": list(own), "arrays": list(own.values()), "bytes": nbytes}
            channel.request(call, "reserve", fields)
        await self._cluster.wait(call, self._pause.doing)

    async def _overwrite(self, reader: Reader, specs: list[Spec | TableSpec]) -> None:
        while self._outdated:
            await self._parameters.drop(self._outdated.pop())
        await self._make_missing(specs)
        for part in reader.parts(lambda entry: entry.kind == PARAMETER):
            piece = Piece(part.rows, part.start, self._meta(part))
            await self._writer.send_block("load_block", self._placed[part.entry.name], piece)
        await self._pause.window.wait_for_requests()
        while self._drafts:
            await self._parameters.publish(draft := self._drafts.pop(0), self._pause.doing)
            await self._parameters.unbind(draft, self._pause.doing)

    async def _make_missing(self, specs: list[Spec | TableSpec]) -> None:
        taken = self._placed.keys() | {placement.spec.name for placement in self._outdated}
        for spec in specs:
            if spec.name not in taken:
                await self._make(spec)

    async def _undo(self) -> None:
        for draft in self._drafts:
            self._parameters.retract(draft)
        with contextlib.suppress(Error):
            for table in self._new_tables:
                await self._parameters.drop(table)

    def _meta(self, part: Part) -> dict[str, Any]:
        retuned = self._retuned.get(part.entry.name)
        return part.meta if retuned is None else {**part.meta, "optimizer": retuned}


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
