"""The little of CUDA that staging needs, through CuPy. Streams are raw handles, so that those of
torch and of CuPy are treated alike."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import logging
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from aiops.errors import InvalidType
from wire import Array
from wire.dtypes import address_of

log = logging.getLogger("aiops.client")

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU.
_STREAM_PER_THREAD = 2  # cudaStreamPerThread: a handle that is another stream on each thread.
_UNCHANGED = contextlib.nullcontext()
_pinned_bytes: dict[int, int] = {}  # By address, of the shared memory that is pinned.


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


@functools.cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def on(device: int) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which `device` is this thread's GPU. Every call to CUDA needs one."""
    return _on(cupy().cuda.runtime, device)


def _on(runtime: Any, device: int) -> contextlib.AbstractContextManager[object]:
    before = runtime.getDevice()
    return _UNCHANGED if before == device else _switched(runtime, before, device)


@contextlib.contextmanager
def _switched(runtime: Any, before: int, device: int) -> Iterator[None]:
    runtime.setDevice(device)
    try:
        yield
    finally:
        # Every thread starts on GPU 0, and going back to an unused GPU would make a context there,
        # which takes hundreds of MB. CuPy's own `Device` always goes back.
        flags, in_use = ctypes.pointer(ctypes.c_uint()), ctypes.pointer(ctypes.c_int())
        _driver().cuDevicePrimaryCtxGetState(before, flags, in_use)
        if in_use.contents:
            runtime.setDevice(before)


@functools.cache
def _spare_events(device: int) -> list[Any]:
    return []


class Event:
    """The point that a stream's queued work has reached when this is made."""

    _event: Any = None  # CuPy's. It is used again when this is gone, which spares two calls.

    def __init__(self, device: int, stream: int) -> None:
        self.device, self._stream, self._reached = device, stream, False
        self._spare, cuda = _spare_events(device), cupy().cuda
        self._runtime = cuda.runtime
        with _on(self._runtime, device):
            try:
                self._event = self._spare.pop()
            except IndexError:
                self._event = cuda.Event(block=True, disable_timing=True)  # Sleeps, does not spin.
            self._runtime.eventRecord(self._event.ptr, stream)

    def __del__(self) -> None:
        if self._event is not None:
            self._spare.append(self._event)

    @property
    def reached(self) -> bool:
        if not self._reached:
            with _on(self._runtime, self.device):
                if self._event.done:
                    self._reached = True
        return self._reached

    def make_wait(self, stream: int) -> None:
        """Makes the stream's later work wait for this. The caller does not wait."""
        if not self._reached and (stream != self._stream or stream == _STREAM_PER_THREAD):
            with _on(self._runtime, self.device):
                self._runtime.streamWaitEvent(stream, self._event.ptr)

    def wait(self) -> None:
        """Blocks one of the client's own threads, without the GIL, until the point is reached."""
        if not self._reached:
            with _on(self._runtime, self.device):
                self._event.synchronize()
            self._reached = True


class CopyStream:
    """The stream for all of this process's copies in one direction between the host and one GPU.

    CUDA has only 8 work queues, and a stream that waits holds up the others in its queue. So this
    one never waits for another: a copy is queued only once the host has seen its fence reached.
    """

    def __init__(self, device: int, kind: int) -> None:
        self._device, self._kind, self._runtime = device, kind, cupy().cuda.runtime
        with on(device):
            self._stream = cupy().cuda.Stream(non_blocking=True)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        if nbytes:
            with _on(self._runtime, self._device):
                self._runtime.memcpyAsync(target, source, nbytes, self._kind, self._stream.ptr)

    def mark(self) -> Event:
        """Returns the point at which the copies queued so far are over."""
        return Event(self._device, self._stream.ptr)


def to_host(device: int) -> CopyStream:
    return _copy_stream(device, cupy().cuda.runtime.memcpyDeviceToHost)


def to_device(device: int) -> CopyStream:
    return _copy_stream(device, cupy().cuda.runtime.memcpyHostToDevice)


_copy_streams: dict[tuple[int, int], CopyStream] = {}


def _copy_stream(device: int, kind: int) -> CopyStream:
    # Unlike functools.cache, setdefault() gives threads that come together the same stream.
    key = device, kind
    return _copy_streams.get(key) or _copy_streams.setdefault(key, CopyStream(*key))


def pinned(device: int, nbytes: int) -> Array:
    """Returns new pinned memory, which every GPU can use."""
    with on(device):
        return np.frombuffer(cupy().cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)


def pin(device: int, memory: Array) -> bool:
    """Pins shared memory for as long as this array lives. Returns False if the driver refuses."""
    if is_pinned(memory):
        return True
    runtime, address = cupy().cuda.runtime, address_of(memory)
    try:
        with on(device):
            runtime.hostRegister(address, memory.nbytes, _PORTABLE)
    except runtime.CUDARuntimeError as error:
        with _refusal_lock:  # The cache alone would let two threads through together.
            _log_refusal(str(error))
        return False
    _pinned_bytes[address] = memory.nbytes
    # Finalizers run newest first, so this one comes before the pages are given back.
    weakref.finalize(memory, _unpin, runtime, device, address).atexit = False
    return True


def is_pinned(memory: Array) -> bool:
    """Says whether an array is the start of one that `pin()` has pinned."""
    return memory.nbytes <= _pinned_bytes.get(address_of(memory), -1)


def _unpin(runtime: Any, device: int, address: int) -> None:
    del _pinned_bytes[address]
    with _on(runtime, device):
        runtime.hostUnregister(address)


_refusal_lock = threading.Lock()


@functools.cache  # Says each reason once.
def _log_refusal(reason: str) -> None:
    log.warning(
        "CUDA refuses to pin the memory that is shared with a server on this machine (%s), so "
        "values take more copies between it and the GPU",
        reason,
    )
