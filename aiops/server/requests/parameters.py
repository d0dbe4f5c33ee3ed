"""Registering, reading and overwriting parameters."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from aiops import checks, protocol
from aiops.errors import NonFinite
from aiops.protocol.placement import DISPATCHERS, Placement
from aiops.protocol.spec import INT64, Spec
from aiops.protocol.tables import TABLE_IDS
from aiops.server.job.bindings import superseded
from aiops.server.job.directory import Declaration, unknown_name
from aiops.server.requests.registry import Requests, block_size, row_count, tensors
from aiops.server.requests.session import Session
from wire import Array, Message, WireError
from wire.frames import Descriptor

requests = Requests()

_NAMES_PER_MESSAGE = 1024


def _for_block(session: Session, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
    session.writer()
    parameter = session.parameter(message)
    return session.receive_in(
        session.shard.memory.take(parameter.dtype, block_size(parameter, message))
    )


def _for_ids(session: Session, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
    return (np.empty(row_count(session.parameter(message), wanted), INT64),)


@requests.serves("declare", changes=True)
def declare(session: Session, message: Message) -> None:
    policy = checks.choice("dispatcher", message.fields.get("dispatcher"), DISPATCHERS)
    spec, member = Spec.from_fields(message.fields), session.trainer()[1]
    asked = Declaration(spec, policy, message.fields.get("alone") is True, session.reply(message))
    session.arbiter().directory.declare(member, asked)


@requests.serves("bind")
def bind(session: Session, message: Message) -> None:
    job, member = session.trainer()
    placement = Placement.from_fields(message.fields, len(job.servers))
    draft = message.get("draft", bool)
    if not 0 <= placement.id < protocol.PARAMETERS_MAX:
        raise WireError("a parameter is bound under the id that the arbiter gave it")
    if not draft:
        session.require_not_dropped(placement.id)
    if draft and "number" in message.fields:
        job.bindings.require_latest(
            placement, message.get("series", int), message.get("number", int)
        )
    frozen = "frozen" in message.fields and message.get("frozen", bool)
    job.bind(member, placement, draft, frozen)
    is_bare = frozen and not job.store.parameters[placement.id].has_state
    session.reply(message).send({"stateless": True} if is_bare else {})


@requests.serves("unbind")
def unbind(session: Session, message: Message) -> None:
    (job, member), param = session.trainer(), message.get("param", int)
    if job.round.counts_on(member, param):
        raise WireError(f"parameter {param} has a committed gradient of this trainer")
    member.unbind(param)
    session.reply(message).send()


@requests.serves("drop", changes=True)
def drop(session: Session, message: Message) -> None:
    job, member, id = session.writer(), session.member, message.get("param", int)
    if not 0 <= id < TABLE_IDS.stop:
        raise WireError(f"no parameter or table has the id {id}")
    job.require_droppable(member, id, checks.name("a name", message.get("name", str)))
    if not message.get("check", bool):
        job.drop(id)
    session.reply(message).send()


@requests.serves("retract", answered=False, changes=True)
def retract(session: Session, message: Message) -> None:
    (job, member), param = session.trainer(), message.get("param", int)
    if job.bindings.is_author(member, param):
        job.delete_draft(param)
    if job.arbiter is not None:
        job.arbiter.directory.retract(member, param)


@requests.serves("publish", changes=True)
def publish(session: Session, message: Message) -> None:
    member = session.trainer()[1]
    session.arbiter().directory.publish(member, message.get("param", int))
    session.reply(message).send()


@requests.serves("lookup")
def lookup(session: Session, message: Message) -> None:
    name = checks.name("a parameter's name", message.get("name", str))
    if session.find_job() is None:
        raise unknown_name(session.job_name, name)
    session.reply(message).send(session.arbiter().directory.describe(name))


@requests.serves("names")
def names(session: Session, message: Message) -> None:
    names = session.arbiter().directory.names() if session.find_job() else []
    session.link.stream(
        (
            Message("names", message.request, {"names": names[at : at + _NAMES_PER_MESSAGE]})
            for at in range(0, len(names), _NAMES_PER_MESSAGE)
        ),
        8 * len(names),
    )
    session.reply(message).send()


@requests.serves("assign", _for_block, changes=True)
def assign(session: Session, message: Message) -> None:
    job, parameter = session.writer(), session.parameter(message)
    buffer = session.take_received(message)
    index, draft = parameter.index_of(message.get("block", int)), message.get("draft", bool)
    try:
        if draft and not job.bindings.is_author(session.trainer()[1], parameter.id):
            raise superseded(parameter.name)
        if parameter.optimizer is not None and not np.isfinite(buffer.values).all():
            raise NonFinite(f"the value of {parameter.name!r} holds NaN or infinity")
        job.assign(parameter, index, buffer.values, draft)
    finally:
        session.shard.memory.give(buffer)
    session.reply(message).send(urgent=parameter.optimizer is None)


@requests.serves("pull")
def pull(session: Session, message: Message) -> None:
    parameter, request = session.parameter(message), message.request
    runs = parameter.placement.runs(parameter.numbers)
    session.link.stream(parameter.run_message(request, *run) for run in runs)
    session.reply(message).send()


@requests.serves("pull_rows", _for_ids)
def pull_rows(session: Session, message: Message) -> None:
    parameter, (rows,) = session.parameter(message), tensors(message, 1)
    local = parameter.local_rows(rows)

    session.reply(message).send_in_turn(lambda: [parameter.gather(local)], local.nbytes)
