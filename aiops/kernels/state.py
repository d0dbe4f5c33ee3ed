"""What an optimizer remembers about one flat array of weights."""

from __future__ import annotations

import numpy as np

from aiops.kernels import rules
from aiops.optim.optimizers import Optimizer
from wire import Array, DType
from wire.pages import aligned_zeros


class OptimizerState:
    """An optimizer's arrays by torch's names, and its step count for each block."""

    def __init__(self, size: int, dtype: DType, blocks: int) -> None:
        self.slots: dict[str, Array] = {}
        # Per block, because a block with NaN in it counts as not sent.
        self.steps = np.zeros(blocks, np.int64)
        self._size = size
        self._unused = np.empty(0, dtype)
        self._last_optimizer: Optimizer | None = None
        self._last_arrays = self._unused, self._unused, self._unused

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.slots.values())

    def arrays(self, optimizer: Optimizer) -> tuple[Array, Array, Array]:
        """As the update kernel takes them. Call it before counting the step."""
        if optimizer is not self._last_optimizer:
            first, second, third = (self._slot(each, optimizer) for each in rules.slots(optimizer))
            self._last_optimizer, self._last_arrays = optimizer, (first, second, third)
        return self._last_arrays

    def start(self, optimizer: Optimizer, span: slice) -> None:
        """Gives a part of the slots, which are zeros there, the optimizer's first values."""
        if initial := rules.initial_state(optimizer):
            for array in self.arrays(optimizer):
                array[span] = initial

    def is_untouched(self, optimizer: Optimizer) -> bool:
        """Says whether the optimizer uses a slot whose pages may not be resident yet."""
        slots = set(filter(None, rules.slots(optimizer)))
        return bool(slots) and not (self.steps.item(0) and slots <= self.slots.keys())

    def slot(self, name: str) -> Array:
        if name not in self.slots:
            self.slots[name] = aligned_zeros(self._size, self._unused.dtype)
        return self.slots[name]

    def forget(self, name: str) -> None:
        self.slots.pop(name, None)
        self._last_optimizer, self._last_arrays = None, (self._unused,) * 3

    def _slot(self, slot: str | None, optimizer: Optimizer) -> Array:
        if slot is None:
            return self._unused
        if slot not in self.slots:
            state = self.slot(slot)
            if initial := rules.initial_state(optimizer):
                state.fill(initial)
            if len(self.slots) == 1:
                # Momentum was switched on: as in torch, its first gradient is not dampened.
                self.steps[:] = 0
        return self.slots[slot]
