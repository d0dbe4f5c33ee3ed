"""Replacing a job's state, for `load()` and `assign_state()`. No request names a path.

A table is loaded beside the live one and then swapped in, so that a load which fails leaves it
as it was, and readers never see it half full. A parameter is overwritten in place, block by
block, once `reserve` has shown that there is room.
"""

from __future__ import annotations

from collections.abc import Sequence

from aiops import checks
from aiops.errors import Error, InvalidArgument, LimitExceeded
from aiops.protocol import pieces
from aiops.protocol.pieces import Piece
from aiops.server.job.job import Job
from aiops.server.requests.registry import Requests
from aiops.server.requests.session import Session
from aiops.server.requests.tables import require_own, table_in
from aiops.server.store import contents
from aiops.server.store.changes import FinishTable, LoadRows
from aiops.server.store.slices import Work
from aiops.server.store.tables import Table
from wire import Array, Message, WireError
from wire.frames import Descriptor, items

requests = Requests()


def _for_piece(session: Session, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
    session.loader()
    return pieces.landing(wanted)


@requests.serves("reserve")
def reserve(session: Session, message: Message) -> None:
    store = session.trainer()[0].store
    params, counts = items(message.fields, "params", int), items(message.fields, "arrays", int)
    if len(params) != len(counts) or not store.parameters.keys() >= set(params):
        raise WireError("'reserve' takes a count of arrays for each parameter of this server")
    arrays = {store.parameters[id]: count for id, count in zip(params, counts, strict=True)}
    store.require_room(arrays, message.get("bytes", int))
    session.reply(message).send()


@requests.serves("begin_load", changes=True)
def begin_load(session: Session, message: Message) -> None:
    (job := session.trainer()[0]).begin_load()
    job.pauses.break_others(session.link)
    session.reply(message).send()


@requests.serves("load_block", _for_piece, changes=True)
def load_block(session: Session, message: Message) -> None:
    job, parameter = session.loader(), session.parameter(message)
    _require_loading(job)
    index = parameter.index_of(message.get("block", int))
    job.store.load_block(parameter, index, Piece.read(message))
    session.reply(message).send()


@requests.serves("assign_state", _for_piece, changes=True)
def assign_state(session: Session, message: Message) -> None:
    job, parameter = session.trainer()[0], session.parameter(message)
    index = parameter.index_of(message.get("block", int))
    piece = Piece.read(message) if message.tensors else Piece({}, 0, message.get("meta", dict))
    contents.require_known_slots(parameter, piece)
    job.store.load_block(parameter, index, piece)
    if "values" in piece.rows:
        job.mark_stale(parameter, index)
    job.replacements += 1
    job.pauses.break_others(session.link)
    session.reply(message).send()


@requests.serves("clear_table")
def stage_table(session: Session, message: Message) -> None:
    member, table = session.trainer()[1], table_in(session, message)
    seed = message.fields.get("seed", table.spec.seed)
    if table.id in member.staged:
        member.staged.pop(table.id).release()
    member.staged[table.id] = table.blank(seed)
    session.reply(message).send()


@requests.serves("load_rows", _for_piece)
def load_rows(session: Session, message: Message) -> None:
    table, piece = _staged(session, message), Piece.read(message)
    if "ids" not in piece.rows:
        raise WireError("a piece of a table has ids")
    require_own(table, piece.rows["ids"])
    try:
        session.loader().store.apply(LoadRows(table, dict(piece.rows)))
    except LimitExceeded as error:
        if session.move is not None:
            raise
        raise LimitExceeded(
            f"{error}. Any rows that it has stay until the new ones are whole, so to load without "
            "room for both, drop() it first"
        ) from None
    session.reply(message).send()


@requests.serves("finish_table")
def finish_table(session: Session, message: Message) -> None:
    job, change = (
        session.loader(),
        FinishTable(_staged(session, message), message.get("progress", dict)),
    )

    def finishing() -> Work[None]:
        yield from job.store.apply(change)
        reply.send()

    reply = session.reply(message)
    job.backlog.start(finishing())  # All that can be refused comes in its first slice.


@requests.serves("swap_tables", changes=True)
def swap_tables(session: Session, message: Message) -> None:
    job, member = session.trainer()
    _require_staged(session, items(message.fields, "tables", int))
    order = items(message.fields, "order", int) if "order" in message.fields else None
    if order is not None and len(order) != 2:
        raise WireError(f"the order of 'swap_tables' has 2 numbers, got {len(order)}")
    job.swap_tables(member, order)
    session.reply(message).send()


@requests.serves("unstage")
def unstage(session: Session, message: Message) -> None:
    session.trainer()[1].unstage()
    session.reply(message).send()


@requests.serves("end_load", changes=True)
def end_load(session: Session, message: Message) -> None:
    job, member = session.trainer()
    _require_loading(job)
    clock = checks.integer("step", message.get("clock", int), 0, 1 << 62)
    named = items(message.fields, "tables", int) if "tables" in message.fields else []
    _require_staged(session, named)
    job.swap_tables(member)
    job.end_load(clock)
    session.reply(message).send()


def _require_loading(job: Job) -> None:
    if not job.loading:
        raise WireError("'begin_load' must come first")


def _require_staged(session: Session, ids: list[int]) -> None:
    staged = session.trainer()[1].staged
    if any(table.busy for table in staged.values()):
        raise InvalidArgument("a table that this client has loaded is not ready; wait for that")
    if not staged.keys() >= set(ids):
        raise Error("a server was restarted while a table was being loaded; load it again")


def _staged(session: Session, message: Message) -> Table:
    if session.move is not None:  # Nobody reads a job that is arriving.
        if (table := table_in(session, message)).busy:
            raise WireError("a table that is being finished takes nothing more")
        return table
    _require_staged(session, [id := message.get("table", int)])
    return session.trainer()[1].staged[id]
