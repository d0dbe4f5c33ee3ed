"""A step's lookups and gradients, each with the rows of any number of tables."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import attrgetter, mul
from typing import TypeAlias, cast

import numpy as np

from aiops.errors import Error, JobDeleted, UnknownName
from aiops.kernels import codecs
from aiops.protocol.compression import WORD
from aiops.protocol.spec import FLOAT32, INT64
from aiops.server.job.pending import PendingIds, add_push
from aiops.server.requests.pushes import admit_rows, layout_in, merged_in
from aiops.server.requests.registry import Requests
from aiops.server.requests.session import Session
from aiops.server.requests.tables import require_fit, require_own, table_of
from aiops.server.store.memory import Buffer
from aiops.server.store.tables import Push, RowBatch, Table
from wire import Array, Message, WireError
from wire.frames import LASTING, Descriptor, items

requests = Requests()

_DIM, _ID = attrgetter("dim"), attrgetter("id")
_Named: TypeAlias = tuple[list[Table], list[int], int]


def _for_pull(session: Session, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
    """Gives room for ids, and perhaps for the checksums of their rows."""
    message.tag = _, sizes, _ = _named(session, message)
    count = sum(sizes)
    return [np.empty(count, INT64) for _ in wanted[:2]]


def _for_push(session: Session, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
    """Gives room for ids, perhaps for their counts, and for their values."""
    message.tag = tables, sizes, size = _named(session, message)
    integers = [np.empty(sum(sizes), INT64) for _ in range(2 if len(wanted) == 3 else 1)]
    if wanted[-1][0] == WORD:
        if len({*map(_DIM, tables)}) > 1:
            raise WireError("the tables of a compressed push must have one width")
        return [*integers, np.empty(sum(sizes) * layout_in(message, tables[0].dim).row_words, WORD)]
    # The ids are copied in any case: they are checked, and the client could change them after.
    is_lasting = message.places is not None and message.places[-1][1] == LASTING
    if is_lasting and message.shared and wanted[-1] == (FLOAT32, size):
        return [*integers, message.shared[-1]]
    return [*integers, np.empty(size, FLOAT32)]


@requests.serves("pull_ids", _for_pull)
def pull_ids(session: Session, message: Message) -> None:
    if not message.tensors:
        raise WireError("'pull_ids' takes ids, and perhaps their checksums")
    (ids, *checksums), job, member = message.tensors, session.job, session.member
    batch, link, shared = _batch(session, message, ids), session.link, None
    if "into" in message.fields and not checksums:
        shared = link.shared_array(message.get("into", int), FLOAT32, batch.size)
    assert job is not None

    def rows() -> Sequence[Array] | Error:
        stored = job.store.tables
        if gone := [table for table in batch.tables if stored.get(table.id) is not table]:
            kind = UnknownName if gone[0].id in job.store.dropped else JobDeleted
            return kind(f"table {gone[0].name!r} was dropped meanwhile")
        tensors: Sequence[Array] = ()
        if checksums:
            tensors = batch.gather_changed(*checksums)
        elif shared is not None and link.may_touch():
            batch.gather(shared)
        elif job.may_read_later:
            tensors = [job.store.read_later(batch, np.empty(batch.size, FLOAT32))]
        else:
            tensors = [batch.gather(np.empty(batch.size, FLOAT32))]
        if member is not None and member.present:
            member.lookups.remember(batch)
        return tensors

    reply, nbytes = session.reply(message), ids.nbytes * (1 + len(message.tensors))
    answer = partial(reply.send_in_turn, rows, nbytes, FLOAT32.itemsize * batch.size)
    if message.fields.get("after") is None:
        answer()
    else:
        job.after_round(message.get("after", int), session.trainer()[1], answer, nbytes)


@requests.serves("push_ids", _for_push, answered=False)
def push_ids(session: Session, message: Message) -> None:
    if len(message.tensors) < 2:
        raise WireError("'push_ids' takes ids, perhaps their counts, and their values")
    (job, member), (ids, *counts, values) = session.trainer(), message.tensors
    batch, last = _batch(session, message, ids), message.get("last", bool)
    pendings = cast("list[PendingIds]", [*map(member.gradients.get, map(_ID, batch.tables))])
    if None in pendings:
        raise WireError("this session has not opened that table, or it has no optimizer")
    if counts and counts[0].min(initial=1) < 1:
        raise WireError("each id of a push has occurred at least once")
    if values.dtype == WORD:
        layout = layout_in(message, batch.tables[0].dim)
        values = codecs.decode(layout, values, np.empty(batch.size, FLOAT32))
    is_shared = message.shared is not None and values is message.shared[-1]
    buffer = Buffer(values, session.link if is_shared else job.store.memory)
    admit_rows(job, member, pendings)
    add_push(pendings, Push(batch, counts[0] if counts else None, buffer, message.request))
    member.last_push, whole = session.now, pendings if last else pendings[:-1]
    for pending in whole:
        pending.row_pushes += 1
    if whole and job.has_rounds:
        job.round.pushed(member, [pending.table.id for pending in whole], None)
    elif whole:
        job.immediate.apply_tables(member, whole, merged_in(job, message))


def _named(session: Session, message: Message) -> _Named:
    """Returns a message's tables, the number of ids of each, and the number of all their values."""
    ids, sizes = items(message.fields, "tables", int), items(message.fields, "sizes", int)
    if not 0 < len({*ids}) == len(ids) == len(sizes) or min(sizes) < 0:
        raise WireError("a batch names each of its tables once, and how many ids that has")
    stored = {} if (job := session.find_job()) is None else job.store.tables
    tables = [stored.get(id) or table_of(session, id) for id in ids]
    require_fit(sum(sizes), size := sum(map(mul, sizes, map(_DIM, tables))))
    return tables, sizes, size


def _batch(session: Session, message: Message, ids: Array) -> RowBatch:
    """Takes the tables that were found for the header, unless one has gone since."""
    tables, sizes, _ = cast("_Named", message.tag) or _named(session, message)
    message.tag = None  # It may be handled again, after a restart.
    assert session.job is not None
    if tables != [*map(session.job.store.tables.get, map(_ID, tables))]:
        raise UnknownName("a table was dropped while its ids were on their way")
    require_own(tables[0], ids)
    if (member := session.member) is None:
        return RowBatch(tables, sizes, ids)
    return member.lookups.batch(tables, sizes, ids)
