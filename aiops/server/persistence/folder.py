"""The files of a state folder. None is named by a client."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import mmap
import os
import re
import secrets
import shutil
import struct
import time
from collections.abc import Iterator
from pathlib import Path

from aiops import checks
from aiops.checkpoint import disk, manifest
from aiops.errors import BadCheckpoint, StorageError
from aiops.server.persistence import privacy
from aiops.server.persistence.format1 import FORMAT, FORMAT_KEY, IDENTITY
from aiops.server.persistence.states import Identity

_STOPPING = b"stopping"
_LOCK_SECONDS, _STOP_SECONDS = 2.0, 3600.0
_PROGRESS_NAME = "progress"
_PROGRESS = struct.Struct("<qqq")  # The step, the count of changes, and a check of both.
_JOB_FOLDERS = "job-" + 32 * "[0-9a-f]"


class JobFolders:
    """A folder that holds one folder for each job."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def of_job(self, name: str) -> Path:
        return self.path / f"job-{hashlib.sha256(name.encode()).hexdigest()[:32]}"

    def jobs(self) -> list[Path]:
        """Returns the jobs' folders, less those that were being made or deleted."""
        return sorted(
            folder
            for folder in self.path.glob(_JOB_FOLDERS)
            if (folder / manifest.NAME).exists() or (folder / _PROGRESS_NAME).exists()
        )

    def remove(self, folder: Path) -> None:
        with self.writing():
            for name in (_PROGRESS_NAME, manifest.NAME):
                if (folder / name).exists():
                    (folder / name).unlink()
                    disk.sync_folder(folder)
            shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(f"cannot use the state folder {str(self.path)!r}: {error}") from None

    def write_json(self, file: Path, value: object) -> None:
        """Replaces a file whole, and durably."""
        draft = file.with_name(f"{file.name}.tmp")
        with self.writing():
            disk.make_folder(file.parent)
            draft.write_text(json.dumps(value) + "\n")
            _sync(draft)
            draft.replace(file)
            disk.sync_folder(file.parent)


class StateFolder(JobFolders):
    """A locked state folder. The server that opens it takes the id of the last one."""

    def __init__(self, path: Path) -> None:
        super().__init__(disk.absolute(path))
        self.sessions = self.path / "sessions"
        with self.writing():
            disk.make_folder(self.path)
            self._lock = os.open(self.path / "server.lock", os.O_RDWR | os.O_CREAT, 0o600)
            self._take_lock()
            privacy.make_private(self.path)
            self.id, self.starts, last_boot = self._read_identity()
            self.rebooted = last_boot != boot_id()  # Then what was not synced may be gone.

    def record_start(self) -> None:
        """Counts this start. The jobs must be restored first, or a failure could hide a reboot."""
        identity = IDENTITY.encode(Identity(FORMAT, self.id, self.starts, boot_id()))
        self.write_json(self.path / "server.json", identity)

    def announce_stop(self) -> None:
        """Makes a successor that starts early wait for the last snapshot."""
        with contextlib.suppress(OSError):
            os.pwrite(self._lock, _STOPPING, 0)

    def _take_lock(self) -> None:
        start = time.monotonic()
        while True:
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                pass
            except OSError as error:
                raise StorageError(
                    f"cannot lock the state folder {str(self.path)!r} ({error.strerror}), so two "
                    "servers could overwrite each other there; use a file system that has flock"
                ) from None
            else:
                os.ftruncate(self._lock, 0)
                return
            stopping = os.pread(self._lock, len(_STOPPING), 0) == _STOPPING
            if time.monotonic() - start > (_STOP_SECONDS if stopping else _LOCK_SECONDS):
                raise StorageError(
                    f"another server uses the state folder {str(self.path)!r}; give each its own"
                )
            time.sleep(0.05)

    def _read_identity(self) -> tuple[str, int, str | None]:
        file = self.path / "server.json"
        if not file.exists() and not self.jobs():
            return secrets.token_hex(8), 1, None
        try:
            stored = json.loads(file.read_bytes())
            if stored[FORMAT_KEY] != FORMAT:
                raise ValueError(f"it has format {stored[FORMAT_KEY]!r}; this aiops reads {FORMAT}")
            found = IDENTITY.decode(stored)
            starts = checks.integer("its count of starts", found.starts, 1, 1 << 22)
            if not re.fullmatch("[0-9a-f]{16}", found.id):
                raise ValueError("its id is not 16 hexadecimal digits")
            return found.id, starts + 1, found.boot
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise BadCheckpoint(
                f"cannot read {str(file)!r} ({error}); restore it, or use an empty folder"
            ) from None


class Progress:
    """How far a job has come. It is mapped memory, so it costs nothing and outlives `kill -9`."""

    def __init__(self, folder: Path) -> None:
        with (folder / _PROGRESS_NAME).open("a+b") as file:
            file.write(bytes(max(0, _PROGRESS.size - file.tell())))
            file.flush()
            self._memory = mmap.mmap(file.fileno(), _PROGRESS.size)

    def read(self) -> tuple[int, int] | None:
        """Returns the job's step and its count of changes, unless the file is damaged or new."""
        step, changes, check = _PROGRESS.unpack(self._memory)
        return (step, changes) if check == ~(step + changes) and min(step, changes) >= 0 else None

    def write(self, step: int, changes: int) -> None:
        self._memory[:] = _PROGRESS.pack(step, changes, ~(step + changes))

    def sync(self) -> None:
        self._memory.flush()


def boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:  # Then every crash counts as one of the machine.
        return secrets.token_hex(8)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
