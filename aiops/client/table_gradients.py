"""The gradients of tables. They wait on this side, and then leave as one batch."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from aiops.client.cluster import Cluster
from aiops.client.fetches import parts_for
from aiops.client.gradients import Gradient
from aiops.client.lookups import Lookups
from aiops.kernels import arithmetic, codecs
from aiops.protocol import modes
from aiops.protocol.compression import Layout
from aiops.protocol.placement import Placement
from aiops.protocol.spec import FLOAT32, INT64
from aiops.protocol.tables import TablePlacement
from aiops.rows.batch import RowBatch
from wire import Array
from wire.outbox import payload_bytes

_NO_IDS, _NO_VALUES = np.empty(0, INT64), np.empty(0, FLOAT32)
_WAITING_MAX = 8  # More gradients of one table may be added up as they come.


@dataclass(slots=True)
class TableGradient(Gradient):
    """A flat float32 row for each id in `rows`, or else the table's part of a `batch`."""

    placement: TablePlacement
    values: Array
    rows: Array
    lookups: Lookups = field(kw_only=True)  # It has the buffers, and may have routed these ids.
    counts: Array | None = field(default=None, kw_only=True)  # None means that each occurred once.
    batch: RowBatch | None = field(default=None, kw_only=True)

    @classmethod
    def of_batch(cls, table: TablePlacement, batch: RowBatch, lookups: Lookups) -> TableGradient:
        return cls(table, _NO_VALUES, _NO_IDS, lookups=lookups, batch=batch)

    @property
    def nbytes(self) -> int:
        table, ids = self.placement, len(self.rows)
        if self.batch is not None:
            spans = self.batch._routing.spans_of(self.batch._table(table.spec.name))
            ids = sum([span.stop - span.start for span in spans])
        return ids * (4 * table.width + 8)

    def unpacked(self) -> TableGradient:
        """Returns it with arrays of its own, in place of a batch."""
        if (batch := self.batch) is None:
            return self
        ids, values, counts = batch._of_table(batch._table(self.placement.spec.name))
        return replace(self, rows=ids, values=values, counts=counts, batch=None)


def combined(gradients: Sequence[TableGradient], may_borrow: bool) -> RowBatch:
    """Adds up gradients of any tables, in their order. With `may_borrow`, a lone one that needs no
    change is not copied."""
    first, tables = gradients[0], [each.placement for each in gradients]
    if (batch := first.batch) is not None and {g.batch for g in gradients} == {batch}:
        own = batch._routing.tables
        if len(tables) == len(own) and {*tables} == {*own} and first.lookups.fits(batch._routing):
            return batch
    gradients, lookups = [each.unpacked() for each in gradients], first.lookups
    features = [(each.placement, each.rows) for each in gradients]
    if (routing := lookups.latest) is None or not (lookups.fits(routing) and routing.has(features)):
        routing = lookups.route(features)
    counts = None
    if any(each.counts is not None for each in gradients):
        seen = [np.ones_like(g.rows) if g.counts is None else g.counts for g in gradients]
        counts = np.bincount(routing.inverse, np.concatenate(seen), len(routing.ids)).astype(INT64)
    if may_borrow and routing.is_unchanged and not lookups.buffers.are_shared:
        return RowBatch(routing, gradients[0].values, counts)
    bags = routing.described(routing.singly(at, each.values) for at, each in enumerate(gradients))
    return RowBatch(routing, routing.spread(bags, routing.allocate(routing.size)), counts)


class MergedIds:
    """Collects a table's gradients, as `Merged` adds up a parameter's."""

    def __init__(self, placement: Placement, steps: int = 0, *parts: TableGradient) -> None:
        self.placement, self.steps, self.parts = placement, steps, [*parts]

    def __bool__(self) -> bool:
        return bool(self.parts)

    def add(self, gradient: Gradient, scale: float = 1.0) -> bool:
        """Adds `gradient / scale`, which is then no longer borrowed. Returns False if it left out
        rows with NaN or infinity, which would ruin the other steps in the sum."""
        assert isinstance(gradient, TableGradient)
        if scale == 1 and gradient.batch is not None and gradient.batch.is_finite:
            self.borrow(gradient)
            return True
        own = gradient.unpacked()
        with np.errstate(over="ignore"):
            own = replace(own, values=own.values / np.float32(scale))
        if not (fine := arithmetic.all_finite(own.values)):
            own = _summed([own]).unpacked()  # As on a server, it is an id's sum that is left out.
            values = own.values.reshape(-1, self.placement.width)
            finite = np.isfinite(values).all(axis=1)
            assert own.counts is not None
            own.rows, own.counts = own.rows[finite], own.counts[finite]
            own.values = values[finite].ravel()
        self.borrow(own)
        return fine

    def borrow(self, gradient: TableGradient) -> None:
        """Adds a gradient as it is. The parts are summed once they far outweigh the first."""
        self.parts.append(gradient)
        if len(self.parts) >= _WAITING_MAX and len(self.parts).bit_count() == 1:
            first, *rest = [part.nbytes for part in self.parts]
            if sum(rest) >= first:
                self.parts = [_summed(self.parts).unpacked()]

    def gradients(self) -> Sequence[Gradient]:
        return self.parts

    def clear(self) -> None:
        self.steps, self.parts = 0, []


