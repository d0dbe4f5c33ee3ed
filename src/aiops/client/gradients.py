"""Checks a gradient and cuts it into the messages that carry it."""

from __future__ import annotations

from dataclasses import dataclass

from aiops.client.channel import Channel
from aiops.client.parameters import Parameters, require_shape, row_chunks
from aiops.device import as_array, flattened, wire_dtype
from aiops.errors import InvalidArgument
from aiops.placement import Placement
from aiops.rows import SelectedRows, row_ids
from aiops.spec import sum_dtype
from wire import Array, Message


@dataclass(slots=True)
class Gradient:
    placement: Placement
    values: Array  # Flat. Borrowed from the caller, unless it had to be copied.
    rows: Array | None

    def messages(self, channels: list[Channel]) -> dict[Channel, list[Message]]:
        """Tagged with the placement. Every shard with a block gets some, with rows or without."""
        placement, values, param = self.placement, self.values, self.placement.id
        batches: dict[Channel, list[Message]] = {}
        if self.rows is None:
            bounds = placement.bounds
            for shard, blocks in placement.blocks_by_shard.items():
                channel = channels[shard]
                batches[channel] = [
                    channel.message(
                        "push",
                        {"param": param, "block": block},
                        (values[bounds[block] : bounds[block + 1]],),
                        placement,
                    )
                    for block in blocks
                ]
            return batches
        matrix = values.reshape(len(self.rows), placement.width)
        for shard, at in row_chunks(placement, self.rows, values.dtype):
            part = matrix[at] if isinstance(at, slice) else matrix.take(at, axis=0)
            tensors, channel = (self.rows[at], part.ravel()), channels[shard]
            message = channel.message(
                "push_rows", {"param": param, "last": False}, tensors, placement
            )
            batches.setdefault(channel, []).append(message)
        for batch in batches.values():
            batch[-1].fields["last"] = True
        return batches


def checked(parameters: Parameters, name: str, grad: object, copy: bool) -> Gradient:
    placement = parameters.replica(name).placement
    spec, what = placement.spec, f"the gradient of {name!r}"
    if spec.optimizer is None:
        raise InvalidArgument(
            f"{name!r} has no optimizer, so it takes no gradient; use assign(), or register it "
            "with one"
        )
    rows = None
    if isinstance(grad, SelectedRows):
        placement.require_rows()
        rows = row_ids(name, grad.rows, placement.height)
        array = as_array(what, grad.values)
        if rows.size or array.size:
            require_shape(f"the values of {what}", rows.shape + spec.shape[1:], array.shape)
        rows = rows.ravel()
    else:
        array = as_array(what, grad)
        if array.shape != spec.shape:
            require_shape(what, spec.shape, array.shape, "; for some rows, send SelectedRows")
    dtype = spec.dtype
    if array.dtype != dtype and wire_dtype(what, array) != dtype:
        dtype = sum_dtype(dtype)  # Narrowing to 16 bits would lose what the master weights keep.
    values = flattened(what, array, dtype, copy=copy)
    if not copy and parameters.overlaps_a_replica(values):
        values = values.copy()  # Fresh weights would overwrite it before it has left.
    return Gradient(placement, values, rows)
