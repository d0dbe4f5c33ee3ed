"""Reaches a client's servers, and learns who they are."""

from __future__ import annotations

import functools
import logging
import secrets
import socket
import time
from concurrent.futures import Future

from aiops import protocol
from aiops.client.channel import Call, Channel
from aiops.client.cluster import Cluster
from aiops.client.dial import dial
from aiops.errors import ProtocolError, ServerUnavailable
from wire import Message

log = logging.getLogger("aiops.client")

_HELPER_GRACE_SECONDS = 1.0


async def greet(cluster: Cluster, addresses: list[str]) -> list[Message]:
    """Opens the cluster's channels, and returns the servers' answers in their order."""
    return _put_in_order(cluster, await _reach(cluster, addresses))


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
