"""Writes one shard's share of a job as a checkpoint, and reads it back."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from aiops.checkpoint import PARAMETER, TABLE, Entry, Part, Reader, Writer
from aiops.protocol import rows_per_chunk
from aiops.protocol.pieces import Piece
from aiops.protocol.placement import Placement
from aiops.protocol.tables import TableSpec
from aiops.server.job.job import Job
from aiops.server.persistence.format1 import ENTRY_META, PLACEMENT_ENTRY, SNAPSHOT_META
from aiops.server.persistence.states import EntryMeta, JobHeader, SnapshotMeta
from aiops.server.store import contents
from aiops.server.store.changes import FinishTable, LoadRows
from aiops.server.store.memory import Memory
from aiops.server.store.slices import finish
from aiops.server.store.store import Store
from aiops.server.store.tables import Table


def write(job: Job, folder: Path) -> None:
    store = job.store
    with Writer(folder, (store.shard, store.shards)) as writer:
        if job.arbiter is not None:
            for placement, is_draft in job.arbiter.directory.listing():
                meta = EntryMeta(placement.id, placement.shards, draft=is_draft)
                writer.add(_entry(PLACEMENT_ENTRY, placement, meta))
        # Of two with one name, the older is left over from a directory that a crash has lost.
        for parameter in {each.name: each for each in store.parameters.values()}.values():
            placement = parameter.placement
            meta = EntryMeta(placement.id, placement.shards, unfilled=sorted(parameter.unfilled))
            entry = _entry(PARAMETER, placement, meta)
            for index in range(len(parameter.blocks)):
                writer.write(Part(entry, *contents.piece_of(parameter, index)))
        for table in {each.name: each for each in store.tables.values()}.values():
            _write_table(writer, table)
        header = JobHeader(job.name, job.uid, job.servers, job.loading)
        dropped = list(store.dropped) or None
        whole = SnapshotMeta(job.clock, header, job.changes, job.crash, job.finished, dropped)
        writer.commit(SNAPSHOT_META.encode(whole))


def read(folder: Path, memory: Memory) -> Job:
    with Reader(folder) as reader:
        meta, shard = SNAPSHOT_META.decode(reader.meta), reader.shard[0] if reader.shard else 0
        job = Job(meta.job.name, meta.job.uid, meta.job.servers, shard, memory)
        job.clock, job.changes, job.loading = meta.step, meta.changes, meta.job.loading
        job.crash = job.last_crash = meta.crash
        job.finished, job.store.dropped = meta.finished, dict.fromkeys(meta.dropped or ())
        for entry in reader.entries:
            _create(job, entry)
        for part in reader.parts():
            _fill(job.store, part)
        for entry in reader.entries:
            if entry.kind == PARAMETER:
                described = ENTRY_META.decode(entry.meta)
                job.store.parameters[described.id].unfilled = set(described.unfilled or ())
    return job


def _entry(kind: str, placement: Placement, meta: EntryMeta) -> Entry:
    return Entry(kind, placement.spec.name, placement.spec.to_fields(), ENTRY_META.encode(meta))


def _write_table(writer: Writer, table: Table) -> None:
    entry = Entry(TABLE, table.name, table.spec.to_fields(), ENTRY_META.encode(EntryMeta(table.id)))
    cursor: int | None = 0
    while cursor is not None:
        chunk, cursor = table.scan(cursor, 8 * rows_per_chunk(4 * table.spec.dim), saving=True)
        if len(chunk["ids"]):
            writer.write(Part(entry, chunk))
    writer.write(Part(entry, meta=table.progress()))


def _create(job: Job, entry: Entry) -> None:
    directory, meta = job.arbiter and job.arbiter.directory, ENTRY_META.decode(entry.meta)
    if entry.kind == TABLE:
        table = job.store.open_table(meta.id, TableSpec.from_fields(entry.spec))
        if directory:
            directory.tables[table.name] = table
        return
    placement = Placement(meta.id, entry.parameter, np.array(meta.owners, "<u2"))
    if entry.kind == PARAMETER:
        job.store.add_parameter(placement)
    elif directory:
        directory.reinstate(placement, bool(meta.draft))


def _fill(store: Store, part: Part) -> None:
    id = ENTRY_META.decode(part.entry.meta).id
    if part.entry.kind != TABLE:
        parameter = store.parameters[id]
        index = parameter.index_of(parameter.placement.block_at(part.start))
        store.load_block(parameter, index, Piece(part.rows, part.start, part.meta))
    elif part.rows:
        store.apply(LoadRows(store.tables[id], dict(part.rows)))
    else:
        finish(store.apply(FinishTable(store.tables[id], part.meta)))
