"""One trainer's gradient of one parameter, from its arrival until the round applies it."""

from __future__ import annotations

from collections import Counter

import numpy as np

from aiops.optim import kernels, rules
from aiops.server.memory import Memory, Sizes
from aiops.server.store import Parameter
from wire import Array, DType


class RowSums:
    """Distinct rows and their sums. Repeats are added on arrival, so it never outgrows a dense
    gradient, and only the pages that it has used are resident."""

    def __init__(self, parameter: Parameter) -> None:
        self._width = parameter.width
        self._slots = np.zeros(parameter.height, np.int64)
        self._rows = np.empty(parameter.height, np.int64)
        self._sums = np.empty(parameter.values.size, parameter.sum_dtype)
        self._count = 0

    @property
    def rows(self) -> Array:
        return self._rows[: self._count]

    @property
    def values(self) -> Array:
        return self._sums[: self._count * self._width]

    def add(self, rows: Array, values: Array, divisor: float = 1.0) -> None:
        self._count = kernels.sum_rows(
            self._slots, self._rows, self._sums, self._count, rows, values, self._width, divisor
        )

    def non_finite_rows(self) -> Array:
        if kernels.all_finite(self.values):
            return self.rows[:0]
        rows: Array = self.rows[~np.isfinite(self.values.reshape(-1, self._width)).all(axis=1)]
        return rows

    def keep(self, wanted: Array) -> None:
        rows, values = self.rows[wanted], self.values.reshape(-1, self._width)[wanted]
        self.clear()
        self.add(rows, values.reshape(-1))

    def clear(self) -> None:
        if self._count:
            self._slots[self.rows] = 0
            self._count = 0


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
        if self.row_sums is None:
            self.row_sums = RowSums(self.parameter)
        if values.dtype != self.parameter.sum_dtype:
            values = rules.widen(values, np.empty(values.size, self.parameter.sum_dtype))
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
