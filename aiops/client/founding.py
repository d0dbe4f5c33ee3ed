"""Founds a replicated job, and waits until it would outlive a server."""

from __future__ import annotations

import time

from aiops.client.channel import Call, Channel
from aiops.client.cluster import Cluster
from aiops.errors import ServerUnavailable
from aiops.protocol.addresses import parse_address
from aiops.protocol.shard_map import Server, ShardMap
from wire.frames import field

_POLL_SECONDS = 0.02
_ANSWER_SECONDS = 1.0
_PROBLEM_SECONDS = 10.0  # One that lasts this long will not pass by itself.


async def found(cluster: Cluster) -> ShardMap:
    """Founds the job on the servers of the cluster's channels, or finds it founded there."""
    servers = [_server_of(channel) for channel in cluster.channels]
    incarnations = [each.dialer.greeting.get("incarnation", str) for each in cluster.channels]
    rows = [
        [server.address, server.id, incarnation, server.host, server.group]
        for server, incarnation in zip(servers, incarnations, strict=True)
    ]
    answer = await cluster.ask(cluster.arbiter, "replicate", {"servers": rows}, "connect()")
    return ShardMap.from_fields(answer.get("map", dict))


async def wait_for_backups(cluster: Cluster, servers: list[Channel]) -> None:
    """Asks `servers`, which are plain sessions, until each shard has its backup."""
    timeout, start = cluster.settings.timeout, time.monotonic()
    untroubled_at = start
    while True:
        call = Call()
        for channel in servers:
            if channel.failure is None and not channel.connection.reconnecting:
                channel.request(call, "standing", {})
        await cluster.monitor.wait(call.settled, _ANSWER_SECONDS)
        answers = {channel: each.fields for channel, each in call.answers.copy().items()}
        if any(each.get("survives") is True for each in answers.values()):
            return
        problems = [
            f"{channel.address}: {each['problem']}"
            for channel, each in answers.items()
            if each.get("problem")
        ]
        now = time.monotonic()
        untroubled_at = untroubled_at if problems else now
        if now - start > timeout or now - untroubled_at > _PROBLEM_SECONDS:
            why = "; ".join(problems) or "its servers do not all answer each other"
            raise ServerUnavailable(
                f"job {cluster.settings.job!r} has no backups after {now - start:.0f} s ({why}). "
                "With replicas=2 the servers must reach each other at the addresses named here, "
                "and have memory for two copies; mend that, or use replicas=1"
            )
        await cluster.monitor.wait(lambda: cluster.closed, _POLL_SECONDS)
        cluster.check()


def _server_of(channel: Channel) -> Server:
    greeting, address = channel.dialer.greeting, channel.address
    is_grouped = greeting.fields.get("group") is not None
    group = field(greeting.get("group", dict), "id", str) if is_grouped else address
    return Server(address, greeting.get("server", str), parse_address(address)[0], group, True)
