"""What a client's calls share: its parts, and the checks that a call is allowed right now."""

from __future__ import annotations

import contextlib
import logging
import os
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from aiops import checks
from aiops.client import exiting, lazy_imports, reading, writing
from aiops.client.cluster import Cluster
from aiops.client.collectives import Collectives
from aiops.client.feeds import Feeds
from aiops.client.loading.options import LoadOptions, LoadResult
from aiops.client.modes.stepper import Start, Stepper, StepResult
from aiops.client.parameters import Parameters
from aiops.client.reading import State
from aiops.client.timeline import now
from aiops.client.transfers import Transfers
from aiops.client.tuning import checked_changes
from aiops.client.waiting import run_blocking
from aiops.errors import InvalidArgument, JobExists
from aiops.protocol.modes import Async, DiLoCo, Geo, Sync
from aiops.protocol.placement import Placement
from aiops.protocol.tables import TablePlacement
from wire import Array

if TYPE_CHECKING:
    from aiops.client.tables import Tables  # It loads the kernels, so it is imported on first use.
    from aiops.rows.routing import Feature

log = logging.getLogger("aiops.client")

PathLike: TypeAlias = str | os.PathLike[str]

_LEAVE_SECONDS = 2.0


class ClientState:
    """The parts of one client, and which of its calls are in progress.

    It lasts as long as the client, but `attach()` replaces the parts after a server's crash.
    """

    def __init__(self, cluster: Cluster, stepper: type[Stepper], start: Start) -> None:
        self.gate = cluster.gate
        self.attach(cluster, stepper, start)
        self.is_junior = self.joined_late = start.late
        self.is_finished_job = start.finished  # Until a load() shows that it is meant.
        self.has_left = False
        self.stepping = False
        self.end_pending_step: Callable[[], Awaitable[object]] | None = None  # After commit().
        self.totals: dict[str, float] = {"steps": 0, "step_seconds": 0, "gradients": 0}
        self.writing_arrays: list[str] = []  # Calls in progress that a step must not run beside.
        self.step_is_void = False  # A server crashed in this step, so its gradients are dropped.
        self.void_step_applied = False  # Some of them had been applied by then.
        self.tuned: dict[str, dict[str, Any]] = {}  # Hyperparameters to set again after a crash.
        # This step's replicated assignments, by name and by the collectives before them.
        self.assignments: Counter[tuple[str, int]] = Counter()
        self.feeds = Feeds()
        self.on_load: list[Callable[[], object]] = []
        self.before_load: list[Callable[[], Mapping[str, Any] | None]] = []
        self.on_save: list[Callable[[], Mapping[str, Any] | None]] = []
        self.on_flush: list[tuple[Callable[[], object], Callable[[], object]]] = []

    def attach(self, cluster: Cluster, stepper: type[Stepper], start: Start) -> None:
        """Builds the parts on a cluster that has just joined the job."""
        self.cluster, self.settings, cluster.gate = cluster, cluster.settings, self.gate
        if cluster.tracer is not None:
            cluster.tracer.start(cluster.settings.rank)
        self.transfers = Transfers(cluster)
        self.parameters = Parameters(cluster, self.transfers)
        self.stepper = stepper(cluster, self.parameters, self.transfers, start)
        self.collectives = Collectives(cluster, self.transfers)
        self.tables: Tables | None = None
        exiting.remember(cluster, lambda failed: run_blocking(self.leave(failed)))

    @property
    def rank(self) -> int | None:
        return (self.settings.dry or (self.settings.rank,))[0]

    @property
    def world_size(self) -> int | None:
        size = self.settings.dry[1] if self.settings.dry else self.settings.world_size
        return None if self.rank is None else size or None

    @property
    def trains_locally(self) -> bool:
        return isinstance(self.settings.mode, Geo | DiLoCo)

    async def settle(self) -> None:
        """Ends the step that `commit()` has left pending, if there is one."""
        if self.end_pending_step is not None:
            await self.end_pending_step()

    async def flush(self) -> None:
        """Sends the finished steps, and refreshes the replicas."""
        began, was_void = now(), self.step_is_void
        with self.around_flush(), self.writing("flush()"):
            await self.parameters.wait_for_queued()
            if was_void:
                await self.start_over(self.stepper.step_count, "flush()")
            else:
                await self.stepper.flush()
        if self.tables is not None:
            self.tables.lookups.drop_fetched()
        if self.cluster.tracer is not None:
            self.cluster.tracer.add("step", "flush", began)
        if was_void:
            self.announce_load()

    @contextlib.contextmanager
    def around_flush(self) -> Iterator[None]:
        """Calls the callbacks of `on_flush()`."""
        with contextlib.ExitStack() as stack:
            for before, after in list(self.on_flush):
                before()
                stack.callback(after)
            yield

    def announce_load(self) -> None:
        for callback in list(self.on_load):
            callback()

    async def leave(self, failed: bool) -> None:
        """Leaves the job. It first sends any finished steps, unless the caller has `failed`: that
        may wait long for others, and its error would hide the first."""
        has_entered = False
        try:
            try:
                if not (failed or self.cluster.closed):
                    await self.settle()
                    await self.gate.enter()
                    has_entered = True
            finally:
                self.has_left = self.stepper.leaving = True
            idle = not (self.cluster.closed or self.stepping or self.writing_arrays)
            if idle and not failed and self.stepper.has_unsent_steps:
                # Only where the arrays are what is sent does an edit of them matter now.
                hooks = self.around_flush() if self.trains_locally else contextlib.nullcontext()
                with hooks, self.writing("flush()"):
                    await self.stepper.flush()
            if idle and not failed:
                await self.parameters.confirm()
            if not failed:
                self.stepper.check()
        finally:
            try:
                if not self.cluster.closed:
                    await self.cluster.leave(min(_LEAVE_SECONDS, self.settings.timeout), failed)
            finally:
                if has_entered:
                    self.gate.leave()

    def tune(self, placements: list[Placement], values: dict[str, Any], name: object) -> None:
        self.stepper.tune(changes := checked_changes(placements, values, name))
        if self.settings.allow_lost_steps:
            for group, checked in changes:
                for placement in group:
                    self.tuned.setdefault(placement.spec.name, {}).update(checked)

    async def unregister(self, name: str) -> None:
        """Lets go of a replica, or of a table."""
        placement = self.parameters.known_table(name) or self.parameters.replica(name).placement
        await self.stepper.before_overwrite(placement)  # No push may follow the unbinding.
        self.stepper.forget(placement)
        if self.tables is not None:
            self.tables.lookups.forget(placement)
        self.tuned.pop(name, None)
        await self.parameters.unregister(placement)

    async def load(self, path: PathLike, options: LoadOptions) -> LoadResult:
        """Loads a checkpoint, and refreshes the replicas."""
        from aiops.client.loading import loader

        described = await self._values_from(self.before_load)
        if options.is_warm_start and self.trains_locally and not self.joined_late:
            await self.flush()  # What is not loaded keeps its progress.
        parameters = self.parameters
        await self.stepper.wait_until_idle()
        await parameters.wait_for_queued()  # Or one could land on what another trainer has loaded.
        released = [each for each in parameters.registered.values() if each.replaceable]
        for replica in released:
            await self.unregister(replica.placement.spec.name)
        try:
            parts = self.cluster, parameters, self.collectives
            result = await loader.load(*parts, path, options, described, self.joined_late)
        finally:
            for replica in released if not self.cluster.closed else ():
                name = replica.placement.spec.name
                if await parameters.find(name, fresh=True) is replica.placement:
                    await parameters.rebind(replica)
                    await self.stepper.after_overwrite(parameters.replica(name))
        if result is None:
            log.warning("the other trainers are ahead, so this one follows them and loads nothing")
            await self.start_over(self.stepper.step_count, "load()")
            return LoadResult(self.stepper.step_count)
        for name in () if self.trains_locally else result.loaded:
            self.tuned.pop(name, None)  # A local optimizer's are in no checkpoint, and stay.
        await self.start_over(result.step, "load()")
        self.step_is_void = self.is_finished_job = self.joined_late = False
        return result

    async def pull_state(self, names: list[str]) -> dict[str, State]:
        """Reads the servers' state, with what a local optimizer has done since and remembers."""
        found = await reading.pull_state(self.cluster, self.parameters, names)
        for name, state in found.items():
            state |= await self.stepper.local_state(name)
        return found

    async def assign_state(self, name: str, state: State, replicated: bool) -> None:
        """Replaces the state on the servers, or that of the local optimizer where one trains."""
        placement = await self.parameters.find(name)
        await self.stepper.before_overwrite(placement)
        if self.tables is not None:
            self.tables.lookups.drop_fetched()
        order = None
        if replicated and isinstance(self.settings.mode, Sync):
            self.assignments[key := (name, self.collectives.count)] += 1
            order = [self.collectives.count, self.assignments[key]]
        await writing.assign_state(self.cluster, placement, state, order)
        self.stepper.assign_local_state(name, state)
        if "values" in state and (replica := self.parameters.registered.get(name)) is not None:
            if self.trains_locally:  # Its progress began at weights that are gone.
                await self.parameters.download([replica], f"assign_state({name!r})")
            await self.stepper.after_overwrite(replica)

    async def save(self, path: PathLike) -> None:
        """Writes a checkpoint, with whatever this trainer has that the servers have not."""
        from aiops.client import saving

        if isinstance(self.settings.mode, Geo):
            await self.flush()
        given = await self._values_from(self.on_save)
        with self.writing("save()") if self.rank is not None else contextlib.nullcontext():
            await self.stepper.wait_until_idle()
            step = self.stepper.step_count if isinstance(self.settings.mode, DiLoCo) else None
            local = await self.stepper.local_weights()
            await saving.save(self.cluster, self.parameters, path, local, given, step)

    async def _values_from(
        self, callbacks: list[Callable[[], Mapping[str, Any] | None]]
    ) -> dict[str, Array | None]:
        return {
            name: value if value is None else await self.transfers.on_host(repr(name), value)
            for callback in list(callbacks)
            for name, value in (callback() or {}).items()
        }

    async def before_reading(self, doing: str) -> None:
        """Lets the servers catch up with this trainer's finished steps."""
        self.check()
        if self.rank is not None:
            self.require_idle_trainer(doing)
            if self.stepper.is_mid_update:
                raise InvalidArgument(
                    f"with eager=True, call {doing} before a step's first send_grad()"
                )
            await self.stepper.wait_until_idle()

    def require_job_is_meant(self, doing: str) -> None:
        if self.is_finished_job:
            raise JobExists(
                f"{doing} would continue job {self.settings.job!r} from step "
                f"{self.stepper.step_count}, which an earlier run has finished. To start anew, "
                "pass job= with a new name, or call delete_job(); to continue, pass exists=True"
            )

    async def end_void_step(self) -> StepResult:
        """Ends a step that a crash broke off, with the servers' restored weights."""
        await self.start_over(self.stepper.step_count, "step()")
        tuned = [(await self.parameters.find(name), {**each}) for name, each in self.tuned.items()]
        self.step_is_void = self.stepping = False
        self.announce_load()
        for placement, values in tuned:  # Last, since a callback may set earlier ones.
            self.tune([placement], values, placement.spec.name)
        trainers = (self.world_size or 1) - len(self.cluster.membership.absent)
        return StepResult(self.stepper.step_count, self.void_step_applied, max(1, trainers))

    async def start_over(self, step: int, doing: str) -> None:
        """Drops this step's gradients and downloads all replicas, after a load or a crash has
        replaced the servers' values."""
        replicas = [*self.parameters.registered.values()]
        if not getattr(self.settings.mode, "eager", False):
            self.stepper.discard(None)
        self.stepper.rewind(step)
        if self.tables is not None:
            self.tables.lookups.drop_fetched()
        await self.parameters.download(replicas, doing)
        for replica in replicas:
            await self.stepper.after_overwrite(replica)

    def check(self) -> None:
        self.stepper.check()
        self.cluster.check()

    def require_trainer(self, doing: str) -> None:
        self.check()
        if self.settings.rank is None:
            who = "an admin client" if self.settings.admin else "a readonly client"
            raise InvalidArgument(f"{who} cannot call {doing}; connect as a trainer")

    def require_writer(self, doing: str, idle: bool = False) -> None:
        """Lets a trainer pass, if need be only one that is not in `step()`, or an admin client."""
        if self.settings.admin:
            self.check()
        elif self.settings.readonly:
            self.check()
            raise InvalidArgument(
                f"a readonly client cannot call {doing}; connect as a trainer, or with admin=True"
            )
        else:
            (self.require_idle_trainer if idle else self.require_trainer)(doing)

    def require_idle_trainer(self, doing: str) -> None:
        # It runs twice in each step, and going through `require_trainer()` shows in a small round.
        self.stepper.check()
        self.cluster.check()
        if self.stepping:
            raise InvalidArgument(f"{doing} during step(); await the step first")
        if self.settings.rank is None:
            self.require_trainer(doing)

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

    async def features(self, doing: str, wanted: object) -> tuple[Tables, list[Feature]]:
        """Checks the pairs of a table's name and its ids that make a batch."""
        self.check()
        found = [
            (self.parameters.known_table(name) or (await self.table(name))[1], ids)
            for name, ids in checks.features(doing, wanted)
        ]
        tables = await self.table_access()
        return tables, await tables.features(found)

    async def pull_rows(self, wanted: list[tuple[str, Any, Any]], doing: str) -> list[Any]:
        """Returns the rows for each (name, ids, out). The tables among them share a lookup."""
        found = [(await self.parameters.find(name), ids, out) for name, ids, out in wanted]
        of_tables = [(p, ids, out) for p, ids, out in found if isinstance(p, TablePlacement)]
        rows = iter(await (await self.table_access()).pull(of_tables, doing) if of_tables else ())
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
