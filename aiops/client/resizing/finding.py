"""Finds a job that may have been resized, and frees what resizes have left behind."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Mapping
from typing import Any, TypeAlias

from aiops.client import greeting, reaching
from aiops.client.cluster import Cluster
from aiops.client.settings import Settings
from aiops.client.waiting import ThreadMonitor, run_blocking
from aiops.dialing.failover import ShardDialer
from aiops.errors import Error, JobMoved, ProtocolError, ServerUnavailable
from aiops.protocol.routes import Leftover, Route, StoredName, leftovers_in, own_name, route_in
from wire import Message, WireError

Fields: TypeAlias = dict[str, Any]

_HOPS_MAX = 64
_PATIENCE_SECONDS = 30.0
_VISIT_SECONDS = 10.0
_GLANCE_SECONDS = 1.0  # For a server that the job has left earlier, and that may be gone.
_VISITOR = "resize"  # A visit is about no job, but a session names one.


async def find(cluster: Cluster, route: Route) -> list[Message]:
    """Greets the job's shards, wherever `route` leads on to, and sets the cluster's route."""
    trail = [route]
    for _ in range(_HOPS_MAX):
        route, is_forwarded = trail[-1], len(trail) > 1
        try:
            greetings = await greet(cluster, route, must_exist=is_forwarded)
        except JobMoved as error:
            if (onward := Route.in_error(route.job, error)) is None:
                raise
            trail.append(onward)
        except ServerUnavailable as error:
            if not is_forwarded:
                raise
            where = ",".join(route.servers)
            raise ServerUnavailable(
                f"job {own_name(route.job)!r} was resized onto {where}, but {error}. To give that "
                "job up, use another job name"
            ) from None
        else:
            if not is_forwarded or any(each.fields.get("job") for each in greetings):
                described = greetings[0].fields.get("job") or {}
                known = route_in(described, "route")
                cluster.route = route._replace(past=known.past) if known else route
                return greetings
            # It is gone, and a server did not hear of that.
            ending = {"job": route.job, "ended": route.job}
            asked = {address: ending for each in trail[:-1] for address in each.servers}
            await cluster.monitor.run(
                functools.partial(visit, cluster.settings, "forward", asked, _GLANCE_SECONDS), 60
            )
            del trail[1:]
        reaching.hang_up(cluster.channels)
    raise ProtocolError(f"the servers' forwards for job {own_name(route.job)!r} lead in a circle")


async def greet(cluster: Cluster, route: Route, must_exist: bool = False) -> list[Message]:
    """Greets the shards under the job's stored name, which the settings do not keep."""
    settings = cluster.settings
    exists = True if must_exist else settings.exists
    cluster.settings = dataclasses.replace(settings, job=StoredName(route.job), exists=exists)
    try:
        return await greeting.greet(cluster, route.servers)
    finally:
        cluster.settings = dataclasses.replace(
            cluster.settings, job=settings.job, exists=settings.exists
        )


def as_visitor(settings: Settings, **changes: Any) -> Cluster:
    """Returns a cluster for a session beside a client's own, on a thread that may block."""
    plain = {"readonly": True, "admin": False, "rank": None, "exists": None, "replicas": None}
    return Cluster(
        dataclasses.replace(settings, **{**plain, "transport": "tcp", **changes}), ThreadMonitor()
    )


def patience(settings: Settings) -> float:
    """Returns for how long a new server may be silent before the resize is given up."""
    return min(_PATIENCE_SECONDS, settings.timeout / 3)


def await_restarts(cluster: Cluster, awaits: bool) -> None:
    """Says whether a closed port is tried again. A replicated shard is looked for in any case."""
    for channel in cluster.channels:
        if not isinstance(channel.dialer, ShardDialer):
            channel.dialer.awaits_server = awaits


async def reach_processes(cluster: Cluster, addresses: list[str]) -> None:
    """Opens a plain session with each process of these servers."""
    cluster.settings = dataclasses.replace(cluster.settings, job=_VISITOR)
    await reaching.reach_servers(cluster, addresses)


async def visit(
    settings: Settings, op: str, asked: Mapping[str, Fields], seconds: float
) -> set[str]:
    """Makes a request of each address's processes, all at once, and returns the addresses that have
    done it. It blocks."""

    def ask(address: str) -> bool:
        cluster = as_visitor(settings, timeout=min(seconds, settings.timeout))
        try:
            run_blocking(reach_processes(cluster, [address]))
            cluster.settings = dataclasses.replace(cluster.settings, timeout=settings.timeout)
            run_blocking(cluster.ask_each(cluster.channels, op, asked[address], "resize()"))
        except (Error, WireError):
            return False
        finally:
            cluster.abort("it has its answer")
        return True

    monitor = ThreadMonitor()
    visits = {address: monitor.start(functools.partial(ask, address)) for address in asked}
    return {address for address, outcome in visits.items() if outcome.result()}


def tidying(route: Route, leftovers: list[Leftover]) -> dict[str, Fields]:
    """Returns the `forward` request for each server that a resize has touched."""
    fields = {"job": route.job, "leftovers": [each.to_fields() for each in leftovers]}
    asked: dict[str, Fields] = {address: fields for each in leftovers for address in each.servers}
    if route.job != own_name(route.job):
        asked |= dict.fromkeys(route.servers + route.past, fields | {"route": route.to_fields()})
    return asked


async def tidy(settings: Settings, route: Route, delay: float = 0.0) -> None:
    """Frees the job's leftovers, and has all its servers, past ones too, lead to it. What fails is
    left to a later client. It blocks."""
    time.sleep(delay)
    cluster = as_visitor(settings, timeout=min(_VISIT_SECONDS, settings.timeout))
    try:
        with contextlib.suppress(Error, WireError):
            described = (await find(cluster, route))[0].fields.get("job") or {}
            if leftovers := leftovers_in(described):
                asked = tidying(cluster.route, leftovers)
                # A server that is known to be up gets time, and one that may be gone takes none.
                done = await visit(settings, "forward", asked, _GLANCE_SECONDS)
                again = {
                    each: asked[each] for each in {*cluster.route.servers} & asked.keys() - done
                }
                done |= await visit(settings, "forward", again, _VISIT_SECONDS)
                needed = set(cluster.route.servers) & asked.keys()
                freed = [each.job for each in leftovers if done >= {*each.servers, *needed}]
                await cluster.ask(cluster.arbiter, "tidied", {"jobs": freed}, "resize()")
    finally:
        cluster.abort("it has tidied up")


async def end_forwarding(settings: Settings, route: Route, leftovers: list[Leftover]) -> None:
    """Has no server lead to a job that was deleted. It blocks."""
    ending = {"route": None, "ended": route.job}
    asked = {address: each | ending for address, each in tidying(route, leftovers).items()}
    await visit(settings, "forward", asked, _GLANCE_SECONDS)
