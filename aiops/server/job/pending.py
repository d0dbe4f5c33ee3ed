"""One trainer's gradient of one parameter, from its arrival until the round applies it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import numpy as np

from aiops.kernels import arithmetic, rules
from aiops.kernels.sums import RowSums
from aiops.optim import Optimizer
from aiops.server.job.updates.base import BlockUpdate, Contribution, Update
from aiops.server.store.memory import Memory, Sizes
from aiops.server.store.parameter import Parameter
from wire import Array, DType
from wire.frames import Place

if TYPE_CHECKING:
    from aiops.server.job.members import Member


class Target(Protocol):
    """A parameter or a table."""

    id: int
    name: str

    @property
    def rule(self) -> Optimizer | None: ...


class Pending(ABC):
    def __init__(self, target: Target, blocks: int) -> None:
        self.target = target
        self.dense_pushes = [0] * blocks
        self.slots: dict[int, list[Place]] = {}  # By index: where the block's values may go.
        self.row_pushes = 0
        self.arrived = 0  # Dense blocks and whole sparse pushes.

    def clear(self) -> None:
        self.dense_pushes = [0] * len(self.dense_pushes)
        self.row_pushes = self.arrived = 0
        self.slots.clear()

    def may_amount_to(self, dense: int, sparse: int) -> bool:
        """Whether a commit of so many pushes fits those that have come."""
        blocks_fit = max(self.dense_pushes) <= dense if self.dense_pushes else not dense
        return blocks_fit and self.row_pushes <= sparse

    @abstractmethod
    def release(self) -> None: ...

    @abstractmethod
    def plan(
        self,
        optimizer: Optimizer,
        senders: list[Contribution],
        trainers: list[Member],
        divisor: float,
    ) -> Update:
        """The update of its target by these senders."""


class PendingBlocks(Pending):
    def __init__(self, parameter: Parameter, memory: Memory) -> None:
        super().__init__(parameter, len(parameter.blocks))
        self.parameter = parameter
        self.row_sums: RowSums | None = None
        self._memory = memory
        self.lender: Callable[[], bool] = lambda: False  # Whether lent blocks are still good.
        self._blocks: dict[int, Array] = {}
        self._room: dict[DType, Sizes] = {}
        self._reserve(parameter.dtype)

    def add_block(self, index: int, buffer: Array) -> None:
        """Takes over a buffer from `Memory.take()`, or a view of the client's shared memory."""
        self.dense_pushes[index] += 1
        self.arrived += 1
        if index in self._blocks:
            if not (self._is_good(self._blocks[index]) and self._is_good(buffer)):
                # Half a sum must not count. What stays is a lent one, which is never good again.
                earlier = self._blocks[index]
                stays, goes = (earlier, buffer) if buffer.base is None else (buffer, earlier)
                self._blocks[index] = stays
                self._memory.give(goes)
                return
            self.copy_block(index)
            total, addend = self._widened(self._blocks[index]), self._widened(buffer)
            arithmetic.add_divided(total, addend, 1.0)
            self._memory.give(addend)
            buffer = total
        self._blocks[index] = buffer
        if buffer.dtype not in self._room:  # 16-bit weights whose gradients are held in float32.
            self._reserve(buffer.dtype)

    def copy_block(self, index: int) -> None:
        """If it is still in the client's memory, which is only lent, and only for reading."""
        if index in self._blocks and self._is_good(self._blocks[index]):
            self._blocks[index] = self._memory.own(self._blocks[index])

    def take_block(self, index: int) -> Array | None:
        """The block's sum, in the dtype of sums. The caller gives it back to `Memory`, and has
        `Memory.own()` it before writing to it or keeping it."""
        buffer = self._blocks.pop(index, None)
        if buffer is None or not self._is_good(buffer):
            return None
        return buffer if buffer.dtype == self.parameter.sum_dtype else self._widened(buffer)

    def good_blocks(self) -> dict[int, Array]:
        return {index: block for index, block in self._blocks.items() if self._is_good(block)}

    def add_rows(self, local_rows: Array, values: Array, last: bool) -> None:
        parameter = self.parameter
        if self.row_sums is None:
            self.row_sums = RowSums(parameter.height, parameter.width, parameter.sum_dtype)
        if values.dtype != parameter.sum_dtype:
            values = rules.widen(values, np.empty(values.size, parameter.sum_dtype))
        self.row_sums.add(local_rows, values)
        self.row_pushes += last
        self.arrived += last

    def clear(self) -> None:
        while self._blocks:
            self._memory.give(self._blocks.popitem()[1])
        if self.row_sums is not None:
            self.row_sums.clear()
        super().clear()

    def release(self) -> None:
        self.clear()
        self.row_sums = None
        while self._room:
            self._memory.release(self._room.popitem()[1])

    def plan(
        self,
        optimizer: Optimizer,
        senders: list[Contribution],
        trainers: list[Member],
        divisor: float,
    ) -> Update:
        return BlockUpdate(self.parameter, optimizer, senders, trainers, divisor, self._memory)

    def _is_good(self, buffer: Array) -> bool:
        """A client whose step was cancelled has taken back what it had lent."""
        return buffer.base is None or self.lender()

    def _reserve(self, dtype: DType) -> None:
        self._room[dtype] = Counter((dtype, block.size) for block in self.parameter.block_values)
        self._memory.reserve(self._room[dtype])

    def _widened(self, buffer: Array) -> Array:
        if buffer.dtype == self.parameter.sum_dtype:
            return buffer
        wide = rules.widen(buffer, self._memory.take(self.parameter.sum_dtype, buffer.size))
        self._memory.give(buffer)
        return wide
