"""The jobs of one server, and the rules for getting into one."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from aiops.errors import (
    Dropped,
    Error,
    JobDeleted,
    JobMoved,
    Mismatch,
    ServerUnavailable,
    job_exists,
    no_such_job,
    other_servers,
)
from aiops.protocol import Verdict
from aiops.protocol.modes import Mode
from aiops.protocol.routes import Route
from aiops.server.job.dense_gradients import DenseGradients
from aiops.server.job.job import Job
from aiops.server.job.link import Link, Reply
from aiops.server.job.lookups import Lookups
from aiops.server.job.members import Member
from aiops.server.job.replicated import ReplicatedJobs
from aiops.server.job.residence import Forwards, Residence
from aiops.server.store.memory import Memory
from aiops.server.store.relay import Relay
from wire import WireError
from wire.frames import field

log = logging.getLogger("aiops.server")


class Rejoin(NamedTuple):
    """What a trainer knows that was in the job when a server crashed."""

    clock: int  # The steps that it has finished.
    absent: list[int]  # The ranks that had left.
    junior: bool  # It had joined late, and keeps its place behind the others.


@dataclass(frozen=True)
class JoinRequest:
    """What a trainer says of itself when it joins."""

    job: str
    servers: list[str]
    rank: int | None  # None asks for a free one.
    world_size: int  # 0 where any number may come.
    min_trainers: int
    mode: Mode
    timeout: float
    exists: bool | None
    process: str | None = None  # Tells its process from any other.
    replaces: bool = True  # Whether it may push out a live trainer of another process.
    watches: bool = False
    rejoin: Rejoin | None = None
    crashes: frozenset[str] = frozenset()  # The incarnations of the shards that report one.


class Shard:
    """One server process's jobs. `id` lasts with its state folder, and `incarnation` does not."""

    def __init__(self, memory: Memory) -> None:
        self.id = secrets.token_hex(8)
        self.incarnation = secrets.token_hex(8)
        self.memory = memory
        self.jobs: dict[str, Job] = {}
        self.replicated: ReplicatedJobs | None = None  # The process's. A copy's shard has none.
        # The copies of a replicated shard have a relay, and draw the same numbers.
        self.relay: Relay | None = None
        self.random: Random = secrets.SystemRandom()
        self.forwards = Forwards()
        # Asks for a job's snapshot, and says whether that is up to date or none is kept.
        self.save_soon: Callable[[str], bool] = lambda _: True
        self.on_create: Callable[[Job], None] = lambda _: None
        self.on_delete: Callable[[Job], None] = lambda _: None

    def put(self, job: Job) -> None:
        """Takes a job that is new, or that has been restored."""
        self.jobs[job.name], job.store.relay = job, self.relay
        if job.arbiter is not None:
            job.arbiter.directory.series = self.random.getrandbits(62)

    def route_for(self, name: str) -> Route | None:
        """Returns where a resize has taken the job of that stored name, if one has."""
        job = self.jobs.get(name)
        return self.forwards.route_for(name) or (job.residence.moved if job else None)

    def find(self, name: str, servers: list[str]) -> Job | None:
        if (route := self.route_for(name)) is not None:
            raise route.error()
        job = self.jobs.get(name)
        if job is not None and job.servers != servers:
            raise other_servers(name, len(job.servers), len(servers))
        return job

    def admit(self, request: JoinRequest, reply: Reply, now: float) -> tuple[Job, Member]:
        """Lets a trainer into a job whose arbiter this is, and gives it a ticket for the other
        shards."""
        job = self.find(request.job, request.servers)
        if job is not None and job.group is not None:
            if not job.roster:
                self.delete(job)
                job = None
            elif request.rank is None or not job.roster.awaits(request.rank):
                raise Mismatch(f"the group {job.name!r} has had that rank; form a new group")
        existed = job is not None and not _is_founder(job, request.rank)
        if job is None and request.exists:
            raise no_such_job(request.job)
        if existed and request.exists is False:
            raise job_exists(request.job)
        job = job or self.create(request.job, self.random.randbytes(8).hex(), request.servers)
        arbiter, roster = job.arbiter, job.roster
        assert arbiter is not None
        crashed = not request.crashes <= arbiter.crashes  # No member has a session there now.
        is_new = request.process and request.rejoin is None and not crashed
        is_awaited = request.rank is not None and roster.awaits(request.rank)
        if is_new and arbiter.has_trained and not is_awaited:
            _require_a_live_trainer(job, request.rank, now)
        if crashed or not roster:
            settings = request.world_size, request.min_trainers, request.mode
            job.begin_generation(roster.generation + 1, *settings, crashed)
        if crashed:
            arbiter.crashes |= request.crashes
            arbiter.generation_after_crash = roster.generation
        _require_same_settings(job, request, running=arbiter.step > arbiter.generation_began_at)
        rank = _rank_for(job, request)
        id, dense = arbiter.next_member_id(), DenseGradients(self.memory)
        member = Member(
            id, rank, arbiter.step, request.timeout, reply.link, dense, Lookups(self.memory)
        )
        member.guest, member.clock = request.rank is None, arbiter.clocks.start_for(rank)
        member.process, member.watches = request.process, request.watches
        if request.rejoin is not None:
            member.clock = max(member.clock, request.rejoin.clock)
            member.seniority = member.id if request.rejoin.junior else 0
            roster.expect_no_more(each for each in request.rejoin.absent if each != rank)
        elif arbiter.has_trained and not roster.awaits(rank):
            member.seniority = member.id if any(each.rank != rank for each in roster) else 0
        job.finished &= not request.exists
        others = len(roster) if request.rank is None else 0
        ticket = {
            "uid": job.uid,
            "member": member.id,
            "rank": rank,
            "step": member.first_step,
            "clock": member.clock,
            "generation": roster.generation,
            "world_size": roster.world_size,
            "crashed": roster.generation == arbiter.generation_after_crash,
            "seniority": member.seniority,
            "verdict": arbiter.last_verdict and arbiter.last_verdict.to_fields(),
        }
        precedences = [each.precedence for each in roster if each.rank != rank]
        answer = {
            "ticket": ticket,
            "existed": existed,
            "others": others,
            "finished": job.finished,
            "leader": min([*precedences, member.precedence])[1] if member.seniority else 0,
            "absent": [each for each in roster.absent_ranks() if not roster.awaits(each)],
        }
        job.add(member, reply, answer, now)
        return job, member

    def attach(
        self, request: JoinRequest, ticket: dict[str, Any], reply: Reply, now: float
    ) -> tuple[Job, Member]:
        """Lets a trainer in as the arbiter's ticket says."""
        uid = field(ticket, "uid", str)
        id, rank, step, clock, generation, world_size = (
            field(ticket, key, int)
            for key in ("member", "rank", "step", "clock", "generation", "world_size")
        )
        job = self.find(request.job, request.servers)
        if job is not None and job.uid != uid:  # Its deletion did not get this far.
            self.delete(job)
        job = self.jobs.get(request.job) or self.create(request.job, uid, request.servers)
        if ticket.get("verdict") is not None:
            # All trainers of that round may have died before any of them brought it here.
            job.accept(Verdict.from_fields(field(ticket, "verdict", dict)), now)
        rival = job.roster.of_rank(rank)
        undecided = job.round.number + (job.round.verdict is not None)
        if step < undecided or generation < job.roster.generation or (rival and rival.id >= id):
            raise Dropped(f"job {job.name!r} went on while rank {rank} joined; connect again")
        if step > undecided and generation == job.roster.generation:
            raise WireError(f"a ticket for step {step}, but this server is at step {undecided}")
        if generation > job.roster.generation:
            crashed = ticket.get("crashed") is True
            job.begin_generation(
                generation, world_size, request.min_trainers, request.mode, crashed
            )
            if step > undecided:
                job.skip_to(step, clock)
        dense = DenseGradients(self.memory)
        member = Member(
            id, rank, step, request.timeout, reply.link, dense, Lookups(self.memory), clock=clock
        )
        member.seniority = field(ticket, "seniority", int) if "seniority" in ticket else 0
        job.add(member, reply, {}, now)
        return job, member

    def delete(self, job: Job, asker: Link | None = None, error: Error | None = None) -> None:
        self.on_delete(job)
        del self.jobs[job.name]
        job.delete(
            error or JobDeleted(f"job {job.name!r} was deleted by another client"), but=asker
        )
        if job.residence.arriving or isinstance(error, JobMoved):
            log.info("job %r: the part that a resize has left over is freed", job.name)
        else:
            log.info("job %r deleted", job.name)

    def sweep(self) -> None:
        """Deletes the groups whose members have all gone, however they went, and the jobs whose
        resize was broken off before they had arrived."""
        for job in [job for job in self.jobs.values() if job.residence.arriving and not job.links]:
            self.delete(job)
        for job in [job for job in self.jobs.values() if job.group and not job.roster]:
            self.delete(job)

    def create(
        self, name: str, uid: str, servers: list[str], residence: Residence | None = None
    ) -> Job:
        job = Job(name, uid, servers, shard := servers.index(self.id), self.memory)
        job.residence = residence or job.residence
        self.on_create(job)
        self.put(job)
        log.info("job %r created, as part %d of %d", job.name, shard + 1, len(servers))
        return job


