"""Gradients on their way in."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from aiops import checks
from aiops.kernels import codecs
from aiops.protocol.compression import CODE_BYTES, WORD, Layout
from aiops.protocol.placement import Placement
from aiops.protocol.spec import INT64
from aiops.server.job.job import Job
from aiops.server.job.members import Member
from aiops.server.job.pending import Pending, PendingRows
from aiops.server.requests.registry import Requests, row_count, tensors
from aiops.server.requests.session import Session
from aiops.server.store.memory import Buffer, Memory
from aiops.server.store.plan import Bucket
from wire import Array, Message, WireError
from wire.frames import PASSING, SLOT, Descriptor

requests = Requests()


def _for_bucket(session: Session, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
    session.bucket = bucket = _bucket(session, message)
    dtype = wanted[-1][0]
    if dtype != bucket.sum_dtype:
        if dtype == WORD:
            placement = _pending(session, message).parameter.placement
            return (np.empty(word_count(message, placement), WORD),)
        dtype = bucket.dtype
    if message.shared and wanted == [(dtype, bucket.size)]:
        return session.receive_in(Buffer(message.shared[0], session.link))
    return session.receive_in(session.shard.memory.take(dtype, bucket.size))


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


@requests.serves("push", _for_bucket, answered=False)
def push(session: Session, message: Message) -> None:
    (job, member), (values,) = session.trainer(), tensors(message, 1)
    bucket, session.bucket = session.bucket, None
    assert bucket is not None
    if not member.dense.takes(bucket.params):  # A draft can be replaced while its push arrives.
        raise _not_bound(bucket.params)
    if values.dtype == WORD:
        placement = _pending(session, message).parameter.placement
        buffer = decoded(message, placement, bucket, job.store.memory)
    else:
        buffer = session.take_received(message)
    member.last_push = session.now
    if not job.has_rounds:
        merged = merged_in(job, message)
        member.dense.add(bucket, buffer)
        job.immediate.apply_bucket(member, bucket, merged)
        return
    job.round.admit_bucket(member, bucket)
    stay = message.places[0][1] if message.places else None
    if message.places and stay == SLOT and bucket.view is not None and values.dtype != WORD:
        member.dense.slots[bucket.blocks[0], len(bucket.blocks)] = message.places
    member.dense.add(bucket, buffer)
    job.round.pushed(member, bucket.params, bucket)
    if stay == PASSING:  # The client is about to reuse that memory.
        if job.round.has_work and not job.midway:
            job.work()
        member.dense.keep(bucket)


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
    admit_rows(job, member, [pending])
    pending.add_rows(parameter.local_rows(rows), values, last)
    member.last_push = session.now
    if last and job.has_rounds:
        job.round.pushed(member, [parameter.id], None)
    elif last:
        job.immediate.apply_rows(member, pending, merged_in(job, message))


@requests.serves("discard", answered=False)
def discard(session: Session, message: Message) -> None:
    job, member = session.trainer()
    if (pending := member.gradients.get(message.get("param", int))) is None:
        raise WireError("this session holds no gradient under that id")
    _wait_for_backlog(job, pending)
    job.round.discard(member, pending)


def admit_rows(job: Job, member: Member, pendings: Sequence[Pending]) -> None:
    """Comes before a part of a sparse push is added to each of these."""
    if job.has_rounds:
        job.round.admit_rows(member, pendings)
    else:
        for pending in pendings if job.backlog.tasks else ():
            _wait_for_backlog(job, pending)


def word_count(message: Message, placement: Placement) -> int:
    """Returns the size that a compressed dense push must have."""
    words = layout_in(message, placement.size).words_of(placement.span_in(message))
    return int(words.stop - words.start)


def decoded(message: Message, placement: Placement, bucket: Bucket, memory: Memory) -> Buffer:
    buffer = memory.take(bucket.sum_dtype, bucket.size)
    start = placement.bounds[bucket.blocks[0].number]
    codecs.decode(layout_in(message, placement.size), message.tensors[0], buffer.values, start)
    return buffer


def layout_in(message: Message, width: int) -> Layout:
    if (codec := message.get("codec", str)) not in CODE_BYTES:
        raise WireError(f"this server knows no compression {codec[:64]!r}")
    return Layout(codec, width)


def merged_in(job: Job, message: Message) -> int:
    """Counts a push that is applied at once, and returns how many steps it is the sum of."""
    merged = checks.integer("merged", message.fields.get("merged", 1), 1, 1 << 40)
    job.changes += 1
    return merged


def _wait_for_backlog(job: Job, pending: Pending) -> None:
    """Applies the push before, for a client that has not awaited its `advance` as ours do."""
    while pending.queued and job.work():
        pass


def _bucket(session: Session, message: Message) -> Bucket:
    job, member = session.trainer()
    bucket = job.store.plan.named(message.fields)
    if not member.dense.takes(bucket.params):
        raise _not_bound(bucket.params)
    if "params" in message.fields and "param" in message.fields:
        raise WireError("a push names `param` or `params`, not both")
    return bucket


def _pending(session: Session, message: Message) -> PendingRows:
    param = message.get("param", int)
    pending = session.member.gradients.get(param) if session.member else None
    if not isinstance(pending, PendingRows):
        raise _not_bound([param])
    return pending


def _not_bound(params: list[int]) -> WireError:
    which = f"parameter {params[0]}" if len(params) == 1 else "all parameters of a pack"
    return WireError(f"this session has not bound {which} with an optimizer")
