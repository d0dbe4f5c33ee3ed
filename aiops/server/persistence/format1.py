"""The keys of state folder format 1. Users' folders have them, so none may ever change.

A key that a later release adds must be optional. Parameters, tables, modes, optimizers, verdicts
and messages are stored as checkpoints and the protocol spell them.
"""

from __future__ import annotations

from aiops.protocol.crash import Crash
from aiops.protocol.routes import Route
from aiops.server.job.arbiter import ArbiterState
from aiops.server.job.clocks import ClocksState
from aiops.server.job.commits import CommitState
from aiops.server.job.members import Faults, MemberState
from aiops.server.job.pending import BlocksState, Counts, IdsState, PendingState
from aiops.server.job.residence import Forward
from aiops.server.job.rounds import RoundState
from aiops.server.job.tuning import Proposal
from aiops.server.job.updates.base import ContributionState, UpdateState
from aiops.server.persistence import states
from aiops.server.persistence.codecs import (
    PLAIN,
    TUPLE,
    Codec,
    Key,
    list_of,
    map_of,
    or_none,
    record,
    row,
)
from aiops.server.requests.session import SessionState

FORMAT, FORMAT_KEY = 1, "format"

# server.json
IDENTITY = record(states.Identity, format=FORMAT_KEY, id="id", starts="starts", boot="boot")

# Where resized jobs have gone. Routes are stored as the protocol spells them.
FORWARDS_FILE = "forwards.json"
_ROUTE: Codec[Route] = Codec(Route.to_fields, Route.from_fields)
FORWARDS = list_of(record(Forward, route=Key("route", _ROUTE), attempt="attempt"))

# A job's snapshot is a checkpoint, with these in its meta and in that of its entries.
PLACEMENT_ENTRY = "placement"  # The arbiter's directory, which covers the other shards too.
_JOB_HEADER = record(states.JobHeader, name="name", uid="uid", servers="servers", loading="loading")
_CRASH = record(Crash, restored="restored", reached="reached", changed="changed")
SNAPSHOT_META = record(
    states.SnapshotMeta,
    step="step",
    job=Key("job", _JOB_HEADER),
    changes="changes",
    crash=Key("crash", or_none(_CRASH)),
    finished=Key("finished", optional=True),
    dropped=Key("dropped", optional=True),
    residence=Key("residence", optional=True),
)
ENTRY_META = record(
    states.EntryMeta,
    id="id",
    owners=Key("owners", optional=True),
    draft=Key("draft", optional=True),
    unfilled=Key("unfilled", optional=True),
)

# A stop is a checkpoint of one entry. Its parts are numbered arrays, and number 0 is the msgpack
# of `STOP`, in which an extension type stands for each of the others.
STOP_ENTRY = "sessions"
ARRAY_NUMBER, ARRAY_VALUES, ARRAY_EXTENSION = "array", "data", 1
STOP_META = record(states.StopMeta, format=FORMAT_KEY, changes="changes")

