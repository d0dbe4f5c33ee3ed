"""Streams a checkpoint to a job's servers, however many there are."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from aiops import errors
from aiops.checkpoint import PARAMETER, TABLE, Entry, Reader, jobs, models
from aiops.checkpoint.disk import PathLike
from aiops.client.channel import Call
from aiops.client.cluster import Cluster
from aiops.client.collectives import Collectives
from aiops.client.loading import matching
from aiops.client.loading.options import LoadOptions, LoadResult
from aiops.client.loading.plan import AnySpec, Load
from aiops.client.parameters import Parameters
from aiops.client.pause import Pause
from aiops.client.writing import BY_ROW_WITHOUT_OPTIMIZER, StateWriter
from aiops.errors import BadCheckpoint, Error, InvalidArgument
from aiops.optim import optimizers
from aiops.protocol.model_layout import LAYOUT
from aiops.protocol.modes import Async, Sync
from aiops.protocol.pieces import OUTER, Piece
from aiops.protocol.placement import Placement
from aiops.protocol.spec import Spec
from aiops.protocol.tables import TablePlacement, TableSpec, default_seed
from wire import Array, WireError


async def load(
    cluster: Cluster,
    parameters: Parameters,
    collectives: Collectives,
    path: PathLike,
    options: LoadOptions,
    described: Mapping[str, Array | None],
    late: bool,
) -> LoadResult | None:
    """Loads a checkpoint. One trainer reads it, and broadcasts the outcome. For a trainer that has
    joined `late` it returns None, unless the others load too."""
    mode = cluster.settings.mode
    if late and not isinstance(mode, Sync):  # Nothing would tell it soon that the others train on.
        return None
    try:
        root = await collectives.elect("load()", None if isinstance(mode, Async) else 0)
    except InvalidArgument:
        if late:
            return None
        raise
    report, failure = dict[str, Any](), None
    if cluster.settings.rank == root:
        pause = Pause(cluster, "load()")
        loader = _Loader(pause, parameters)
        try:
            report = dataclasses.asdict(
                await pause.run(lambda: loader.load(path, options, described))
            )
        except Error as error:
            if cluster.closed:
                raise
            failure, report = error, errors.to_fields(error)
    text = np.frombuffer(json.dumps(report).encode(), np.uint8)
    await collectives.broadcast("the outcome of load()", size := np.array([len(text)]), root)
    await collectives.broadcast("the outcome of load()", text := np.resize(text, size[0]), root)
    if "step" not in (report := json.loads(text.tobytes())):
        raise failure or errors.from_code(str(report["code"]), str(report["message"]))
    return LoadResult(**report)


class _Loader:
    """Does all that can fail before it changes anything: it checks every byte, makes the new
    names, finds room, and loads the tables beside the live ones."""

    def __init__(self, pause: Pause, parameters: Parameters) -> None:
        self._pause, self._cluster, self._parameters = pause, pause.cluster, parameters
        self._writer = StateWriter(pause.window)
        self._loads: dict[str, Load] = {}
        self._placed: dict[str, Placement] = {}
        self._outdated: list[Placement] = []  # Those that the checkpoint has in another shape.
        self._drafts: list[Placement] = []
        self._new_tables: list[Placement] = []

    async def load(
        self, path: PathLike, options: LoadOptions, described: Mapping[str, Array | None]
    ) -> LoadResult:
        with Reader(path) as reader:
            step, saved = jobs.step_and_specs(reader)
            step = step if options.only is None else self._pause.clock
            result = await self._plan(reader, saved, options, described)
            arrays = await self._check_parts(reader)
            try:
                async with self._writer.staging():
                    await self._make_missing()
                    tables = await self._stage(reader)
                    await self._reserve(arrays)
                    await self._writer.tell_all("begin_load", {})
                    await self._overwrite(reader)
                    await self._writer.tell_all("end_load", {"clock": step, "tables": tables})
            except BaseException:
                await self._undo()
                raise
        return dataclasses.replace(result, step=step)

    async def _plan(
        self,
        reader: Reader,
        saved: Mapping[str, AnySpec],
        options: LoadOptions,
        described: Mapping[str, Array | None],
    ) -> LoadResult:
        """Finds the job's counterpart of each entry, or raises if they do not fit."""
        found = await self._parameters.find_all(await self._parameters.names())
        placements = {each.spec.name: each for each in found}
        present = {name: self._as_declared(each) for name, each in placements.items()}
        wrapped = await self._models(present if options.is_warm_start else {}, described)
        replaceable = [
            name
            for name, each in present.items()
            if (options.is_warm_start or each != saved.get(name, each))
            and await self._may_replace(placements[name])
        ]
        plan = matching.match(reader, saved, present, replaceable, wrapped, options)
        self._loads = plan.loads
        for name in filter(placements.__contains__, plan.loads):
            if isinstance(spec := plan.loads[name].spec, Spec) and spec != present[name]:
                await self._parameters.drop(placements[name], check_only=True)
                self._outdated.append(placements[name])
            else:
                self._placed[name] = placements[name]
        return plan.result

    def _as_declared(self, placement: Placement) -> AnySpec:
        """A seed that a table has from an earlier load or run is not the script's choice."""
        if not isinstance(placement, TablePlacement):
            return placement.spec
        seed = self._parameters.seeds.get(name := placement.spec.name, default_seed(name))
        return dataclasses.replace(placement.table, seed=seed)

    async def _models(
        self, present: Mapping[str, AnySpec], described: Mapping[str, Array | None]
    ) -> list[matching.OwnModel]:
        """Returns the job's models as the wrappers have them, or else as the servers do."""

        async def value_of(name: str) -> Array:
            value = described.get(name)
            return await self._parameters.pull(name, None) if value is None else value

        layouts = {
            name.rpartition("/")[0]: json.loads((await value_of(name)).tobytes())
            for name in dict.fromkeys([*described, *present])
            if name.rpartition("/")[2] == LAYOUT
        }
        return [
            matching.OwnModel(owners, layout, await value_of(layout.packed))
            for owners, layout in models.shared(layouts, present)
        ]

    async def _may_replace(self, placement: Placement) -> bool:
        """Says whether a parameter is plain state that no trainer has an array for."""
        is_used = placement.optimizer or placement.spec.name in self._parameters.registered
        if is_used or isinstance(placement, TablePlacement):
            return False
        await self._pause.renew()
        try:
            await self._parameters.drop(placement, check_only=True)
        except InvalidArgument:
            return False
        return True

    def _pieces(self, reader: Reader, *kinds: str) -> Iterator[tuple[Load, Piece]]:
        """Yields the parts of these kinds that are wanted, as the job takes them."""
        by_source: dict[str, list[Load]] = {}
        for load in self._loads.values():
            if isinstance(load.source, str):
                by_source.setdefault(load.source, []).append(load)
            elif PARAMETER in kinds:
                yield load, Piece({"values": load.source}, 0, {})

        def is_wanted(entry: Entry) -> bool:
            return entry.kind in kinds and entry.name in by_source

        for part in reader.parts(is_wanted):
            for load in by_source[part.entry.name]:
                yield load, _adapted(load, Piece(part.rows, part.start, part.meta))

    async def _check_parts(self, reader: Reader) -> Counter[str]:
        """Returns how many arrays each parameter has beside its values."""
        arrays: Counter[str] = Counter()
        for load, piece in self._pieces(reader, PARAMETER, TABLE):
            await self._pause.renew()
            if isinstance(spec := load.spec, Spec):
                try:
                    piece.require_state_of(spec)
                    if spec.optimizer is not None:
                        piece.optimizer(spec.optimizer)
                except (Error, WireError) as error:
                    raise BadCheckpoint(f"{str(reader.folder)!r} is not whole: {error}") from None
                arrays[spec.name] = max(arrays[spec.name], len(piece.rows) - 1)
        return arrays

    async def _make(self, spec: AnySpec) -> None:
        await self._pause.renew()
        placement: Placement
        if isinstance(spec, TableSpec):
            self._new_tables.append(
                placement := await self._parameters.create_table(spec, alone=True)
            )
        else:
            placement, is_draft = await self._parameters.declare(
                spec, self._pause.doing, alone=True, frozen=True
            )
            if is_draft:
                self._drafts.append(placement)
        self._placed[spec.name] = placement

    async def _stage(self, reader: Reader) -> list[int]:
        """Loads the tables beside the live ones, and returns their ids."""
        ids, progress = [], {}
        for name, load in self._loads.items():
            if isinstance(load.spec, TableSpec):
                ids.append(self._placed[name].id)
                await self._writer.tell_all(
                    "clear_table", {"table": ids[-1], "seed": load.spec.seed}
                )
        for load, piece in self._pieces(reader, TABLE):
            table = self._placed[load.spec.name]
            assert isinstance(table, TablePlacement)
            if "ids" in piece.rows:
                await self._writer.send_rows(table, piece.rows)
            else:
                progress[table.id] = piece.meta
        for id, meta in progress.items():
            await self._writer.tell_all("finish_table", {"table": id, "progress": meta})
        return ids

    async def _reserve(self, arrays: Counter[str]) -> None:
        """Has each shard check that it has room for the parameters' state."""
        unplaced = [each.spec for name, each in self._loads.items() if name not in self._placed]
        nbytes = sum(s.nbytes * (2 + arrays[s.name]) for s in unplaced if isinstance(s, Spec))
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

    async def _overwrite(self, reader: Reader) -> None:
        while self._outdated:
            await self._parameters.drop(self._outdated.pop())
        await self._make_missing()
        for load, piece in self._pieces(reader, PARAMETER):
            await self._writer.send_block("load_block", self._placed[load.spec.name], piece)
        await self._pause.window.wait_for_requests()
        while self._drafts:
            await self._parameters.publish(draft := self._drafts.pop(0), self._pause.doing)
            await self._parameters.unbind(draft, self._pause.doing)

    async def _make_missing(self) -> None:
        taken = self._placed.keys() | {placement.spec.name for placement in self._outdated}
        for name, load in self._loads.items():
            if name not in taken:
                await self._make(load.spec)

    async def _undo(self) -> None:
        for draft in self._drafts:
            self._parameters.retract(draft)
        with contextlib.suppress(Error):
            for table in self._new_tables:
                await self._parameters.drop(table)


def _adapted(load: Load, piece: Piece) -> Piece:
    """Gives a saved piece the script's optimizer, and takes out the state that it cannot use."""
    rows, meta = piece.rows, piece.meta
    if load.fresh and isinstance(load.spec, TableSpec):
        rows = {key: rows[key] for key in rows if key in BY_ROW_WITHOUT_OPTIMIZER}
        meta = {"step": 0, "momentum_steps": 0, "fresh": True}
    elif load.fresh:
        kept = ("values", "master") if load.optimizer else ("values",)
        rows = {key: rows[key] for key in rows if key in kept or key.startswith(OUTER)}
        meta = {key: meta[key] for key in meta if key.startswith(OUTER)}
    if load.optimizer is not None:
        meta = {**meta, "optimizer": optimizers.to_fields(load.optimizer)}
    return Piece(rows, piece.start, meta)
