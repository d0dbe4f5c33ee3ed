"""What a server that stops hands to its next start, so that its clients notice only a pause."""

from __future__ import annotations

import time
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgpack
import numpy as np

from aiops.checkpoint import Entry, Part, Reader, Writer
from aiops.server.job.job import Job
from aiops.server.job.link import Link, Reply
from aiops.server.job.members import Member
from aiops.server.job.pauses import Pause
from aiops.server.links import ResumableLink
from aiops.server.persistence import rounds
from aiops.server.persistence.rounds import State, put, take
from wire import Array, Message
from wire.dtypes import CODES, DTYPES
from wire.outbox import payload_bytes

if TYPE_CHECKING:
    from aiops.server.service import Service

FORMAT = 1
_ENTRY = Entry("sessions", "sessions")
_ARRAY = 1
_LINE = "_attempt", "_patience", "_open"
_SESSION = "greeted", "done", "job_name", "timeout", "servers"
_IN_ROUNDS = "commit", "join"  # Other unanswered requests are simply handled again.


def write(service: Service, folder: Path) -> None:
    jobs = {name: rounds.suspend(job) for name, job in service.shard.jobs.items()}
    state = {"jobs": jobs, "lines": [_suspend(line) for line in service.resumable.values()]}
    with Writer(folder) as writer:
        count = 0

        def keep(array: Array) -> msgpack.ExtType:
            nonlocal count
            count += 1
            writer.write(Part(_ENTRY, {"data": array.ravel()}, meta={"array": count}))
            return msgpack.ExtType(_ARRAY, msgpack.packb([count, CODES[array.dtype]]))

        packed = np.frombuffer(msgpack.packb(state, default=keep), np.uint8)
        writer.write(Part(_ENTRY, {"data": packed}, meta={"array": 0}))
        changes = {name: job.changes for name, job in service.shard.jobs.items()}
        writer.commit({"format": FORMAT, "changes": changes})


def read(service: Service, folder: Path) -> bool:
    """False, with nothing done, if they do not belong to the jobs' snapshots or to this release."""
    jobs, cuts = service.shard.jobs, defaultdict[int, list[Array]](list)
    with Reader(folder) as reader:
        changes = {name: job.changes for name, job in jobs.items()}
        if reader.meta != {"format": FORMAT, "changes": changes}:
            return False
        for part in reader.parts():
            cuts[part.meta["array"]].append(part.rows["data"])

    def array(_: int, data: bytes) -> Array:
        number, code = msgpack.unpackb(data)
        return np.concatenate(cuts.pop(number, []) or [np.empty(0, DTYPES[code])])

    state = msgpack.unpackb(np.concatenate(cuts[0]), ext_hook=array, strict_map_key=False)
    now = time.monotonic()
    lines = [(_resume(service, saved, now), saved) for saved in state["lines"]]
    for name, job in jobs.items():
        own = {s["member"]: line for line, s in lines if line.session.job is job and s["member"]}
        _resume_job(job, state["jobs"][name], own, now)
    for line, _ in lines:
        for message in list(line.session.unanswered.values()):
            if message.op not in _IN_ROUNDS:
                line.session.handle(message, now)
    return True


def _resume_job(job: Job, state: State, lines: dict[int, ResumableLink], now: float) -> None:
    def caller(member: Member, request: int) -> Reply:
        session = lines[member.id].session
        return session.caller(session.unanswered[request])

    links: dict[int, Link] = dict(lines)
    for id, member in rounds.resume(job, state, links, caller, now).items():
        lines[id].session.member = member


def _suspend(line: ResumableLink) -> State:
    session, ledger = line.session, line.ledger
    job = session.job if session.shard.jobs.get(session.job_name) is session.job else None
    member = session.member if session.member is not None and session.member.present else None
    hold = job and job.holds.by_link.get(line)
    queued = [_pack(job, message) for message in line.outbox.take_all()]
    return {
        **take(line, _LINE),
        **take(session, _SESSION),
        "id": line.id,
        "has_job": job is not None and line in job.links,
        "member": member and member.id,
        "hold": hold.round if hold else None,
        "received": ledger.received,
        "confirmed": ledger.sent - len(ledger.kept),
        "kept": [[_pack(job, message), payload_bytes(message)] for message, _ in ledger.kept],
        "queued": queued,
        "unanswered": [_pack(None, each) for each in session.unanswered.values()],
    }


def _resume(service: Service, state: State, now: float) -> ResumableLink:
    line = ResumableLink(service, state["id"])
    session, ledger = line.session, line.ledger
    put(line, _LINE, state)
    put(session, _SESSION, state)
    session.now = now
    job = session.job = service.shard.jobs[session.job_name] if state["has_job"] else None
    if job is not None:
        job.links.add(line)
        if state["hold"] is not None:
            job.holds.by_link[line] = Pause(state["hold"], now + session.timeout, None)
    ledger.received, ledger.sent = state["received"], state["confirmed"]
    for packed, nbytes in state["kept"]:
        ledger.keep(_unpack(job, packed), nbytes)
    line.outbox.put_first(_unpack(job, packed) for packed in state["queued"])
    if state["_open"] and not session.done:
        for packed in state["unanswered"]:
            session.unanswered[packed[1]] = _unpack(None, packed)
    line.await_return()
    return line


def _pack(job: Job | None, message: Message) -> list[Any]:
    """A block of the live weights is in the job's snapshot already."""
    tensors: list[Array] | None = list(message.tensors)
    if job is not None and message.op == "values" and message.fields["param"] in job.parameters:
        live = job.parameters[message.fields["param"]].values
        tensors = None if np.may_share_memory(message.tensors[0], live) else tensors
    return [message.op, message.request, message.fields, tensors]


def _unpack(job: Job | None, packed: list[Any]) -> Message:
    op, request, fields, tensors = packed
    if tensors is not None:
        return Message(op, request, fields, tensors)
    assert job is not None
    parameter = job.parameters[fields["param"]]
    return parameter.block_message(request, parameter.index_of(fields["block"]))
