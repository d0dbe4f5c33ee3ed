"""`save()` and `load()`. The client has the files, so no request names a path."""

from __future__ import annotations

from collections.abc import Sequence

from aiops import checks, protocol
from aiops.errors import InvalidArgument, JobNotFound
from aiops.protocol import Verdict, pieces
from aiops.protocol.pieces import Piece
from aiops.server.job.job import Job
from aiops.server.requests.registry import Requests
from aiops.server.requests.session import Session
from aiops.server.requests.tables import require_own, table_in
from aiops.server.store import contents
from aiops.server.store.changes import ClearTable, FinishTable, LoadRows
from wire import Array, Message, WireError
from wire.frames import Descriptor

requests = Requests()


def _for_piece(session: Session, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
    _loading(session)
    return pieces.landing(wanted)


@requests.serves("hold")
def pause(session: Session, message: Message) -> None:
    if (job := session.find_job()) is None:
        raise JobNotFound(f"the servers have no job {session.job_name!r}, so nothing is saved")
    if message.fields.get("round") is None:
        round = session.arbiter().step
    else:
        round = message.get("round", int)
    if message.fields.get("verdict") is not None:  # Its trainers may all have died.
        if job.arbiter is not None:
            raise WireError("the server with the lowest id takes no verdict")
        job.accept(Verdict.from_fields(message.get("verdict", dict)), session.now)
    reply = session.reply(message)
    if job.arbiter is not None and job.arbiter.last_verdict is not None:
        reply.tell("verdict", job.arbiter.last_verdict.to_fields())
    job.pauses.place(round, reply)
    job.reconsider(session.now)


@requests.serves("lift")
def lift(session: Session, message: Message) -> None:
    intact = session.job is not None and session.job.lift(session.link, session.now)
    session.reply(message).send({"held": intact})


@requests.serves("save_block")
def save_block(session: Session, message: Message) -> None:
    parameter, job = session.parameter(message), session.job
    assert job is not None
    _require_whole(job)
    piece = contents.piece_of(parameter, parameter.index_of(message.get("block", int)))
    if not (job.has_rounds and session.link in job.pauses.by_link) or "master" in piece.rows:
        piece = piece._replace(rows={name: each.copy() for name, each in piece.rows.items()})
    _send(session, message, piece)
    session.reply(message).send()


@requests.serves("save_rows")
def save_rows(session: Session, message: Message) -> None:
    table = table_in(session, message)
    _require_whole(session.job)
    cursor = checks.integer("cursor", message.get("cursor", int), 0, 1 << 62)
    limit = 2 * protocol.rows_per_chunk(4 * table.spec.dim)
    chunk, following = table.scan(cursor, limit, saving=True)
    _send(session, message, Piece(chunk, 0, {}))
    session.reply(message).send({"cursor": following, "progress": table.progress()})


@requests.serves("begin_load", changes=True)
def begin_load(session: Session, message: Message) -> None:
    (job := session.trainer()[0]).begin_load()
    for link, other in job.pauses.by_link.items():  # A save in progress must fail.
        other.broken |= link is not session.link
    session.reply(message).send()


@requests.serves("load_block", _for_piece, changes=True)
def load_block(session: Session, message: Message) -> None:
    job, parameter = _loading(session), session.parameter(message)
    index, piece = parameter.index_of(message.get("block", int)), Piece.read(message)
    job.store.load_block(parameter, index, piece)
    session.reply(message).send()


@requests.serves("clear_table")
def clear_table(session: Session, message: Message) -> None:
    _loading(session).store.apply(ClearTable(table_in(session, message)))
    session.reply(message).send()


@requests.serves("load_rows", _for_piece, changes=True)
def load_rows(session: Session, message: Message) -> None:
    store = _loading(session).store
    table, piece = table_in(session, message), Piece.read(message)
    if "ids" not in piece.rows:
        raise WireError("a piece of a table has ids")
    require_own(table, piece.rows["ids"])
    store.apply(LoadRows(table, dict(piece.rows)))
    session.reply(message).send()


@requests.serves("finish_table")
def finish_table(session: Session, message: Message) -> None:
    store = _loading(session).store
    store.apply(FinishTable(table_in(session, message), message.get("progress", dict)))
    session.reply(message).send()


@requests.serves("end_load", changes=True)
def end_load(session: Session, message: Message) -> None:
    _loading(session).end_load(checks.integer("step", message.get("clock", int), 0, 1 << 62))
    session.reply(message).send()


def _require_whole(job: Job | None) -> None:
    if job is not None and job.loading:
        raise InvalidArgument(
            f"a load() into job {job.name!r} has not finished, so its weights are a mixture, and "
            "nothing is saved; wait for it, or call load() again"
        )


def _loading(session: Session) -> Job:
    if not (job := session.trainer()[0]).loading:
        raise WireError("'begin_load' must come first")
    return job


def _send(session: Session, message: Message, piece: Piece) -> None:
    for fields, tensors in piece.messages():
        session.link.send(Message("piece", message.request, fields, tensors))
