"""`connect()`, which joins a job and returns the asyncio client."""

from __future__ import annotations

import ssl
from collections.abc import Generator, Sequence
from typing import Any

from aiops.client import joining, modes, tracing
from aiops.client.client import Client
from aiops.client.cluster import Cluster
from aiops.client.recovery import Recovery
from aiops.client.settings import Settings, resolve
from aiops.client.state import ClientState
from aiops.client.waiting import LoopMonitor, Monitor
from aiops.errors import ProtocolError
from aiops.protocol.modes import Mode, Sync
from wire import WireError


async def open_client(settings: Settings, monitor: Monitor) -> Client:
    cluster = Cluster(settings, monitor, tracing.tracer_from_environment())
    try:
        stepper = await modes.load(settings, monitor)  # First, so that no round waits for it.
        state = ClientState(cluster, stepper, await joining.join(cluster))
        return Client(state, Recovery(state, settings))
    except BaseException as error:
        cluster.abort("connect() failed")
        if isinstance(error, WireError):
            raise ProtocolError(f"a server's handshake is not that of aiops: {error}") from None
        raise


class Connecting:
    """What `connect()` returns: await it, or use it with `async with`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def __await__(self) -> Generator[Any, None, Client]:
        return open_client(self._settings, LoopMonitor()).__await__()

    async def __aenter__(self) -> Client:
        self._client = await self
        return self._client

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._client.__aexit__(kind)


def connect(
    servers: str | Sequence[str] | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    mode: Mode = Sync(),
    job: str = "default",
    exists: bool | None = None,
    readonly: bool = False,
    admin: bool = False,
    timeout: float = 300,
    token: str | None = None,
    transport: str = "auto",
    compression: str | None = None,
    dispatcher: str = "balanced",
    tls: ssl.SSLContext | None = None,
    min_trainers: int = 1,
    allow_lost_steps: bool = False,
    replicas: int | None = None,
) -> Connecting:
    """Joins `job` on `servers`, a comma-separated string or a list of HOST:PORT in any order.

    Defaults come from AIOPS_SERVERS, AIOPS_TOKEN, RANK and WORLD_SIZE. With no servers and one
    trainer, it starts a server of its own, which stops on `close()`. Under torchrun, each
    node starts one.

    With `replicas=2` each shard has a backup on another server, and the job outlives the loss of
    any one of at least three. The default is AIOPS_REPLICAS, else what the job has, else 1.
    """
    return Connecting(resolve(**locals()))
