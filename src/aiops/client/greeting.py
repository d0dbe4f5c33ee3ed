"""Reaches a client's servers, and learns who they are."""

from __future__ import annotations

import time
from concurrent.futures import Future

from aiops.client.channel import Channel
from aiops.client.cluster import Cluster
from aiops.client.dial import Route
from aiops.errors import ClientClosed, ServerUnavailable
from wire import Message
from wire.tls import Stream, socket_of

_HELPER_GRACE_SECONDS = 2.0


async def greet(cluster: Cluster, addresses: list[str]) -> list[Message]:
    """Opens the cluster's channels, and returns the servers' answers in their order."""
    await _reach(cluster, addresses)
    by_id: dict[str, Channel] = {}
    for channel in cluster.channels:
        if by_id.setdefault(channel.route.greeting.get("server", str), channel) is not channel:
            channel.close(ClientClosed("two addresses of one server count once"))
    cluster.channels = [by_id[id] for id in sorted(by_id)]
    return [channel.route.greeting for channel in cluster.channels]


async def _reach(cluster: Cluster, addresses: list[str]) -> None:
    """Each channel starts as soon as its server is reached, so that its heartbeats do."""
    settings = cluster.settings
    routes = [Route(address, settings, cluster.ended) for address in addresses]
    dials = {route: cluster.monitor.start(route.open) for route in routes}

    def reached() -> list[Route]:
        return [route for route, attempt in dials.copy().items() if attempt.done()]

    deadline = time.monotonic() + settings.timeout + _HELPER_GRACE_SECONDS
    try:
        while dials:
            if (left := deadline - time.monotonic()) <= 0:
                missing = ", ".join(route.address for route in dials)
                raise ServerUnavailable(f"no server at {missing} after {settings.timeout:g} s")
            await cluster.monitor.wait(reached, left)
            for route in reached():
                channel = Channel(
                    route, dials.pop(route).result(), cluster.monitor, cluster.replicas
                )
                cluster.channels.append(channel)
                channel.connection.start()
    finally:
        for attempt in dials.values():
            attempt.add_done_callback(_close_stream)


def _close_stream(attempt: Future[Stream]) -> None:
    if attempt.exception() is None:
        socket_of(attempt.result()).close()
