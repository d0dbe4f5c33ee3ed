"""Hands each message to the handler of its operation. A bad one ends its own session alone."""

from __future__ import annotations

from collections.abc import Sequence

from aiops.errors import Error, InvalidArgument, LimitExceeded, UnknownName
from aiops.server.requests import (
    arriving,
    collectives,
    feeds,
    forwarding,
    joining,
    loading,
    moving,
    parameters,
    pushes,
    replicating,
    row_batches,
    saving,
    steps,
    tables,
)
from aiops.server.requests.registry import Request
from aiops.server.requests.session import Session
from aiops.server.store.memory import OUT_OF_MEMORY
from wire import Array, Message, WireError
from wire.frames import Descriptor

_MODULES = (
    arriving,
    collectives,
    feeds,
    forwarding,
    joining,
    loading,
    moving,
    parameters,
    pushes,
    replicating,
    row_batches,
    saving,
    steps,
    tables,
)
REQUESTS: dict[str, Request] = {
    op: request for module in _MODULES for op, request in module.requests.by_op.items()
}


def destinations(
    session: Session, message: Message, wanted: list[Descriptor]
) -> Sequence[Array] | None:
    """Returns the arrays that a message's tensors are received in, or None to skip it. The
    decoder refuses the message unless they match what it announced."""
    if session.done:
        return None
    request = REQUESTS.get(message.op)
    if request is None or request.landing is None:
        raise WireError(f"{message.op[:64]!r} cannot carry tensors")
    try:
        return request.landing(session, message, wanted)
    except UnknownName as error:  # It was dropped, which the client could not know.
        _refuse(session, message, error)
        return None


def handle(session: Session, message: Message, now: float) -> None:
    """Serves a message, or answers it with an error. Raises `WireError` to end the session."""
    session.now = now
    if session.done:
        return
    if not session.greeted and message.op != "hello":
        raise WireError("the first message must be 'hello'")
    request = REQUESTS.get(message.op)
    try:
        if request is None:
            raise InvalidArgument(f"this server does not know the request {message.op[:64]!r}")
        request.handler(session, message)
        if request.changes and session.job is not None:
            session.job.changes += 1
    except MemoryError:
        _refuse(session, message, LimitExceeded(OUT_OF_MEMORY))
    except Error as error:
        _refuse(session, message, error)


def _refuse(session: Session, message: Message, error: Error) -> None:
    request = REQUESTS.get(message.op)
    if not session.greeted or (request is not None and not request.answered):
        raise WireError(str(error))
    session.reply(message).fail(error)
