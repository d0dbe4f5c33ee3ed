"""The rows of a batch's distinct ids, for any number of tables, and how they are pooled."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from aiops import checks
from aiops.errors import InvalidArgument, InvalidType, Mismatch
from aiops.protocol.rows import SelectedRows
from aiops.protocol.spec import FLOAT32, INT64
from aiops.protocol.tables import TablePlacement
from wire import Array
from wire.dtypes import address_of

if TYPE_CHECKING:
    from aiops.rows.routing import Routing  # It loads the kernels.

_LINE_BYTES = 64


class Bags(NamedTuple):
    """How a feature's ids are pooled. Bag `i` has those from `offsets[i] - offsets[0]` to
    `offsets[i + 1] - offsets[0]`. Without offsets, each id is a bag."""

    offsets: Any = None
    weights: Any = None  # One for each id.
    mean: bool = False


class _Pooled(NamedTuple):
    """What `pool()` has checked and described, for a `gradient()` with the very same bags."""

    bags: tuple[Bags, ...]
    arrays: list[Bags | None]  # They keep alive what `features` points to.
    shape: tuple[int, int]
    features: Array
    address: int


class RowBatch:
    """One row for each distinct id of some *features*, which are a table and ids of it. Get one
    from `pull_batch()`. It never changes, and it may be sent as the gradient of its tables."""

    def __init__(self, routing: Routing, values: Array, counts: Array | None = None) -> None:
        self._routing, self._values = routing, values
        self._counts = routing.counts if counts is None else counts
        self._pooled: _Pooled | None = None

    @property
    def names(self) -> list[str]:
        """The table of each feature."""
        return [table.spec.name for table in self._routing.features]

    @functools.cached_property
    def dims(self) -> tuple[int, ...]:
        """The width of each feature's rows."""
        return (*[table.width for table in self._routing.features],)

    @property
    def values(self) -> Array:
        """All rows, end to end in one read-only float32 array."""
        return np.frombuffer(self._values.data.toreadonly(), np.float32)

    @functools.cached_property
    def is_finite(self) -> bool:
        return self._routing.all_finite(self._values)

    def places(self, feature: int) -> Array:
        """Returns, for each id of a feature, where its row begins in `values`."""
        routing, index = self._routing, self._index(feature)
        distinct = routing.inverse[routing.bounds[index] : routing.bounds[index + 1]]
        places: Array = routing.starts.take(distinct)
        return places

    def rows(self, feature: int) -> Array:
        """Returns a copy of the row of each id of a feature."""
        table, ids = self._routing.feature(index := self._index(feature))
        return self._expand(index, np.empty((len(ids), table.width), np.float32))

    def pool(self, bags: Sequence[Bags]) -> Array:
        """Returns each feature's pooled rows, side by side: `[bags, sum(dims)]`."""
        arrays = self._checked(bags, may_lack=False)
        shape = self._shape(arrays)
        pooled = _aligned(shape[0] * shape[1]).reshape(shape)
        features = self._described(self._routing, arrays, pooled)
        self._routing.pool(features, self._values)
        self._pooled = _Pooled(tuple(bags), arrays, shape, features, address_of(pooled))
        return pooled

    def gradient(self, bags: Sequence[Bags | None], grad: Any) -> RowBatch:
        """Turns the gradient of what `pool()` has returned into that of the rows. It leaves out
        the features whose entry of `bags` is None."""
        routing, known = self._routing, self._pooled
        if known and len(bags) == len(known.bags) and all(map(operator.is_, bags, known.bags)):
            grad = _of_shape(grad, known.shape)
            features = routing.moved(known.features, address_of(grad) - known.address)
        else:
            arrays = self._checked(bags, may_lack=True)
            grad = _of_shape(grad, self._shape(arrays))
            if not all(arrays):
                routing = routing.subset(at for at, each in enumerate(arrays) if each is not None)
            features = self._described(routing, arrays, grad)
        return RowBatch(routing, routing.spread(features, routing.allocate(routing.size)))

    def weights_gradient(self, feature: int, bags: Sequence[Bags], grad: Any) -> Array:
        """Turns the same gradient into that of a feature's weights, where it is pooled by sum."""
        routing, index, arrays = self._routing, self._index(feature), self._checked(bags, False)
        grad, found = (
            _of_shape(grad, self._shape(arrays)),
            np.empty(len(routing.feature(index)[1]), np.float32),
        )
        arrays[index] = self._one(index, bags[index])._replace(weights=found)
        routing.weigh(self._described(routing, arrays, grad)[index : index + 1], self._values)
        return found

    def divided(self, divisor: float) -> RowBatch:
        """Returns a batch whose rows are these, divided by a number."""
        divisor = checks.number("divisor", divisor, positive=True)
        with np.errstate(all="ignore"):
            values = np.divide(
                self._values, np.float32(divisor), out=self._routing.allocate(self._values.size)
            )
        return RowBatch(self._routing, values, self._counts)

    def selected_rows(self, name: str) -> SelectedRows:
        """Returns a copy of one table's part, which is worth the same as a gradient. Where
        `min_count` counts the ids, each is repeated as often as it has occurred, with zeros."""
        ids, values, counts = self._of_table(table := self._table(name))
        values = values.reshape(-1, table.width)
        if table.table.min_count == 1:
            return SelectedRows(ids, values)
        repeated = np.zeros((counts.sum(), table.width), np.float32)
        repeated[counts.cumsum() - counts] = values
        return SelectedRows(ids.repeat(counts), repeated)

    def _table(self, name: str) -> TablePlacement:
        if (table := self._tables.get(name)) is None:
            raise InvalidArgument(
                f"this RowBatch has no rows of table {name!r}, only of {sorted(self._tables)}; "
                "send it for those"
            )
        return table

    @functools.cached_property
    def _tables(self) -> dict[str, TablePlacement]:
        return {table.spec.name: table for table in self._routing.tables}

    def _of_table(self, table: TablePlacement) -> tuple[Array, Array, Array]:
        """Returns copies of a table's distinct ids, their flat rows, and their counts."""
        routing = self._routing
        spans = routing.spans_of(table)
        return (
            np.concatenate([routing.ids[span] for span in spans]),
            np.concatenate([self._values[routing.values_in(span)] for span in spans]),
            np.concatenate([self._counts[span] for span in spans]),
        )

    def _expand(self, index: int, target: Array) -> Array:
        routing = self._routing
        routing.pool(routing.described([routing.singly(index, target)]), self._values)
        return target

    def _index(self, feature: int) -> int:
        return checks.integer("feature", feature, 0, len(self._routing.features) - 1)

    def _checked(self, bags: Sequence[Bags | None], may_lack: bool) -> list[Bags | None]:
        """Returns the bags with their arrays as the kernels take them."""
        if len(bags) != (count := len(self._routing.features)) or not (any if may_lack else all)(
            bags
        ):
            raise InvalidArgument(
                f"this RowBatch has {count} features, and takes Bags for each; got {len(bags)} "
                f"entries, of which {sum(each is None for each in bags)} are None"
            )
        return [each and self._one(index, each) for index, each in enumerate(bags)]

    def _one(self, index: int, bags: Bags) -> Bags:
        (offsets, weights, mean), bounds = bags, self._routing.bounds
        is_plain = type(offsets) is np.ndarray and offsets.dtype == INT64 and offsets.ndim == 1
        if is_plain and weights is None and offsets.strides == (8,) and offsets.size:
            return bags
        if offsets is not None:
            offsets = np.ascontiguousarray(offsets)
            if offsets.dtype.kind not in "iu" or offsets.ndim != 1 or not offsets.size:
                raise InvalidType(
                    f"the offsets of {self._named(index)} must be a row of at least one integer, "
                    f"got {offsets.dtype} of shape {offsets.shape}"
                )
            offsets = offsets.astype(np.int64, copy=False)
        if weights is not None:
            weights = np.ascontiguousarray(weights, np.float32)
            if weights.shape != (count := bounds[index + 1] - bounds[index],):
                raise Mismatch(
                    f"the weights of {self._named(index)} must have shape {(count,)}, one for each "
                    f"id; got {weights.shape}"
                )
        return Bags(offsets, weights, bool(mean))

    def _shape(self, arrays: list[Bags | None]) -> tuple[int, int]:
        """Returns that of the pooled rows."""
        bounds, counts = self._routing.bounds, dict[int, int]()
        for at, each in enumerate(arrays):
            if each is not None:
                ids = bounds[at + 1] - bounds[at]
                counts.setdefault(ids if each.offsets is None else len(each.offsets) - 1, at)
        (count, first), *others = counts.items()
        if others:
            raise Mismatch(
                f"{self._named(first)} has {count} bags, and {self._named(others[0][1])} has "
                f"{others[0][0]}; give each feature one bag for each sample, empty if need be"
            )
        return count, sum(self.dims)

    def _described(self, routing: Routing, arrays: list[Bags | None], pooled: Array) -> Array:
        """Describes the features that have bags. `routing` has just those."""
        baggings, indices, address = [], list[int](), address_of(pooled)
        for index, (each, dim) in enumerate(zip(arrays, self.dims, strict=True)):
            if each is not None:
                layout = len(pooled), each.offsets, address, pooled.shape[1]
                baggings.append((len(indices), *layout, each.weights, each.mean))
                indices.append(index)
            address += 4 * dim
        features = routing.described(baggings)
        if (bad := routing.first_with_bad_offsets(features)) >= 0:
            raise InvalidArgument(
                f"the offsets of {self._named(indices[bad])} must never fall, and span its "
                f"{len(routing.feature(bad)[1])} ids; got "
                f"{np.array2string(baggings[bad][2], threshold=8)}"
            )
        return features

    def _named(self, index: int) -> str:
        return f"feature {index}, of table {self.names[index]!r},"


def _of_shape(grad: Any, shape: tuple[int, int]) -> Array:
    if (array := np.asarray(grad)).shape != shape:
        raise Mismatch(f"the gradient of the pooled rows needs shape {shape}, got {array.shape}")
    return (
        array
        if array.dtype == FLOAT32 and array.flags.carray
        else np.array(array, FLOAT32, order="C")
    )


def _aligned(count: int) -> Array:
    """Returns float32 values that begin where a cache line does, as torch's tensors do."""
    room = np.empty(count + _LINE_BYTES // 4, FLOAT32)
    return room[-address_of(room) % _LINE_BYTES // 4 :][:count]
