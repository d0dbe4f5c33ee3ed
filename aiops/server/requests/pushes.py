"""Gradients on their way in."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from aiops import checks
from aiops.kernels import codecs
from aiops.protocol.compression import CODE_BYTES, WORD, Layout
from aiops.protocol.spec import INT64
from aiops.server.job.job import Job
from aiops.server.job.members import Member
from aiops.server.job.pending import Pending, PendingBlocks
from aiops.server.job.updates import ROWS
from aiops.server.requests.registry import Requests, block_size, row_count, tensors
from aiops.server.requests.session import Session
from aiops.server.store.memory import Buffer
from wire import Array, Message, WireError
from wire.frames import PASSING, SLOT, Descriptor

requests = Requests()


def _for_block(session: Session, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
    parameter, dtype = _pending(session, message).parameter, wanted[-1][0]
    if dtype != parameter.sum_dtype:
        if dtype == WORD:
            span = parameter.placement.span(message.get("block", int))
            words = layout_in(message, parameter.placement.size).words_of(span)
            return (np.empty(words.stop - words.start, WORD),)
        dtype = parameter.dtype
    size = block_size(parameter, message)
    if message.shared and wanted == [(dtype, size)]:
        return session.receive_in(Buffer(message.shared[0], session.link))
    return session.receive_in(session.shard.memory.take(dtype, size))


def _for_rows(session: Session, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
    parameter, dtype = _pending(session, message).parameter, wanted[-1][0]
    rows, width = row_count(parameter, wanted), parameter.width
    if dtype == WORD:
        width = layout_in(message, width).row_words
    elif dtype != parameter.sum_dtype:
        dtype = parameter.dtype
    # The ids are copied in any case: they are checked, and the client could change them after.
    if message.shared and wanted[-1] == (dtype, rows * width):
        return np.empty(rows, INT64), message.shared[-1]
    return np.empty(rows, INT64), np.empty(rows * width, dtype)


@requests.serves("push", _for_block, answered=False)
def push(session: Session, message: Message) -> None:
    (job, member), pending = session.trainer(), _pending(session, message)
    (values,), parameter, block = tensors(message, 1), pending.parameter, message.get("block", int)
    index = parameter.index_of(block)
    if values.dtype == WORD:
        placement = parameter.placement
        buffer = job.store.memory.take(parameter.sum_dtype, block_size(parameter, message))
        layout = layout_in(message, placement.size)
        codecs.decode(layout, values, buffer.values, placement.bounds[block])
    else:
        buffer = session.take_received(message)
    if job.has_rounds:
        job.round.admit_push(member, pending, index)
    stay = message.places[0][1] if message.places else None
    if message.places and stay == SLOT and job.has_rounds and "codec" not in message.fields:
        pending.slots[index] = message.places
    pending.add_block(index, buffer)
    member.last_push = session.now
    pushed(job, member, pending, index, message)
    if stay == PASSING:  # The client is about to reuse that memory.
        if job.round.has_work and not job.midway:
            job.work()
        pending.copy_block(index)


@requests.serves("push_rows", _for_rows, answered=False)
def push_rows(session: Session, message: Message) -> None:
    (job, member), pending = session.trainer(), _pending(session, message)
    (rows, values), last, parameter = (
        tensors(message, 2),
        message.get("last", bool),
        pending.parameter,
    )
    if values.dtype == WORD:
        restored = np.empty(len(rows) * parameter.width, parameter.sum_dtype)
        values = codecs.decode(layout_in(message, parameter.width), values, restored)
    admit_rows(job, member, pending)
    pending.add_rows(parameter.local_rows(rows), values, last)
    member.last_push = session.now
    if last:
        pushed(job, member, pending, ROWS, message)


@requests.serves("discard", answered=False)
def discard(session: Session, message: Message) -> None:
    job, member = session.trainer()
    if (pending := member.gradients.get(message.get("param", int))) is None:
        raise WireError("this session holds no gradient under that id")
    _wait_for_backlog(job, pending)
    job.round.discard(member, pending)


def admit_rows(job: Job, member: Member, pending: Pending) -> None:
    """Comes before a part of a sparse push is added to `pending`."""
    if job.has_rounds:
        job.round.admit_push(member, pending, ROWS)
    else:
        _wait_for_backlog(job, pending)


def pushed(job: Job, member: Member, pending: Pending, unit: int, message: Message) -> None:
    """Hands a whole push to the round, or applies it at once where there are no rounds."""
    if job.has_rounds:
        job.round.pushed(member, pending, unit)
    else:
        merged = checks.integer("merged", message.fields.get("merged", 1), 1, 1 << 40)
        job.changes += 1
        job.immediate.apply(member, pending, unit, merged)


def layout_in(message: Message, width: int) -> Layout:
    if (codec := message.get("codec", str)) not in CODE_BYTES:
        raise WireError(f"this server knows no compression {codec[:64]!r}")
    return Layout(codec, width)


def _wait_for_backlog(job: Job, pending: Pending) -> None:
    """Applies the push before, for a client that has not awaited its `advance` as ours do."""
    while pending.queued and job.work():
        pass


def _pending(session: Session, message: Message) -> PendingBlocks:
    param = message.get("param", int)
    pending = session.member.gradients.get(param) if session.member else None
    if not isinstance(pending, PendingBlocks):
        raise WireError(f"this session has not bound parameter {param} with an optimizer")
    return pending
