"""What a state folder holds, as plain values, beyond the states that a job's parts export."""

from __future__ import annotations

from typing import Any, NamedTuple

from aiops.protocol.crash import Crash
from aiops.server.job.arbiter import ArbiterState
from aiops.server.job.members import MemberState
from aiops.server.job.rounds import RoundState
from aiops.server.job.tuning import Proposal
from aiops.server.requests.session import SessionState
from wire import Array


class Identity(NamedTuple):
    """Which server a folder belongs to."""

    format: int
    id: str
    starts: int
    boot: str  # The machine's boot id at the last start.


class JobHeader(NamedTuple):
    """Which job a snapshot is of."""

    name: str
    uid: str
    servers: list[str]
    loading: bool


class SnapshotMeta(NamedTuple):
    """What a snapshot says of itself."""

    step: int
    job: JobHeader
    changes: int
    crash: Crash | None
    finished: bool = False
    dropped: list[int] | None = None
    residence: dict[str, Any] | None = None


class EntryMeta(NamedTuple):
    """What a snapshot says of one table, parameter or placement."""

    id: int
    owners: list[int] | None = None  # Not of a table.
    draft: bool | None = None  # Of a placement.
    unfilled: list[int] | None = None  # Of a parameter.


class Generation(NamedTuple):
    """The settings of the trainers that a job has."""

    number: int
    world_size: int
    min_trainers: int


class Joiner(NamedTuple):
    """A member that waits for the answer to its `join`."""

    member: int
    request: int
    answer: dict[str, Any]


class JobState(NamedTuple):
    """A job's trainers, and its unfinished round."""

    generation: Generation
    mode: dict[str, Any]
    members: list[MemberState]
    formed: bool
    ranks_seen: list[int]
    finished: list[int]
    proposals: list[Proposal]
    authors: dict[int, int]  # By parameter id: the member that drafted it.
    joining: list[Joiner]
    round: RoundState
    arbiter: ArbiterState | None
    last_swaps: dict[int, tuple[int, ...]] | None = None


class LinkState(NamedTuple):
    """What a resumable link knows of its client."""

    id: str
    attempt: int
    patience: float
    open: bool


class MessageState(NamedTuple):
    """A message. Without tensors, it stands for a run of the live weights."""

    op: str
    request: int
    fields: dict[str, Any]
    tensors: list[Array] | None


class KeptMessage(NamedTuple):
    """A message that was sent, and that the client has not confirmed."""

    message: MessageState
    nbytes: int


class ClientState(NamedTuple):
    """One client's session, with the messages that are on their way."""

    link: LinkState
    session: SessionState
    has_job: bool
    member: int | None
    pause: int | None  # The round that it has paused the job before.
    received: int
    confirmed: int
    kept: list[KeptMessage]
    queued: list[MessageState]
    unanswered: list[MessageState]
    pause_is_broken: bool = False


class StopState(NamedTuple):
    """All that a stop hands to the next start, beside the jobs' snapshots."""

    jobs: dict[str, JobState]
    clients: list[ClientState]


class StopMeta(NamedTuple):
    """Says which snapshots a `StopState` belongs to."""

    format: int
    changes: dict[str, int]  # By job.
