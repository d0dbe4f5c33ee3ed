"""numba's cache on disk, made safe to share, and usable where it cannot be written to."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from numba.core import caching

from aiops.protocol import compression

_LOCK_SECONDS = 30.0


def sources() -> list[Path]:
    """Returns the files from which a kernel may take functions and constants."""
    return [*sorted(Path(__file__).parent.glob("*.py")), Path(compression.__file__)]


@functools.cache
def _checksum_of_sources() -> int:
    return zlib.crc32(b"".join(file.read_bytes() for file in sources()))


class Cache(caching.FunctionCache):  # type: ignore[misc]
    """One kernel's files, in the first of numba's folders that can be written to."""

    def __init__(self, function: Callable[..., Any], on_miss: Callable[[], None]) -> None:
        super().__init__(function)
        self.folder, self._on_miss = Path(self.cache_path), on_miss
        self._base: str = self._impl.filename_base
        self._record = self.folder / f"{self._base}.crc32"
        # numba would watch the kernel's own file alone. Its older versions also go by that file's
        # time, which a container image rounds.
        own = Path(function.__code__.co_filename).read_bytes()
        stamp = zlib.crc32(own, _checksum_of_sources())
        self._cache_file = caching.IndexDataCacheFile(self.cache_path, self._base, stamp)

    def load_overload(self, signature: Any, context: Any) -> Any:
        if (found := super().load_overload(signature, context)) is None:
            self._on_miss()
        return found

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        """Locks the cache, and removes the kernel's files unless they match their checksums.

        numba neither syncs nor checks them, so after a power cut it could run damaged machine code.
        """
        with _locked(self.folder / f"{self._base}.lock"):
            recorded = self._record.read_bytes() if self._record.exists() else b""
            if self._checksums() != recorded:
                for file in self._files():
                    file.unlink(missing_ok=True)
            yield
            if (present := self._checksums()) != recorded:
                self._record.unlink(missing_ok=True)  # In a shared install, it may not be ours.
                self._record.write_bytes(present)

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob(f"{self._base}.*nb[ic]"))

    def _checksums(self) -> bytes:
        return b" ".join(b"%08x" % zlib.crc32(file.read_bytes()) for file in self._files())


class _FirstFolder(caching.CompileResultCacheImpl):  # type: ignore[misc]
    """Keeps numba from passing over a folder that it cannot write to."""

    _locator_classes = tuple(
        type(each.__name__, (each,), {"ensure_cache_path": lambda _: None})
        for each in caching.CompileResultCacheImpl._locator_classes
    )


class ReadOnlyCache(Cache):
    """A kernel's files in a read-only image or install. Where they will not do, it raises."""

    _impl_class = _FirstFolder

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, _refuse)
        if os.access(self.folder, os.W_OK):
            _refuse()

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        if self._checksums() != self._record.read_bytes():
            _refuse()
        yield


def _refuse() -> None:
    raise LookupError("no read-only cache has this kernel")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Locks one kernel's cache, as processes that start together would mix up numba's files."""
    deadline = time.monotonic() + _LOCK_SECONDS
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
