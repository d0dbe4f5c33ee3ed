"""Checks the arguments of one broadcast or reduction, and holds its array."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from aiops import checks
from aiops.client.transfers import AnyDestination, Transfers
from aiops.device import Flat, HostDestination
from aiops.errors import InvalidType
from aiops.protocol import WORLD_SIZE_MAX
from aiops.protocol.collectives import BROADCAST

_REFUSED_KINDS = {"mean": "biu", "sum": "b", "min": "c", "max": "c"}


@dataclass(slots=True, eq=False)
class Operation:
    """One broadcast or reduction of one trainer."""

    call: str  # In words, with shape and dtype: all trainers must make the same one.
    op: str
    values: Flat
    result: AnyDestination
    root: int | None = None  # Of a broadcast. None stands for the leader.
    chunks_left: int = 1  # Unanswered ones. They are counted once the array has been cut.
    root_left: bool = False


def reduction(transfers: Transfers, name: str, array: object, op: str) -> Operation:
    """Describes an `all_reduce()`."""
    checks.choice("op", op, _REFUSED_KINDS)
    data = transfers.destination(f"the array of all_reduce({name!r})", array)
    if data.dtype.kind in _REFUSED_KINDS[op]:
        raise InvalidType(
            f"all_reduce({name!r}) cannot keep the {op} of {data.dtype} values in place; "
            "convert them, or choose another op"
        )
    call = f"all_reduce({name!r}, {_described(data)}, op={op!r})"
    return _operation(call, op, transfers.contents(data), data)


def broadcast(transfers: Transfers, name: str, array: object, root: int | None) -> Operation:
    """Describes a `broadcast()`."""
    if root is not None:
        root = checks.integer("root", root, 0, WORLD_SIZE_MAX - 1)
    data = transfers.destination(f"the array of broadcast({name!r})", array)
    call = f"broadcast({name!r}, {_described(data)}, root={root})"
    return _operation(call, BROADCAST, transfers.contents(data), data, root)


def without_data(call: str, root: int | None = None) -> Operation:
    """Describes a call that moves nothing, and that the shards only compare with the others'."""
    nothing = HostDestination(call, np.empty(0, np.uint8))
    return Operation(call, "max", nothing.flat, nothing, root)


def _operation(
    call: str, op: str, values: Flat, result: AnyDestination, root: int | None = None
) -> Operation:
    return Operation(call, op, values, result, root) if values.size else without_data(call, root)


def _described(data: AnyDestination) -> str:
    return f"<{data.dtype} array of shape {data.shape}>"
