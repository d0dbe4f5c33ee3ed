"""Compiles kernels with numba when they are defined, through its cache on disk."""

from __future__ import annotations

import contextlib
import fcntl
import os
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
    """Compiles the decorated function now. In `signature`, `{real}` is float32 and float64."""
    signatures = sorted({signature.format(real=real) for real in ("f4", "f8")})

    def compile_now(function: F) -> F:
        # The cache's files are named after this, so a change to the primitives compiles anew.
        function.__qualname__ += f"_{_PRIMITIVES_CHECKSUM:08x}"
        settings = {**_OPTIONS, **options}
        # Whatever goes wrong with the cache, compiling works without it. A fault in the kernel
        # itself is raised again then.
        with contextlib.suppress(Exception), _checked_cache(function):
            return cast(F, numba.njit(signatures, cache=True, **settings)(function))
        return cast(F, numba.njit(signatures, **settings)(function))

    return compile_now


def inlined(function: F) -> F:
    """Makes a helper that numba compiles into each kernel that calls it."""
    return cast(F, numba.njit(inline="always", **_OPTIONS)(function))


@contextlib.contextmanager
def _checked_cache(function: Callable[..., Any]) -> Iterator[None]:
    """Locks the cache, and removes a kernel's files from it unless they match their checksum.

    numba neither syncs nor checks them, so after a power cut it could run damaged machine code.
    """
    folder = Path(numba.njit(cache=True)(function).stats.cache_path)
    module = Path(function.__code__.co_filename).stem
    name = f"{module}.{function.__qualname__}".replace("<", "").replace(">", "")  # As numba does.
    record = folder / f"{name}.crc32"

    def files() -> list[Path]:
        return sorted(folder.glob(f"{name}-*.nb[ic]"))

    def checksums() -> bytes:
        return b" ".join(b"%08x" % zlib.crc32(file.read_bytes()) for file in files())

    with _locked(folder):
        recorded = record.read_bytes() if record.exists() else b""
        if checksums() != recorded:
            for file in files():
                file.unlink(missing_ok=True)
        yield
        if (present := checksums()) != recorded:
            record.unlink(missing_ok=True)  # It may be another user's, in a shared install.
            record.write_bytes(present)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks a cache's folder, as processes that start together would mix up numba's files."""
    path, deadline = folder / "aiops.lock", time.monotonic() + _LOCK_SECONDS
    # NFS gives an exclusive lock only on a file that is open for writing.
    with path.open("ab" if os.access(path, os.W_OK) or not path.exists() else "rb") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.005)
            except OSError:  # A file system without locks.
                break
        yield
