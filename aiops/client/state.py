"""What a client's calls share: its parts, and the checks that a call is allowed right now."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TYPE_CHECKING, Any

from aiops import checks
from aiops.client import lazy_imports
from aiops.client.cluster import Cluster
from aiops.client.collectives import Collectives
from aiops.client.modes.stepper import Start, Stepper, StepResult
from aiops.client.parameters import Parameters
from aiops.client.timeline import now
from aiops.client.transfers import Transfers
from aiops.errors import InvalidArgument
from aiops.protocol.modes import Async, Sync
from aiops.protocol.tables import TablePlacement

if TYPE_CHECKING:
    from aiops.client.tables import Tables  # It loads the kernels, so it is imported on first use.


class ClientState:
    """The parts of one client, and which of its calls are in progress.

    It lasts as long as the client, but `attach()` replaces the parts after a server's crash.
    """

    def __init__(self, cluster: Cluster, stepper: type[Stepper], start: Start) -> None:
        self.attach(cluster, stepper, start)
        self.has_left = False
        self.stepping = False
        self.writing_arrays: list[str] = []  # Calls in progress that a step must not run beside.
        self.step_is_void = False  # A server crashed in this step, so its gradients are dropped.
        self.tuned: dict[str, dict[str, Any]] = {}  # Hyperparameters to set again after a crash.
        self.on_load: list[Callable[[], object]] = []

    def attach(self, cluster: Cluster, stepper: type[Stepper], start: Start) -> None:
        """Builds the parts on a cluster that has just joined the job."""
        self.cluster, self.settings = cluster, cluster.settings
        if cluster.tracer is not None:
            cluster.tracer.start(cluster.settings.rank)
        self.transfers = Transfers(cluster)
        self.parameters = Parameters(cluster, self.transfers)
        self.stepper = stepper(cluster, self.parameters, self.transfers, start)
        self.collectives = Collectives(cluster, self.transfers)
        self.tables: Tables | None = None

    @property
    def rank(self) -> int | None:
        return (self.settings.dry or (self.settings.rank,))[0]

    @property
    def world_size(self) -> int | None:
        size = self.settings.dry[1] if self.settings.dry else self.settings.world_size
        return None if self.rank is None else size or None

    async def flush(self) -> None:
        """Has the stepper flush, and traces that."""
        began = now()
        await self.stepper.flush()
        if self.cluster.tracer is not None:
            self.cluster.tracer.add("step", "flush", began)

    async def end_void_step(self) -> StepResult:
        """Ends a step that a crash broke off, as skipped, with the servers' restored weights."""
        await self.start_over(self.stepper.step_count, "step()")
        for name, values in self.tuned.items():
            self.stepper.tune([([await self.parameters.find(name)], values)])
        self.step_is_void = False
        return StepResult(self.stepper.step_count, False, self.world_size or 1)

    async def start_over(self, step: int, doing: str) -> None:
        """Drops this step's gradients and downloads all replicas, after a load or a crash has
        replaced the servers' values."""
        replicas = [*self.parameters.registered.values()]
        if not getattr(self.settings.mode, "eager", False):
            self.stepper.discard(None)
        self.stepper.rewind(step)
        if self.tables is not None:
            self.tables.drop_fetched()
        await self.parameters.download(replicas, doing)
        for replica in replicas:
            await self.stepper.after_overwrite(replica)
        for callback in self.on_load:
            callback()

    def check(self) -> None:
        self.stepper.check()
        self.cluster.check()

    def require_trainer(self, doing: str) -> None:
        self.check()
        if self.settings.rank is None:
            raise InvalidArgument(f"a readonly client cannot call {doing}; connect as a trainer")

    def require_idle_trainer(self, doing: str) -> None:
        self.require_trainer(doing)
        if self.stepping:
            raise InvalidArgument(f"{doing} during step(); await the step first")

    @contextlib.asynccontextmanager
    async def overwriting(self, name: str) -> AsyncIterator[None]:
        """Surrounds a call that overwrites a parameter, so that the mode can prepare and catch
        up."""
        registered = self.parameters.registered
        if checks.name("a parameter's name", name) in registered:
            await self.stepper.before_overwrite(registered[name].placement)
        yield
        if name in registered:
            await self.stepper.after_overwrite(registered[name])

    @contextlib.contextmanager
    def writing(self, doing: str) -> Iterator[None]:
        """Marks a call that writes to registered arrays, so that no step runs beside it."""
        if doing in self.writing_arrays:
            raise InvalidArgument(f"{doing} is in progress already; await it first")
        self.writing_arrays.append(doing)
        try:
            yield
        finally:
            self.writing_arrays.remove(doing)

    async def table_access(self) -> Tables:
        """Returns the part that handles tables, and loads it on first use."""
        if self.tables is None:
            module = await lazy_imports.load(self.cluster.monitor, "aiops.client.tables")
            self.tables = self.tables or module.Tables(self.cluster, self.transfers)
        return self.tables

    async def table(self, name: str) -> tuple[Tables, TablePlacement]:
        self.check()
        if not isinstance(table := await self.parameters.find(name), TablePlacement):
            raise InvalidArgument(f"{name!r} is a parameter, and this call is for tables")
        return await self.table_access(), table

    async def pull_rows(self, wanted: list[tuple[str, Any, Any]]) -> list[Any]:
        """Returns the rows for each (name, ids, out). The tables among them share a round trip."""
        found = [(await self.parameters.find(name), ids, out) for name, ids, out in wanted]
        of_tables = [(p, ids, out) for p, ids, out in found if isinstance(p, TablePlacement)]
        rows = iter(await (await self.table_access()).pull(of_tables) if of_tables else ())
        return [
            next(rows)
            if isinstance(placement, TablePlacement)
            else await self.parameters.pull_rows(placement.spec.name, ids, out)
            for placement, ids, out in found
        ]

    def require_mode_for_tables(self) -> None:
        if not isinstance(mode := self.settings.mode, Sync | Async):
            raise InvalidArgument(
                f"tables train in Sync and Async, and {type(mode).__name__} needs a replica "
                "on each trainer; register() an array, or change the mode"
            )
