"""Removes the repeats from a batch's ids, deals them out to shards, and cuts them into messages."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeAlias

import numpy as np

from aiops.kernels import arithmetic, pooling, routing
from aiops.protocol.tables import TablePlacement
from wire import Array
from wire.dtypes import address_of

Feature: TypeAlias = tuple[TablePlacement, Array]  # A table, and flat int64 ids of it.
Allocate: TypeAlias = Callable[[int], Array]  # Gives so many float32, where servers can read them.
# How a feature is pooled: its index, its number of bags and their offsets, the address of the first
# bag's row and the stride to the next, the ids' weights, and whether it takes the mean.
Bagging: TypeAlias = tuple[int, int, Array | None, int, int, Array | None, bool]

_ID, _WIDTH_AND_ID = attrgetter("id"), attrgetter("width", "id")


class Part(NamedTuple):
    """One message's share of a batch."""

    tables: list[TablePlacement]
    sizes: list[int]
    ids: slice
    values: slice
    is_last: bool  # Whether it ends its last table. It ends all others.

    def fields(self) -> dict[str, object]:
        return {"tables": [*map(_ID, self.tables)], "sizes": self.sizes}


class Routing:
    """The distinct ids of some features, by shard, then by table, then by first occurrence.

    `counts` says how often each occurred, and `starts` where its row begins when all lie end to
    end. `ids[inverse]` is `given`, which has the features' ids between their `bounds`.
    """

    def __init__(self, features: Sequence[Feature], shards: int, allocate: Allocate) -> None:
        self.allocate = allocate
        self.features = [table for table, _ in features]
        self.given = given = np.concatenate([ids for _, ids in features])
        self.bounds = bounds = [*itertools.accumulate([len(ids) for _, ids in features], initial=0)]
        # In one order on all trainers, so that a shard soon has all gradients of the first.
        self.tables = sorted({*self.features}, key=_WIDTH_AND_ID)
        position, totals = dict(zip(self.tables, itertools.count())), [0] * len(self.tables)
        spans = []
        for table, (first, stop) in zip(self.features, itertools.pairwise(bounds), strict=True):
            spans.append((position[table], first, stop - first))
            totals[position[table]] += stop - first
        by_table = np.array(sorted(spans), np.int64)
        slots = np.empty(routing.slots_for(max(totals)), np.int32)
        distinct, self.inverse = np.empty_like(given), np.empty_like(given)
        sizes, firsts = (
            np.zeros((shards, len(totals)), np.int64),
            np.empty(len(totals) + 1, np.int64),
        )
        arrays = distinct, self.inverse, sizes, firsts
        count = pooling.remove_repeats(by_table, given, slots, routing.SALT, *arrays)
        widths = np.array([table.width for table in self.tables], np.int64)
        dealt = allocate(6 * (count + 1)).view(np.int64).reshape(3, -1)
        pooling.deal(by_table, *arrays, widths, np.empty((*sizes.T.shape, 2), np.int64), dealt)
        self.ids, self.counts, self.starts = dealt[0, :count], dealt[1, :count], dealt[2]
        self.size: int = self.starts.item(count)  # The number of values.
        self.sizes: list[list[int]] = sizes.tolist()  # By shard and table.
        self._firsts = [*itertools.accumulate(itertools.chain(*self.sizes), initial=0)]
        self._position = position
        self._parts: dict[tuple[int, int, bool], list[Part]] = {}  # A gradient's are the same.

    @property
    def is_unchanged(self) -> bool:
        """Whether the distinct ids are those of the only feature, in their order."""
        return len(self.features) == len(self.sizes) == 1 and len(self.ids) == len(self.given)

    def feature(self, index: int) -> Feature:
        return self.features[index], self.given[self.bounds[index] : self.bounds[index + 1]]

    def has(self, features: Sequence[Feature]) -> bool:
        """Says whether it was made of these very features."""
        sizes = itertools.accumulate([len(ids) for _, ids in features], initial=0)
        return (
            [table for table, _ in features] == self.features
            and [*sizes] == self.bounds
            and np.array_equal(np.concatenate([ids for _, ids in features]), self.given)
        )

    def spans_of(self, table: TablePlacement) -> list[slice]:
        """Returns where a table's distinct ids lie, for each shard."""
        places = range(self._position[table], len(self._firsts) - 1, len(self.tables))
        return [slice(self._firsts[at], self._firsts[at + 1]) for at in places]

    def values_in(self, span: slice) -> slice:
        return slice(self.starts.item(span.start), self.starts.item(span.stop))

    def parts(self, shard: int, nbytes: int, one_width: bool) -> list[Part]:
        """Cuts a shard's share into parts of at most `nbytes`, with 8 for each id. Every table is
        in at least one, with ids or without."""
        if (key := (shard, nbytes, one_width)) in self._parts:
            return self._parts[key]
        parts, tables, sizes = list[Part](), list[TablePlacement](), list[int]()
        first, room = self._firsts[shard * len(self.tables)], nbytes

        def end_part(is_last: bool) -> None:
            nonlocal tables, sizes, first, room
            span = slice(first, first + sum(sizes))
            parts.append(Part(tables, sizes, span, self.values_in(span), is_last))
            tables, sizes, first, room = [], [], span.stop, nbytes

        span = slice(first, self._firsts[(shard + 1) * len(self.tables)])
        values, widest = self.values_in(span), self.tables[-1].width
        # It usually fits in one, with room for a row of any table to spare.
        size = 4 * (values.stop - values.start + widest) + 8 * (span.stop - first + 1)
        if size <= nbytes and not one_width:
            whole = Part(self.tables, self.sizes[shard], span, values, True)
            return self._parts.setdefault(key, [whole])
        for table, left in zip(self.tables, self.sizes[shard], strict=True):
            row_bytes = 4 * table.width + 8
            if tables and (room < row_bytes or (one_width and table.width != tables[-1].width)):
                end_part(True)
            while True:
                tables.append(table)
                sizes.append(size := min(left, max(room // row_bytes, 1)))
                left, room = left - size, room - size * row_bytes
                if not left:
                    break
                end_part(False)
        end_part(True)
        return self._parts.setdefault(key, parts)

    def singly(self, index: int, rows: Array) -> Bagging:
        """Makes each id of a feature a bag, whose row is in this contiguous float32 array."""
        count = self.bounds[index + 1] - self.bounds[index]
        return index, count, None, address_of(rows), self.features[index].width, None, False

    def described(self, baggings: Iterable[Bagging]) -> Array:
        """Returns the `features` that the methods below take. The arrays must outlive it."""
        rows, bounds = [], self.bounds
        for index, bags, offsets, pooled, stride, weights, is_mean in baggings:
            first, width = bounds[index], self.features[index].width
            cuts = 0 if offsets is None else address_of(offsets)
            factors = 0 if weights is None else address_of(weights)
            size = bounds[index + 1] - first
            rows.append((first, size, bags, cuts, width, pooled, stride, factors, is_mean))
        return np.array(rows, np.int64).reshape(-1, pooling.COLUMNS)

    @staticmethod
    def moved(features: Array, nbytes: int) -> Array:
        """Returns `features` for pooled rows that lie so much further on."""
        moved = features.copy()
        moved[:, pooling.POOLED] += nbytes
        return moved

    def pool(self, features: Array, values: Array) -> None:
        pooling.pool(features, self.inverse, self.starts, values)

    def spread(self, features: Array, sums: Array) -> Array:
        """Fills `sums` from the gradients of all of its features' bags."""
        pooling.spread(features, self.inverse, self.starts, sums, np.zeros(len(self.ids), bool))
        return sums

    def weigh(self, features: Array, values: Array) -> None:
        pooling.weigh(features, self.inverse, self.starts, values)

    def subset(self, indices: Iterable[int]) -> Routing:
        return Routing([*map(self.feature, indices)], len(self.sizes), self.allocate)

    first_with_bad_offsets = staticmethod(pooling.first_with_bad_offsets)
    all_finite = staticmethod(arithmetic.all_finite)
