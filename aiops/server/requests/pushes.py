"""Gradients on their way in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from aiops import checks
from aiops.kernels import codecs
from aiops.protocol.compression import CODE_BYTES, WORD, Layout
from aiops.protocol.spec import INT64
from aiops.server.job.job import Job
from aiops.server.job.members import Member
from aiops.server.job.pending import Pending, PendingBlocks
from aiops.server.job.updates.base import ROWS
from aiops.server.requests.registry import block_size, request, row_count, tensors
from wire import Array, Message, WireError
from wire.frames import PASSING, SLOT, Descriptor

if TYPE_CHECKING:
    from aiops.server.requests.session import Session


def _for_block(session: Session, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
    parameter, dtype = _held(session, message).parameter, wanted[-1][0]
    if dtype != parameter.sum_dtype:
        if dtype == WORD:
            span = parameter.placement.span(message.get("block", int))
            words = layout_in(message, parameter.placement.size).words_of(span)
            return (np.empty(words.stop - words.start, WORD),)
        dtype = parameter.dtype
    size = block_size(parameter, message)
    if message.shared and wanted == [(dtype, size)]:
        return message.shared
    return (session.lend(dtype, size),)


def _for_rows(session: Session, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
    parameter, dtype = _held(session, message).parameter, wanted[-1][0]
    rows, width = row_count(parameter, wanted), parameter.width
    if dtype == WORD:
        width = layout_in(message, width).row_words
    elif dtype != parameter.sum_dtype:
        dtype = parameter.dtype
    # The ids are copied in any case: they are checked, and the client could change them after.
    if message.shared and wanted[-1] == (dtype, rows * width):
        return np.empty(rows, INT64), message.shared[-1]
    return np.empty(rows, INT64), np.empty(rows * width, dtype)


@request(_for_block, answered=False)
def push(session: Session, message: Message) -> None:
    (job, member), held = session.trainer(), _held(session, message)
    (values,), parameter, block = tensors(message, 1), held.parameter, message.get("block", int)
    index = parameter.index_of(block)
    if values.dtype == WORD:
        placement = parameter.placement
        restored = job.memory.take(parameter.sum_dtype, block_size(parameter, message))
        layout = layout_in(message, placement.size)
        values = codecs.decode(layout, values, restored, placement.bounds[block])
    if job.has_rounds:
        job.round.admit_push(member, held, index)
    stay = message.places[0][1] if message.places else None
    if message.places:
        held.lender = session.link.may_touch
        if stay == SLOT and job.has_rounds and "codec" not in message.fields:
            held.slots[index] = message.places
    held.add_block(index, values)
    member.last_push = session.now
    pushed(job, member, held, index, message)
    if stay == PASSING:  # The client is about to reuse that memory.
        if job.round.has_work:
            job.work()
        held.copy_block(index)


@request(_for_rows, answered=False)
def push_rows(session: Session, message: Message) -> None:
    (job, member), held = session.trainer(), _held(session, message)
    (rows, values), last, parameter = tensors(message, 2), message.get("last", bool), held.parameter
    if values.dtype == WORD:
        restored = np.empty(len(rows) * parameter.width, parameter.sum_dtype)
        values = codecs.decode(layout_in(message, parameter.width), values, restored)
    if job.has_rounds:
        job.round.admit_push(member, held, ROWS)
    held.add_rows(parameter.local_rows(rows), values, last)
    member.last_push = session.now
    if last:
        pushed(job, member, held, ROWS, message)


@request(answered=False)
def discard(session: Session, message: Message) -> None:
    job, member = session.trainer()
    if (held := member.gradients.get(message.get("param", int))) is None:
        raise WireError("this session holds no gradient under that id")
    job.round.discard(member, held)


def pushed(job: Job, member: Member, held: Pending, unit: int, message: Message) -> None:
    if job.has_rounds:
        job.round.pushed(member, held, unit)
    else:
        merged = checks.integer("merged", message.fields.get("merged", 1), 1, 1 << 40)
        job.changes += 1
        job.arrivals.apply(member, held, unit, merged)


def layout_in(message: Message, width: int) -> Layout:
    if (codec := message.get("codec", str)) not in CODE_BYTES:
        raise WireError(f"this server knows no compression {codec[:64]!r}")
    return Layout(codec, width)


def _held(session: Session, message: Message) -> PendingBlocks:
    param = message.get("param", int)
    held = session.member.gradients.get(param) if session.member else None
    if not isinstance(held, PendingBlocks):
        raise WireError(f"this session has not bound parameter {param} with an optimizer")
    return held
