"""Checks paths, writes files durably, and turns the system's errors into those of aiops."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np

from aiops.checkpoint.permissions import Permissions
from aiops.errors import BadCheckpoint, Error, InvalidArgument, InvalidType, StorageError
from wire import Array, WireError
from wire.dtypes import byte_view

PathLike: TypeAlias = str | os.PathLike[str]

# One slash is enough, because `Path("s3://bucket")` has dropped the other.
_URL_SCHEME = re.compile(r"(?:^|(?<=/)|(?<=::))[A-Za-z][A-Za-z0-9+]+:/")
# What a file system answers when it lacks a feature, such as locks or syncing a folder.
UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK, errno.EINVAL)


def local(path: PathLike) -> str:
    """Checks a path that a user gave, and returns it with `~` expanded. URLs are refused."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidType(f"a path must be a string or a Path, got {type(path).__name__}")
    if not (text := os.fsdecode(path)) or "\0" in text:
        raise InvalidArgument(f"{text!r} is not a path")
    expanded = os.path.expanduser(text)
    # Further inside, it is a URL that went through abspath(), unless a folder has that name.
    url = _URL_SCHEME.search(expanded)
    if url and not (url.start() and os.path.isdir(expanded[: url.end()])):
        raise InvalidArgument(
            f"{text!r} is a URL, and aiops reads and writes only files; name a path on a local or "
            "mounted file system, and copy to or from there"
        )
    return expanded


def absolute(path: PathLike) -> Path:
    """Checks a path as `local()` does, and resolves it."""
    return Path(os.path.realpath(local(path)))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns any error inside the block into a `BadCheckpoint` that names `path`."""
    try:
        yield
    except BadCheckpoint:
        raise
    except (OSError, ValueError, RecursionError, Error, WireError) as error:
        fault = getattr(error, "strerror", None) or str(error)
        fault = fault if fault.isprintable() else repr(fault)
        raise BadCheckpoint(f"cannot read {str(path)!r}: {fault:.2000}") from None


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an OSError inside the block into a `StorageError` that names `path`."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        raise StorageError(f"cannot write {str(path)!r}: {error.strerror or error}") from error


def open_regular(path: Path) -> BinaryIO:
    """Opens a regular file for reading. Anything else is refused, since a pipe would block."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError("it is not a regular file")
    return path.open("rb")


def raw(tensor: Array) -> memoryview:
    """Returns a tensor's bytes, copying them only if it is not contiguous."""
    return byte_view(np.ascontiguousarray(tensor).reshape(-1))


def create(path: Path, permissions: Permissions | None) -> int:
    """Makes a new file, and returns its descriptor. Without `permissions` it follows the umask."""
    flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
    if permissions is None:
        return os.open(path, flags, 0o666)
    permissions.give_to(descriptor := os.open(path, flags, 0o600))
    return descriptor


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(descriptor, view, offset)
        view, offset = view[written:], offset + written


def release_pages(descriptor: int) -> None:
    """Asks Linux to start writing the file's dirty pages, and to drop the rest from its cache."""
    with contextlib.suppress(OSError):  # It is only advice, which a file system may refuse.
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in missing:
        sync_folder(each.parent)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[int]:
    """Yields a new file that takes the place and the permissions of `path`, once it is synced."""
    draft = path.with_name(f"aiops-{os.urandom(8).hex()}.tmp")
    descriptor = create(draft, Permissions.strictest_of([path]))
    try:
        yield descriptor
        os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
        os.close(descriptor)
    sync_folder(path.parent)
