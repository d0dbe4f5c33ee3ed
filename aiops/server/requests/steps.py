"""The end of a step: in a round, or where pushes are applied as they arrive."""

from __future__ import annotations

from typing import Any

from aiops import checks
from aiops.errors import InvalidArgument
from aiops.protocol import PARAMETERS_MAX, Verdict, max_norm_in
from aiops.server.job.backlog import Task
from aiops.server.job.commits import Commit, Sent
from aiops.server.job.job import Job
from aiops.server.job.link import Reply
from aiops.server.job.members import Member
from aiops.server.requests.registry import Requests
from aiops.server.requests.session import Session
from aiops.server.store.slices import Work
from wire import Message, WireError
from wire.frames import items

requests = Requests()

_NO_ENTRY: list[Any] = [None] * 3


@requests.serves("tune", answered=False, changes=True)
def tune(session: Session, message: Message) -> None:
    job, member = session.trainer()
    job.propose(member, items(message.fields, "params", int), message.get("values", dict))


@requests.serves("commit")
def commit(session: Session, message: Message) -> None:
    job, member = _trainer(session, rounds=True)
    step, skip = message.get("step", int), message.get("skip", bool)
    scale = checks.number("scale", message.fields.get("scale"), positive=True)
    sent = _sent(message)
    if step != job.round.number:
        raise WireError(f"a commit of step {step}, but this server is at {job.round.number}")
    member.max_norm = max_norm_in(message.fields) if "max_norm" in message.fields else None
    if job.round.eager and (skip or scale != 1 or member.max_norm):
        raise WireError("an eager round cannot be skipped, scaled or clipped")
    if job.arbiter is None:
        verdict = Verdict.from_fields(message.get("verdict", dict))
        if verdict.step != step or member.id not in verdict.members:
            raise WireError("a commit with the verdict of another round")
        job.accept(verdict, session.now)
    member.leaving = message.fields.get("leaving") is True
    clock = _clock(message) if "clock" in message.fields else member.clock + 1
    early = message.fields.get("early") is True
    if early and "into" in message.fields:
        raise WireError("a commit has `early` or `into`, not both")
    commit = Commit(session.reply(message), scale, sent, clock, early=early)
    if "deferred" in message.fields:
        commit.deferred = items(message.fields, "deferred", int)
        if len(commit.deferred) > PARAMETERS_MAX:
            raise WireError(f"a commit defers at most {PARAMETERS_MAX} parameters")
    job.commit(member, commit, skip, session.now)


@requests.serves("preview", answered=False)
def preview(session: Session, message: Message) -> None:
    job, member = session.trainer()
    if message.get("step", int) == job.round.number and not job.loading:
        job.round.preview(member, _sent(message))


@requests.serves("clip", answered=False)
def clip(session: Session, message: Message) -> None:
    job, squared = session.trainer()[0], message.get("squared", float)
    if squared < 0:
        raise WireError("a squared norm cannot be negative")
    if message.get("step", int) == job.round.number:  # Else another trainer was quicker.
        job.round.clip(squared)


@requests.serves("advance", changes=True)
def advance(session: Session, message: Message) -> None:
    job, member = _trainer(session, rounds=False)
    clock, reply = _clock(message), session.reply(message)
    if not (job.backlog.tasks and job.backlog.involves(member)):
        _advance(job, member, clock, reply)
        return
    if sum(each.op == "advance" for each in session.unanswered.values()) > 1:
        raise WireError("a trainer advances once at a time")

    def behind_its_pushes() -> Work[None]:
        yield from ()
        if member.present:
            _advance(job, member, clock, reply)

    job.backlog.tasks.append(Task(behind_its_pushes(), member))


def _advance(job: Job, member: Member, clock: int, reply: Reply) -> None:
    job.clock = max(job.clock, clock)
    if job.arbiter is None:
        reply.send(member.take_faults().to_fields(), urgent=True)
    else:
        job.arbiter.clocks.advance(member, clock, reply, member.take_faults().to_fields())
        job.arbiter.meetings.standby.reconsider()


@requests.serves("await_slowest")
def await_slowest(session: Session, message: Message) -> None:
    member = _trainer(session, rounds=False)[1]
    session.arbiter().clocks.wait(member, _clock(message), session.reply(message))


@requests.serves("refresh")
def refresh(session: Session, message: Message) -> None:
    job, member = _trainer(session, rounds=False)
    job.immediate.refresh(member, items(message.fields, "params", int), session.reply(message))


def _trainer(session: Session, rounds: bool) -> tuple[Job, Member]:
    job, member = session.trainer()
    if job.has_rounds != rounds:
        raise WireError(f"this request has no place in {type(job.mode).__name__} mode")
    if job.loading:
        raise InvalidArgument(
            f"a load() into job {job.name!r} has not finished, so its weights are a mixture; "
            "connect again, and call load() or delete_job()"
        )
    return job, member


def _sent(message: Message) -> Sent:
    sent = {}
    for entry in message.get("sent", list):
        param, dense, sparse = entry if type(entry) is list and len(entry) == 3 else _NO_ENTRY
        if not type(param) is type(dense) is type(sparse) is int or dense < 0:
            raise WireError("a commit lists [parameter, dense pushes, sparse pushes]")
        sent[param] = dense, sparse
    return sent


def _clock(message: Message) -> int:
    if not 0 <= (clock := message.get("clock", int)) < 1 << 62:
        raise WireError(f"a trainer cannot have taken {clock} steps")
    return clock
