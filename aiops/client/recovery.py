"""`allow_lost_steps`: after a server's crash, a client joins its job again by itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from aiops.client.cluster import Cluster
from aiops.client.parameters import Parameters
from aiops.errors import ClientClosed, ConnectionLost, StepsLost, UnknownName
from aiops.protocol.tables import TablePlacement

if TYPE_CHECKING:
    from aiops.client.core import ClientCore

C = TypeVar("C", bound="ClientCore")
P = ParamSpec("P")
T = TypeVar("T")


def recovering(
    method: Callable[Concatenate[C, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[C, P], Coroutine[Any, Any, T]]:
    """For a call that can simply be made again."""

    @functools.wraps(method)
    async def call(self: C, /, *args: P.args, **kwargs: P.kwargs) -> T:
        while True:
            cluster = self._cluster
            try:
                return await method(self, *args, **kwargs)
            except (ConnectionLost, ClientClosed):
                if not await self._recover(cluster):
                    raise

    return call


def crash_seen_by(cluster: Cluster) -> StepsLost | None:
    failures = (channel.failure for channel in cluster.channels)
    return next((each for each in failures if isinstance(each, StepsLost)), None)


async def bind_again(old: Parameters, new: Parameters) -> None:
    """Leaves the arrays alone, since a backward pass may be reading them."""
    for placement in old.own():
        if isinstance(placement, TablePlacement):
            await new.create_table(placement.table)
            continue
        name = placement.spec.name
        try:
            await new.find(name)
        except UnknownName:
            raise StepsLost(
                f"a server crashed before any snapshot held {name!r}, so the job cannot go on; "
                "connect again with allow_lost_steps=True, and call load() or delete_job()"
            ) from None
        await new.rebind(old.replica(name))
