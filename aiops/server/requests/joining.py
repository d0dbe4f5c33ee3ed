"""Getting into a job and out of it, and how it stands."""

from __future__ import annotations

import logging
from typing import Any

from aiops import checks, errors, protocol
from aiops.errors import ProtocolError
from aiops.protocol import modes
from aiops.protocol.modes import Async
from aiops.protocol.routes import StoredName
from aiops.server.job.job import Job
from aiops.server.job.report import report
from aiops.server.job.shard import JoinRequest, Rejoin, Shard
from aiops.server.requests.registry import Requests
from aiops.server.requests.replicating import require_not_replicated
from aiops.server.requests.session import Session, mover_of, require_no_move
from aiops.version import __version__
from wire import Message, WireError
from wire.frames import field, items

requests = Requests()


def require_version(greeting: Message) -> None:
    """Checks a `hello`, or a `resume`, which may come from before an upgrade."""
    versions = items(greeting.fields, "versions", int) if "versions" in greeting.fields else [1]
    if protocol.VERSION not in versions:
        raise ProtocolError(
            f"the client speaks protocol versions {versions}, and this server (aiops "
            f"{__version__}) version {protocol.VERSION}; upgrade the older one"
        )


def lost_session(shard: Shard, resume: Message, grace_seconds: float) -> errors.Error:
    """Says why a shard does not have the session that a client wants to resume."""
    if resume.get("incarnation", str) == shard.incarnation:
        return errors.Dropped(
            "the connection was down for longer than the server keeps a session "
            f"({grace_seconds:g} s after a break, or `timeout` of silence), "
            "and the job went on; connect again"
        )
    job = shard.jobs.get(name) if type(name := resume.fields.get("job")) is str else None
    if job is not None and job.last_crash is not None:
        return job.last_crash.error(job.name)
    return errors.ConnectionLost("the server restarted, and has lost this session; connect again")


@requests.serves("hello")
def hello(session: Session, message: Message) -> None:
    if session.greeted:
        raise WireError("a second 'hello'")
    require_version(message)
    message.get("session", str)
    session.job_name = StoredName(checks.name("the job's name", message.get("job", str)))
    session.timeout = checks.number(
        "timeout",
        message.fields.get("timeout"),
        positive=True,
        below=protocol.TIMEOUT_SECONDS_MAX,
    )
    session.greeted = True
    job, replicated = session.shard.jobs.get(session.job_name), session.shard.replicated
    map = replicated.map_of(session.job_name) if replicated else None
    moved = session.shard.route_for(session.job_name)
    session.reply(message).send(
        {
            "version": protocol.VERSION,
            "software": __version__,
            "features": [],
            "server": session.shard.id,
            "incarnation": session.shard.incarnation,
            "group": session.shard_stats().get("group"),
            "job": _describe(job) if job else None,
            "moved": moved and moved.to_fields(),
            "map": map.to_fields() if map else None,
        }
    )


@requests.serves("join")
def join(session: Session, message: Message) -> None:
    servers = servers_of(session, message)
    require_not_replicated(session)
    limit, mode = protocol.WORLD_SIZE_MAX, modes.from_fields(message.get("mode", dict))
    optional = isinstance(mode, Async)
    world_size = checks.integer("world_size", message.get("world_size", int), 1 - optional, limit)
    rank, exists = message.fields.get("rank"), message.fields.get("exists")
    if rank is not None or not optional:
        rank = checks.integer("rank", message.get("rank", int), 0, (world_size or limit) - 1)
    asked = JoinRequest(
        session.job_name,
        servers,
        rank,
        world_size,
        checks.integer("min_trainers", message.fields.get("min_trainers", 1), 1, limit),
        mode,
        session.timeout,
        None if exists is None else checks.flag("exists", exists),
        checks.name("process", message.get("process", str))
        if "process" in message.fields
        else None,
        message.fields.get("replaces") is not False,
        message.fields.get("watch") is True,
        _rejoin_in(message, world_size),
        frozenset(items(message.fields, "crashes", str) if "crashes" in message.fields else ()),
    )
    if (job := session.shard.jobs.get(session.job_name)) is not None:
        require_no_move(job)
    reply = session.reply(message)
    if servers[0] == session.shard.id:
        session.job, session.member = session.shard.admit(asked, reply, session.now)
    else:
        ticket = message.get("ticket", dict)
        session.job, session.member = session.shard.attach(asked, ticket, reply, session.now)
    session.servers = servers
    session.job.links.add(session.link)


