"""Restores a server from its state folder, and keeps the folder up to date."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import logging
import os
import signal
import time
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from aiops.checkpoint import manifest
from aiops.errors import BadCheckpoint, Error, LimitExceeded, StorageError
from aiops.server.job import Job
from aiops.server.keeping import sessions, snapshots
from aiops.server.keeping.folder import Progress, StateFolder
from wire import WireError

if TYPE_CHECKING:
    from aiops.server.service import Service

log = logging.getLogger("aiops.server")

_SETTLE_SECONDS = 1.0  # New parameters get a snapshot this soon: without one, none can continue.
_PR_SET_PDEATHSIG = 1


@dataclass
class _Kept:
    progress: Progress
    changes: int  # Those in its snapshot.
    due: float
    contents: int = 0


class Keeper:
    """A forked child writes each snapshot, from pages that the kernel copies as they change."""

    def __init__(self, service: Service, folder: StateFolder, seconds: float) -> None:
        self._service, self._folder, self._seconds = service, folder, seconds
        self._kept: dict[Job, _Kept] = {}
        self._child: tuple[int, Job, int] | None = None

    def restore(self) -> None:
        shard, folder = self._service.shard, self._folder
        shard.id = folder.id
        try:
            for path in folder.jobs():
                job = snapshots.read(path, shard.memory)
                shard.jobs[job.name] = job
                self._keep(job)
            stopped = (folder.sessions / manifest.NAME).exists()
            stopped = stopped and sessions.read(self._service, folder.sessions)
        except LimitExceeded as error:
            raise LimitExceeded(f"{str(folder.path)!r} needs more --max-memory: {error}") from None
        except (KeyError, TypeError, WireError) as error:
            raise BadCheckpoint(f"{str(folder.path)!r} is no server's state: {error!r}") from None
        folder.remove(folder.sessions)  # They hold for this start alone.
        for job, kept in self._kept.items():
            if not stopped:
                reached, changes = kept.progress.read()
                job.recover(reached, changes > job.changes or folder.rebooted, folder.starts)
                job.changes = max(job.changes, changes)
            job.changes += job.round.begun  # Its snapshot is of no one step.
            log.info("job %r restored at step %d", job.name, job.clock)
        shard.on_create, shard.on_delete = self._create, self._delete

    def note(self, job: Job) -> None:
        """After a job's turn, and before any client hears of it."""
        if (kept := self._kept.get(job)) is not None:
            kept.progress.write(job.clock, job.changes)

    def tick(self, now: float) -> None:
        if self._child is not None:
            self._reap(os.WNOHANG)
        for job, kept in self._kept.items():
            if (contents := len(job.parameters) + len(job.tables)) != kept.contents:
                kept.contents, kept.due = contents, min(kept.due, now + _SETTLE_SECONDS)
        waiting = [
            (kept.due, job) for job, kept in self._kept.items() if kept.changes != job.changes
        ]
        for _, job in sorted(
            (each for each in waiting if each[0] <= now), key=lambda each: each[0]
        ):
            job.at_boundary(self._fork)

    def stop(self) -> None:
        """Nothing is handled any more."""
        self._folder.announce_stop()
        self._end_child()
        failure: Error | None = None
        for job, kept in self._kept.items():
            job.on_boundary = None
            while job.work():
                pass
            job.changes += job.round.begun  # Without the sessions, that is no step's state.
            try:
                if kept.changes != job.changes:
                    snapshots.write(job, self._folder.of_job(job.name))
            except StorageError as error:
                failure = error
            kept.progress.write(job.clock, job.changes + job.round.begun)
        if failure is not None:
            raise failure
        sessions.write(self._service, self._folder.sessions)

    def _keep(self, job: Job) -> None:
        with self._folder.writing():
            progress = Progress(self._folder.of_job(job.name))
        contents = len(job.parameters) + len(job.tables)
        self._kept[job] = _Kept(progress, job.changes, time.monotonic() + self._seconds, contents)

    def _create(self, job: Job) -> None:
        """An empty snapshot at once, so that no crash can go unnoticed."""
        self._folder.remove(folder := self._folder.of_job(job.name))
        snapshots.write(job, folder)
        self._keep(job)

    def _delete(self, job: Job) -> None:
        if self._child is not None and self._child[1] is job:
            self._end_child()
        self._folder.remove(self._folder.of_job(job.name))
        del self._kept[job]

    def _fork(self, job: Job) -> None:
        if self._child is not None or job not in self._kept:
            return
        self._kept[job].due, parent = time.monotonic() + self._seconds, os.getpid()
        try:
            with warnings.catch_warnings(action="ignore"):  # No other thread holds a lock.
                pid = os.fork()
        except OSError as error:
            log.error("job %r: no snapshot could be started: %s", job.name, error)
            return
        if not pid:
            self._write_in_child(job, parent)
        self._child = pid, job, job.changes

    def _write_in_child(self, job: Job, parent: int) -> NoReturn:
        status = 1
        try:
            gc.disable()  # It would close descriptors that have new owners, and touch every page.
            signal.set_wakeup_fd(-1)
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # Clients must see the server's death.
            with contextlib.suppress(AttributeError):
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() == parent:
                snapshots.write(job, self._folder.of_job(job.name))
                status = 0
        except Exception as error:
            log.error("job %r: %s", job.name, error, exc_info=not isinstance(error, Error))
        finally:
            os._exit(status)

    def _reap(self, options: int) -> None:
        assert self._child is not None
        pid, job, changes = self._child
        ended, status = os.waitpid(pid, options)
        if ended:
            self._child = None
            if status == 0:
                self._kept[job].changes = changes
                log.debug("job %r: snapshot written", job.name)
            elif options:
                log.error("job %r: its snapshot failed, and the one before stands", job.name)

    def _end_child(self) -> None:
        if self._child is not None:
            os.kill(self._child[0], signal.SIGKILL)
            self._reap(0)
