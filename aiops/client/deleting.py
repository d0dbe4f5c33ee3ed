"""`delete_job()`."""

from __future__ import annotations

import contextlib

from aiops.client.resizing import finding
from aiops.client.state import ClientState
from aiops.errors import JobDeleted, JobNotFound
from aiops.protocol.routes import epoch_of, leftovers_in

_DOING = "delete_job()"


async def delete_job(state: ClientState) -> None:
    """Removes the job, with whatever its resizes have left on any server."""
    with contextlib.suppress(JobDeleted):  # Another trainer was quicker, and does the rest.
        await state.settle()
        async with state.gate:
            cluster = state.cluster
            state.require_writer(_DOING, idle=True)
            try:
                # The arbiter goes first: what a crash leaves on the others is then recognised.
                first = await cluster.ask(cluster.arbiter, "delete_job", {}, _DOING)
                rest = await cluster.ask_each(cluster.channels[1:], "delete_job", {}, _DOING)
            finally:
                cluster.abort(f"{_DOING} was called")
        settings, route, leftovers = cluster.settings, cluster.route, leftovers_in(first.fields)
        if leftovers or epoch_of(route.job):
            await cluster.monitor.run(
                lambda: finding.end_forwarding(settings, route, leftovers), settings.timeout
            )
        if not any(answer.get("existed", bool) for answer in (first, *rest.values())):
            raise JobNotFound(f"the servers have no job {settings.job!r} to delete")
