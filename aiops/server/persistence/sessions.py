"""What a server that stops hands to its next start, so that its clients notice only a pause."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import msgpack
import numpy as np

from aiops.checkpoint import Entry, Part, Reader, Writer
from aiops.server.job.job import Job
from aiops.server.job.link import Link, Reply
from aiops.server.job.members import Member
from aiops.server.job.pauses import Pause
from aiops.server.job.shard import Shard
from aiops.server.persistence import format1, rounds
from aiops.server.persistence.format1 import ARRAY_EXTENSION, ARRAY_NUMBER, ARRAY_VALUES
from aiops.server.persistence.states import (
    ClientState,
    JobState,
    KeptMessage,
    LinkState,
    MessageState,
    StopMeta,
    StopState,
)
from aiops.server.requests import dispatch
from aiops.server.requests.session import Session
from wire import Array, Ledger, Message, Outbox
from wire.dtypes import CODES, DTYPES
from wire.outbox import payload_bytes

_ENTRY = Entry(format1.STOP_ENTRY, format1.STOP_ENTRY)
_IN_ROUNDS = "commit", "join"  # Other unanswered requests are simply handled again.


class StoredLink(Link, Protocol):
    """A link that can last across a stop."""

    session: Session
    ledger: Ledger
    outbox: Outbox

    def export(self) -> LinkState: ...


NewLink: TypeAlias = Callable[[LinkState], StoredLink]


def write(shard: Shard, links: Iterable[StoredLink], folder: Path) -> None:
    with Writer(folder) as writer:
        for number, array in enumerate(to_arrays(export(shard, links))):
            writer.write(Part(_ENTRY, {ARRAY_VALUES: array}, meta={ARRAY_NUMBER: number}))
        writer.commit(_meta(shard))


def read(shard: Shard, new_link: NewLink, folder: Path) -> bool:
    """Resumes the sessions. Returns False, with nothing done, if they belong to other snapshots
    than the jobs', or to another format."""
    parts = defaultdict[int, list[Array]](list)
    with Reader(folder) as reader:
        if reader.meta != _meta(shard):
            return False
        for part in reader.parts():
            parts[part.meta[ARRAY_NUMBER]].append(part.rows[ARRAY_VALUES])
    resume(shard, new_link, from_arrays(parts), time.monotonic())
    return True


def export(shard: Shard, links: Iterable[StoredLink]) -> Any:
    """Returns the jobs' trainers and the sessions, as plain values and arrays. They are all of no
    use afterwards."""
    jobs = {name: rounds.suspend(job) for name, job in shard.jobs.items()}
    return format1.STOP.encode(StopState(jobs, [_suspend(link) for link in links]))


def resume(shard: Shard, new_link: NewLink, exported: Any, now: float) -> list[StoredLink]:
    """Gives jobs that have no trainers what `export()` returned, and returns its links."""
    state = format1.STOP.decode(exported)
    links = [(_resume(new_link(saved.link), saved, now), saved.member) for saved in state.clients]
    for name, job in shard.jobs.items():
        own = {member: link for link, member in links if link.session.job is job and member}
        _resume_job(job, state.jobs[name], own, now)
    for link, _ in links:
        for message in list(link.session.unanswered.values()):
            if message.op not in _IN_ROUNDS:
                dispatch.handle(link.session, message, now)
    return [link for link, _ in links]


def to_arrays(value: Any) -> list[Array]:
    """Returns the msgpack of plain values and arrays, and then those arrays, which it numbers."""
    arrays: list[Array] = []

    def keep(array: Array) -> msgpack.ExtType:
        arrays.append(array.ravel())
        return msgpack.ExtType(ARRAY_EXTENSION, msgpack.packb([len(arrays), CODES[array.dtype]]))

    return [np.frombuffer(msgpack.packb(value, default=keep), np.uint8), *arrays]


def from_arrays(parts: dict[int, list[Array]]) -> Any:
    """Undoes `to_arrays()`, given each array's parts by its number. The result has copies."""

    def array(_: int, data: bytes) -> Array:
        number, code = msgpack.unpackb(data)
        return np.concatenate(parts.pop(number, []) or [np.empty(0, DTYPES[code])])

    return msgpack.unpackb(np.concatenate(parts[0]), ext_hook=array, strict_map_key=False)


def _meta(shard: Shard) -> dict[str, object]:
    changes = {name: job.changes for name, job in shard.jobs.items()}
    return dict(format1.STOP_META.encode(StopMeta(format1.FORMAT, changes)))


def _resume_job(job: Job, state: JobState, links: dict[int, StoredLink], now: float) -> None:
    def reply_to(member: Member, request: int) -> Reply:
        session = links[member.id].session
        return session.reply(session.unanswered[request])

    for id, member in rounds.resume(job, state, links, reply_to, now).items():
        links[id].session.member = member


def _suspend(link: StoredLink) -> ClientState:
    session, ledger = link.session, link.ledger
    job = session.job if session.shard.jobs.get(session.job_name) is session.job else None
    if job is not None and link not in job.links:  # It has left, perhaps with replies unconfirmed.
        job = None
    pause = job.pauses.by_link.get(link) if job else None
    queued = [_pack(job, message) for message in link.outbox.take_all()]
    return ClientState(
        link.export(),
        session.export(),
        has_job=job is not None,
        member=session.member.id if session.member and session.member.present else None,
        pause=pause.round if pause else None,
        received=ledger.received,
        confirmed=ledger.sent - len(ledger.kept),
        kept=[KeptMessage(_pack(job, each), payload_bytes(each)) for each, _ in ledger.kept],
        queued=queued,
        unanswered=[_pack(None, each) for each in session.unanswered.values()],
        pause_is_broken=pause is not None and pause.broken,
    )


def _resume(link: StoredLink, state: ClientState, now: float) -> StoredLink:
    session, ledger = link.session, link.ledger
    session.restore(state.session)
    session.now = now
    job = session.job = session.shard.jobs[session.job_name] if state.has_job else None
    if job is not None:
        job.links.add(link)
        if state.pause is not None:
            deadline = now + session.timeout
            job.pauses.by_link[link] = Pause(state.pause, deadline, None, state.pause_is_broken)
    ledger.received, ledger.sent = state.received, state.confirmed
    for saved, nbytes in state.kept:
        ledger.keep(_unpack(job, saved), nbytes)
    link.outbox.put_first(_unpack(job, saved) for saved in state.queued)
    if state.link.open and not session.done:
        for saved in state.unanswered:
            session.unanswered[saved.request] = _unpack(None, format1.upgraded(saved))
    return link


def _pack(job: Job | None, message: Message) -> MessageState:
    """Leaves out a run of the live weights, which is in the job's snapshot already."""
    tensors: list[Array] | None = list(message.tensors)
    if job is not None and message.op == "values" and "param" in message.fields:
        parameter = job.store.parameters.get(message.fields["param"])
        if parameter is not None and np.may_share_memory(message.tensors[0], parameter.values):
            tensors = None
    return MessageState(message.op, message.request, message.fields, tensors)


def _unpack(job: Job | None, saved: MessageState) -> Message:
    if saved.tensors is not None:
        return Message(saved.op, saved.request, saved.fields, saved.tensors)
    assert job is not None
    parameter = job.store.parameters[saved.fields["param"]]
    return parameter.run_message(saved.request, saved.fields["block"], saved.fields.get("count", 1))
