"""A resize as the new shards see it. Blocks and rows come by the requests of `loading`."""

from __future__ import annotations

from aiops import checks, protocol
from aiops.errors import JobNotFound, Timeout
from aiops.protocol.placement import Placement
from aiops.protocol.routes import Route, leftovers_in, own_name
from aiops.protocol.tables import TABLE_IDS, TableSpec
from aiops.server.job import handover
from aiops.server.job.job import Job
from aiops.server.job.residence import Residence
from aiops.server.requests.joining import servers_of
from aiops.server.requests.registry import Requests
from aiops.server.requests.session import Session
from aiops.server.store import contents
from aiops.server.store.parameter import bytes_needed
from wire import Message, WireError
from wire.frames import items

requests = Requests()


@requests.serves("begin_arrival", changes=True)
def begin_arrival(session: Session, message: Message) -> None:
    servers, route = servers_of(session, message), Route.from_fields(message.get("route", dict))
    name, uid = session.job_name, checks.name("a uid", message.get("uid", str))
    if route.job != name or name == own_name(name) or name in session.shard.jobs:
        raise WireError("a job arrives under a new stored name")
    residence = Residence(route, arriving=True, leftovers=leftovers_in(message.fields))
    job = session.job = session.shard.create(name, uid, servers, residence)
    session.servers, session.move = servers, {"route": route.to_fields(), "invited": False}
    job.links.add(session.link)
    job.begin_load()
    handover.take_over(job, message.get("job", dict))
    session.reply(message).send()


@requests.serves("place_parameter", changes=True)
def place_parameter(session: Session, message: Message) -> None:
    job = session.filler()
    store, placement = job.store, Placement.from_fields(message.fields, len(job.servers))
    placed = job.arbiter.directory.placements if job.arbiter else store.parameters
    if not 0 <= placement.id < protocol.PARAMETERS_MAX or placement.id in placed:
        raise WireError("a parameter arrives once, under the id that it had")
    if store.shard in placement.blocks_by_shard:
        nbytes, _ = bytes_needed(placement, store.shard, None)
        store.charge(placement.id, nbytes, placement.spec.name)
        store.add_parameter(placement)
    if job.arbiter is not None:
        job.arbiter.directory.reinstate(placement, is_draft=False)
    session.reply(message).send()


@requests.serves("place_table", changes=True)
def place_table(session: Session, message: Message) -> None:
    job, id = session.filler(), message.get("table", int)
    if id not in TABLE_IDS or id in job.store.tables:
        raise WireError("a table arrives once, under the id that it had")
    table = job.store.open_table(id, TableSpec.from_fields(message.fields))
    if job.arbiter is not None:
        job.arbiter.directory.tables[table.name] = table
    session.reply(message).send()


@requests.serves("keep_block", changes=True)
def keep_block(session: Session, message: Message) -> None:
    """Copies a block that stays in this process from the paused old job."""
    job, parameter, block = session.filler(), session.parameter(message), message.get("block", int)
    old = session.shard.jobs.get(message.get("from", str))
    source = old.store.parameters.get(parameter.id) if old and old.pauses else None
    if old is None or source is None or own_name(old.name) != own_name(job.name):
        raise Timeout(f"the resize of job {job.name!r} stalled, and the job went on; try again")
    piece = contents.piece_of(source, source.index_of(block))
    job.store.load_block(parameter, parameter.index_of(block), piece)
    session.reply(message).send()


@requests.serves("end_arrival", changes=True)
def end_arrival(session: Session, message: Message) -> None:
    """From now on the job outlives its mover, which may commit the move."""
    job = session.filler()
    if any(each.unfilled for each in job.store.parameters.values()):
        raise WireError("a job has arrived once all its blocks have")
    job.loading = job.residence.arriving = False
    job.replacements += 1
    session.move = None
    session.reply(message).send()


@requests.serves("take_seat")
def take_seat(session: Session, message: Message) -> None:
    servers = servers_of(session, message)
    job, reply = _arriving(session, servers), session.reply(message)
    session.member = handover.take_seat(job, message.get("seat", dict), session.timeout, reply)
    session.job, session.servers = job, servers
    job.links.add(session.link)
    reply.send()


@requests.serves("mark_stale")
def mark_stale(session: Session, message: Message) -> None:
    handover.mark_stale(*session.trainer(), items(message.fields, "stale", list))
    session.reply(message).send()


def _arriving(session: Session, servers: list[str]) -> Job:
    job = session.shard.find(session.job_name, servers)
    if job is None or not job.residence.arriving:
        raise JobNotFound(f"the new servers have given up job {session.job_name!r}")
    return job
