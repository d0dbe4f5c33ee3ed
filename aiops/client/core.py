"""What all of a client's calls stand on: its parts, its guards, and the way back after a crash."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TYPE_CHECKING, Any

from aiops import checks
from aiops.client import joining, recovery
from aiops.client.cluster import Cluster
from aiops.client.collectives import Collectives
from aiops.client.modes.stepper import Start, Stepper, StepResult
from aiops.client.parameters import Parameters
from aiops.client.settings import Settings
from aiops.client.transfers import Transfers
from aiops.errors import InvalidArgument
from aiops.protocol.modes import Mode

if TYPE_CHECKING:
    from aiops.client.tables import Tables


class ClientCore:
    def __init__(
        self, cluster: Cluster, stepper: type[Stepper], start: Start, asked: Settings
    ) -> None:
        self._asked = asked
        self._attach(cluster, stepper, start)
        self._recovering = threading.Lock()
        self._has_left = False
        self._step_is_void = False  # It began before a server's crash.
        self._tuned: dict[str, dict[str, Any]] = {}  # What a crash would undo.
        self._on_load: list[Callable[[], object]] = []
        self._totals: dict[str, float] = {"steps": 0, "step_seconds": 0, "gradients": 0}
        self._stepping = False
        self._writing_arrays: list[str] = []  # Calls in progress that a step must not run beside.

    @property
    def rank(self) -> int | None:
        """None for a readonly client. An Async trainer that named none is given a free one."""
        return (self._settings.dry or (self._settings.rank,))[0]

    @property
    def world_size(self) -> int | None:
        """As given to `connect()`. None for a readonly client, or if Async was given none."""
        size = self._settings.dry[1] if self._settings.dry else self._settings.world_size
        return None if self.rank is None else size or None

    @property
    def step_count(self) -> int:
        """The steps that the job had finished when this client last stepped, or connected."""
        return self._stepper.step_count

    @property
    def mode(self) -> Mode:
        return self._settings.mode

    @property
    def lowest_rank(self) -> int:
        """That of the trainers in this client's last step, or 0 before any: the one to do what
        only one should, even after rank 0 has left."""
        return self._stepper.lowest_rank

    def _attach(self, cluster: Cluster, stepper: type[Stepper], start: Start) -> None:
        self._cluster, self._settings = cluster, cluster.settings
        self._transfers = Transfers(cluster)
        self._parameters = Parameters(cluster, self._transfers)
        self._stepper = stepper(cluster, self._parameters, self._transfers, start)
        self._collectives = Collectives(cluster, self._transfers)
        self._tables: Tables | None = None

    async def _recover(self, failed: Cluster) -> bool:
        """Says whether the client is back in its job, after a crash that has closed `failed`."""
        crash, monitor = recovery.crash_seen_by(failed), failed.monitor
        if crash is None or not self._settings.allow_lost_steps or self._has_left:
            return False
        while not self._recovering.acquire(blocking=False):  # Its waits have deadlines.
            await monitor.wait(lambda: not self._recovering.locked(), self._settings.timeout)
        cluster = failed
        try:
            if self._cluster is failed:
                failed.abort(str(crash))
                cluster = Cluster(dataclasses.replace(self._asked, exists=True), monitor)
                start, old = await joining.join(cluster), self._parameters
                self._step_is_void = self.rank is not None
                self._attach(cluster, type(self._stepper), start)
                await recovery.bind_again(old, self._parameters)
        except BaseException as error:
            self._has_left = True
            cluster.abort(f"it could not go on after a crash: {error}")
            raise
        finally:
            self._recovering.release()
            monitor.notify()
        return True

    async def _end_void_step(self) -> StepResult:
        await self._start_over(self._stepper.step_count, "step()")
        for name, values in self._tuned.items():
            self._stepper.tune([([await self._parameters.find(name)], values)])
        self._step_is_void = False
        return StepResult(self.step_count, False, self.world_size or 1)

    async def _start_over(self, step: int, doing: str) -> None:
        """The servers hold other values than the last step left."""
        replicas = [*self._parameters.registered.values()]
        if not getattr(self.mode, "eager", False):
            self._stepper.discard(None)
        self._stepper.rewind(step)
        if self._tables is not None:
            self._tables.outdate()
        await self._parameters.download(replicas, doing)
        for replica in replicas:
            await self._stepper.restart(replica)
        for callback in self._on_load:
            callback()

    def _check(self) -> None:
        self._stepper.check()
        self._cluster.check()

    def _require_trainer(self, doing: str) -> None:
        self._check()
        if self._settings.rank is None:
            raise InvalidArgument(f"a readonly client cannot call {doing}; connect as a trainer")

    def _require_idle_trainer(self, doing: str) -> None:
        self._require_trainer(doing)
        if self._stepping:
            raise InvalidArgument(f"{doing} during step(); await the step first")

    @contextlib.asynccontextmanager
    async def _overwriting(self, name: str) -> AsyncIterator[None]:
        registered = self._parameters.registered
        if checks.name("a parameter's name", name) in registered:
            await self._stepper.drain(registered[name].placement)
        yield
        if name in registered:
            await self._stepper.restart(registered[name])

    @contextlib.contextmanager
    def _writing(self, doing: str) -> Iterator[None]:
        if doing in self._writing_arrays:
            raise InvalidArgument(f"{doing} is in progress already; await it first")
        self._writing_arrays.append(doing)
        try:
            yield
        finally:
            self._writing_arrays.remove(doing)
