"""Compiles kernels with numba when they are defined, through its cache on disk."""

from __future__ import annotations

import contextlib
import fcntl
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])

# NumPy's error model lets divisions and roots vectorise. Kernels allocate nothing, so they can
# do without reference counts, which would cost more than a short row's arithmetic.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}
_LOCK_SECONDS = 30.0
_PRIMITIVES_CHECKSUM = zlib.crc32(Path(__file__).with_name("primitives.py").read_bytes())


def kernel(signature: str, **options: Any) -> Callable[[F], F]:
    """In `signature`, `{real}` stands for both float32 and float64."""
    signatures = sorted({signature.format(real=real) for real in ("f4", "f8")})

    def compile_now(function: F) -> F:
        # The cache's files are named after this, so a change to the primitives compiles anew.
        function.__qualname__ += f"_{_PRIMITIVES_CHECKSUM:08x}"
        with _cache_lock():
            try:
                compiled = numba.njit(signatures, cache=True, **_OPTIONS, **options)(function)
            except (RuntimeError, OSError):  # Nowhere to keep the cache.
                compiled = numba.njit(signatures, **_OPTIONS, **options)(function)
        return cast(F, compiled)

    return compile_now


def inlined(function: F) -> F:
    return cast(F, numba.njit(inline="always", **_OPTIONS)(function))


@contextlib.contextmanager
def _cache_lock() -> Iterator[None]:
    """numba's cache has no lock, and servers that start together would mix up its files."""
    with open(__file__, "rb") as lock:
        deadline = time.monotonic() + _LOCK_SECONDS
        while time.monotonic() < deadline:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.005)
            except OSError:  # A file system without locks.
                break
        yield
