"""Restores a server from its state folder, and keeps the folder up to date."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import signal
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from aiops.checkpoint import manifest
from aiops.errors import BadCheckpoint, Error, LimitExceeded, StorageError
from aiops.server.job.job import Job
from aiops.server.job.shard import Shard
from aiops.server.persistence import forking, forwards, sessions, snapshots
from aiops.server.persistence.folder import JobFolders, Progress, StateFolder
from wire import WireError

log = logging.getLogger("aiops.server")

_SETTLE_SECONDS = 0.5  # New parameters get a snapshot soon: without one, none can continue.


@dataclass
class _Status:
    """How up to date a job's snapshot is."""

    progress: Progress
    changes: int | None  # Those in its snapshot, unless that is out of date anyway.
    due: float
    contents: tuple[int, ...]
    turns: int = 0  # Those since its snapshot.
    failed: int | None = None  # The changes at which a snapshot last failed.


class JobSnapshots:
    """Takes the snapshots. A forked child writes each, from pages that are copied on write."""

    def __init__(self, shard: Shard, folder: JobFolders, seconds: float) -> None:
        self._shard, self._folder, self._seconds = shard, folder, seconds
        self._statuses: dict[Job, _Status] = {}
        self._child: tuple[int, Job, int, int] | None = None
        self._looked_at = 0.0
        shard.save_soon = self._save_soon

    def note(self, job: Job) -> None:
        """Records how far a job has come. That must precede telling any client."""
        if (status := self._statuses.get(job)) is not None:
            status.progress.write(job.clock, job.changes)
            status.turns += 1

    def tick(self, now: float) -> None:
        """Starts the snapshots that are due."""
        if self._child is not None:
            self._reap(os.WNOHANG)
        stale = [job for job, status in self._statuses.items() if status.changes != job.changes]
        if now > self._looked_at + _SETTLE_SECONDS:
            self._looked_at = now
            for job in stale:
                if (contents := _contents(job)) != (status := self._statuses[job]).contents:
                    status.contents, status.due = contents, min(status.due, now + _SETTLE_SECONDS)
        for job in sorted(stale, key=lambda job: self._statuses[job].due):
            if self._statuses[job].due > now:
                break
            # It must not end the waits of others: a copy's are ended only by its log.
            if job.is_between_steps:
                job.boundaries.waiting.pop(self, None)
                self._fork(job)
            else:
                job.boundaries.wait(self, functools.partial(self._fork, job))

    def _save_soon(self, name: str) -> bool:
        job = self._shard.jobs.get(name)
        if job is None or (status := self._statuses.get(job)) is None:
            return True
        if status.failed == job.changes:
            raise StorageError(
                "a server cannot write its snapshot; see its log, and check its disk"
            )
        if not (is_saved := status.changes == job.changes):
            status.due = 0.0
        return is_saved and not job.residence.arriving

    def _write_last(self) -> None:
        self._end_child()
        failure: Error | None = None
        for job, status in self._statuses.items():
            job.changes += job.round.begun  # Without the sessions, that is no step's state.
            try:
                # A session may refer to what counts as no change, such as a new draft.
                is_stale = status.changes != job.changes or status.turns or job.links
                if is_stale and not job.midway:
                    snapshots.write(job, self._folder.of_job(job.name))
            except StorageError as error:
                failure = error
            is_unfinished = job.round.begun or job.midway or bool(job.backlog.tasks)
            status.progress.write(job.clock, job.changes + is_unfinished)
        if failure is not None:
            raise failure

    def _track(self, job: Job) -> _Status:
        with self._folder.writing():
            progress = Progress(self._folder.of_job(job.name))
        due = time.monotonic() + self._seconds
        self._statuses[job] = _Status(progress, job.changes, due, _contents(job))
        return self._statuses[job]

    def _create(self, job: Job) -> None:
        """Gives a new job an empty snapshot at once, so that no crash can go unnoticed."""
        self._folder.remove(folder := self._folder.of_job(job.name))
        try:
            snapshots.write(job, folder)
            self._track(job)
        except StorageError:
            self._folder.remove(folder)
            raise
        self.note(job)

    def _delete(self, job: Job) -> None:
        if self._child is not None and self._child[1] is job:
            self._end_child()
        self._folder.remove(self._folder.of_job(job.name))
        del self._statuses[job]

    def _fork(self, job: Job) -> None:
        if self._child is not None or job not in self._statuses:
            return
        self._statuses[job].due = time.monotonic() + self._seconds
        write = functools.partial(snapshots.write, job, self._folder.of_job(job.name))
        try:
            pid = forking.fork(write, f"job {job.name!r}")
        except OSError as error:
            log.error("job %r: no snapshot could be started: %s", job.name, error)
            return
        self._child = pid, job, job.changes, self._statuses[job].turns

    def _reap(self, options: int) -> None:
        assert self._child is not None
        pid, job, changes, turns = self._child
        ended, code = os.waitpid(pid, options)
        if ended:
            self._child = None
            if code == 0:
                self._statuses[job].changes = changes
                self._statuses[job].turns -= turns
                log.debug("job %r: snapshot written", job.name)
            elif options:
                self._statuses[job].failed = changes
                log.error("job %r: its snapshot failed, and the one before stands", job.name)

    def _end_child(self) -> None:
        if self._child is not None:
            os.kill(self._child[0], signal.SIGKILL)
            self._reap(0)


