"""How a new backup gets a shard: the weights as a snapshot, and the rest as after a stop."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import astuple
from typing import Any

from aiops.checkpoint import Entry, Part
from aiops.protocol.crash import Crash
from aiops.protocol.pieces import Piece
from aiops.server.job.job import Job
from aiops.server.job.shard import Shard
from aiops.server.persistence import sessions, snapshots
from aiops.server.requests.session import Session
from aiops.server.store.slices import Work
from wire import Array, Message, WireError


def obstacle(job: Job | None) -> str | None:
    """Returns what is under way that an export would break off, if anything."""
    if job is None:
        return None
    if job.midway:
        return "a long update"
    if any(member.staged for member in job.roster):
        return "a load()"
    has_work = job.round.has_work or bool(job.backlog.tasks)  # It may free rows.
    for table in job.store.tables.values():
        if table.storage.claims:
            return f"an assign_rows() of {table.name!r}"
        # Packing would move rows behind a cursor. A save has one for as long as its pause.
        if (table.scans or job.pauses) and (has_work or not table.is_packed):
            return f"a scan_rows() of {table.name!r}" if table.scans else "a save()"
    return None


def holds_gradients(job: Job | None) -> bool:
    if job is None:
        return False
    return job.round.begun or any(member.dense.counts for member in job.roster)


def settle(shard: Shard, links: Iterable[sessions.StoredLink]) -> None:
    """Brings the weights into a state that a snapshot gives back exactly."""
    for job in shard.jobs.values():
        while job.work():
            pass
        for link in links:
            link.outbox.put_first([*link.outbox.take_all()])  # Some read the feeds when made.
            for number in [*link.session.feeds]:
                link.session.close_feed(number)
        for table in job.store.tables.values():
            table.pack()


def export(shard: Shard, links: list[sessions.StoredLink]) -> list[Array]:
    """Returns all that a settled shard has beside its weights."""
    jobs = [
        [snapshots.meta_of(job), [*map(astuple, snapshots.placements_of(job))], job.last_crash]
        for job in shard.jobs.values()
    ]
    scans = [_scanned_by(link.session) for link in links]
    state = [jobs, scans, sessions.export(shard, links)]
    return [each.copy() for each in sessions.to_arrays(state)]


def restore(shard: Shard, arrays: list[Array], new_link: sessions.NewLink, now: float) -> None:
    jobs, scans, exported = sessions.from_arrays({at: [each] for at, each in enumerate(arrays)})
    for job, (meta, placements, last_crash) in zip([*shard.jobs.values()], jobs, strict=True):
        replacements = job.replacements
        job.clear()
        snapshots.describe(job, meta, [Entry(*each) for each in placements])
        job.last_crash, job.replacements = last_crash and Crash(*last_crash), replacements
        shard.put(job)
        for table in job.store.tables.values():
            table.scans = 0
    for link, ids in zip(sessions.resume(shard, new_link, exported, now), scans, strict=True):
        for id in ids:
            assert link.session.job is not None
            link.session.begin_scan(link.session.job.store.tables[id])


def snapshot(job: Job | None) -> Iterator[Message]:
    """Yields the messages that a `Loader` takes."""
    if job is None:
        return
    yield _packed("job", [snapshots.meta_of(job), job.store.shard, job.replacements])
    entry = None
    for part in snapshots.parts_of(job.store):
        if part.entry is not entry:
            yield _packed("entry", astuple(entry := part.entry))
        if not part.rows:
            yield _packed("progress", part.meta)
        for fields, tensors in Piece(part.rows, part.start, part.meta).messages():
            yield Message("piece", 0, fields, tensors)


class Loader:
    """Fills an empty shard from the messages of `snapshot()`."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._job: Job | None = None
        self._entry: Entry | None = None

    def loading(self, message: Message) -> Work[None]:
        if message.op == "job":
            meta, number, replacements = _unpacked(message)
            self._job = snapshots.empty_job(meta, number, self._shard.memory)
            self._job.replacements = replacements
            self._shard.put(self._job)
            return
        if self._job is None:
            raise WireError(f"a snapshot begins with 'job', got {message.op[:64]!r}")
        store = self._job.store
        if message.op == "entry":
            self.finish()
            self._entry = Entry(*_unpacked(message))
            snapshots.create(store, self._entry)
        elif self._entry is None:
            raise WireError("a part of a snapshot before its entry")
        elif message.op == "progress":
            yield from snapshots.filling(store, Part(self._entry, meta=_unpacked(message)))
        else:
            yield from snapshots.filling(store, Part(self._entry, *Piece.read(message)))

    def finish(self) -> None:
        if self._job is not None and self._entry is not None:
            snapshots.note_unfilled(self._job.store, self._entry)


def _scanned_by(session: Session) -> list[int]:
    """Returns a table's id for each scan, unless that table is gone."""
    job = session.job
    if job is None or session.shard.jobs.get(job.name) is not job or session.link not in job.links:
        return []
    return [each.id for each in session.scans.elements() if job.store.tables.get(each.id) is each]


def _packed(op: str, value: Any) -> Message:
    """A placement's list of owners may be longer than a header allows."""
    return Message(op, 0, {}, sessions.to_arrays(value))


def _unpacked(message: Message) -> Any:
    return sessions.from_arrays({0: [*message.tensors]})
