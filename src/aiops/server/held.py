"""One trainer's gradient of one parameter, from its arrival until the round applies it."""

from __future__ import annotations

from collections import Counter

import numpy as np

from aiops.optim import kernels, rules
from aiops.optim.sums import RowSums
from aiops.server.memory import Memory, Sizes
from aiops.server.store import Parameter
from wire import Array, DType


class HeldGradient:
    def __init__(self, parameter: Parameter, memory: Memory) -> None:
        self.parameter = parameter
        self.dense_pushes = [0] * len(parameter.blocks)
        self.row_pushes = 0
        self.arrived = 0  # Dense blocks and whole sparse pushes.
        self.row_sums: RowSums | None = None
        self._memory = memory
        self._blocks: dict[int, Array] = {}
        self._room: dict[DType, Sizes] = {}
        self._reserve(parameter.dtype)

    def add_block(self, index: int, buffer: Array) -> None:
        """Takes over a buffer from `Memory.take()`."""
        self.dense_pushes[index] += 1
        self.arrived += 1
        if index in self._blocks:
            total, addend = self._widened(self._blocks[index]), self._widened(buffer)
            kernels.add_divided(total, addend, 1.0)
            self._memory.give(addend)
            buffer = total
        self._blocks[index] = buffer
        if buffer.dtype not in self._room:  # 16-bit weights whose gradients are held in float32.
            self._reserve(buffer.dtype)

    def take_block(self, index: int) -> Array | None:
        """The block's sum, in the dtype of sums. The caller gives it back to `Memory`."""
        buffer = self._blocks.pop(index, None)
        return None if buffer is None else self._widened(buffer)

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
        self.dense_pushes = [0] * len(self.dense_pushes)
        self.row_pushes = self.arrived = 0

    def release(self) -> None:
        self.clear()
        self.row_sums = None
        while self._room:
            self._memory.release(self._room.popitem()[1])

    def _reserve(self, dtype: DType) -> None:
        self._room[dtype] = Counter((dtype, block.size) for block in self.parameter.block_values)
        self._memory.reserve(self._room[dtype])

    def _widened(self, buffer: Array) -> Array:
        if buffer.dtype == self.parameter.sum_dtype:
            return buffer
        wide = rules.widen(buffer, self._memory.take(self.parameter.sum_dtype, buffer.size))
        self._memory.give(buffer)
        return wide
