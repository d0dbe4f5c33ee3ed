"""One trainer's gradient of one parameter or table, from its arrival until it is applied."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from typing import NamedTuple, TypeAlias

import numpy as np

from aiops.errors import LimitExceeded
from aiops.kernels import arithmetic, rules
from aiops.server.store.memory import Buffer, Memory, Sizes
from aiops.server.store.parameter import Parameter
from aiops.server.store.row_sums import PushedRows
from aiops.server.store.slices import finish
from aiops.server.store.store import Target
from aiops.server.store.tables import IdSums, Table
from wire import Array, DType
from wire.frames import Place

_KEPT_ROWS_MAX = 1 << 20  # Clearing more takes too long, and their room is worth having back.


class Counts(NamedTuple):
    """How many pushes a `Pending` has had."""

    dense_pushes: list[int]
    row_pushes: int
    arrived: int


class BlocksState(NamedTuple):
    """A `PendingBlocks` as plain values."""

    counts: Counts
    blocks: dict[int, Array]
    rows: list[Array] | None  # Local rows, and their sums.


class IdsState(NamedTuple):
    """A `PendingIds` as plain values."""

    counts: Counts
    sums: list[Array]  # Ids, their values, and how often each occurred.
    refusal: str | None


PendingState: TypeAlias = BlocksState | IdsState


class Pending(ABC):
    """The sum of a trainer's pushes to one target in this step, and how many there were."""

    def __init__(self, target: Target, blocks: int) -> None:
        self.target = target
        self.dense_pushes = [0] * blocks
        self.slots: dict[int, list[Place]] = {}  # By index: where the block's new values may go.
        self.row_pushes = 0
        self.arrived = 0  # Dense blocks and whole sparse pushes.
        self.queued = False  # Without rounds: it is whole, and waits in the backlog.

    def clear(self) -> None:
        self.dense_pushes = [0] * len(self.dense_pushes)
        self.row_pushes = self.arrived = 0
        self.slots.clear()

    def may_amount_to(self, dense: int, sparse: int) -> bool:
        """Says whether a commit of so many pushes fits those that have come."""
        blocks_fit = max(self.dense_pushes) <= dense if self.dense_pushes else not dense
        return blocks_fit and self.row_pushes <= sparse

    @abstractmethod
    def release(self) -> None:
        """Clears it, and gives its memory back."""

    @abstractmethod
    def export(self) -> PendingState: ...

    def restore(self, state: PendingState) -> None:
        self.dense_pushes, self.row_pushes, self.arrived = state.counts

    def _counts(self) -> Counts:
        return Counts(self.dense_pushes, self.row_pushes, self.arrived)


