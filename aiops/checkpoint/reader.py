"""Reads a checkpoint, a part at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import BinaryIO, Self, TypeVar

from aiops.checkpoint import datafile, disk, locks, manifest
from aiops.checkpoint.content import Census, Entry, Outline, Part

T = TypeVar("T")


class Reader:
    """Opens a checkpoint's folder for reading. Every fault in it raises `BadCheckpoint`.

    Call `verify()` before acting on any part. While a reader is open, a writer on this machine
    leaves its files in place.
    """

    def __init__(self, folder: disk.PathLike) -> None:
        self.folder = disk.absolute(folder)
        with contextlib.ExitStack() as stack:
            with disk.reading(self.folder):
                if self.folder.is_file():
                    raise ValueError(f"a checkpoint is a folder, the one with {manifest.NAME}")
                stack.enter_context(locks.as_reader(self.folder))
            found = manifest.read(self.folder / manifest.NAME)
            self._lock = stack.pop_all()
        self.meta, self.shard, self.entries = found.meta, found.shard, found.entries
        self._files = found.files

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._lock.close()

    def verify(self) -> None:
        """Reads and checks every byte."""
        for _ in self.parts():
            pass

    def parts(self, wanted: Callable[[Entry], bool] = lambda _: True) -> Iterator[Part]:
        """Yields the checked parts in the order written, in arrays that the caller may keep.

        That the parts cover their parameters is known only after the last.
        """
        return self._walk(wanted, datafile.read_part)

    def outlines(self) -> Iterator[Outline]:
        """Yields the parts' descriptions, and checks everything but their data."""
        return self._walk(lambda _: True, lambda _, stored: stored.outline)

    def _walk(
        self, wanted: Callable[[Entry], bool], read: Callable[[BinaryIO, datafile.Stored], T]
    ) -> Iterator[T]:
        census = Census()
        for file in self._files:
            path = self.folder / file.name
            with disk.reading(path), disk.open_regular(path) as stream:
                for stored in datafile.read_header(stream, file, self.entries):
                    census.count(stored.outline)
                    if wanted(stored.outline.entry):
                        yield read(stream, stored)
        with disk.reading(self.folder / manifest.NAME):
            census.finish(self.entries, self.shard)
