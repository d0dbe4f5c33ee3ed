"""Requests about one embedding table. A step's lookups and gradients are in `row_batches`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from aiops import checks, protocol
from aiops.protocol.placement import BLOCK_BYTES_MAX
from aiops.protocol.spec import FLOAT32, INT64
from aiops.protocol.tables import TABLE_IDS, TableSpec
from aiops.server.job.pending import PendingIds
from aiops.server.requests.registry import Requests, tensors
from aiops.server.requests.session import Session
from aiops.server.store.changes import AssignIds, DeleteIds
from aiops.server.store.slices import Work
from aiops.server.store.tables import Chunk, Table
from aiops.server.store.tables.digest import digest_of
from wire import Array, Message, WireError
from wire.frames import Descriptor

requests = Requests()


def _for_rows(session: Session, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
    """Gives room for ids, and in an assignment for their values."""
    count, width = wanted[0][1], table_in(session, message).dim
    require_fit(count, count * width)
    ids = np.empty(count, INT64)
    return [ids] if len(wanted) == 1 else [ids, np.empty(count * width, FLOAT32)]


@requests.serves("declare_table", changes=True)
def declare_table(session: Session, message: Message) -> None:
    member, spec = session.trainer()[1], TableSpec.from_fields(message.fields)
    table = session.arbiter().directory.declare_table(
        member, spec, message.fields.get("alone") is True
    )
    session.reply(message).send({"table": table.id, **table.spec.to_fields(), "declared": True})


@requests.serves("open_table")
def open_table(session: Session, message: Message) -> None:
    job, id = session.find_job(), message.get("table", int)
    if job is not None and job.arbiter is not None:
        session.require_not_dropped(id)
    if (
        job is None
        or id not in TABLE_IDS
        or (job.arbiter is not None and id not in job.store.tables)
    ):
        raise WireError("a table is opened under the id that the arbiter gave it")
    table = job.store.open_table(id, spec := TableSpec.from_fields(message.fields))
    if is_declared := message.fields.get("declared") is True:  # A look-up's may be out of date.
        session.trainer()[0].redeclare_table(table, spec)
    if session.member is not None and table.optimizer is not None:
        gradients = session.trainer()[1].gradients
        if id not in gradients:
            gradients[id] = PendingIds(table, job.store.memory)
    if is_declared and table.exceeds_its_share:
        job.changes += 1
        job.tidy(table, session.reply(message).send)
    else:
        session.reply(message).send()


@requests.serves("claim_ids", _for_rows)
def claim_ids(session: Session, message: Message) -> None:
    session.writer()
    table, (ids,) = table_in(session, message), tensors(message, 1)
    require_own(table, ids)
    table.claim(session.link, ids)
    session.reply(message).send()


@requests.serves("unclaim_ids")
def unclaim_ids(session: Session, message: Message) -> None:
    table_in(session, message).unclaim(session.link)
    session.reply(message).send()


@requests.serves("assign_ids", _for_rows, changes=True)
def assign_ids(session: Session, message: Message) -> None:
    store, table, (ids, values) = (
        session.writer().store,
        table_in(session, message),
        tensors(message, 2),
    )
    require_own(table, ids)
    store.apply(AssignIds(table, ids, values, session.link))
    session.reply(message).send()


@requests.serves("delete_ids", _for_rows, changes=True)
def delete_ids(session: Session, message: Message) -> None:
    store, table, (ids,) = session.writer().store, table_in(session, message), tensors(message, 1)
    require_own(table, ids)
    count = store.apply(DeleteIds(table, ids))
    session.reply(message).send({"count": count, "untidy": table.storage.is_worth_packing})


@requests.serves("tidy_table")
def tidy_table(session: Session, message: Message) -> None:
    session.writer().tidy(table_in(session, message), session.reply(message).send)


@requests.serves("begin_scan")
def begin_scan(session: Session, message: Message) -> None:
    session.begin_scan(table_in(session, message))
    session.reply(message).send()


@requests.serves("end_scan", answered=False)
def end_scan(session: Session, message: Message) -> None:
    id = message.get("table", int)
    for table in [table for table in session.scans if table.id == id][:1]:
        session.end_scan(table)


@requests.serves("count_ids")
def count_ids(session: Session, message: Message) -> None:
    table, reply = table_in(session, message), session.reply(message)
    assert session.job is not None

    def answering() -> Work[None]:
        reply.send({"count": (yield from table.counting())})

    session.job.backlog.start(answering())


@requests.serves("scan_ids")
def scan_ids(session: Session, message: Message) -> None:
    chunk, cursor = _scan(session, message)
    session.reply(message).send({"cursor": cursor}, (chunk["ids"], chunk["values"].ravel()))


@requests.serves("digest_ids")
def digest_ids(session: Session, message: Message) -> None:
    chunk, cursor = _scan(session, message)
    digest = digest_of(chunk["ids"], chunk["values"])
    session.reply(message).send({"cursor": cursor, "digest": digest})


def _scan(session: Session, message: Message) -> tuple[Chunk, int | None]:
    table = table_in(session, message)
    cursor = checks.integer("cursor", message.get("cursor", int), 0, 1 << 62)
    return table.scan(cursor, 4 * protocol.rows_per_chunk(4 * table.spec.dim))


def table_in(session: Session, message: Message) -> Table:
    return table_of(session, message.get("table", int))


def table_of(session: Session, id: int) -> Table:
    job = session.find_job()
    if job is None or id not in job.store.tables:
        session.require_not_dropped(id)
        raise WireError(f"table {id} is not open on this server")
    return job.store.tables[id]


def require_fit(ids: int, values: int) -> None:
    if ids * INT64.itemsize + values * FLOAT32.itemsize > BLOCK_BYTES_MAX:
        raise WireError(f"{ids} rows in one message: the limit is {BLOCK_BYTES_MAX} bytes")


def require_own(table: Table, ids: Array) -> None:
    if not table.owns(ids):
        raise WireError(f"an id of table {table.name!r} belongs to another server")