_COUNTS = record(Counts, dense_pushes="dense_pushes", row_pushes="row_pushes", arrived="arrived")
_BLOCKS = record(BlocksState, counts=Key(None, _COUNTS), blocks="blocks", rows="rows")
_IDS = record(IdsState, counts=Key(None, _COUNTS), sums="ids", refusal="refusal")
_PENDING: Codec[PendingState] = Codec(
    lambda state: _IDS.encode(state) if isinstance(state, IdsState) else _BLOCKS.encode(state),
    lambda stored: _IDS.decode(stored) if "ids" in stored else _BLOCKS.decode(stored),
)
_FAULTS = record(Faults, rejected="rejected", overflowed="overflowed", refusal="refusal")
_MEMBER = record(
    MemberState,
    id="id",
    rank="rank",
    first_step="first_step",
    timeout="timeout",
    newcomer="newcomer",
    voted="voted",
    leaving="leaving",
    guest="guest",
    clock="clock",
    gradients=Key("gradients", map_of(or_none(_PENDING))),
    stale="stale",
    stale_rows="stale_rows",
    faults=Key("faults", _FAULTS),
    seniority=Key("seniority", optional=True),
    process=Key("process", optional=True),
    watches=Key("watches", optional=True),
    max_norm=Key("max_norm", optional=True),
    tunes=Key("tunes", optional=True),
)
_CONTRIBUTION = record(
    ContributionState,
    member="member",
    dense_pushes="dense_pushes",
    row_pushes="row_pushes",
    scale="scale",
    rows_screened="rows_screened",
    spoiled_by_rows="spoiled",
    rejected="rejected",
    refusal="refusal",
)
_UPDATE = record(
    UpdateState,
    optimizer="optimizer",
    divisor="divisor",
    awaited="awaited",
    trainers="trainers",
    contributions=Key("senders", list_of(_CONTRIBUTION)),
    overflowed="overflowed",
    sums=Key("_sums", optional=True),
    rows=Key("_rows", optional=True),
    blocks_sent=Key("_blocks_sent", optional=True),
    table_sum=Key("_total", optional=True),
)
_COMMIT = row(
    CommitState,
    member=PLAIN,
    request=PLAIN,
    scale=PLAIN,
    sent=map_of(TUPLE),
    clock=PLAIN,
    outstanding=PLAIN,
)
_ROUND = record(
    RoundState,
    number="step",
    verdict="verdict",
    commits=Key("commits", list_of(_COMMIT)),
    planned="_planned",
    updates=Key("updates", map_of(_UPDATE)),
    blocks_left="_units_left",
    unclipped=Key("unclipped", list_of(TUPLE)),
    squares="_squares",
    norm_asked="_norm_asked",
    shrink="_shrink",
)
_ARBITER = record(
    ArbiterState,
    step="step",
    generation_began_at="generation_began_at",
    members_admitted="_members_admitted",
    last_verdict="last_verdict",
    votes="votes",
    tickets="tickets",
    clocks=Key("clocks", record(ClocksState, latest="latest", start="_start")),
    authors="authors",
    joined=Key("joined", optional=True),
    unloaded=Key("unloaded", optional=True),
    crashes=Key("crashes", optional=True),
    generation_after_crash=Key("generation_after_crash", optional=True),
)
_GENERATION = row(states.Generation, number=PLAIN, world_size=PLAIN, min_trainers=PLAIN)
_PROPOSAL = row(Proposal, member=PLAIN, param=PLAIN, values=PLAIN)
_JOINER = row(states.Joiner, member=PLAIN, request=PLAIN, answer=PLAIN)
JOB = record(
    states.JobState,
    generation=Key("generation", _GENERATION),
    mode="mode",
    members=Key("members", list_of(_MEMBER)),
    formed="formed",
    ranks_seen="ranks_seen",
    finished="finished",
    proposals=Key("proposals", list_of(_PROPOSAL)),
    authors="drafters",
    joining=Key("joining", list_of(_JOINER)),
    round=Key("round", _ROUND),
    arbiter=Key("arbiter", or_none(_ARBITER)),
    last_swaps=Key("last_swaps", or_none(map_of(TUPLE)), optional=True),
)
_LINK = record(states.LinkState, id="id", attempt="_attempt", patience="_patience", open="_open")
_SESSION = record(
    SessionState,
    greeted="greeted",
    done="done",
    job_name="job_name",
    timeout="timeout",
    servers="servers",
    admin=Key("admin", optional=True),
    move=Key("move", optional=True),
    following=Key("following", optional=True),
)
_MESSAGE = row(states.MessageState, op=PLAIN, request=PLAIN, fields=PLAIN, tensors=PLAIN)
_CLIENT = record(
    states.ClientState,
    link=Key(None, _LINK),
    session=Key(None, _SESSION),
    has_job="has_job",
    member="member",
    pause="hold",
    pause_is_broken=Key("hold_broken", optional=True),
    received="received",
    confirmed="confirmed",
    kept=Key("kept", list_of(row(states.KeptMessage, message=_MESSAGE, nbytes=PLAIN))),
    queued=Key("queued", list_of(_MESSAGE)),
    unanswered=Key("unanswered", list_of(_MESSAGE)),
)
STOP = record(
    states.StopState, jobs=Key("jobs", map_of(JOB)), clients=Key("lines", list_of(_CLIENT))
)


def upgraded(request: states.MessageState) -> states.MessageState:
    """Returns a stored request as it is spelled now. In protocol 1, a lookup named one table."""
    if request.op != "pull_ids" or "table" not in request.fields or not request.tensors:
        return request
    tables = {"tables": [request.fields["table"]], "sizes": [len(request.tensors[0])]}
    return request._replace(fields={"after": request.fields.get("after"), **tables})
