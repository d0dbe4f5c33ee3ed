"""`allow_lost_steps`: after a server's crash, a client joins its job again by itself."""

from __future__ import annotations

import dataclasses
import threading

from aiops.client import joining
from aiops.client.cluster import Cluster
from aiops.client.parameters import Parameters
from aiops.client.settings import Settings
from aiops.client.state import ClientState
from aiops.errors import StepsLost, UnknownName
from aiops.protocol.tables import TablePlacement


class Recovery:
    """Connects again with the original settings. Of calls that fail together, only one does so."""

    def __init__(self, state: ClientState, asked: Settings) -> None:
        self._state = state
        self._asked = asked
        self._lock = threading.Lock()

    async def rejoin(self, failed: Cluster) -> bool:
        """Joins the job again if a server's crash has closed `failed`, and says whether it did."""
        state = self._state
        crash, monitor = _crash_seen_by(failed), failed.monitor
        if crash is None or not state.settings.allow_lost_steps or state.has_left:
            return False
        while not self._lock.acquire(blocking=False):  # Its waits have deadlines.
            await monitor.wait(lambda: not self._lock.locked(), state.settings.timeout)
        cluster = failed
        try:
            if state.cluster is failed:
                failed.abort(str(crash))
                settings = dataclasses.replace(self._asked, exists=True)
                cluster = Cluster(settings, monitor, failed.tracer)
                start, old = await joining.join(cluster), state.parameters
                state.step_is_void = state.rank is not None
                state.attach(cluster, type(state.stepper), start)
                await _bind_again(old, state.parameters)
        except BaseException as error:
            state.has_left = True
            cluster.abort(f"it could not go on after a crash: {error}")
            raise
        finally:
            self._lock.release()
            monitor.notify()
        return True


def _crash_seen_by(cluster: Cluster) -> StepsLost | None:
    failures = (channel.failure for channel in cluster.channels)
    return next((each for each in failures if isinstance(each, StepsLost)), None)


async def _bind_again(old: Parameters, new: Parameters) -> None:
    """Registers the old replicas and tables on the new connections. It writes to no array, since a
    backward pass may be reading them."""
    for placement in old.in_use():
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
