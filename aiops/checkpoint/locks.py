"""Locks a checkpoint's folder: one writer at a time, and no file removed under a reader.

A process's death frees its locks.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from aiops.checkpoint.disk import UNSUPPORTED
from aiops.errors import StorageError

LOCK_NAME = "aiops.lock"


@contextlib.contextmanager
def as_writer(folder: Path) -> Iterator[bool]:
    """Keeps other writers out. Yields False if it cannot, as the file system has no locks."""
    # A file is locked, because NFS shares no lock on a folder between machines.
    with _opened(folder / LOCK_NAME, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW) as descriptor:
        try:
            busy, locked = not _take(descriptor, fcntl.LOCK_EX), True
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            busy = locked = False
        if busy:
            raise StorageError(
                f"another checkpoint is being written to {str(folder)!r}; wait for it, or use "
                "another folder"
            )
        yield locked


@contextlib.contextmanager
def as_reader(folder: Path) -> Iterator[None]:
    """Tells writers that the folder is being read, where locks work. It may be read-only."""
    with _opened(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        with contextlib.suppress(OSError):
            for _ in range(20):  # `has_readers` takes the lock for an instant.
                if _take(descriptor, fcntl.LOCK_SH):
                    break
                time.sleep(0.005)
        yield


def has_readers(folder: Path) -> bool:
    with contextlib.suppress(OSError), _opened(folder, os.O_RDONLY) as descriptor:
        return not _take(descriptor, fcntl.LOCK_EX)
    return False


def _take(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor, owner = os.open(path, flags, 0o666), os.getpid()
    try:
        yield descriptor
    finally:
        if os.getpid() == owner:  # Closing is not enough: a child forked meanwhile shares it.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
