"""The system calls that hand a socket pages of memory instead of copies. They need Linux."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import sys
from ctypes import c_int, c_size_t, c_ssize_t, c_uint, c_void_p

import numpy as np

from wire import mappings
from wire.dtypes import Array, DType, address_of

PAGE = mmap.PAGESIZE
_PIPE_BYTES = 1 << 20
# A user whose pipes add up to 64 MiB gets tiny ones from then on, in every program.
_PIPES_MAX, _PIPES_SPARED = 4, 16
_ALIGNED_BYTES_MIN = 32 * PAGE
_BYTE = np.dtype(np.uint8)
_PRESENT, _FILE_OR_SHARED = 1 << 63, 1 << 61  # In an entry of /proc/self/pagemap.

# These calls never wait, so they keep the GIL: getting it back may take milliseconds.
_libc = ctypes.PyDLL(None)
if sys.platform == "linux":
    _libc.write.argtypes = c_int, c_void_p, c_size_t
    _libc.pread64.argtypes = c_int, c_void_p, c_size_t, ctypes.c_int64
    _libc.vmsplice.argtypes = c_int, c_void_p, c_size_t, c_uint
    _libc.write.restype = _libc.pread64.restype = _libc.vmsplice.restype = c_ssize_t


class Pipe:
    """A pipe through which pages are spliced to a socket. It is empty between calls."""

    def __init__(self) -> None:
        """Tries each system call once, and raises `OSError` if the system or a sandbox refuses."""
        self._span, self._entry = (c_size_t * 2)(), (ctypes.c_uint64 * 1)()
        with contextlib.ExitStack() as kept, contextlib.ExitStack() as trial:
            for _ in range(_PIPES_SPARED):
                _open_pipe(trial)
            self._out, self._in = _open_pipe(kept)
            self._void = os.open(os.devnull, os.O_WRONLY)
            kept.callback(os.close, self._void)
            self._pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
            kept.callback(os.close, self._pagemap)
            with mmap.mmap(-1, PAGE, mmap.MAP_PRIVATE) as probe:
                start = ctypes.addressof(ctypes.c_char.from_buffer(probe))
                if not self.send(self._void, b"", start, start + PAGE):
                    raise OSError("pages cannot be lent")
                replace(start, start + PAGE)
            kept.pop_all()

    def is_private(self, address: int) -> bool:
        """Says whether the page at `address` is this process's alone, as `replace()` needs."""
        found: bool = _libc.pread64(self._pagemap, self._entry, 8, address // PAGE * 8) == 8
        return found and self._entry[0] & (_PRESENT | _FILE_OR_SHARED) == _PRESENT

    def send(self, descriptor: int, head: bytes, start: int, stop: int) -> int:
        """Sends `head` and the memory from `start` to `stop`, lending its whole pages and copying
        the rest. Returns the number of bytes sent, which is 0 if the system refuses."""
        (first, last), wanted = whole_pages(start, stop), len(head) + stop - start
        piped, sent = self._copy_in(head, len(head)), 0
        if piped == len(head):
            piped += self._copy_in(start, first - start)
        if piped == wanted - (stop - first):
            self._span[0], self._span[1] = first, last - first
            piped += max(0, _libc.vmsplice(self._in, self._span, 1, os.SPLICE_F_NONBLOCK))
        if piped == wanted - (stop - last):
            piped += self._copy_in(last, stop - last)
        try:
            if piped:
                more = os.SPLICE_F_MORE if piped < wanted else 0
                sent = os.splice(self._out, descriptor, piped, flags=more)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Not every kind of socket takes pages.
                raise
        finally:
            while piped > sent:
                piped -= os.splice(self._out, self._void, piped - sent)
        return sent

    def _copy_in(self, source: bytes | int, nbytes: int) -> int:
        return max(0, _libc.write(self._in, source, nbytes)) if nbytes else 0


class Pipes:
    """A small pool of pipes for one process. Each serves one thread at a time."""

    def __init__(self) -> None:
        self._idle: list[Pipe] = []
        self._unmade = [None] * _PIPES_MAX * (sys.platform == "linux")

    def take(self) -> Pipe | None:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        with contextlib.suppress(IndexError, OSError):
            self._unmade.pop()
            return Pipe()
        return None

    def give_back(self, pipe: Pipe) -> None:
        self._idle.append(pipe)

    def forget(self) -> None:
        """Drops the pool in a forked child, which must not use its parent's pipes."""
        self._idle.clear()


def _open_pipe(stack: contextlib.ExitStack) -> tuple[int, int]:
    ends = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
    for end in ends:
        stack.callback(os.close, end)
    fcntl.fcntl(ends[1], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return ends


def aligned_zeros(count: int, dtype: DType) -> Array:
    """Returns an array of zeros. A large one begins at a page, so that its rows straddle no more
    cache lines than needed."""
    if (nbytes := count * dtype.itemsize) < _ALIGNED_BYTES_MIN:
        return np.zeros(count, dtype)
    padded = np.zeros(nbytes + PAGE, _BYTE)
    return padded[-address_of(padded) % PAGE :][:nbytes].view(dtype)


def whole_pages(start: int, stop: int) -> tuple[int, int]:
    """Returns the start and stop of the whole pages within this range of addresses."""
    return start + -start % PAGE, stop - stop % PAGE


def replace(start: int, stop: int) -> None:
    """Gives private memory new pages with the same contents, in one go, so that no other thread
    can tell. The kernel keeps the old ones."""
    first, last = whole_pages(start, stop)
    nbytes = last - first
    if (copy := mappings.map_zeros(nbytes)) is not None:
        ctypes.memmove(copy, first, nbytes)
        if mappings.move(copy, nbytes, first, nbytes):
            return
        mappings.unmap(copy, nbytes)
    raise OSError(f"the system refused {nbytes} bytes for pages that a socket still reads")


PIPES = Pipes()
os.register_at_fork(after_in_child=PIPES.forget)