def _is_founder(job: Job, rank: int | None) -> bool:
    """Says whether a joiner is one of the trainers that start the job. They all find it new,
    whichever of them comes first."""
    roster = job.roster
    awaited = not roster.formed if rank is None else roster.awaits(rank)
    return roster.generation == 1 and bool(roster) and awaited


def _require_a_live_trainer(job: Job, rank: int | None, now: float) -> None:
    """Tells a joiner to ask again while all other trainers are silent, since it cannot be known
    yet whether it joins them or restarts the job. Its silent predecessor goes at once, so that
    trainers that restart together need not wait for each other's to time out."""
    others = [member for member in job.roster if member.rank != rank]
    if any(member.link.is_alive() for member in others):
        return
    old = None if rank is None else job.roster.of_rank(rank)
    if old is not None and not old.link.is_alive():
        job.make_way(old, now)
    if others:
        raise ServerUnavailable(f"the trainers of job {job.name!r} have fallen silent")


def _rank_for(job: Job, request: JoinRequest) -> int:
    if request.rank is None:
        return job.roster.free_rank(0 if request.world_size else job.roster.world_size)
    if (rival := job.roster.of_rank(request.rank)) is None:
        return request.rank
    if not request.replaces and rival.process != request.process and rival.link.is_alive():
        raise Mismatch(
            f"rank {request.rank} of job {job.name!r} is a live trainer of another process, and "
            "this client was given no rank=; connect with readonly=True to read, with another "
            f"job= to train beside it, or with rank={request.rank} to take its place"
        )
    if rival.guest:
        raise Mismatch(
            f"job {job.name!r} has given rank {request.rank} to a trainer that named none; leave "
            "out rank= and RANK here too, or start the trainers with ranks first"
        )
    return request.rank


def _require_same_settings(job: Job, request: JoinRequest, running: bool) -> None:
    if request.mode != job.mode:
        raise Mismatch(
            f"the trainers of job {job.name!r} use {job.mode}, got {request.mode}; "
            "give all of them the same mode, or use another job name"
        )
    if request.min_trainers != job.roster.min_trainers:
        raise Mismatch(
            f"the trainers of job {job.name!r} use min_trainers={job.roster.min_trainers}, got "
            f"{request.min_trainers}; give all of them the same one"
        )
    world_size = job.roster.world_size
    if not (request.world_size and world_size):
        return
    running |= not job.has_rounds and job.roster.formed
    if request.world_size < world_size or (request.world_size > world_size and not running):
        raise Mismatch(
            f"the trainers of job {job.name!r} use world_size={world_size}, got "
            f"{request.world_size}; give all of them the same one, or use another job name"
        )
