"""The servers that a client starts when none are named."""

from __future__ import annotations

from aiops.client.cluster import Cluster
from aiops.spawn import START_SECONDS, ServerProcess

_HELPER_GRACE_SECONDS = 1.0


async def start_servers(cluster: Cluster) -> list[str]:
    """Returns their addresses."""
    cluster.embedded = ServerProcess()
    starting = cluster.monitor.start(cluster.embedded.wait_until_ready)
    await cluster.monitor.wait(starting.done, START_SECONDS + _HELPER_GRACE_SECONDS)
    return [starting.result()]