@requests.serves("observe")
def observe(session: Session, message: Message) -> None:
    servers, admin = servers_of(session, message), message.fields.get("admin") is True
    if (job := session.shard.find(session.job_name, servers)) is not None and admin:
        require_no_move(job)
    session.servers, session.admin = servers, admin
    session.find_job()  # So that it hears of a resize.
    session.reply(message).send()


@requests.serves("leave")
def leave(session: Session, message: Message) -> None:
    if message.fields.get("failed") is True:
        group = None if session.job is None or session.member is None else session.job.group
        if group is not None and "code" in message.fields:
            group.fail(errors.from_code(message.get("code", str), message.get("message", str)))
        session.end(session.now, "left with an error")
    else:
        if session.job is not None and session.member is not None and session.member.present:
            session.job.finish(session.member)
        session.end(session.now, "left", logging.INFO)
    session.done = True
    session.reply(message).send()


@requests.serves("delete_job")
def delete_job(session: Session, message: Message) -> None:
    # An administrator may be finishing a deletion that did not reach all shards.
    if (job := session.find_job() if session.admin else session.trainer()[0]) is not None:
        session.shard.delete(job, session.link)
    session.done = True
    session.reply(message).send({"existed": job is not None, **_leftovers(job)})


@requests.serves("stats")
def stats(session: Session, message: Message) -> None:
    job = session.find_job()
    parameters = job.store.parameters.values() if job else ()
    job_stats = {
        "step": job.clock if job else 0,
        "ranks": [member.rank for member in job.roster] if job else [],
        "blocks": sum(len(parameter.blocks) for parameter in parameters),
        "weight_bytes": sum(parameter.values.nbytes for parameter in parameters),
        "stored_bytes": sum(parameter.nbytes for parameter in parameters),
        "table_bytes": sum(table.nbytes for table in job.store.tables.values()) if job else 0,
    }
    session.reply(message).send({**job_stats, "server": session.shard_stats()})


@requests.serves("status")
def status(session: Session, message: Message) -> None:
    first = None if message.fields.get("from") is None else message.get("from", str)
    session.reply(message).send(report(session.shard, session.shard_stats(), first))


def _describe(job: Job) -> dict[str, Any]:
    return {
        "servers": job.servers,
        "uid": job.uid,
        "route": job.residence.route and job.residence.route.to_fields(),
        **({} if mover_of(job) else _leftovers(job)),  # During a move, its new job is none yet.
        "step": job.clock,
        "begun": job.round.begun,
        "crash": job.crash.to_fields() if job.crash else None,
    }


def _leftovers(job: Job | None) -> dict[str, Any]:
    leftovers = job.residence.leftovers if job else ()
    return {"leftovers": [each.to_fields() for each in leftovers]} if leftovers else {}


def _rejoin_in(message: Message, world_size: int) -> Rejoin | None:
    if message.fields.get("rejoin") is None:
        return None
    known = message.get("rejoin", dict)
    clock = checks.integer("clock", field(known, "clock", int), 0, 1 << 62)
    absent = [rank for rank in items(known, "absent", int) if 0 <= rank < world_size]
    return Rejoin(clock, absent, field(known, "junior", bool))


def servers_of(session: Session, message: Message) -> list[str]:
    servers = items(message.fields, "servers", str)
    if session.servers is not None:
        raise WireError("a session joins only once")
    if session.shard.id not in servers or servers != sorted(set(servers)):
        raise WireError("'servers' must be distinct ids in rising order, with this server's")
    if len(servers) > protocol.SERVERS_MAX or max(map(len, servers)) > 64:
        raise WireError(f"a job has at most {protocol.SERVERS_MAX} servers")
    return servers
