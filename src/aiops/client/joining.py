"""Gets a client into its job: reaches the servers, greets them, and joins."""

from __future__ import annotations

import functools
import logging
import secrets
import socket
import time
from concurrent.futures import Future
from typing import Any

from aiops import modes, protocol
from aiops.client.channel import Call, Channel
from aiops.client.cluster import Cluster
from aiops.client.dial import dial
from aiops.errors import (
    ProtocolError,
    ServerUnavailable,
    job_exists,
    no_such_job,
    other_servers,
)
from aiops.spawn import START_SECONDS, ServerProcess
from wire import Message
from wire.frames import field, items

log = logging.getLogger("aiops.client")

_HELPER_GRACE_SECONDS = 1.0


async def join(cluster: Cluster) -> int:
    """Returns the job's current step. The caller aborts the cluster if this fails."""
    addresses = cluster.settings.servers or [await _start_embedded(cluster)]
    greetings = _put_in_order(cluster, await _reach(cluster, addresses))
    servers = [greeting.get("server", str) for greeting in greetings]
    jobs = [greeting.fields.get("job") for greeting in greetings]
    # Checked on all of them first, so that a refusal leaves no trace on any.
    for job in filter(None, jobs):
        if (theirs := items(job, "servers", str)) != servers:
            raise other_servers(cluster.settings.job, len(theirs), len(servers))
    if cluster.settings.rank is None:
        return await _observe(cluster, servers, jobs[0])
    return await _enter(cluster, servers)


async def _start_embedded(cluster: Cluster) -> str:
    cluster.embedded = ServerProcess()
    starting = cluster.monitor.start(cluster.embedded.wait_until_ready)
    await cluster.monitor.wait(starting.done, START_SECONDS + _HELPER_GRACE_SECONDS)
    return starting.result()


async def _reach(cluster: Cluster, addresses: list[str]) -> dict[Channel, Message]:
    """Greets each server as soon as it is reached: it will not wait long for that."""
    settings, call = cluster.settings, Call()
    timeout = settings.timeout
    hello = {
        "versions": [protocol.VERSION],
        "features": protocol.FEATURES,
        "session": secrets.token_hex(16),
        "job": settings.job,
        "timeout": timeout,
    }
    dials = {
        address: cluster.monitor.start(functools.partial(dial, address, timeout, cluster.ended))
        for address in addresses
    }

    def reached() -> list[str]:
        return [address for address, attempt in dials.copy().items() if attempt.done()]

    deadline = time.monotonic() + timeout + _HELPER_GRACE_SECONDS
    try:
        while dials and call.error is None:
            if (left := deadline - time.monotonic()) <= 0:
                raise ServerUnavailable(f"no server at {', '.join(dials)} after {timeout:g} s")
            await cluster.monitor.wait(lambda: reached() or call.error, left)
            for address in reached():
                sock = dials.pop(address).result()
                channel = Channel(address, sock, cluster.monitor, cluster.replicas)
                cluster.channels.append(channel)
                channel.request(call, "hello", hello)
                channel.connection.start()
    finally:
        for attempt in dials.values():
            attempt.add_done_callback(_close_socket)
    await cluster.wait(call, "connect()")
    return call.answers


def _close_socket(attempt: Future[socket.socket]) -> None:
    if attempt.exception() is None:
        attempt.result().close()


def _put_in_order(cluster: Cluster, greetings: dict[Channel, Message]) -> list[Message]:
    """Orders the channels by server id. Two addresses of one server count once."""
    settings = cluster.settings
    by_id: dict[str, Channel] = {}
    for channel, greeting in greetings.items():
        channel.greeted = True
        if greeting.fields.get("challenge") is not None:
            raise ProtocolError(f"{channel.address} asks for a token; upgrade this client")
        if by_id.setdefault(greeting.get("server", str), channel) is not channel:
            channel.connection.close()
    if settings.token is not None and settings.servers:
        log.warning("a token is set, but the servers ask for none: anyone who reaches them gets in")
    cluster.channels = [by_id[id] for id in sorted(by_id)]
    return [greetings[channel] for channel in cluster.channels]


async def _observe(cluster: Cluster, servers: list[str], job: dict[str, Any] | None) -> int:
    settings = cluster.settings
    if settings.exists is not None and settings.exists != (job is not None):
        raise no_such_job(settings.job) if settings.exists else job_exists(settings.job)
    await cluster.ask_each(cluster.channels, "observe", {"servers": servers}, "connect()")
    return 0 if job is None else field(job, "step", int)


async def _enter(cluster: Cluster, servers: list[str]) -> int:
    settings = cluster.settings
    wish = {
        "servers": servers,
        "rank": settings.rank,
        "world_size": settings.world_size,
        "mode": modes.to_fields(settings.mode),
        "exists": settings.exists,
    }
    answer = await cluster.ask(cluster.arbiter, "join", wish, "connect()", peers=True)
    ticket = answer.get("ticket", dict)
    others = cluster.channels[1:]
    await cluster.ask_each(others, "join", {**wish, "ticket": ticket}, "connect()", peers=True)
    step = field(ticket, "step", int)
    if answer.get("existed", bool):
        log.log(
            logging.INFO if settings.exists else logging.WARNING,
            "job %r is on the servers already: continuing at step %d, with its weights",
            settings.job,
            step,
        )
    return step
