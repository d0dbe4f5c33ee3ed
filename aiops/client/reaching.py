"""Opens sessions with a client's servers, and learns who they are."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeAlias

from aiops.client.channel import Channel
from aiops.client.cluster import Cluster
from aiops.client.packs import PackSink
from aiops.dialing.dialer import Dialer
from aiops.errors import ClientClosed, LimitExceeded, ServerUnavailable
from aiops.protocol import SERVERS_MAX
from aiops.protocol.addresses import format_address, parse_address
from wire import Message
from wire.frames import field, items
from wire.tls import Stream, socket_of

_HELPER_GRACE_SECONDS = 2.0

_Place: TypeAlias = tuple[str, int]  # A server with several shards, and one of them.
_Test: TypeAlias = Callable[[Message], bool]


async def reach_servers(
    cluster: Cluster, addresses: list[str], suffices: _Test | None = None
) -> Channel | None:
    """Opens a channel to each server process, and leaves them in the cluster by rising id. As soon
    as an answer to `hello` `suffices`, it stops waiting for the rest, and returns that channel."""
    if found := await reach(cluster, _dialers(cluster, addresses), suffices):
        return found
    _drop_repeats(cluster)
    if others := _other_shards(cluster.channels):
        if found := await _reach_shards(cluster, others, suffices):
            return found
        _drop_repeats(cluster)
    return None


async def reach(
    cluster: Cluster, dialers: Sequence[Dialer], suffices: _Test | None = None
) -> Channel | None:
    """Dials all at once, and adds the channels to the cluster. Each starts as soon as its server
    answers, so that it sends heartbeats while the others are awaited."""
    timeout = cluster.settings.timeout
    dials = {dialer: cluster.monitor.start(dialer.open) for dialer in dialers}

    def reached() -> list[Dialer]:
        return [dialer for dialer, attempt in dials.copy().items() if attempt.done()]

    deadline = time.monotonic() + timeout + _HELPER_GRACE_SECONDS
    try:
        while dials:
            if (left := deadline - time.monotonic()) <= 0:
                missing = ", ".join(dialer.address for dialer in dials)
                raise ServerUnavailable(f"no server at {missing} after {timeout:g} s")
            await cluster.monitor.wait(lambda: cluster.closed or reached(), left)
            if cluster.closed:
                cluster.check()
            for dialer in reached():
                channel = _start_channel(cluster, dialer, dials.pop(dialer).result())
                if suffices is not None and suffices(dialer.greeting):
                    return channel
        return None
    finally:
        for dialer, attempt in dials.items():
            dialer.give_up()
            attempt.add_done_callback(_close_stream)


def hang_up(channels: list[Channel]) -> None:
    """Closes sessions that have joined nothing, and empties the list."""
    while channels:
        channels.pop().close(ClientClosed("the job is reached another way"))


def _dialers(cluster: Cluster, addresses: list[str]) -> list[Dialer]:
    return [Dialer(address, cluster.settings.dial_options()) for address in addresses]


def _start_channel(cluster: Cluster, dialer: Dialer, stream: Stream) -> Channel:
    channel = Channel(
        dialer,
        stream,
        cluster.monitor,
        cluster.replicas,
        PackSink(cluster.replicas),
        cluster.membership,
        cluster.tracer,
    )
    cluster.channels.append(channel)
    channel.connection.start()
    return channel


def _drop_repeats(cluster: Cluster) -> None:
    by_id: dict[str, Channel] = {}
    for channel in cluster.channels:
        if by_id.setdefault(channel.dialer.greeting.get("server", str), channel) is not channel:
            channel.close(ClientClosed("two addresses of one server count once"))
    cluster.channels = [by_id[id] for id in sorted(by_id)]


def _place_of(channel: Channel) -> _Place | None:
    if channel.dialer.greeting.fields.get("group") is None:
        return None
    group = channel.dialer.greeting.get("group", dict)
    return field(group, "id", str), field(group, "index", int)


def _other_shards(channels: list[Channel]) -> dict[_Place, str]:
    """Returns the addresses of the reached servers' other shards. They get the host that the user
    named, since a server may not know its own."""
    named, others = set(map(_place_of, channels)), {}
    for channel in channels:
        if (place := _place_of(channel)) is not None:
            host, _ = parse_address(channel.address)
            ports = items(channel.dialer.greeting.fields["group"], "ports", int)
            for index, port in enumerate(ports):
                if (place[0], index) not in named:
                    others[place[0], index] = format_address(host, port)
    if (count := len(channels) + len(others)) > SERVERS_MAX:
        raise LimitExceeded(f"these servers have {count} shards: the limit is {SERVERS_MAX}")
    return others


async def _reach_shards(
    cluster: Cluster, others: dict[_Place, str], suffices: _Test | None
) -> Channel | None:
    hint = "open the ports of all shards, or if they are forwarded to others, name each in servers"
    dialers = _dialers(cluster, list(dict.fromkeys(others.values())))
    try:
        if found := await reach(cluster, dialers, suffices):
            return found
    except ServerUnavailable as error:
        fault = str(error).partition("; ")[0]
        raise ServerUnavailable(f"a server with --shards answered, but {fault}; {hint}") from None
    for place in others.keys() - map(_place_of, cluster.channels):
        raise ServerUnavailable(f"another server answers for the shard at {others[place]}; {hint}")
    return None


def _close_stream(attempt: Future[Stream]) -> None:
    if attempt.exception() is None:
        socket_of(attempt.result()).close()
