"""Writes a checkpoint beside the one already in a folder, then replaces that in one step."""

from __future__ import annotations

import contextlib
import operator
import os
import re
import time
from collections.abc import Iterator
from typing import Self

from aiops.checkpoint import datafile, disk, locks, manifest
from aiops.checkpoint.content import Census, Entry, Json, Layout, Outline, Part
from aiops.checkpoint.permissions import Permissions
from aiops.errors import BadCheckpoint, InvalidArgument, InvalidType, StorageError

PART_BYTES = 16 << 20
_ABANDONED_SECONDS = 24 * 3600  # No writer is still at work on a file as old as this.
_OUR_FILE = re.compile(rf"{manifest.DATA_FILE.pattern}|aiops-[0-9a-f]{{16}}\.tmp")


class Writer:
    """Writes a checkpoint into a folder. The previous one there stays valid until `commit()`.

    Any error closes the writer. It blocks, and no thread of its own outlives a call, so it may be
    made in a forked child or used from any one thread at a time. `shard=(i, n)` lets parameters
    have gaps.
    """

    def __init__(self, folder: disk.PathLike, shard: tuple[int, int] | None = None) -> None:
        self.folder = disk.absolute(folder)
        self._shard = manifest.checked_shard(shard)
        self._manifest = self.folder / manifest.NAME
        self._prefix = f"aiops-{os.urandom(8).hex()}"
        self._pid = os.getpid()
        self._numbers: dict[tuple[str, str], int] = {}
        self._entries: list[Entry] = []
        self._encoded_entries: list[str] = []
        self._census = Census()
        self._files: list[manifest.File] = []
        self._draft: datafile.Draft | None = None
        self._unsynced: list[int] = []
        self._replaced: set[str] = set()  # The data files of the checkpoint before this one.
        self._may_have_committed = self._closed = False
        self._cleanup = contextlib.ExitStack()
        with self._or_close():
            disk.make_folder(self.folder)
            if os.path.lexists(self._manifest) and not manifest.is_ours(self._manifest):
                raise StorageError(
                    f"{str(self._manifest)!r} is not a checkpoint's, and would be overwritten; "
                    "move it, or use another folder"
                )
            self._locked = self._cleanup.enter_context(locks.as_writer(self.folder))
            self._cleanup.callback(self._remove_unused)
            self._remove_unused()  # What a crashed writer left may be what fills the disk.
            earlier = filter(manifest.DATA_FILE.fullmatch, os.listdir(self.folder))
            self._permissions = Permissions.strictest_of(
                [self.folder / name for name in earlier] or [self._manifest]
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add(self, entry: Entry) -> None:
        """Lists an entry that may get no part. `write()` lists the entry of its part by itself."""
        with self._or_close():
            self._number(entry)

    def write(self, part: Part) -> None:
        """Writes a part, in any order. Its arrays must not change meanwhile, and are not kept."""
        with self._or_close():
            number = self._number(part.entry)
            for cut, outline in _cut(part):
                outline.require_bounded()
                self._census.count(outline)
                buffers = [disk.raw(each) for each in (*cut.rows.values(), *cut.extras.values())]
                while not (self._draft and self._draft.append(number, outline, buffers)):
                    self._next_file()

    def commit(self, meta: Json) -> None:
        """Makes the new checkpoint the folder's, waits until it is on the disk, and closes."""
        with self._or_close():
            if not isinstance(meta, dict):
                raise InvalidType(f"a checkpoint's meta must be a dict, got {type(meta).__name__}")
            self._census.finish(self._entries, self._shard)
            self._finish_file(leave_unsynced=0)
            disk.sync_folder(self.folder)
            data = manifest.encode(meta, self._shard, self._encoded_entries, self._files)
            with disk.replacing(self._manifest) as descriptor:
                disk.write_at(descriptor, data, 0)
                self._require_own_files()
                if not self._locked:
                    with contextlib.suppress(BadCheckpoint):  # There is none, or it is damaged.
                        self._replaced = manifest.file_names(self._manifest)
                self._may_have_committed = True
        self.close()

    def close(self) -> None:
        """Releases the folder. If there was no commit, it removes what was written."""
        self._closed = True
        while self._unsynced:
            with contextlib.suppress(OSError):
                os.close(self._unsynced.pop())
        self._cleanup.close()

    @contextlib.contextmanager
    def _or_close(self) -> Iterator[None]:
        if os.getpid() != self._pid:
            raise InvalidArgument("a writer cannot cross a fork; make it in the child")
        if self._closed:
            raise InvalidArgument(f"the writer of {str(self.folder)!r} is closed")
        try:
            with disk.writing(self.folder):
                yield
        except BaseException:
            self.close()
            raise

    def _number(self, entry: Entry) -> int:
        number = self._numbers.setdefault((entry.kind, entry.name), len(self._entries))
        if number == len(self._entries):
            self._entries.append(entry)
            self._encoded_entries.append(manifest.encode_entry(entry))
        elif self._entries[number] != entry:
            raise InvalidArgument(f"{entry} was given with two different specs or metas")
        return number

    def _next_file(self) -> None:
        self._finish_file(leave_unsynced=2)  # The disk works on these while the next is filled.
        name = f"{self._prefix}-{len(self._files):05}.safetensors"
        self._draft = datafile.Draft(self.folder / name, self._permissions)
        self._unsynced.append(self._draft.descriptor)

    def _finish_file(self, leave_unsynced: int) -> None:
        if self._draft:
            self._files.append(self._draft.finish())
        while len(self._unsynced) > leave_unsynced:
            os.fsync(self._unsynced[0])
            disk.release_pages(self._unsynced[0])
            os.close(self._unsynced.pop(0))

    def _require_own_files(self) -> None:
        """Refuses to commit if a file is gone, as where locks count only within one machine."""
        if gone := {file.name for file in self._files} - set(os.listdir(self.folder)):
            raise StorageError(
                f"{min(gone)!r} was removed from {str(self.folder)!r} while it was being written; "
                "let only one process at a time save there"
            )

    def _remove_unused(self) -> None:
        """Removes the data files that the manifest on the disk does not list.

        That is the right set wherever a commit was interrupted.
        """
        if os.getpid() != self._pid:
            return
        with contextlib.suppress(OSError):
            unused = set(filter(_OUR_FILE.fullmatch, os.listdir(self.folder)))
            if not self._may_have_committed:
                own = {name for name in unused if name.startswith(self._prefix)}
                self._remove(own)
                unused -= own
            if not self._locked:  # Any other file may belong to a writer that is still at work.
                unused = {name for name in unused if name in self._replaced or self._is_old(name)}
            if unused and os.path.lexists(self._manifest):
                try:
                    unused -= manifest.file_names(self._manifest)
                except BadCheckpoint:
                    return
            if unused and not locks.has_readers(self.folder):
                disk.sync_folder(self.folder)  # Or a power cut could bring the old manifest back.
                self._remove(unused)

    def _is_old(self, name: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return time.time() - (self.folder / name).stat().st_mtime > _ABANDONED_SECONDS
        return False

    def _remove(self, names: set[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                os.unlink(self.folder / name)


def _cut(part: Part) -> Iterator[tuple[Part, Outline]]:
    """Cuts a part along its rows into pieces of about `PART_BYTES` at most."""
    whole = _outline(part)
    row_bytes = sum(tensor[:1].nbytes for tensor in part.rows.values())
    if row_bytes * whole.length <= PART_BYTES:
        yield part, whole
        return
    step = max(1, PART_BYTES // row_bytes)
    for at in range(0, whole.length, step):
        rows = {name: tensor[at : at + step] for name, tensor in part.rows.items()}
        cut = Part(part.entry, rows, whole.start + at, part.meta, {} if at else part.extras)
        yield cut, _outline(cut)


def _outline(part: Part) -> Outline:
    rows, extras = (
        {name: Layout.of(tensor) for name, tensor in tensors.items()}
        for tensors in (part.rows, part.extras)
    )
    return Outline(part.entry, rows, operator.index(part.start), part.meta, extras)
