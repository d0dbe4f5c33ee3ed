"""Checks one member's part in the routes of a collective or message, and cuts it into chunks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from aiops import checks, device
from aiops.client.channel import Channel
from aiops.client.chunks import Chunk
from aiops.client.transfers import AnyDestination, Transfers
from aiops.device import Flat, wire_dtype
from aiops.errors import InvalidArgument, InvalidType
from aiops.protocol.collectives import BROADCAST, KINDS_BY_OP, route_spans
from wire import DType

T = TypeVar("T")


class Route(NamedTuple):
    """One array's way from a rank to a rank. None stands for all ranks: as `sender`, their arrays
    are combined by `op`. A sender gives `source`, and a receiver `target`."""

    sender: int | None
    receiver: int | None
    source: Any = None
    target: Any = None
    op: str = "sum"


@dataclass(slots=True)
class Leg:
    """What one member sends and receives on a route."""

    sender: int | None
    receiver: int | None
    op: str
    dtype: DType
    size: int
    values: Flat | None
    result: AnyDestination | None

    @property
    def is_among_all(self) -> bool:
        return self.sender is None and self.receiver is None


def checked(transfers: Transfers, call: str, route: Route, rank: int, world_size: int) -> Leg:
    sender, receiver = (
        None if each is None else checks.integer(f"a rank of {call}", each, 0, world_size - 1)
        for each in route[:2]
    )
    sends, receives = sender in (None, rank), receiver in (None, rank) and sender != rank
    if not (sends or receives) or (sender is not None and sender == receiver):
        raise InvalidArgument(
            f"rank {rank} has no part in a route of {call} from rank {sender} to rank {receiver}; "
            "name only routes to or from other ranks"
        )
    values = result = None
    forms: list[tuple[DType, int]] = []
    if sends:
        source = device.readable(what := f"the source of {call}", route.source)
        values = device.flattened(what, source, wire_dtype(what, source.dtype))
        forms.append((values.dtype, values.size))
    if receives:
        result = transfers.destination(f"the target of {call}", route.target)
        forms.append((result.dtype, result.array.size))
    if forms[0] != forms[-1]:
        raise InvalidArgument(
            f"{call} sends {_described(*forms[0])}, but has room for {_described(*forms[1])}; "
            "give both the same size and dtype"
        )
    dtype, size = forms[0]
    op = checks.choice("op", route.op, KINDS_BY_OP) if sender is None else BROADCAST
    if op != BROADCAST and dtype.kind not in KINDS_BY_OP[op]:
        raise InvalidType(f"{call} cannot take the {op} of {dtype} values; convert them")
    if not size:  # Such an array may have no memory, on a GPU.
        nothing = np.empty(0, dtype)
        values = nothing if sends else None
        result = transfers.destination(call, nothing) if receives else None
    return Leg(sender, receiver, op, dtype, size, values, result)


def cut(
    owner: T, call: str, legs: Sequence[Leg], fields: dict[str, Any], channels: Sequence[Channel]
) -> list[Chunk[T]]:
    """Returns the chunks in an order that all ranks share. The routes take turns, so that each
    rank sends and receives at the same time."""
    chunks = [chunk for leg in legs for chunk in _chunks(owner, call, leg, fields, channels)]
    return sorted(chunks, key=_place) if len(legs) > 1 else chunks


def _chunks(
    owner: T, call: str, leg: Leg, common: dict[str, Any], channels: Sequence[Channel]
) -> Iterator[Chunk[T]]:
    itemsize, first = leg.dtype.itemsize, common["number"] + (leg.sender or 0) + (leg.receiver or 0)
    call = f"{call} on {_described(leg.dtype, leg.size)}" if leg.size else call
    fields = {**common, "sender": leg.sender, "receiver": leg.receiver, "op": leg.op, "call": call}
    for number, span in enumerate(route_spans(leg.size, itemsize, len(channels))):
        channel, own = channels[(first + number) % len(channels)], {**fields, "chunk": number}
        yield Chunk(owner, channel, own, span, leg.size, itemsize, leg.values, leg.result)


def _place(chunk: Chunk[T]) -> tuple[int, ...]:
    ends = chunk.fields["sender"], chunk.fields["receiver"]
    sender, receiver = (-1 if rank is None else rank for rank in ends)
    distance = 0 if None in ends else abs(sender - receiver)
    return chunk.fields["chunk"], distance, sender, receiver


def _described(dtype: DType, size: int) -> str:
    return f"{size} {dtype} value{'s' * (size != 1)}"
