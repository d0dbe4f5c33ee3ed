"""The pinned buffers through which values pass between a GPU and a socket."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np

from aiops.device import cuda
from wire import Array, DType

BUFFER_BYTES = 2 << 20  # Most buckets fit. A buffer grows to the power of two that one needs.

Allocate = Callable[[int], Array]


class Buffer:
    """Pinned memory, and the copies that used it last."""

    def __init__(self, allocate: Allocate | None = None) -> None:
        """The memory comes from `allocate` if the driver can pin that, and else from CuPy."""
        self._allocate = allocate
        self._memory: Array = np.empty(0, np.uint8)
        self.copies: tuple[cuda.Event, ...] = ()  # An event for each GPU.

    def view(self, device: int, dtype: DType, count: int) -> Array:
        """Returns room for `count` values, once the last copies that used it are over."""
        self.settle()
        nbytes = count * dtype.itemsize
        if nbytes > len(self._memory):
            self._memory = self._pinned(device, max(BUFFER_BYTES, 1 << (nbytes - 1).bit_length()))
        return self._memory[:nbytes].view(dtype)

    def settle(self) -> None:
        for event in self.copies:
            event.wait()
        self.copies = ()

    def _pinned(self, device: int, nbytes: int) -> Array:
        if self._allocate is not None:
            with contextlib.suppress(MemoryError):
                if cuda.pin(device, memory := self._allocate(nbytes)):
                    return memory
        return cuda.pinned(device, nbytes)


def pieces(size: int, dtype: DType) -> list[slice]:
    """Cuts `size` elements into spans that each fit a buffer."""
    step = BUFFER_BYTES // dtype.itemsize
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]
