"""What a state folder holds of replicated jobs. No name in it is chosen by a client.

replicated/ended.json                 the uids of the last jobs that have ended
replicated/part-*/part.json           this server's place in one job, and its first map here
replicated/part-*/council.json        the latest map, and this server's votes on the next
replicated/part-*/copy-*/copy.json    which copy of which shard this is
replicated/part-*/copy-*/job-*/       its snapshot, as for a job without replicas
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from aiops.checkpoint import disk, manifest
from aiops.errors import BadCheckpoint, StorageError
from aiops.protocol.shard_map import ShardMap
from aiops.server.job.job import Job
from aiops.server.job.shard import Shard
from aiops.server.persistence import snapshots
from aiops.server.persistence.folder import JobFolders, Progress, StateFolder, boot_id
from aiops.server.persistence.snapshotter import JobSnapshots, recover, restoring
from aiops.server.store.memory import Memory
from wire import WireError
from wire.frames import field, items

log = logging.getLogger("aiops.server")

_ENDED, _PART, _COUNCIL, _COPY = "ended.json", "part.json", "council.json", "copy.json"
_TOKENS_MAX = 16


class StoredJobs:
    """The folder `replicated`, which is made for the first such job."""

    def __init__(self, folder: StateFolder) -> None:
        self._folder, self._path = folder, folder.path / "replicated"

    def read_ended(self) -> list[str]:
        if not (file := self._path / _ENDED).exists():
            return []
        with _reading(file) as stored:
            return items(stored, "uids", str)

    def write_ended(self, uids: Iterable[str]) -> None:
        self._folder.write_json(self._path / _ENDED, {"uids": list(uids)})

    def read_parts(self) -> Iterator[tuple[StoredPart, ShardMap, int]]:
        """Yields each job's folder, its first map here, and this server's place in it."""
        for path in sorted(self._path.glob("part-*")):
            if not (path / _PART).exists():  # It was being made or removed.
                shutil.rmtree(path, ignore_errors=True)
                continue
            with _reading(path / _PART) as stored:
                map, index = ShardMap.from_fields(stored["map"]), field(stored, "index", int)
                if not 0 <= index < len(map.servers):
                    raise ValueError(f"the job has no server {index}")
            yield StoredPart(self._folder, path), map, index

    def create(self, map: ShardMap, index: int) -> StoredPart:
        path = self._path / f"part-{hashlib.sha256(map.uid.encode()).hexdigest()[:32]}"
        self._folder.write_json(path / _PART, {"map": map.to_fields(), "index": index})
        return StoredPart(self._folder, path)


class StoredPart:
    """This server's part of one job: its council's state, and its copies."""

    def __init__(self, folder: StateFolder, path: Path) -> None:
        self._folder, self._path = folder, path

    @contextlib.contextmanager
    def council(self) -> Iterator[dict[str, Any] | None]:
        """Gives what was last stored. A fault in it, inside the block too, is a `BadCheckpoint`."""
        if (file := self._path / _COUNCIL).exists():
            with _reading(file) as stored:
                yield stored
        else:
            yield None

    def store_council(self, state: dict[str, Any]) -> None:
        self._folder.write_json(self._path / _COUNCIL, state)

    def read_copies(self, shards: int) -> Iterator[StoredCopy]:
        for path in sorted(self._path.glob("copy-*")):
            if not (path / _COPY).exists():
                shutil.rmtree(path, ignore_errors=True)
                continue
            with _reading(path / _COPY) as stored:
                if not 0 <= (shard := field(stored, "shard", int)) < shards:
                    raise ValueError(f"the job has no shard {shard}")
                copy = StoredCopy(path, shard, items(stored, "tokens", str), stored["boot"])
            yield copy

    def new_copy(self, shard: int, token: str) -> StoredCopy:
        return StoredCopy(self._path / f"copy-{secrets.token_hex(8)}", shard, [token], None)

    def remove(self) -> None:
        _remove(self._path, _PART)


class StoredCopy:
    """The folder of one copy. A copy that is revived from it takes it over, under one more token,
    since it may be either token that the map names after the next crash."""

    def __init__(self, path: Path, shard: int, tokens: list[str], boot: str | None) -> None:
        self.folders, self.shard, self.tokens = JobFolders(path), shard, tokens
        self._boot = boot  # The machine's while it was written. None after a clean stop.

    @property
    def is_whole(self) -> bool:
        """A backup that was made from another's job lacks a snapshot for its first moments."""
        return all((path / manifest.NAME).exists() for path in self.folders.jobs())

    def read(self, memory: Memory, restarts: int) -> Job | None:
        """Returns the job as after a crash, or None if the shard had none."""
        for path in self.folders.jobs():
            with restoring(path, "to give up that copy"), self.folders.writing():
                progress = Progress(path)
                job = snapshots.read(path, memory)
            recover(job, progress, self._boot not in (None, boot_id()), restarts)
            return job
        return None

    def add_token(self, token: str) -> None:
        self.tokens.append(token)
        self._write()

    def record(self, stopped: bool) -> None:
        """Notes that its copy runs, or that it has stopped with a last snapshot."""
        self.tokens, self._boot = self.tokens[-_TOKENS_MAX:], None if stopped else boot_id()
        self._write()

    def remove(self) -> None:
        _remove(self.folders.path, _COPY)

    def _write(self) -> None:
        described = {"shard": self.shard, "tokens": self.tokens, "boot": self._boot}
        self.folders.write_json(self.folders.path / _COPY, described)