class Snapshotter(JobSnapshots):
    """Keeps a process's own jobs, and across a clean stop their sessions."""

    def __init__(self, shard: Shard, folder: StateFolder, seconds: float) -> None:
        super().__init__(shard, folder, seconds)
        self._state = folder

    def restore(self, new_link: sessions.NewLink) -> None:
        """Reads the folder's jobs, and after a clean stop its sessions."""
        shard, folder = self._shard, self._state
        shard.id = folder.id
        forwards.restore(shard.forwards, folder)
        for path in folder.jobs():
            with restoring(path, "to give up that job"):
                job = snapshots.read(path, shard.memory)
                if folder.of_job(job.name) != path or job.servers[job.store.shard] != folder.id:
                    raise BadCheckpoint(f"{str(path)!r} is another job's, or another server's")
            shard.jobs[job.name] = job
            self._track(job)
        with restoring(folder.sessions, "and the stop counts as a crash"):
            stopped = (folder.sessions / manifest.NAME).exists()
            stopped = stopped and sessions.read(shard, new_link, folder.sessions)
        for job, status in self._statuses.items():
            if not stopped:
                recover(job, status.progress, folder.rebooted, folder.starts)
                status.changes = None  # No later stop may forget the crash.
            job.changes += job.round.begun  # Its snapshot is of no one step.
            status.progress.write(job.clock, job.changes)
            status.progress.sync()
            log.info("job %r restored at step %d", job.name, job.clock)
        folder.record_start()
        folder.remove(folder.sessions)  # They hold for this start alone.
        shard.on_create, shard.on_delete = self._create, self._delete

    def stop(self, links: Iterable[sessions.StoredLink]) -> None:
        """Writes the last snapshots and the sessions. No request may be handled after it."""
        for job in self._statuses:
            job.boundaries.waiting.clear()
            while job.work():
                pass
        self._write_last()
        sessions.write(self._shard, links, self._state.sessions)


def recover(job: Job, progress: Progress, rebooted: bool, restarts: int) -> None:
    """Makes a job that was read from its snapshot go on after a crash."""
    reached, changes = progress.read() or (job.clock, job.changes + 1)
    changes = max(changes, job.changes + rebooted)
    job.recover(reached, changes > job.changes, restarts)
    job.changes = changes


def _contents(job: Job) -> tuple[int, ...]:
    """Returns what differs once a parameter or table has come, gone, or been loaded."""
    unfilled = sum(bool(parameter.unfilled) for parameter in job.store.parameters.values())
    published = job.arbiter.directory.count_names() if job.arbiter else 0
    return (
        len(job.store.parameters),
        len(job.store.tables),
        unfilled,
        published,
        job.loading,
        job.replacements,
    )


@contextlib.contextmanager
def restoring(folder: Path, cost: str) -> Iterator[None]:
    name = repr(str(folder))
    try:
        yield
    except LimitExceeded as error:
        raise LimitExceeded(f"{name} needs more --max-memory: {error}") from None
    except BadCheckpoint as error:
        raise BadCheckpoint(f"{error}; restore {name}, or remove it {cost}") from None
    except (LookupError, TypeError, ValueError, WireError) as error:
        raise BadCheckpoint(f"{name} is no server's state ({error!r}); remove it {cost}") from None
