"""A parameter's sparse gradient on a server, whose first rows must not wait for a huge index."""

from __future__ import annotations

from collections import deque

from aiops.kernels.sums import RowSums
from aiops.server.store import slices
from wire import Array, DType


class PushedRows(RowSums):
    """A few scattered rows would touch every page of a tall parameter's new index at once. So
    pushes are set aside until it has been touched in slices, and `catching_up()` precedes use."""

    def __init__(self, height: int, width: int, dtype: DType) -> None:
        super().__init__(height, width, dtype)
        self.waiting: deque[tuple[Array, Array]] = deque()
        self._untouched = slices.cut_flat(height, self._slots.itemsize)[1:]

    def push(self, rows: Array, values: Array) -> None:
        if not (self._untouched or self.waiting):
            self.add(rows, values)
            return
        self.waiting.append((rows, values.copy()))
        for _ in zip(range(2), self.catching_up(), strict=False):  # Faster than they come.
            pass

    def catching_up(self) -> slices.Work[None]:
        while self.waiting:
            if self._untouched:
                self._slots[self._untouched.pop()] = 0
            else:
                self.add(*self.waiting.popleft())
            yield

    def clear(self) -> None:
        self.waiting.clear()
        super().clear()