class PendingBlocks(Pending):
    """A parameter's gradient: dense blocks, whose room is reserved, and sparse rows."""

    def __init__(self, parameter: Parameter, memory: Memory) -> None:
        super().__init__(parameter, len(parameter.blocks))
        self.parameter = parameter
        self.row_sums: PushedRows | None = None
        self._memory = memory
        self._blocks: dict[int, Buffer] = {}
        self._room: dict[DType, Sizes] = {}
        self._reserve(parameter.dtype)

    def add_block(self, index: int, buffer: Buffer) -> None:
        """Adds a pushed block, and takes over its buffer."""
        self.dense_pushes[index] += 1
        self.arrived += 1
        if (earlier := self._blocks.get(index)) is not None:
            for withdrawn, other in ((buffer, earlier), (earlier, buffer)):
                if not withdrawn.owner.may_touch():
                    # Half a sum must not count, so the block that can never be read again stays.
                    self._blocks[index] = withdrawn
                    self._memory.give(other)
                    return
            total, addend = self._widened(self._memory.own(earlier)), self._widened(buffer)
            arithmetic.add_divided(total.values, addend.values, 1.0)
            self._memory.give(addend)
            buffer = total
        self._blocks[index] = buffer
        if buffer.values.dtype not in self._room:  # 16-bit weights whose sums are float32.
            self._reserve(buffer.values.dtype)

    def copy_block(self, index: int) -> None:
        """Moves a block that is still in the client's memory into the server's."""
        if (buffer := self._blocks.get(index)) is not None and buffer.owner.may_touch():
            self._blocks[index] = self._memory.own(buffer)

    def take_block(self, index: int) -> Buffer | None:
        """Hands over a block's sum, in the dtype of sums, for `Memory.give()` after its use.
        Returns None if there is none, or if a client whose step was cancelled has taken it back."""
        buffer = self._blocks.pop(index, None)
        if buffer is None or not (buffer.owner is self._memory or buffer.owner.may_touch()):
            return None
        return buffer if buffer.values.dtype == self.parameter.sum_dtype else self._widened(buffer)

    def add_rows(self, local_rows: Array, values: Array, last: bool) -> None:
        """Adds a part of a sparse push, which is whole with the `last`."""
        parameter = self.parameter
        if self.row_sums is None:
            self.row_sums = PushedRows(parameter.height, parameter.width, parameter.sum_dtype)
        if values.dtype != parameter.sum_dtype:
            values = rules.widen(values, np.empty(values.size, parameter.sum_dtype))
        self.row_sums.push(local_rows, values)
        self.row_pushes += last
        self.arrived += last

    def clear(self) -> None:
        while self._blocks:
            self._memory.give(self._blocks.popitem()[1])
        if self.row_sums is not None:
            if len(self.row_sums) > _KEPT_ROWS_MAX:
                self.row_sums = None
            else:
                self.row_sums.clear()
        super().clear()

    def release(self) -> None:
        self.row_sums = None  # They stay whole for an update that has begun to use them.
        self.clear()
        while self._room:
            self._memory.release(self._room.popitem()[1])

    def export(self) -> PendingState:
        blocks = {at: each.values for at, each in self._blocks.items() if each.owner.may_touch()}
        if self.row_sums is None:
            return BlocksState(self._counts(), blocks, None)
        finish(self.row_sums.catching_up())
        rows = [self.row_sums.rows, self.row_sums.values]
        return BlocksState(self._counts(), blocks, rows)

    def restore(self, state: PendingState) -> None:
        assert isinstance(state, BlocksState)
        for index, values in state.blocks.items():
            buffer = self._memory.take(values.dtype, values.size)
            buffer.values[:] = values
            self.add_block(index, buffer)
        if state.rows is not None:
            rows, values = state.rows
            self.add_rows(rows, values, False)
        super().restore(state)

    def _reserve(self, dtype: DType) -> None:
        self._room[dtype] = Counter((dtype, block.size) for block in self.parameter.block_values)
        self._memory.reserve(self._room[dtype])

    def _widened(self, buffer: Buffer) -> Buffer:
        if buffer.values.dtype == self.parameter.sum_dtype:
            return buffer
        wide = self._memory.take(self.parameter.sum_dtype, buffer.values.size)
        rules.widen(buffer.values, wide.values)
        self._memory.give(buffer)
        return wide


class PendingIds(Pending):
    """A table's gradient. Its room is not known ahead, so a push may not fit: then `refusal`
    says why, and the step reports it."""

    def __init__(self, table: Table, memory: Memory) -> None:
        super().__init__(table, 0)
        self.table, self._memory = table, memory
        self.sums = IdSums(table.spec, memory)
        self.refusal: str | None = None

    def add(self, ids: Array, counts: Array, values: Array, last: bool) -> None:
        """Adds a part of a push, which is whole with the `last`."""
        try:
            if self.refusal is None:
                self.sums.add(ids, values, counts)
        except LimitExceeded as error:
            self.refusal = str(error)
            self.sums.clear(keep_room=False)
        self.row_pushes += last
        self.arrived += last

    def clear(self) -> None:
        super().clear()
        self.sums.clear()
        self.refusal = None

    def release(self) -> None:
        self.sums.release()
        self.sums = IdSums(self.table.spec, self._memory)
        self.clear()

    def export(self) -> PendingState:
        sums = [self.sums.ids, self.sums.values, self.sums.counts]
        return IdsState(self._counts(), sums, self.refusal)

    def restore(self, state: PendingState) -> None:
        assert isinstance(state, IdsState)
        ids, values, counts = state.sums
        self.sums.add(ids, values, counts)
        self.refusal = state.refusal
        super().restore(state)
