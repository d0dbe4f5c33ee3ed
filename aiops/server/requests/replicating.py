"""Founding a job with replicas, and asking about it. These come in plain sessions."""

from __future__ import annotations

from aiops.errors import InvalidArgument, JobMoved, Mismatch
from aiops.protocol import SERVERS_MAX
from aiops.protocol.addresses import parse_address
from aiops.protocol.shard_map import Server
from aiops.server.job.replicated import ReplicatedJobs
from aiops.server.requests.registry import Requests
from aiops.server.requests.session import Session
from wire import Message, WireError
from wire.frames import items

requests = Requests()

_TEXT_CHARACTERS_MAX = 300


def became_replicated(job: str) -> JobMoved:
    """It names no route, so its client looks for the job on the same servers."""
    return JobMoved(f"job {job!r} has been started with replicas; connect again")


def require_not_replicated(session: Session) -> None:
    """Keeps a client that came before the job's founder from making a second job of that name."""
    shard, name = session.shard, session.job_name
    if name not in shard.jobs and shard.replicated and shard.replicated.map_of(name):
        raise became_replicated(name)


@requests.serves("replicate")
def replicate(session: Session, message: Message) -> None:
    shard, name, jobs = session.shard, session.job_name, _jobs_of(session)
    servers, incarnations = _servers_in(message)
    if (map := jobs.map_of(name)) is None:
        if name in shard.jobs:
            raise Mismatch(
                f"job {name!r} is on the servers with replicas=1, got replicas=2; give all its "
                "clients the same, use another job name, or save() it and load() it into a new job"
            )
        ids = [server.id for server in servers]
        if min(ids) != shard.id or incarnations[ids.index(shard.id)] != shard.incarnation:
            raise WireError("only the server with the lowest id founds a job")
        map = jobs.found(str(name), servers, incarnations)
    session.reply(message).send({"map": map.to_fields()})


@requests.serves("standing")
def standing(session: Session, message: Message) -> None:
    jobs, name = _jobs_of(session), session.job_name
    session.reply(message).send(jobs.standing(name) if jobs.map_of(name) else {})


@requests.serves("dissolve")
def dissolve(session: Session, message: Message) -> None:
    jobs, name = _jobs_of(session), session.job_name
    if existed := jobs.map_of(name) is not None:
        jobs.dissolve(name)
    session.reply(message).send({"existed": existed})


def _jobs_of(session: Session) -> ReplicatedJobs:
    if session.shard.replicated is None:
        raise InvalidArgument("a session with one shard of a replicated job cannot ask this")
    return session.shard.replicated


def _servers_in(message: Message) -> tuple[list[Server], list[str]]:
    rows = items(message.fields, "servers", list)
    if not 0 < len(rows) <= SERVERS_MAX:
        raise WireError(f"a job has 1 to {SERVERS_MAX} servers")
    servers, incarnations = [], []
    for row in rows:
        if [*map(type, row)] != 5 * [str] or max(map(len, row)) > _TEXT_CHARACTERS_MAX:
            raise WireError("a server is [address, id, incarnation, host, group], all short texts")
        address, id, incarnation, host, group = row
        parse_address(address)
        servers.append(Server(address, id, host, group, True))
        incarnations.append(incarnation)
    return servers, incarnations
