"""The blocks of one parameter that live on this shard, and their optimizer state."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from aiops.kernels import arithmetic, rules
from aiops.kernels.state import OptimizerState
from aiops.optim import Optimizer
from aiops.protocol import rows_per_chunk
from aiops.protocol.placement import Placement
from aiops.protocol.spec import Spec, sum_dtype
from wire import Array, Message, WireError
from wire.pages import aligned_zeros


def bytes_needed(placement: Placement, shard: int, rule: Optimizer | None) -> tuple[int, int]:
    """Returns the bytes of a shard's weights with the state of `rule`, and of one gradient."""
    spec, bounds = placement.spec, placement.bounds
    blocks = placement.blocks_by_shard.get(shard, [])
    elements = sum(bounds[block + 1] - bounds[block] for block in blocks)
    plain = elements * spec.dtype.itemsize
    if rule is None:
        return plain, 0
    wide = sum_dtype(spec.dtype)
    arrays = sum(map(bool, rules.slots(rule))) + (wide != spec.dtype)
    return plain + arrays * elements * wide.itemsize, plain


class Block:
    """One of a shard's blocks. It is hashed by identity, and does not refer to its parameter, so
    that weights are freed without the garbage collector."""

    __slots__ = (
        "index",
        "mark",
        "number",
        "offset_bytes",
        "param",
        "priority",
        "row",
        "size",
        "small",
        "values",
    )

    def __init__(self, placement: Placement, number: int, index: int, values: Array) -> None:
        self.param, self.number, self.index = placement.id, number, index
        self.values, self.size, self.small = values, values.size, placement.small
        # The next forward pass needs plain state at once, and weights in the order of their ids.
        # Small ones go first too, so that a pack never changes places with one of its parameters.
        self.priority = -1 if self.small or placement.optimizer is None else self.param
        self.offset_bytes = placement.bounds[number] * values.itemsize  # In the whole parameter.
        self.row = b""  # These two belong to the `StepPlan`.
        self.mark: object = None


