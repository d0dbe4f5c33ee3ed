"""The servers that a client starts when none are named."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

from aiops.client import environment
from aiops.client.cluster import Cluster
from aiops.errors import Timeout
from aiops.spawn import START_SECONDS, ServerProcess, fresh_token

T = TypeVar("T")

_HELPER_GRACE_SECONDS = 1.0


async def start_servers(cluster: Cluster) -> list[str]:
    """Starts the servers, returns their addresses, and puts their token into the settings."""
    settings = cluster.settings
    if environment.is_torchrun_job(settings.world_size):
        from aiops.launch.torchrun import find_servers

        find = functools.partial(find_servers, settings.token, settings.timeout)
        addresses, token = await _in_thread(cluster, find, START_SECONDS + settings.timeout)
    else:
        token = settings.token or fresh_token()
        cluster.embedded = ServerProcess(token=token, shielded=True)
        addresses = [await _in_thread(cluster, cluster.embedded.wait_until_ready, START_SECONDS)]
    cluster.settings = dataclasses.replace(settings, token=token)
    return addresses


async def _in_thread(cluster: Cluster, function: Callable[[], T], seconds: float) -> T:
    running = cluster.monitor.start(function)
    await cluster.monitor.wait(running.done, seconds + _HELPER_GRACE_SECONDS)
    if not running.done():
        raise Timeout(f"connect() waited {seconds:g} s for its servers to start")
    return running.result()
