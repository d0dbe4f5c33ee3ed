"""Maps and moves private memory by address, which Python's `mmap` cannot do."""

from __future__ import annotations

import ctypes
import mmap
from ctypes import c_int, c_long, c_size_t, c_void_p

_MREMAP_MAYMOVE_FIXED = 3
_FAILED = c_void_p(-1).value

# These calls never wait, so they keep the GIL: getting it back may take milliseconds.
_libc = ctypes.PyDLL(None, use_errno=True)
_libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_long
_libc.mmap.restype = c_void_p
_libc.munmap.argtypes = c_void_p, c_size_t
_libc.madvise.argtypes = c_void_p, c_size_t, c_int
if CAN_MOVE := hasattr(_libc, "mremap"):
    _libc.mremap.argtypes = c_void_p, c_size_t, c_size_t, c_int, c_void_p
    _libc.mremap.restype = c_void_p

unmap = _libc.munmap


def map_zeros(nbytes: int) -> int | None:
    """Maps zeroed pages and returns their address, or None with the reason in
    `ctypes.get_errno()`."""
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    start: int = _libc.mmap(None, nbytes, access, flags, -1, 0)
    return None if start == _FAILED else start


def move(source: int, source_bytes: int, target: int, target_bytes: int) -> bool:
    """Puts the pages at `source` in the place of those at `target`, unless the system refuses."""
    moved: int = _libc.mremap(source, source_bytes, target_bytes, _MREMAP_MAYMOVE_FIXED, target)
    return moved != _FAILED


def prefer_huge_pages(start: int, nbytes: int) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        _libc.madvise(start, nbytes, mmap.MADV_HUGEPAGE)