class Parameter:
    """One shard's blocks of a parameter. Only `Store.apply()` may change their values.

    They lie end to end in one array, so a sparse update is a single kernel call.
    A *block* is numbered within the whole parameter, and an *index* among this shard's blocks.
    *Local rows* are likewise numbered within this shard's array.
    """

    def __init__(self, placement: Placement, shard: int) -> None:
        self.placement = placement
        self.id = placement.id
        self.name = placement.spec.name
        self.dtype = placement.spec.dtype
        self.sum_dtype = sum_dtype(self.dtype)
        self.optimizer = placement.spec.optimizer  # As registered, then tuned.
        self.outer: Optimizer | None = None  # In its place, while trainers train locally.
        self.is_frozen = True  # No trainer may send gradients yet, so it needs no state.
        self.width = placement.width
        self.numbers = numbers = placement.blocks_by_shard[shard]
        self.unfilled = set(range(len(numbers)))  # Indices that have had no value yet.
        self._index_of = {block: index for index, block in enumerate(numbers)}

        edges = placement.row_bounds
        heights = [edges[block + 1] - edges[block] for block in numbers]
        self.first_rows = np.array([0, *itertools.accumulate(heights)], np.int64)
        self.height = int(self.first_rows[-1])
        self._row_shifts = np.array([edges[block] for block in numbers]) - self.first_rows[:-1]
        self._indices = np.full(len(placement.owners), -1, np.int64)
        self._indices[numbers] = range(len(numbers))
        self.starts = self.first_rows * self.width

        self.values = aligned_zeros(self.height * self.width, self.dtype)
        self.blocks = [
            Block(placement, number, index, self.values[self.local_span(index)])
            for index, number in enumerate(numbers)
        ]
        self.master = self.values
        # Apart, so that a job that changes its mode loses neither.
        self.own_state, self.outer_state = (
            OptimizerState(self.values.size, self.sum_dtype, len(self.blocks)) for _ in range(2)
        )
        self.state = self.own_state

    @property
    def spec(self) -> Spec:
        return self.placement.spec

    @property
    def rule(self) -> Optimizer | None:
        """The optimizer that pushes are applied with."""
        return self.outer or self.optimizer

    @property
    def nbytes(self) -> int:
        master = 0 if self.master is self.values else self.master.nbytes
        return self.values.nbytes + master + self.own_state.nbytes + self.outer_state.nbytes

    @property
    def _is_blank(self) -> bool:
        return len(self.unfilled) == len(self.blocks)

    @property
    def has_state(self) -> bool:
        """Whether it has anything beside its values."""
        counted = self.own_state.steps.any() or self.outer_state.steps.any()
        return bool(counted) or self.nbytes > self.values.nbytes

    def prepare(self, outer: Optimizer | None, frozen: bool = False) -> None:
        """Allocates the state that a mode needs, unless it is `frozen`. `outer` is the mode's
        optimizer, if it has its own."""
        self.outer = outer
        self.state = self.own_state if outer is None else self.outer_state
        if self.rule is None or frozen:
            return
        self.is_frozen = False
        if self._is_blank:  # Each block's state is filled with its first values, not all at once.
            for slot in filter(None, rules.slots(self.rule)):
                self.state.slot(slot)
        self.state.arrays(self.rule)
        self.keep_master()

    def keep_master(self) -> None:
        """Gives 16-bit weights a float32 copy, which updates work on."""
        if self.master is self.values and self.sum_dtype != self.dtype:
            self.master = np.zeros(self.values.size, self.sum_dtype)
            if not self._is_blank:
                rules.widen(self.values, self.master)

    def index_of(self, block: int) -> int:
        if block not in self._index_of:
            raise WireError(f"block {block} of {self.name!r} is not on this server")
        return self._index_of[block]

    def local_span(self, index: int, count: int = 1) -> slice:
        return slice(self.starts.item(index), self.starts.item(index + count))

    def local_rows(self, rows: Array) -> Array:
        """Converts row ids to local rows. Its checks keep the kernels inside their arrays."""
        if len(rows) and (rows.min() < 0 or rows.max() >= self.placement.height):
            raise WireError(f"a row id of {self.name!r} is out of range")
        if self.height == self.placement.height:
            return rows
        indices = self._indices[self.placement.blocks_of_rows(rows)]
        if indices.min(initial=0) < 0:
            raise WireError(f"a row of {self.name!r} is not on this server")
        local: Array = rows - self._row_shifts[indices]
        return local

    def indices_of_rows(self, local_rows: Array) -> Array:
        return np.searchsorted(self.first_rows, local_rows, side="right") - 1

    def run_message(self, request: int, block: int, count: int) -> Message:
        """Returns a message whose tensor is a view of the live weights."""
        fields = {"param": self.id, "block": block} | ({"count": count} if count > 1 else {})
        values = self.values[self.local_span(self.index_of(block), count)]
        return Message("values", request, fields, (values,))

    def gather(self, local_rows: Array) -> Array:
        words, odd_bytes = divmod(self.width * self.dtype.itemsize, 4)
        if odd_bytes:
            return self.values.reshape(-1, self.width).take(local_rows, axis=0).reshape(-1)
        rows = np.empty(len(local_rows) * self.width, self.dtype)
        arithmetic.gather_rows(self.values.view(np.uint32), local_rows, words, rows.view(np.uint32))
        return rows

    def row_messages(self, request: int, local_rows: Array) -> Iterator[Message]:
        """Yields rows in chunks, each gathered in its turn, so they are never all copied."""
        chunk = rows_per_chunk(self.width * self.dtype.itemsize)
        for start in range(0, len(local_rows), chunk):
            local = rows = local_rows[start : start + chunk]
            if self.height != self.placement.height:
                rows = local + self._row_shifts[self.indices_of_rows(local)]
            message = Message("rows", request, {"param": self.id}, (rows, self.gather(local)))
            message.lendable = True
            yield message
