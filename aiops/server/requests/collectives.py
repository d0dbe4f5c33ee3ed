"""Barriers, broadcasts and reductions, and the collectives and messages of groups."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from aiops import checks
from aiops.errors import InvalidArgument
from aiops.protocol import CHUNK_BYTES, TIMEOUT_SECONDS_MAX
from aiops.protocol.collectives import CHUNK_BYTES_MIN, LABEL_CHARACTERS_MAX
from aiops.server.job.collectives import Part
from aiops.server.job.groups import Group, Key, Post
from aiops.server.job.members import Member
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
    # Noted in the request, since only that outlasts a restart of this server.
    missed = message.fields.setdefault("tickets", meetings.tickets) != meetings.tickets
    reply = session.reply(message)
    meetings.standby.add(member, label, needs_min_trainers, is_joining, reply, missed)
    meetings.reconsider()


@requests.serves("reduce", _for_chunk)
def reduce(session: Session, message: Message) -> None:
    job, member = session.trainer()
    index = message.get("index", int) if "index" in message.fields else 0
    job.reductions.add(
        member,
        message.get("ticket", int),
        items(message.fields, "members", int),
        (index, message.get("chunk", int)),
        _part(session, message),
    )


@requests.serves("route", _for_chunk)
def route(session: Session, message: Message) -> None:
    group, member = _group(session)
    numbers = message.get("message", bool), message.get("number", int)
    key = Key(*numbers, *_ends(session, message), message.get("chunk", int))
    given = message.fields.get("timeout", member.timeout)
    timeout = checks.number("timeout", given, positive=True, below=TIMEOUT_SECONDS_MAX)
    group.add(member, key, _part(session, message), timeout, session.now)


@requests.serves("post")
def post(session: Session, message: Message) -> None:
    (group, member), (sender, receiver) = _group(session), _ends(session, message)
    if receiver is None or member.rank not in (sender, receiver):
        raise WireError("a message goes from this member to one other, or to this member")
    side = Post(member, sender, receiver, message.get("tag", int), session.reply(message))
    group.post(side, session.arbiter().meetings.next_ticket)


@requests.serves("watch_group")
def watch_group(session: Session, message: Message) -> None:
    group, member = _group(session)
    group.watch(member, session.reply(message))


def _part(session: Session, message: Message) -> Part:
    call = message.get("call", str) if "call" in message.fields else ""
    if len(call) > _CALL_CHARACTERS_MAX:
        raise WireError("the description of a collective is too long")
    data = message.tensors[0] if message.tensors else None
    return Part(call, message.get("op", str), data, session.reply(message))


def _group(session: Session) -> tuple[Group, Member]:
    job, member = session.trainer()
    if job.group is None:
        raise InvalidArgument(f"job {job.name!r} is no group; connect with connect_group()")
    return job.group, member


def _ends(session: Session, message: Message) -> tuple[int | None, int | None]:
    """Returns a route's sender and receiver."""
    last = session.trainer()[0].roster.world_size - 1
    sender, receiver = (
        None
        if message.fields.get(key) is None
        else checks.integer(key, message.get(key, int), 0, last)
        for key in ("sender", "receiver")
    )
    if sender is not None and sender == receiver:
        raise WireError("a route from a rank to itself")
    return sender, receiver