class CopyKeeper(JobSnapshots):
    """Takes the snapshots of one copy. It raises nothing into the job, or the two copies of a shard
    would differ: if its folder cannot be kept right, it gives the folder up."""

    def __init__(self, part: Shard, copy: StoredCopy, seconds: float) -> None:
        super().__init__(part, copy.folders, seconds)
        self.copy = copy
        self.is_active = True
        with self._giving_up_on_failure():
            for job in part.jobs.values():
                with copy.folders.writing():
                    disk.make_folder(copy.folders.of_job(job.name))
                status = self._track(job)
                status.changes, status.due = None, time.monotonic()
                self.note(job)
                status.progress.sync()
            copy.record(stopped=False)
        part.on_create, part.on_delete = self._create, self._delete

    def discard(self) -> None:
        """Takes no more snapshots. The folder stays for as long as the map may need it."""
        self.is_active = False
        self._end_child()
        self._statuses.clear()

    def stop(self) -> None:
        """Writes the last snapshot. Work that is left stays undone: only the log may run it."""
        try:
            if self.is_active:
                self._write_last()
                self.copy.record(stopped=True)
        finally:
            self.discard()

    def _create(self, job: Job) -> None:
        if self.is_active:
            with self._giving_up_on_failure():
                super()._create(job)

    def _delete(self, job: Job) -> None:
        if job in self._statuses:
            with self._giving_up_on_failure():
                super()._delete(job)

    @contextlib.contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            log.error("shard %d of a job gets no snapshots here: %s", self.copy.shard, error)
            self.discard()
            self.copy.tokens = []
            self.copy.remove()


def _remove(folder: Path, marker: str) -> None:
    """The file that makes a folder count goes first, so that no half of it ever does."""
    with contextlib.suppress(OSError):
        (folder / marker).unlink()
        disk.sync_folder(folder)
    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[dict[str, Any]]:
    try:
        if type(stored := json.loads(file.read_bytes())) is not dict:
            raise ValueError("it is no JSON object")
        yield stored
    except (OSError, ValueError, TypeError, LookupError, WireError) as error:
        # Without its votes, a server must come back under a new id.
        raise BadCheckpoint(
            f"cannot read {str(file)!r} ({error}); restore it, or use an empty folder"
        ) from None
