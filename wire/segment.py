"""Memory that two processes of one user on one machine share.

It has no name in any file system, so it goes with the last process that has it. It is sealed, so
its owner cannot shrink it under the other.
"""

from __future__ import annotations

import bisect
import contextlib
import fcntl
import mmap
import os
import secrets
import threading
import weakref
from collections import deque
from typing import Any, Self

import numpy as np

from wire.dtypes import Array, DType, address_of
from wire.frames import WireError, field

_BYTE = np.dtype(np.uint8)


class Segment:
    """A mapping of shared memory, in which tensors are found by their offset."""

    def __init__(self, descriptor: int, nbytes: int) -> None:
        self._map = mmap.mmap(descriptor, nbytes)
        self._bytes = np.frombuffer(self._map, _BYTE)
        self._address: int = self._bytes.ctypes.data

    @classmethod
    def attach(cls, offer: dict[str, Any]) -> Self:
        """Maps the segment that a peer offers. Raises `OSError` unless it is on this machine and
        belongs to this user."""
        pid, number = field(offer, "pid", int), field(offer, "descriptor", int)
        expected = f"/memfd:wire-{field(offer, 'key', bytes).hex()} (deleted)"
        with contextlib.ExitStack() as stack:
            # Only a handle at first: whatever else the numbers may name must not be opened.
            handle = os.open(f"/proc/{pid}/fd/{number}", os.O_PATH)
            stack.callback(os.close, handle)
            own_path, status = f"/proc/self/fd/{handle}", os.fstat(handle)
            if os.readlink(own_path) != expected or status.st_uid != os.geteuid():
                raise OSError("the client's memory is not on this machine, or is another user's")
            descriptor = os.open(own_path, os.O_RDWR)
            stack.callback(os.close, descriptor)
            if not fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
                raise OSError("the client's memory could shrink")
            if not (nbytes := os.fstat(descriptor).st_size):
                raise OSError("the client's memory is empty")
            return cls(descriptor, nbytes)

    def view(self, offset: int, dtype: DType, count: int) -> Array:
        stop = offset + count * dtype.itemsize
        if not 0 <= offset <= stop <= len(self._bytes) or offset % dtype.alignment:
            raise WireError("a tensor lies outside the shared memory, or is not aligned")
        return np.frombuffer(self._map, dtype, count, offset)

    def offset_of(self, tensor: Array) -> int | None:
        offset: int = address_of(tensor) - self._address
        return offset if 0 <= offset < len(self._bytes) and tensor.flags.aligned else None


class OwnSegment(Segment):
    """A segment that this process creates, and allocates from. It is as large as the machine's
    memory, but only the pages in use cost anything."""

    def __init__(self) -> None:
        if not hasattr(os, "memfd_create"):
            raise OSError("shared memory needs Linux")
        key, nbytes = secrets.token_bytes(16), os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        descriptor = os.memfd_create(f"wire-{key.hex()}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, descriptor).atexit = False
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, nbytes)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        super().__init__(descriptor, nbytes)
        with contextlib.suppress(OSError):
            self._map.madvise(mmap.MADV_HUGEPAGE)
        self.offer = {"pid": os.getpid(), "descriptor": descriptor, "key": key}
        self.retired: list[object] = []
        self._free = [(0, nbytes)]  # Starts and stops, in order.
        self._returned: deque[tuple[int, int]] = deque()
        self._lock = threading.Lock()

    def reserve(self, nbytes: int) -> int:
        """Reserves whole pages that are never freed, and returns their offset."""
        nbytes = _in_pages(nbytes)
        with self._lock:
            while self._returned:
                self._join(*self._returned.pop())
            for index, (start, stop) in enumerate(self._free):
                if stop - start >= nbytes:
                    self._free[index] = start + nbytes, stop
                    return start
        raise MemoryError(f"{nbytes} bytes do not fit into the shared memory")

    def allocate(self, nbytes: int) -> Array:
        """Returns an array of bytes whose pages are freed when its last view has gone."""
        start = self.reserve(nbytes)
        array = np.frombuffer(self._map, _BYTE, nbytes, start)
        weakref.finalize(array, self._give_back, start, _in_pages(nbytes)).atexit = False
        return array

    def _give_back(self, start: int, nbytes: int) -> None:
        """Frees pages. It takes no lock, as the garbage collector may call it inside
        `reserve()`."""
        if os.getpid() == self.offer["pid"]:  # A forked child shares its parent's pages.
            self._map.madvise(mmap.MADV_REMOVE, start, nbytes)
            self._returned.append((start, start + nbytes))

    def _join(self, start: int, stop: int) -> None:
        free = self._free
        low = high = bisect.bisect(free, (start, stop))
        while low and free[low - 1][1] == start:
            low -= 1
            start = free[low][0]
        while high < len(free) and free[high][0] == stop:
            stop = free[high][1]
            high += 1
        free[low:high] = [(start, stop)]


def _in_pages(nbytes: int) -> int:
    return max(1, -(-nbytes // mmap.PAGESIZE)) * mmap.PAGESIZE
