"""The arrays that a parameter's blocks and rows are received into, and how rows are cut up."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from aiops.client.transfers import AnyDestination, Transfers
from aiops.device import HostDestination, host
from aiops.errors import Mismatch
from aiops.protocol import rows_per_chunk
from aiops.protocol.placement import Placement
from aiops.protocol.spec import INT64
from wire import Array, DType, Message, WireError
from wire.frames import Descriptor


class Replica:
    """An array that a parameter's blocks and rows are received into."""

    def __init__(
        self, placement: Placement, destination: AnyDestination, replaceable: bool = False
    ) -> None:
        self.replaceable = replaceable  # A load may give the parameter another shape.
        self.frozen = False  # The servers have no room for its gradient.
        self.placement = placement
        self.destination = destination
        # The array itself, if it is on the host and values can be copied straight into it.
        is_plain = isinstance(destination, HostDestination) and destination.direct
        self.flat = destination.landing(slice(None)) if is_plain else None

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
        placement = self.placement
        if message.op == "values":
            span = placement.span_in(message)
            if isinstance(self.destination, HostDestination):
                return (self.destination.landing(span),)
            return (self.destination.landing(span, message.shared),)
        rows, values = landing_for_rows(placement, wanted)
        in_place = message.shared if isinstance(self.destination, HostDestination) else None
        return rows, in_place[-1] if in_place and in_place[-1].dtype == values.dtype else values

    def landed(self, message: Message) -> None:
        if message.op != "values":
            self.destination.put_rows(*message.tensors)
        else:
            self.destination.landed(self.placement.span_in(message), message.tensors[0])


def landing_for_rows(placement: Placement, wanted: list[Descriptor]) -> Sequence[Array]:
    rows = wanted[0][1]
    if wanted[-1][1] != rows * placement.width:
        raise WireError("rows that do not fit their ids")
    return np.empty(rows, INT64), np.empty(rows * placement.width, placement.spec.dtype)


class RowsSink:
    """One chunk of `pull_rows()`: a run of the result's rows, or rows scattered over it."""

    def __init__(self, out: HostDestination, positions: slice | Array, width: int) -> None:
        self._out, self._positions, self._width = out, positions, width

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
        if isinstance(run := self._positions, slice):
            return (self._out.landing(slice(run.start * self._width, run.stop * self._width)),)
        return (np.empty(len(run) * self._width, self._out.dtype),)

    def landed(self, message: Message) -> None:
        if not isinstance(self._positions, slice):
            host.put_rows(self._out.flat, self._positions, message.tensors[0])
        self._out.landed(slice(None), self._out.flat)


def row_chunks(placement: Placement, rows: Array, dtype: DType) -> list[tuple[int, slice | Array]]:
    """Returns pairs of a shard and the positions in `rows` that fill one message to it. Every shard
    with a block has at least one."""
    size, chunks = rows_per_chunk(placement.width * dtype.itemsize), []
    for shard, positions in placement.split_rows(rows).items():
        count = len(rows if positions is None else positions)
        for start in range(0, max(count, 1), size):
            run = slice(start, min(start + size, count))
            chunks.append((shard, run if positions is None else positions[run]))
    return chunks


def result_for(
    transfers: Transfers, what: str, out: object, shape: tuple[int, ...], dtype: DType
) -> tuple[object, AnyDestination]:
    """Returns a pull's result, which is `out` if given, and the destination that fills it."""
    result = np.empty(shape, dtype) if out is None else out
    destination = transfers.destination(what, result)
    require_shape(what, shape, destination.shape)
    if destination.dtype != dtype:
        raise Mismatch(f"{what} must have dtype {dtype}, got {destination.dtype}")
    return result, destination


def require_shape(
    what: str, expected: tuple[int, ...], got: tuple[int, ...], hint: str = ""
) -> None:
    if got != expected:
        raise Mismatch(f"{what} must have shape {expected}, got {got}{hint}")
