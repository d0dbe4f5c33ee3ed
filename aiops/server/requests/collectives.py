"""Barriers, broadcasts and reductions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from aiops.protocol import CHUNK_BYTES
from aiops.protocol.collectives import CHUNK_BYTES_MIN, LABEL_CHARACTERS_MAX
from aiops.server.job.collectives import Part
from aiops.server.requests.registry import Requests
from aiops.server.requests.session import Session
from wire import Array, Message, WireError
from wire.frames import Descriptor, items

requests = Requests()

_CALL_CHARACTERS_MAX = 8192


def _for_chunk(session: Session, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
    session.trainer()
    dtype, count = wanted[-1]
    if dtype.itemsize * count > CHUNK_BYTES:
        raise WireError(f"a chunk of a collective holds at most {CHUNK_BYTES} bytes")
    return (np.empty(count, dtype),)


@requests.serves("meet")
def meet(session: Session, message: Message) -> None:
    member, name, call = session.trainer()[1], message.get("name", str), message.get("call", str)
    root = None if message.fields.get("root") is None else message.get("root", int)
    if len(name) + len(call) > _CALL_CHARACTERS_MAX:
        raise WireError("the description of a collective is too long")
    asked = message.get("chunk_bytes", int) if "chunk_bytes" in message.fields else CHUNK_BYTES
    meetings, chunk_bytes = session.arbiter().meetings, max(asked, CHUNK_BYTES_MIN)
    meetings.arrive(member, name, call, root, chunk_bytes, session.reply(message))


@requests.serves("stand_by")
def stand_by(session: Session, message: Message) -> None:
    member, label = session.trainer()[1], message.get("label", str)
    if len(label) > LABEL_CHARACTERS_MAX:
        raise WireError("the label of a trainer that stands by is too long")
    needs_min_trainers, is_joining = message.get("min_trainers", bool), message.get("joining", bool)
    meetings = session.arbiter().meetings
    meetings.standby.add(member, label, needs_min_trainers, is_joining, session.reply(message))
    meetings.reconsider()


@requests.serves("reduce", _for_chunk)
def reduce(session: Session, message: Message) -> None:
    job, member = session.trainer()
    call = message.get("call", str) if "call" in message.fields else ""
    index = message.get("index", int) if "index" in message.fields else 0
    if len(call) > _CALL_CHARACTERS_MAX:
        raise WireError("the description of a collective is too long")
    data = message.tensors[0] if message.tensors else None
    job.reductions.add(
        member,
        message.get("ticket", int),
        items(message.fields, "members", int),
        (index, message.get("chunk", int)),
        Part(call, message.get("op", str), data, session.reply(message)),
    )
