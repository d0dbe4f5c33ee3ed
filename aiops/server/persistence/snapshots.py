"""One shard's share of a job, as a checkpoint."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from aiops.checkpoint import PARAMETER, TABLE, Entry, Part, Reader, Writer
from aiops.protocol import rows_per_chunk
from aiops.protocol.pieces import Piece
from aiops.protocol.placement import Placement
from aiops.protocol.tables import TableSpec
from aiops.server.job.job import Job
from aiops.server.job.updates.tables import JobTable
from aiops.server.store import contents
from aiops.server.store.memory import Memory
from aiops.server.store.parameter import Parameter

_PLACEMENT = "placement"  # The arbiter's directory, which covers the other shards too.


def write(job: Job, folder: Path) -> None:
    with Writer(folder, (job.shard, len(job.servers))) as writer:
        if job.arbiter is not None:
            for placement, is_draft in job.arbiter.directory.listing():
                writer.add(_entry(_PLACEMENT, placement, {"draft": is_draft}))
        # Of two with one name, the older is left over from a directory that a crash has lost.
        for parameter in {each.name: each for each in job.parameters.values()}.values():
            entry = _entry(PARAMETER, parameter.placement, {"unfilled": sorted(parameter.unfilled)})
            for index in range(len(parameter.blocks)):
                writer.write(Part(entry, *contents.piece_of(parameter, index)))
        for table in {each.name: each for each in job.tables.values()}.values():
            _write_table(writer, table)
        described = {key: getattr(job, key) for key in ("name", "uid", "servers", "loading")}
        writer.commit(
            {"step": job.clock, "job": described, "changes": job.changes, "crash": job.crash}
        )


def read(folder: Path, memory: Memory) -> Job:
    with Reader(folder) as reader:
        meta, described = reader.meta, reader.meta["job"]
        shard = reader.shard[0] if reader.shard else 0
        job = Job(described["name"], described["uid"], described["servers"], shard, memory)
        job.clock, job.changes, job.crash = meta["step"], meta["changes"], meta["crash"]
        job.loading, job.last_crash = described["loading"], job.crash
        for entry in reader.entries:
            _create(job, entry)
        for part in reader.parts():
            _fill(job, part)
        for entry in reader.entries:
            if entry.kind == PARAMETER:
                job.parameters[entry.meta["id"]].unfilled = set(entry.meta["unfilled"])
    return job


def _entry(kind: str, placement: Placement, meta: dict[str, Any]) -> Entry:
    meta = {"id": placement.id, "owners": placement.shards, **meta}
    return Entry(kind, placement.spec.name, placement.spec.to_fields(), meta)


def _write_table(writer: Writer, table: JobTable) -> None:
    entry = Entry(TABLE, table.name, table.spec.to_fields(), {"id": table.id})
    cursor: int | None = 0
    while cursor is not None:
        chunk, cursor = table.scan(cursor, 8 * rows_per_chunk(4 * table.spec.dim), saving=True)
        if len(chunk["ids"]):
            writer.write(Part(entry, chunk))
    writer.write(Part(entry, meta=table.progress()))


def _create(job: Job, entry: Entry) -> None:
    directory, id = job.arbiter and job.arbiter.directory, entry.meta["id"]
    if entry.kind == TABLE:
        job.open_table(id, spec := TableSpec.from_fields(entry.spec))
        if directory:
            directory.tables[spec.name] = id, spec
        return
    placement = Placement(id, entry.parameter, np.array(entry.meta["owners"], "<u2"))
    if entry.kind == PARAMETER:
        job.parameters[id] = Parameter(placement, job.shard)
    elif directory:
        directory.reinstate(placement, entry.meta["draft"])


def _fill(job: Job, part: Part) -> None:
    if part.entry.kind == TABLE:
        table = job.tables[part.entry.meta["id"]]
        if part.rows:
            table.restore(dict(part.rows))
        else:
            table.finish_restore(part.meta)
        return
    parameter, piece = (
        job.parameters[part.entry.meta["id"]],
        Piece(part.rows, part.start, part.meta),
    )
    job.charge(parameter.id, contents.bytes_to_restore(parameter, piece), parameter.name)
    contents.restore(parameter, parameter.index_of(parameter.placement.block_at(part.start)), piece)
