"""Streams a job's state from its servers into a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from aiops.checkpoint import PARAMETER, TABLE, Entry, Part, Writer
from aiops.checkpoint.disk import PathLike
from aiops.client.cluster import Cluster
from aiops.client.parameters import Parameters, require_storable
from aiops.client.pause import Pause
from aiops.client.reading import StateReader
from aiops.device import wire_dtype
from aiops.errors import InvalidArgument
from aiops.protocol.pieces import Piece
from aiops.protocol.placement import Placement
from aiops.protocol.spec import Spec
from aiops.protocol.tables import TablePlacement
from wire import Array


async def save(
    cluster: Cluster,
    parameters: Parameters,
    path: PathLike,
    local: Mapping[str, tuple[Array, Array]],
    given: Mapping[str, Array | None],
    step: int | None,
) -> None:
    """Writes a checkpoint. `local` has this trainer's unsent progress, as `local_weights()`
    gives it. `given` values take the place of the servers', and may also be new, or None to leave
    a name out. `step` likewise takes the place of the job's."""
    pause = Pause(cluster, "save()")
    entries: dict[Placement, Entry] = {}
    overrides: dict[str, Array] = {}

    async def plan() -> list[tuple[Entry, Array]]:
        """Fills in the entries to be read, and returns those that only this client has."""
        extra = dict(given)
        for name in await parameters.names():
            placement = await parameters.find(name, fresh=True)
            spec, value = placement.spec, given.get(name)
            if isinstance(placement, TablePlacement):
                if name not in given:
                    entries[placement] = Entry(TABLE, name, placement.table.to_fields())
                continue
            if value is not None and (value.shape, value.dtype) == (spec.shape, spec.dtype):
                overrides[name] = value.ravel()
                require_storable(spec, overrides[name])
                del extra[name]
            if name not in extra:
                entries[placement] = Entry(PARAMETER, name, spec.to_fields())
        return [_plain(name, value) for name, value in extra.items() if value is not None]

    async def work() -> None:
        extra = await plan()
        if not entries and not extra:
            raise InvalidArgument(
                f"job {cluster.settings.job!r} has no parameter and no table, so there is nothing "
                "to save, and the folder is left as it is; check the job's name and servers"
            )
        with Writer(path) as writer:

            def write(placement: Placement, piece: Piece) -> None:
                name, span = placement.spec.name, slice(piece.start, piece.start + piece.length)
                if name in overrides:
                    piece = _with_values(piece, overrides[name][span])
                elif name in local:
                    weights, base = (each[span] for each in local[name])
                    # The servers' values are the base, unless they have been assigned since.
                    stored = piece.rows["values"].astype(base.dtype)
                    with np.errstate(all="ignore"):
                        moved = np.where(stored == base, weights, stored + (weights - base))
                    piece = _with_values(piece, moved)
                writer.write(Part(entries[placement], *piece))

            reader = StateReader(pause, write)
            for placement, entry in entries.items():
                writer.add(entry)
                await reader.read(placement)
            await reader.finish()
            for entry, flat in extra:
                writer.write(Part(entry, {"values": flat}))
            writer.commit({"step": pause.clock if step is None else step})

    await pause.run(work)


def _plain(name: str, value: Array) -> tuple[Entry, Array]:
    spec = Spec(name, value.shape, wire_dtype(f"the value of {name!r}", value.dtype), None)
    return Entry(PARAMETER, name, spec.to_fields()), value.astype(spec.dtype, copy=False).ravel()


def _with_values(piece: Piece, values: Array) -> Piece:
    """Returns the piece with other weights. Master weights stay where the rounded ones do."""
    rows = dict(piece.rows)
    rows["values"] = values.astype(piece.rows["values"].dtype, copy=False)
    if (master := rows.get("master")) is not None:
        changed = (rows["values"] != piece.rows["values"]) | (values.dtype == master.dtype)
        master[changed] = values[changed]
    return piece._replace(rows=rows)
