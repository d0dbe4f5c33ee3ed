"""Checks a gradient and cuts it into the messages that carry it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiops.client import lazy_imports
from aiops.client.channel import Channel
from aiops.client.parameters import Parameters
from aiops.client.replicas import require_shape, row_chunks
from aiops.client.transfers import Transfers
from aiops.client.waiting import Monitor
from aiops.device import AnyArray, Flat, flattened, readable, wire_dtype
from aiops.device.arrays import is_tensor
from aiops.errors import InvalidArgument
from aiops.protocol.compression import Layout
from aiops.protocol.placement import Placement
from aiops.protocol.rows import SelectedRows
from aiops.protocol.spec import sum_dtype
from wire import Array, Message

_SUMMED_ROWS_MIN = 1024  # For fewer, it is not worth loading the kernels.


@dataclass(slots=True)
class Gradient:
    """One parameter's checked gradient: flat values, with row ids if it is sparse."""

    placement: Placement
    values: Flat  # The user's own array, unless it had to be copied.
    rows: Array | None
    blocks: list[int] | None = None  # The blocks of a dense gradient to use. None means all.
    layout: Layout | None = None  # If the values are compressed.

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.rows is None else self.rows.nbytes)

    def block_numbers(self) -> Sequence[int]:
        return range(len(self.placement.owners)) if self.blocks is None else self.blocks

    def messages(self, channels: list[Channel], run_bytes: int) -> dict[Channel, list[Message]]:
        """Cuts it into messages, tagged with the placement. Every shard with a block gets at least
        one, even if none of the rows are its own."""
        placement, values, layout = self.placement, self.values, self.layout
        fields: dict[str, Any] = {"param": placement.id}
        if layout is not None:
            fields["codec"] = layout.codec
        batches: dict[Channel, list[Message]] = {}
        if self.rows is None:
            for block, count in placement.runs(self.block_numbers(), run_bytes):
                span, channel = placement.span(block, count), channels[placement.shards[block]]
                part = values[span if layout is None else layout.words_of(span)]
                run = {**fields, "block": block, "count": count}
                message = channel.message("push", run, (part,), placement)
                batches.setdefault(channel, []).append(message)
            return batches
        assert isinstance(values, np.ndarray)
        matrix = values.reshape(len(self.rows), layout.row_words if layout else placement.width)
        dtype = values.dtype if layout is None else sum_dtype(placement.spec.dtype)
        for shard, at in row_chunks(placement, self.rows, dtype):
            part = matrix[at] if isinstance(at, slice) else matrix.take(at, axis=0)
            tensors, channel = (self.rows[at], part.ravel()), channels[shard]
            message = channel.message("push_rows", {**fields, "last": False}, tensors, placement)
            batches.setdefault(channel, []).append(message)
        for batch in batches.values():
            batch[-1].fields["last"] = True
        return batches


def widened(values: Array) -> Array:
    """Returns values as the kernels need them: in the dtype of sums, aligned and writable."""
    return np.require(values, sum_dtype(values.dtype), ("A", "W"))


async def checked(
    parameters: Parameters, transfers: Transfers, name: str, grad: Any, copy: bool
) -> Gradient:
    """Checks the arguments of `send_grad()`, and makes a `Gradient` of them."""
    placement = (replica := parameters.replica(name)).placement
    spec, what = placement.spec, f"the gradient of {name!r}"
    if spec.optimizer is None:
        raise InvalidArgument(
            f"{name!r} has no optimizer, so it takes no gradient; use assign(), or register it "
            "with one"
        )
    if replica.frozen:
        raise InvalidArgument(f"{name!r} is frozen, so it takes no gradient; unfreeze() it first")
    if type(grad) is not np.ndarray and is_tensor(grad) and grad.is_sparse:
        require_shape(what, spec.shape, tuple(grad.shape))
        if grad.sparse_dim() != 1:
            raise InvalidArgument(
                f"{what} is sparse in {grad.sparse_dim()} dimensions, not in rows"
            )
        grad = SelectedRows(grad._indices()[0], grad._values())
    rows = None
    if isinstance(grad, SelectedRows):
        # The ids are checked and the rows sorted by shard, so both are needed on the host.
        rows = await parameters.row_ids(placement, grad.rows)
        array: AnyArray = await transfers.on_host(what, grad.values)
        if rows.size or array.size:
            require_shape(f"the values of {what}", rows.shape + spec.shape[1:], array.shape)
        rows = rows.ravel()
    else:
        array = readable(what, grad)
        if array.shape != spec.shape:
            require_shape(what, spec.shape, array.shape, "; for some rows, send SelectedRows")
    dtype = spec.dtype
    if array.dtype != dtype and wire_dtype(what, array.dtype) != dtype:
        dtype = sum_dtype(dtype)  # Narrowing to 16 bits would lose what the master weights keep.
    values = flattened(what, array, dtype, copy=copy)
    if not copy and parameters.overlaps_a_replica(values):
        # Fresh weights would overwrite it before it has left.
        values = flattened(what, array, dtype, copy=True)
    return Gradient(placement, values, rows)


async def sum_repeats(monitor: Monitor, gradient: Gradient) -> None:
    """Makes each row of a large sparse gradient travel once. 16-bit values would lose by it."""
    rows, values = gradient.rows, gradient.values
    if rows is not None and len(rows) >= _SUMMED_ROWS_MIN and values.dtype.itemsize > 2:
        sums = await lazy_imports.load(monitor, "aiops.kernels.sums")
        gradient.rows, gradient.values = sums.without_repeats(
            rows, values, gradient.placement.width
        )


def plain(parameters: Parameters, grads: Mapping[str, Any]) -> dict[str, Gradient]:
    """Does `checked()`, without its calls, for the small NumPy gradients that fit their parameters
    exactly. They are not copied, even if they overlap a replica, so they
    must go straight into their packs."""
    found = {}
    for name, grad in grads.items():
        if (replica := parameters.registered.get(name)) is None or type(grad) is not np.ndarray:
            continue
        spec = (placement := replica.placement).spec
        if (
            placement.small
            and spec.optimizer
            and not replica.frozen
            and (grad.shape, grad.dtype) == (spec.shape, spec.dtype)
        ):
            found[name] = Gradient(placement, grad.ravel(), None)
    return found