def _summed(parts: list[TableGradient]) -> TableGradient:
    """Returns the sum of gradients of one table."""
    return TableGradient.of_batch(parts[0].placement, combined(parts, False), parts[0].lookups)


class TablePushes:
    """Keeps the gradients of tables until they are sent, one message to a shard if they fit."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._waiting: dict[Placement, MergedIds] = {}
        # A server may read them in place until they are applied.
        self._lent: list[tuple[RowBatch, Lookups]] = []

    def add(self, gradient: Gradient, merged: int) -> bool:
        """Says whether it is the first of its table, and so begins a push."""
        assert isinstance(gradient, TableGradient)
        if (waiting := self._waiting.get(gradient.placement)) is None:
            self._waiting[gradient.placement] = MergedIds(gradient.placement, merged, gradient)
            return True
        waiting.steps = merged
        waiting.borrow(gradient)
        return False

    def discard(self, tables: Collection[Placement]) -> None:
        for table in tables if self._waiting else ():
            self._waiting.pop(table, None)

    def release(self) -> None:
        self._lent.clear()

    def send(self) -> tuple[int, int]:
        """Sends all that waits. Returns its bytes before and after compression."""
        by_steps: dict[int, list[TableGradient]] = {}
        for waiting in self._waiting.values():
            by_steps.setdefault(waiting.steps, []).extend(waiting.parts)
        self._waiting.clear()
        before = after = 0
        for merged, gradients in by_steps.items():
            batch = combined(gradients, may_borrow=True)
            self._lent.append((batch, gradients[0].lookups))
            before += batch._values.nbytes + batch._routing.ids.nbytes
            after += self._push(batch, merged)
        return before, after

    def send_again(self) -> None:
        """Sends this round's batches to the shards that a resize has brought."""
        for at, (old, lookups) in enumerate(self._lent):
            parts = [TableGradient.of_batch(table, old, lookups) for table in old._routing.tables]
            self._lent[at] = (batch := combined(parts, may_borrow=False)), lookups
            self._push(batch, 1)

    def _push(self, batch: RowBatch, merged: int) -> int:
        """Every shard hears of every table, since each counts the table's steps."""
        cluster, routing, total = self._cluster, batch._routing, 0
        codec, channels = cluster.settings.compression, cluster.channels
        is_counted = any(table.table.min_count > 1 for table in routing.tables)
        parts = [parts_for(cluster, routing, shard) for shard in range(len(channels))]
        for turn in itertools.zip_longest(*parts):
            for channel, part in zip(channels, turn, strict=True):
                if part is None:
                    continue
                fields, values = {**part.fields(), "last": part.is_last}, batch._values[part.values]
                if codec and (layout := Layout(codec, part.tables[0].width)).saves_bytes(FLOAT32):
                    # No rounding error is kept, as that would be as large as the table.
                    fields["codec"], values = codec, codecs.encode(layout, values, _NO_VALUES)
                if merged > 1:
                    fields["merged"] = merged
                ids, counts = routing.ids[part.ids], [batch._counts[part.ids]] * is_counted
                tensors, tag = (ids, *counts, values), tuple(part.tables)
                message = channel.message("push_ids", fields, tensors, tag)
                message.priority, message.lasting = -1, True
                message.lendable = modes.has_rounds(cluster.settings.mode)
                total += payload_bytes(message) - ids.nbytes * is_counted
                if not cluster.settings.dry:
                    channel.send([message], counted=not channel.shares_memory)
        return total
