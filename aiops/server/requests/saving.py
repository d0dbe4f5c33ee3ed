"""Pausing a job, and reading its state for `save()`."""

from __future__ import annotations

from aiops import checks, protocol
from aiops.errors import InvalidArgument, JobNotFound
from aiops.protocol import Verdict
from aiops.protocol.pieces import Piece
from aiops.server.job.job import Job
from aiops.server.requests.registry import Requests
from aiops.server.requests.session import Session
from aiops.server.requests.tables import table_in
from aiops.server.store import contents
from wire import Message, WireError

requests = Requests()


@requests.serves("hold")
def pause(session: Session, message: Message) -> None:
    if (job := session.find_job()) is None:
        raise JobNotFound(f"the servers have no job {session.job_name!r}, so nothing is read")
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
    if session.link not in job.pauses.by_link:
        session.move = None  # A resize ends with its pause, since the job may have gone on.
    job.pauses.place(round, reply, message.fields.get("afresh") is True)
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


def _require_whole(job: Job | None) -> None:
    if job is not None and job.loading:
        raise InvalidArgument(
            f"a load() into job {job.name!r} has not finished, so its weights are a mixture, and "
            "nothing is saved; wait for it, or call load() again"
        )


def _send(session: Session, message: Message, piece: Piece) -> None:
    for fields, tensors in piece.messages():
        session.link.send(Message("piece", message.request, fields, tensors))
