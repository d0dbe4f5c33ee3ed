"""The system calls that hand a socket pages of memory instead of copies. They need Linux."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import sys
from ctypes import c_int, c_size_t, c_ssize_t, c_uint, c_void_p

import numpy as np

from wire.dtypes import Array, DType, address_of

PAGE = mmap.PAGESIZE
_PIPE_BYTES = 1 << 20
_PIPES_MAX = 4  # A user whose pipes add up to 64 MiB gets tiny ones from then on.
_MADV_DONTNEED_LOCKED = 24
_PRESENT, _FILE_OR_SHARED = 1 << 63, 1 << 61  # In an entry of /proc/self/pagemap.

# These calls never wait, so they keep the GIL: getting it back may take milliseconds.
_libc = ctypes.PyDLL(None)
if sys.platform == "linux":
    _libc.write.argtypes = c_int, c_void_p, c_size_t
    _libc.pread64.argtypes = c_int, c_void_p, c_size_t, ctypes.c_int64
    _libc.vmsplice.argtypes = c_int, c_void_p, c_size_t, c_uint
    _libc.madvise.argtypes = c_void_p, c_size_t, c_int
    _libc.write.restype = _libc.pread64.restype = _libc.vmsplice.restype = c_ssize_t


class Pipe:
    """Pages reach a socket only through one. It is empty between calls."""

    def __init__(self) -> None:
        self._span, self._entry = (c_size_t * 2)(), (ctypes.c_uint64 * 1)()
        with contextlib.ExitStack() as stack:
            self._out, self._in = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
            stack.callback(os.close, self._out)
            stack.callback(os.close, self._in)
            fcntl.fcntl(self._in, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            stack.callback(os.close, void := os.open(os.devnull, os.O_WRONLY))
            stack.callback(os.close, pagemap := os.open("/proc/self/pagemap", os.O_RDONLY))
            self._void, self._pagemap, self.close = void, pagemap, stack.pop_all().close

    def is_private(self, address: int) -> bool:
        """Whether that page is this process's alone, so that `replace()` works on it."""
        found: bool = _libc.pread64(self._pagemap, self._entry, 8, address // PAGE * 8) == 8
        return found and self._entry[0] & (_PRESENT | _FILE_OR_SHARED) == _PRESENT

    def send(self, descriptor: int, head: bytes, start: int, stop: int) -> int:
        """Like `sendmsg()` of `head` and that memory, of which only whole pages are lent. It
        returns 0 if the system refuses."""
        (first, last), wanted = whole_pages(start, stop), len(head) + stop - start
        held, sent = self._copy_in(head, len(head)), 0
        if held == len(head):
            held += self._copy_in(start, first - start)
        if held == wanted - (stop - first):
            self._span[0], self._span[1] = first, last - first
            held += max(0, _libc.vmsplice(self._in, self._span, 1, os.SPLICE_F_NONBLOCK))
        if held == wanted - (stop - last):
            held += self._copy_in(last, stop - last)
        try:
            if held:
                more = os.SPLICE_F_MORE if held < wanted else 0
                sent = os.splice(self._out, descriptor, held, flags=more)
        finally:
            while held > sent:
                held -= os.splice(self._out, self._void, held - sent)
        return sent

    def _copy_in(self, source: bytes | int, nbytes: int) -> int:
        return max(0, _libc.write(self._in, source, nbytes)) if nbytes else 0


@functools.cache
def idle_pipes() -> list[Pipe]:
    """A thread pops one, and puts it back. There are none where pages cannot be replaced."""
    pipes: list[Pipe] = []
    with contextlib.suppress(OSError), mmap.mmap(-1, PAGE, mmap.MAP_PRIVATE) as probe:
        if sys.platform == "linux":
            probe.madvise(_MADV_DONTNEED_LOCKED)
            while len(pipes) < _PIPES_MAX:
                pipes.append(Pipe())
    return pipes


def aligned_zeros(count: int, dtype: DType) -> Array:
    """A large one begins at a page, so that its rows straddle no more cache lines than needed."""
    if (nbytes := count * dtype.itemsize) < 32 * PAGE:
        return np.zeros(count, dtype)
    padded = np.zeros(nbytes + PAGE, np.uint8)
    return padded[-address_of(padded) % PAGE :][:nbytes].view(dtype)


def whole_pages(start: int, stop: int) -> tuple[int, int]:
    return start + -start % PAGE, stop - stop % PAGE


def replace(start: int, stop: int) -> None:
    """Gives private memory new pages with the same contents. The kernel keeps the old ones."""
    first, last = whole_pages(start, stop)
    contents = ctypes.string_at(first, last - first)
    _libc.madvise(first, last - first, _MADV_DONTNEED_LOCKED)
    ctypes.memmove(first, contents, last - first)


os.register_at_fork(after_in_child=idle_pipes.cache_clear)
