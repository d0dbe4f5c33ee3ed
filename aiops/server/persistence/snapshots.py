"""Writes one shard's share of a job as a checkpoint, and reads it back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from aiops.checkpoint import PARAMETER, TABLE, Entry, Part, Reader, Writer
from aiops.protocol import rows_per_chunk
from aiops.protocol.pieces import Piece
from aiops.protocol.placement import Placement
from aiops.protocol.tables import TableSpec
from aiops.server.job.job import Job
from aiops.server.job.residence import Residence
from aiops.server.persistence.format1 import ENTRY_META, PLACEMENT_ENTRY, SNAPSHOT_META
from aiops.server.persistence.states import EntryMeta, JobHeader, SnapshotMeta
from aiops.server.store import contents
from aiops.server.store.changes import FinishTable, LoadRows
from aiops.server.store.memory import Memory
from aiops.server.store.slices import Work, finish
from aiops.server.store.store import Store
from aiops.server.store.tables import Table


def write(job: Job, folder: Path) -> None:
    with Writer(folder, (job.store.shard, job.store.shards)) as writer:
        for entry in placements_of(job):
            writer.add(entry)
        for part in parts_of(job.store):
            writer.write(part)
        writer.commit(meta_of(job))


def read(folder: Path, memory: Memory) -> Job:
    with Reader(folder) as reader:
        job = empty_job(reader.meta, reader.shard[0] if reader.shard else 0, memory)
        for entry in reader.entries:
            if entry.kind != PLACEMENT_ENTRY:
                create(job.store, entry)
        for part in reader.parts():
            finish(filling(job.store, part))
        for entry in reader.entries:
            note_unfilled(job.store, entry)
        describe(job, reader.meta, [e for e in reader.entries if e.kind == PLACEMENT_ENTRY])
    return job


def meta_of(job: Job) -> dict[str, Any]:
    header = JobHeader(job.name, job.uid, job.servers, job.loading)
    dropped = list(job.store.dropped) or None
    whole = SnapshotMeta(job.clock, header, job.changes, job.crash, job.finished, dropped)
    whole = whole._replace(residence=job.residence.to_fields())
    return dict(SNAPSHOT_META.encode(whole))


def placements_of(job: Job) -> Iterator[Entry]:
    for placement, is_draft in job.arbiter.directory.listing() if job.arbiter else ():
        meta = EntryMeta(placement.id, placement.shards, draft=is_draft)
        yield _entry(PLACEMENT_ENTRY, placement, meta)


def parts_of(store: Store) -> Iterator[Part]:
    """Yields all that the store has. The parts of one entry follow each other."""
    # Of two with one name, the older is left over from a directory that a crash has lost.
    for parameter in {each.name: each for each in store.parameters.values()}.values():
        placement = parameter.placement
        meta = EntryMeta(placement.id, placement.shards, unfilled=sorted(parameter.unfilled))
        entry = _entry(PARAMETER, placement, meta)
        for index in range(len(parameter.blocks)):
            yield Part(entry, *contents.piece_of(parameter, index))
    for table in {each.name: each for each in store.tables.values()}.values():
        yield from _parts_of_table(table)


def empty_job(meta: dict[str, Any], shard: int, memory: Memory) -> Job:
    header = SNAPSHOT_META.decode(meta).job
    return Job(header.name, header.uid, header.servers, shard, memory)


def create(store: Store, entry: Entry) -> None:
    """Makes a parameter or table, for `filling()`."""
    if entry.kind == TABLE:
        store.open_table(ENTRY_META.decode(entry.meta).id, TableSpec.from_fields(entry.spec))
    else:
        store.add_parameter(_placement(entry))


def filling(store: Store, part: Part) -> Work[None]:
    id = ENTRY_META.decode(part.entry.meta).id
    if part.entry.kind != TABLE:
        parameter = store.parameters[id]
        index = parameter.index_of(parameter.placement.block_at(part.start))
        store.load_block(parameter, index, Piece(part.rows, part.start, part.meta))
    elif part.rows:
        store.apply(LoadRows(store.tables[id], dict(part.rows)))
    else:
        yield from store.apply(FinishTable(store.tables[id], part.meta))


def note_unfilled(store: Store, entry: Entry) -> None:
    """Follows an entry's last part: a draft may have blocks that were never assigned."""
    if entry.kind == PARAMETER:
        described = ENTRY_META.decode(entry.meta)
        store.parameters[described.id].unfilled = set(described.unfilled or ())


def describe(job: Job, stored: dict[str, Any], placements: Iterable[Entry]) -> None:
    """Gives a job whose store is filled the rest of its snapshot."""
    meta = SNAPSHOT_META.decode(stored)
    job.clock, job.changes, job.loading = meta.step, meta.changes, meta.job.loading
    job.crash = job.last_crash = meta.crash
    job.residence = Residence.from_fields(meta.residence)
    job.finished, job.store.dropped = meta.finished, dict.fromkeys(meta.dropped or ())
    if job.arbiter is not None:
        directory = job.arbiter.directory
        directory.tables = {table.name: table for table in job.store.tables.values()}
        for entry in placements:
            directory.reinstate(_placement(entry), bool(ENTRY_META.decode(entry.meta).draft))


def _entry(kind: str, placement: Placement, meta: EntryMeta) -> Entry:
    return Entry(kind, placement.spec.name, placement.spec.to_fields(), ENTRY_META.encode(meta))


def _placement(entry: Entry) -> Placement:
    meta = ENTRY_META.decode(entry.meta)
    return Placement(meta.id, entry.parameter, np.array(meta.owners, "<u2"))


def _parts_of_table(table: Table) -> Iterator[Part]:
    entry = Entry(TABLE, table.name, table.spec.to_fields(), ENTRY_META.encode(EntryMeta(table.id)))
    cursor: int | None = 0
    while cursor is not None:
        chunk, cursor = table.scan(cursor, 8 * rows_per_chunk(4 * table.spec.dim), saving=True)
        if len(chunk["ids"]):
            yield Part(entry, chunk)
    yield Part(entry, meta=table.progress())
