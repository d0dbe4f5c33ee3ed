"""Joins a job again: with `allow_lost_steps` after a server's crash, and for a reader."""

from __future__ import annotations

import dataclasses
import logging
import threading
import time

from aiops.client import joining
from aiops.client.cluster import Cluster
from aiops.client.parameters import Parameters
from aiops.client.resizing.follower import follow_moves
from aiops.client.settings import Settings
from aiops.client.state import ClientState
from aiops.errors import Dropped, Error, JobMoved, StepsLost, UnknownName
from aiops.protocol.modes import has_rounds
from aiops.protocol.routes import Route, epoch_of
from aiops.protocol.tables import TablePlacement

log = logging.getLogger("aiops.client")


class Recovery:
    """Connects again with the original settings. Of calls that fail together, only one does so."""

    def __init__(self, state: ClientState, asked: Settings) -> None:
        self._state = state
        self._asked = asked
        self._lock = threading.Lock()
        follow_moves(state)

    async def rejoin(self, failed: Cluster) -> bool:
        """Joins the job again if a server's crash has closed `failed`, or a resize that of a
        reader, and says whether it did."""
        state = self._state
        crash, monitor = _crash_seen_by(failed), failed.monitor
        if state.rank is None and has_moved(failed):
            return await monitor.run(lambda: self.reconnect(failed), state.settings.timeout)
        if crash is None or not state.settings.allow_lost_steps or state.has_left:
            return False
        while not self._lock.acquire(blocking=False):  # Its waits have deadlines.
            await monitor.wait(lambda: not self._lock.locked(), state.settings.timeout)
        try:
            if state.cluster is failed:
                failed.abort(str(crash))
                await self._join_again(failed, crash)
        except BaseException:
            state.has_left = True
            raise
        finally:
            self._lock.release()
            monitor.notify()
        return True

    async def reconnect(self, failed: Cluster) -> bool:
        """Connects a client without a rank again, unless it was closed on purpose, and says whether
        it did. It may be tried any number of times, and it blocks."""
        state = self._state
        try:
            with self._lock:
                if state.cluster is failed and not (state.has_left or failed.is_inherited):
                    failed.abort("it has lost its job")
                    await self._observe_again(failed)
        finally:
            if state.has_left:
                state.cluster.abort("close() was called")
            failed.monitor.notify()
        return not state.cluster.closed

    async def _observe_again(self, failed: Cluster) -> None:
        settings = dataclasses.replace(self._asked, exists=None)
        cluster = Cluster(settings, failed.monitor, failed.tracer)
        try:
            start = await joining.join(cluster, route=_last_route(failed))
            self._state.attach(cluster, type(self._state.stepper), start)
            follow_moves(self._state)
        except BaseException as error:
            cluster.abort(f"it could not connect again: {error}")
            raise

    async def _join_again(self, failed: Cluster, crash: StepsLost) -> None:
        """Tries again, for up to the timeout, if another crash breaks it off."""
        state, parameters, stepper = self._state, self._state.parameters, self._state.stepper
        settings = dataclasses.replace(self._asked, exists=True, replaces=True)
        log.warning("%s; going on", str(crash).partition(". To")[0].removesuffix("; connect again"))
        if lost := stepper.unconfirmed_steps:
            log.warning("this trainer's last %d steps had not been sent, and are lost too", lost)
        known = {
            "clock": 0 if has_rounds(settings.mode) else stepper.step_count,
            "junior": state.is_junior,
            "absent": sorted(failed.membership.absent.copy()),
        }
        deadline = time.monotonic() + settings.timeout
        while True:
            cluster = Cluster(settings, failed.monitor, failed.tracer)
            try:
                start = dataclasses.replace(
                    await joining.join(cluster, known, _last_route(failed)), leader=stepper.leader
                )
                if not state.step_is_void:
                    state.void_step_applied = stepper.was_applied(start)
                state.step_is_void = state.rank is not None
                state.attach(cluster, type(stepper), start)
                await _bind_again(parameters, state.parameters)
                follow_moves(state)
                return
            except BaseException as error:
                again = _crash_seen_by(cluster) or isinstance(error, Dropped)
                cluster.abort(f"it could not go on after a crash: {error}")
                if not (again and isinstance(error, Error) and time.monotonic() < deadline):
                    raise


def has_moved(cluster: Cluster) -> bool:
    """Says whether a resize has ended a cluster's sessions, or the job's start with replicas."""
    failures = (channel.failure for channel in cluster.channels)
    return _onward_route(cluster) is not None or any(isinstance(f, JobMoved) for f in failures)


def _onward_route(cluster: Cluster) -> Route | None:
    errors = [cluster.moved, *[channel.failure for channel in cluster.channels]]
    return next(filter(None, (Route.in_error(cluster.route.job, each) for each in errors)), None)


def _last_route(cluster: Cluster) -> Route | None:
    """Returns where a resized job was last known to be. The servers first named may all be gone."""
    return _onward_route(cluster) or (cluster.route if epoch_of(cluster.route.job) else None)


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
