"""Finds a job's shards: the named servers themselves, or where the job's map says they are."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterable

from aiops.client import founding
from aiops.client.channel import Channel
from aiops.client.cluster import Cluster
from aiops.client.reaching import hang_up, reach, reach_servers
from aiops.dialing.failover import JobEnded, ShardDialer
from aiops.dialing.search import Whereabouts
from aiops.errors import InvalidArgument, Mismatch, Timeout
from aiops.protocol.modes import has_rounds
from aiops.protocol.routes import route_in
from aiops.protocol.shard_map import ShardMap
from wire import Message

_RETRY_SECONDS = 0.1
_ENDING_SECONDS = 3.0  # Servers have forgotten a map this long after its job and its last session.


async def greet(cluster: Cluster, addresses: list[str]) -> list[Message]:
    """Opens the cluster's channels, and returns the shards' answers in their order. For a
    replicated job it sets `replicas` in the cluster's settings."""
    start = time.monotonic()
    # A session with shard 0 keeps an unused map alive, so those of waiting clients become rarer.
    patience = _ENDING_SECONDS
    while True:
        waited = time.monotonic() - start
        if is_overdue := waited > patience:
            patience += waited
        try:
            if await _try_to_greet(cluster, addresses, is_overdue):
                return [channel.dialer.greeting for channel in cluster.channels]
        except JobEnded:
            pass
        hang_up(cluster.channels)
        if waited > (timeout := cluster.settings.timeout):
            raise Timeout(
                f"connect() waited {timeout:g} s for an empty job {cluster.settings.job!r} with "
                "replicas=2 to begin or to end; pass replicas=2, or use `aiops jobs delete`"
            )
        await cluster.monitor.wait(lambda: cluster.closed, _RETRY_SECONDS)


def _leads_on(greeting: Message) -> bool:
    """Says whether one server's answer tells where the job is, so that no other is needed."""
    return greeting.fields.get("map") is not None or greeting.fields.get("moved") is not None


async def _try_to_greet(cluster: Cluster, addresses: list[str], is_overdue: bool) -> bool:
    settings = cluster.settings
    if (guide := await reach_servers(cluster, addresses, _leads_on)) is not None:
        if (route := route_in(guide.dialer.greeting.fields, "moved")) is not None:
            raise route.error()
        map = ShardMap.from_fields(guide.dialer.greeting.get("map", dict))
    elif settings.replicas != 2:
        return True
    elif any(_has_job(channel) for channel in cluster.channels):
        raise _other_replicas(cluster, 1)
    elif settings.readonly or settings.exists:
        return True
    else:
        map = await founding.found(cluster)
    servers, cluster.channels = cluster.channels, []
    try:
        if map.epoch == 0 and settings.replicas == 2 and not (settings.readonly or settings.exists):
            await founding.wait_for_backups(cluster, servers)  # Until then, few may know the job.
        by_id = {each.dialer.greeting.get("server", str): each.address for each in servers}
        if await _greet_shards(cluster, Whereabouts(map, addresses, by_id), is_overdue):
            if not (_has_job(cluster.arbiter) or settings.exists):
                await founding.wait_for_backups(cluster, servers)
            cluster.settings = dataclasses.replace(settings, replicas=2)
            return True
        return False
    finally:
        hang_up(servers)


async def _greet_shards(cluster: Cluster, whereabouts: Whereabouts, is_overdue: bool) -> bool:
    """Opens a session with each shard, unless the map is without a job and this client would not
    begin one with replicas. Such a map is of a job that has just ended, or is about to begin."""
    settings, shards = cluster.settings, range(len(whereabouts.map.shards))

    async def open_sessions(shards: Iterable[int]) -> None:
        options, rounds = settings.dial_options(), has_rounds(settings.mode)
        dialers = [ShardDialer(whereabouts, shard, options, rounds) for shard in shards]
        await reach(cluster, dialers)
        cluster.channels.sort(key=lambda channel: channel.dialer.greeting.get("server", str))

    if settings.replicas == 2 and not settings.readonly:
        await open_sessions(shards)
        return True
    await open_sessions(shards[1:])
    if not (any(map(_has_job, cluster.channels)) or is_overdue):
        return False
    await open_sessions(shards[:1])
    if not _has_job(cluster.arbiter):
        return False
    if settings.replicas == 1:
        raise _other_replicas(cluster, 2)
    if settings.transport == "shm":
        raise InvalidArgument(
            f"job {settings.job!r} has replicas=2, which shares no memory with its servers, got "
            'transport="shm"; use "auto"'
        )
    return True


def _has_job(channel: Channel) -> bool:
    return channel.dialer.greeting.fields.get("job") is not None


def _other_replicas(cluster: Cluster, theirs: int) -> Mismatch:
    return Mismatch(
        f"job {cluster.settings.job!r} has replicas={theirs}, and this client has "
        f"replicas={cluster.settings.replicas}; leave out replicas= and AIOPS_REPLICAS to join it "
        "as it is. To change the number, save() the job, and load() it under another name"
    )
