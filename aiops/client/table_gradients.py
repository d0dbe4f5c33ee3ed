"""A table's gradients: summed for each distinct id, and split among the shards."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from aiops.client.channel import Channel
from aiops.client.gradients import Gradient
from aiops.kernels import arithmetic
from aiops.kernels.routing import IdRouting
from aiops.protocol import rows_per_chunk
from aiops.protocol.placement import Placement
from wire import Array, Message


@dataclass(slots=True)
class TableGradient(Gradient):
    """A table's gradient, with one row for each distinct id, in the order of their shards."""

    routing: IdRouting = field(kw_only=True)

    @classmethod
    def summed(cls, table: Placement, routing: IdRouting, values: Array) -> TableGradient:
        """Adds up the rows of repeated ids. `values` has a row for each id given to `routing`."""
        sums = values if routing.unchanged else routing.sum(values, table.width)
        return cls(table, sums.ravel(), routing.ids, routing=routing)

    def messages(self, channels: list[Channel], run_bytes: int) -> dict[Channel, list[Message]]:
        """Cuts it into messages. Every shard gets one at least, since each counts the table's
        steps."""
        table, routing, layout = self.placement, self.routing, self.layout
        fields: dict[str, Any] = {"table": table.id, "last": False}
        if layout is not None:
            fields["codec"] = layout.codec
        width = layout.row_words if layout else table.width
        batches: dict[Channel, list[Message]] = {}
        for shard, channel in enumerate(channels):
            batches[channel] = batch = []
            for run in runs(routing.part(shard), table.width) or [slice(0, 0)]:
                values = self.values[run.start * width : run.stop * width]
                tensors = routing.ids[run], routing.counts[run], values
                batch.append(channel.message("push_ids", dict(fields), tensors, table))
            batch[-1].fields["last"] = True
        return batches


class MergedIds:
    """Adds up a table's gradients, as `Merged` does a parameter's."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.steps = 0
        self._parts: list[tuple[Array, Array, Array]] = []

    def __bool__(self) -> bool:
        return bool(self._parts)

    def add(self, gradient: Gradient, scale: float = 1.0) -> bool:
        assert isinstance(gradient, TableGradient)
        assert isinstance(gradient.values, np.ndarray)
        ids, counts = gradient.routing.ids, gradient.routing.counts
        with np.errstate(over="ignore"):
            values = gradient.values.reshape(-1, self.placement.width) / np.float32(scale)
        if not (fine := arithmetic.all_finite(values.ravel())):
            finite = np.isfinite(values).all(axis=1)
            ids, counts, values = ids[finite], counts[finite], values[finite]
        self._parts.append((ids, counts, values))
        return fine

    def total(self) -> TableGradient:
        ids, counts, values = (
            arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
            for arrays in zip(*self._parts, strict=True)
        )
        routing = IdRouting(ids, len(self.placement.shards))
        routing.counts = np.bincount(routing.inverse, counts, len(routing.ids)).astype(np.int64)
        return TableGradient.summed(self.placement, routing, values)

    def clear(self) -> None:
        self.steps = 0
        self._parts.clear()


def runs(part: slice, width: int) -> list[slice]:
    """Cuts a run of rows into those that fill a message each."""
    size = rows_per_chunk(4 * width)
    return [slice(at, min(at + size, part.stop)) for at in range(part.start, part.stop, size)]
