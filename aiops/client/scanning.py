"""Keeps a table's rows in their places while a cursor goes through them."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator

from aiops.client.cluster import Cluster
from aiops.protocol.tables import TablePlacement


@contextlib.asynccontextmanager
async def scanning(cluster: Cluster, table: TablePlacement, doing: str) -> AsyncIterator[None]:
    """Inside it, deleted rows do not give their room back, as that would move other rows."""
    fields = {"table": table.id}
    try:
        await cluster.ask_each(cluster.channels, "begin_scan", fields, doing)
        yield
    finally:
        for channel in () if cluster.closed else cluster.channels:
            channel.send([channel.message("end_scan", fields)], urgent=True)
