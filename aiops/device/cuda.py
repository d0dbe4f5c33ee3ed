"""The little of CUDA that staging needs, through CuPy. Streams are raw handles, so that those of
torch and of CuPy are treated alike."""

from __future__ import annotations

import contextlib
import functools
import importlib
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from aiops.errors import InvalidType
from wire import Array

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU.


@functools.cache
def cupy() -> Any:
    try:
        module = importlib.import_module("cupy")
    except ImportError as error:
        raise InvalidType(
            f"an array on a GPU needs CuPy ({error}); install aiops-ps with the extra [cuda12] or "
            "[cuda13], whichever matches your CUDA"
        ) from None
    if not module.is_available():
        raise InvalidType(
            "an array is on a GPU, but CuPy finds none; install aiops-ps with the extra [cuda12] "
            "or [cuda13], whichever matches your driver"
        )
    return module


class Event:
    """The point that a stream's queued work has reached when this is made."""

    def __init__(self, device: int, stream: int) -> None:
        cuda = self._cuda = cupy().cuda
        self._device = device
        with cuda.Device(device):
            self._event = cuda.Event(block=True, disable_timing=True)  # Sleeps, and does not spin.
            cuda.runtime.eventRecord(self._event.ptr, stream)

    def make_wait(self, stream: int) -> None:
        """Makes the stream's later work wait for this. The caller does not wait."""
        with self._cuda.Device(self._device):
            self._cuda.runtime.streamWaitEvent(stream, self._event.ptr)

    def wait(self) -> None:
        """Blocks one of the client's own threads, without the GIL, until the point is reached."""
        self._cuda.Device(self._device).use()
        self._event.synchronize()


class SideStream:
    """A stream for the copies of one of the client's threads. It ignores the default stream."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._cuda = cupy().cuda
        with self._cuda.Device(device):
            self._stream = self._cuda.Stream(non_blocking=True)
        self._awaited: Event | None = None

    def copy_to_host(self, source: int, target: Array, after: Event) -> Event:
        kind = self._cuda.runtime.memcpyDeviceToHost
        return self._copy(target.ctypes.data, source, target.nbytes, kind, after)

    def copy_to_device(self, source: Array, target: int, after: Event) -> Event:
        kind = self._cuda.runtime.memcpyHostToDevice
        return self._copy(target, source.ctypes.data, source.nbytes, kind, after)

    def _copy(self, target: int, source: int, nbytes: int, kind: int, after: Event) -> Event:
        if after is not self._awaited:
            after.make_wait(self._stream.ptr)
            self._awaited = after
        if nbytes:
            self._cuda.runtime.memcpyAsync(target, source, nbytes, kind, self._stream.ptr)
        return Event(self._device, self._stream.ptr)


def use(device: int) -> None:
    """Sets a client thread's device. One left on its default would make a context on GPU 0."""
    cupy().cuda.Device(device).use()


def pinned(nbytes: int, allocate: Callable[[int], Array] | None = None) -> Array:
    """Returns pinned memory: from `allocate` if the driver can pin that, else from CuPy."""
    if allocate is not None:
        runtime = cupy().cuda.runtime
        with contextlib.suppress(runtime.CUDARuntimeError, MemoryError):
            memory = allocate(nbytes)
            runtime.hostRegister(memory.ctypes.data, nbytes, _PORTABLE)
            # Finalizers run newest first, so this one comes before the pages are given back.
            weakref.finalize(memory, runtime.hostUnregister, memory.ctypes.data).atexit = False
            return memory
    return np.frombuffer(cupy().cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)
