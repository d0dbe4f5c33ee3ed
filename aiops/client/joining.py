"""Gets a client into its job."""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
import secrets
import time
from typing import Any

from aiops.client import hosting, reaching
from aiops.client.cluster import Cluster
from aiops.client.modes.stepper import Start
from aiops.client.resizing import finding
from aiops.client.settings import DEFAULT_JOB
from aiops.client.waiting import run_blocking
from aiops.errors import (
    JobMoved,
    ServerUnavailable,
    StepsLost,
    job_exists,
    no_such_job,
    other_servers,
)
from aiops.protocol import modes
from aiops.protocol.collectives import GROUP_PREFIX
from aiops.protocol.crash import Crash
from aiops.protocol.routes import Route, epoch_of, leftovers_in
from wire import Message
from wire.frames import field, items

log = logging.getLogger("aiops.client")

_RETRY_SECONDS = 0.1
_TIDY_DELAY_SECONDS = 1.0  # What a resize has left is its mover's to free, unless that has died.
_PROCESS_TOKEN = secrets.token_hex(8)  # With the pid, which tells forked children apart.


async def join(
    cluster: Cluster, rejoin: dict[str, Any] | None = None, route: Route | None = None
) -> Start:
    """Connects to the servers and joins the job. If it fails, the cluster must be aborted.
    `rejoin` is what a trainer knew before a server crashed, and `route` where a resize has
    taken the job."""
    if route is None:
        addresses = cluster.settings.servers or await hosting.start_servers(cluster)
        route = Route(cluster.settings.job, addresses, [])
    while True:
        greetings = await finding.find(cluster, route)
        is_gone = epoch_of(route.job) and not any(each.fields.get("job") for each in greetings)
        if is_gone and cluster.settings.servers:  # Another job may have its name by now.
            route = Route(cluster.settings.job, cluster.settings.servers, [])
            reaching.hang_up(cluster.channels)
            continue
        try:
            start = await _join_greeted(cluster, greetings, rejoin)
        except JobMoved as error:  # It has been resized meanwhile, or founded with replicas.
            route = Route.in_error(route.job, error) or route
            reaching.hang_up(cluster.channels)
            continue
        cluster.has_joined, cluster.moved = True, None
        if leftovers_in(greetings[0].fields.get("job") or {}):
            tidying = finding.tidy(cluster.settings, cluster.route, _TIDY_DELAY_SECONDS)
            cluster.monitor.start(functools.partial(run_blocking, tidying))
        return start


async def _join_greeted(
    cluster: Cluster, greetings: list[Message], rejoin: dict[str, Any] | None
) -> Start:
    servers = [each.get("server", str) for each in greetings]
    jobs = [each.fields.get("job") for each in greetings]
    # Checked on all of them first, so that a refusal leaves no trace on any.
    for job in filter(None, jobs):
        if (theirs := items(job, "servers", str)) != servers:
            raise other_servers(cluster.settings.job, len(theirs), len(servers))
    _require_no_loss(cluster, jobs)
    if cluster.settings.readonly:
        return await _observe(cluster, servers, jobs[0])
    reached = max((_reached(job) for job in jobs if job), default=0)
    crashes = [
        greeted.get("incarnation", str)
        for greeted, job in zip(greetings, jobs, strict=True)
        if job and job.get("crash") is not None
    ]
    start = await _enter(cluster, servers, {"rejoin": rejoin, "crashes": crashes})
    return dataclasses.replace(start, reached=reached)


def _reached(job: dict[str, Any]) -> int:
    """Returns the last step of which a shard's weights have anything."""
    if job.get("crash") is not None:
        return Crash.from_fields(field(job, "crash", dict)).restored
    return field(job, "step", int) + field(job, "begun", bool)


def _require_no_loss(cluster: Cluster, jobs: list[dict[str, Any] | None]) -> None:
    """Raises `StepsLost` if a crash has lost steps, unless that is allowed. The shards are
    compared, since a crashed one may not know of the last step that the others took."""
    latest = max((field(job, "step", int) for job in jobs if job), default=0)
    for channel, job in zip(cluster.channels, jobs, strict=True):
        if not job or job.get("crash") is None:
            continue
        crash = Crash.from_fields(field(job, "crash", dict))._replace(reached=latest)
        if crash.changed or latest > crash.restored:
            loss = f"{channel.address}: {crash.error(cluster.settings.job)}"
            if not cluster.settings.allow_lost_steps:
                raise StepsLost(loss)
            log.warning("%s; going on", loss.rpartition(". To")[0])


async def _observe(cluster: Cluster, servers: list[str], job: dict[str, Any] | None) -> Start:
    settings = cluster.settings
    if settings.exists is not None and settings.exists != (job is not None):
        raise no_such_job(settings.job) if settings.exists else job_exists(settings.job)
    request = {"servers": servers, "admin": settings.admin}
    await _ask_arbiter(cluster, "observe", request)
    await cluster.ask_each(cluster.channels[1:], "observe", request, "connect()")
    return Start(0, 0 if job is None else field(job, "step", int))


async def _enter(cluster: Cluster, servers: list[str], known: dict[str, Any]) -> Start:
    settings = cluster.settings
    request = {
        "servers": servers,
        "rank": settings.rank,
        "world_size": settings.world_size,
        "min_trainers": settings.min_trainers,
        "mode": modes.to_fields(settings.mode),
        "exists": settings.exists,
        "process": f"{_PROCESS_TOKEN}-{os.getpid()}",
        "replaces": settings.replaces,
        "watch": not settings.job.startswith(GROUP_PREFIX),
        **known,
    }
    answer = await _ask_arbiter(cluster, "join", request)
    ticket = answer.get("ticket", dict)
    others = cluster.channels[1:]
    await cluster.ask_each(others, "join", {**request, "ticket": ticket}, "connect()", peers=True)
    cluster.settings = dataclasses.replace(settings, rank=field(ticket, "rank", int))
    step = field(ticket, "clock", int)
    cluster.membership.absent.update(set(items(answer.fields, "absent", int)) - {ticket["rank"]})
    finished = answer.get("finished", bool) and settings.job == DEFAULT_JOB
    if answer.get("existed", bool) and not finished:
        log.log(
            logging.INFO if settings.exists or answer.fields.get("others") else logging.WARNING,
            "job %r is on the servers already: continuing at step %d, with its weights",
            settings.job,
            step,
        )
    late = bool(field(ticket, "seniority", int))
    return Start(field(ticket, "step", int), step, answer.get("leader", int), late, finished)


async def _ask_arbiter(cluster: Cluster, op: str, request: dict[str, Any]) -> Message:
    """Asks to join, and again during a resize, or while the arbiter cannot tell whether the others
    are alive."""
    deadline = time.monotonic() + cluster.settings.timeout
    while True:
        try:
            return await cluster.ask(cluster.arbiter, op, request, "connect()", peers=True)
        except ServerUnavailable:
            if cluster.closed or time.monotonic() > deadline:
                raise
        await cluster.monitor.wait(lambda: cluster.closed, _RETRY_SECONDS)
