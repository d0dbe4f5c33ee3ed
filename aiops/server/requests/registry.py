"""How handlers are declared, and the checks that several of them share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from aiops.protocol.placement import BLOCK_BYTES_MAX
from aiops.server.requests.session import Session
from aiops.server.store.parameter import Parameter
from wire import Array, Message, WireError
from wire.frames import Descriptor

Handler: TypeAlias = Callable[[Session, Message], None]
Landing: TypeAlias = Callable[[Session, Message, list[Descriptor]], Sequence[Array]]


@dataclass(frozen=True, slots=True)
class Request:
    """How one operation is served."""

    handler: Handler
    landing: Landing | None  # Gives the arrays that its tensors are received in.
    answered: bool
    changes: bool  # Whether it changes what a snapshot holds. A round does so when it ends.


class Requests:
    """One module's handlers, by the names that their operations have on the wire."""

    def __init__(self) -> None:
        self.by_op: dict[str, Request] = {}

    def serves(
        self, op: str, landing: Landing | None = None, answered: bool = True, changes: bool = False
    ) -> Callable[[Handler], Handler]:
        """Returns a decorator that makes a function the handler of `op`."""

        def enter(handler: Handler) -> Handler:
            self.by_op[op] = Request(handler, landing, answered, changes)
            return handler

        return enter


def tensors(message: Message, count: int) -> Sequence[Array]:
    if len(message.tensors) != count:
        raise WireError(f"{message.op!r} takes {count} tensors, got {len(message.tensors)}")
    return message.tensors


def row_count(parameter: Parameter, wanted: list[Descriptor]) -> int:
    rows = wanted[0][1]
    if rows * parameter.width * parameter.dtype.itemsize > BLOCK_BYTES_MAX:
        raise WireError(f"{rows} rows in one message: the limit is {BLOCK_BYTES_MAX} bytes")
    return rows


def block_size(parameter: Parameter, message: Message) -> int:
    return parameter.blocks[parameter.index_of(message.get("block", int))].size
