"""The asyncio client. It guards each call, and leaves the work to the modules beside it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from aiops import checks
from aiops.client import gradients, joining, kernels, recovery
from aiops.client.cluster import Cluster
from aiops.client.collectives import Collectives
from aiops.client.modes.stepper import Start, Stepper, StepResult
from aiops.client.parameters import Parameters
from aiops.client.recovery import recovering
from aiops.client.settings import Settings
from aiops.client.transfers import Transfers
from aiops.client.tuning import checked_changes
from aiops.device import wire_dtype
from aiops.errors import InvalidArgument, InvalidType, JobDeleted, LimitExceeded
from aiops.modes import Async, Mode, Sync
from aiops.optim import Optimizer
from aiops.tables import Init, Normal, TablePlacement, TableSpec
from wire import Array

if TYPE_CHECKING:
    from aiops.client.tables import Tables

_NORMAL = Normal(0.01)
QUEUE_BYTES_MIN = 64 << 20  # The send queue holds this much, or one whole gradient of the model.
_LEAVE_SECONDS = 2.0


class Client:
    """A trainer's or a reader's place in one job. Get one from `aiops.connect()`."""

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

    def empty(self, shape: int | Sequence[int], dtype: Any = "float32") -> Array:
        """Like `np.empty`, in the memory shared with the servers on this machine, if there are
        any. Gradients and replicas there need no copy by this client."""
        self._check()
        try:
            like = np.broadcast_to(np.empty((), dtype), shape)
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"empty({shape!r}, {dtype!r}) is no array: {error}") from None
        wire_dtype("an array from empty()", like.dtype)
        try:
            if not any(channel.shares_memory for channel in self._cluster.channels):
                return np.empty(like.shape, like.dtype)
            return self._settings.memory.allocate(like.nbytes).view(like.dtype).reshape(like.shape)
        except MemoryError:
            raise LimitExceeded(f"this machine has no room for {like.nbytes} bytes more") from None

    @recovering
    async def register(self, name: str, array: Any, optimizer: Optimizer | None = None) -> None:
        """Binds `array` as this trainer's replica, and overwrites it with the servers' value.

        Rank 0's value starts the parameter, unless the servers hold it already.
        """
        self._require_idle_trainer("register()")
        with self._writing(f"register({name!r})"):
            async with self._overwriting(name):
                await self._parameters.register(name, array, optimizer)

    async def unregister(self, name: str) -> None:
        """Lets go of the replica, and of what has not been sent of it. The parameter stays."""
        self._require_idle_trainer("unregister()")
        placement = self._parameters.replica(name).placement
        if self._writing_arrays:
            raise InvalidArgument(
                f"unregister() during {self._writing_arrays[0]}; await that first"
            )
        self._stepper.forget(placement)
        self._parameters.unregister(name)

    @recovering
    async def assign(self, name: str, value: Any) -> None:
        """Overwrites the servers' value. Registered arrays follow when they are next refreshed."""
        self._require_trainer("assign()")
        async with self._overwriting(name):
            await self._parameters.assign(name, value)

    @recovering
    async def names(self) -> list[str]:
        """The job's parameters, in the order that rank 0 registered them."""
        self._check()
        return await self._parameters.names()

    @recovering
    async def send_grad(self, name: str, grad: Any, *, copy: bool = False) -> None:
        """Queues an array or `SelectedRows`. Several calls for one name in one step add up.

        `grad` must stay unchanged until `step()` returns, unless `copy` is set.
        """
        self._require_idle_trainer("send_grad()")
        copy = checks.flag("copy", copy)
        gradient: gradients.Gradient
        if (table := self._parameters.known_table(name)) is None:
            gradient = await gradients.checked(self._parameters, self._transfers, name, grad, copy)
        else:
            self._require_mode_for_tables()
            gradient = await (await self._table_access()).gradient(table, grad, copy)
        limit = max(QUEUE_BYTES_MIN, self._parameters.registered_bytes * 9 // 8)
        if self._cluster.queued_bytes() + gradient.values.nbytes > limit:
            await self._cluster.wait_for_room(gradient.values.nbytes, limit, "send_grad()")
        if self._stepping or self._cluster.closed:  # Either may have come about meanwhile.
            self._require_idle_trainer("send_grad()")
        if not self._step_is_void:
            await self._stepper.send(gradient)
        self._totals["gradients"] += 1

    @recovering
    async def discard_grads(self, name: str | None = None) -> None:
        """Takes back what this step has sent, of one parameter or of all."""
        self._require_idle_trainer("discard_grads()")
        if name is None:
            self._stepper.discard(None)
        else:
            parameters = self._parameters
            self._stepper.discard(
                [parameters.known_table(name) or parameters.replica(name).placement]
            )

    @recovering
    async def step(self, *, skip: bool = False, grad_scale: float = 1.0) -> StepResult:
        """Commits this step's gradients, divided by `grad_scale`, and refreshes the registered
        arrays as the mode says. In Sync, one trainer's `skip` drops the step for all.

        If it is cancelled or times out, the client is closed.
        """
        self._require_idle_trainer("step()")
        if self._writing_arrays:
            raise InvalidArgument(f"step() during {self._writing_arrays[0]}; await that first")
        skip = checks.flag("skip", skip)
        scale = checks.number("grad_scale", grad_scale, positive=True)
        self._stepping, start, before = True, time.perf_counter(), self._stepper.step_count
        try:
            if self._step_is_void:
                return await self._end_void_step()
            if self._tables is not None and self._stepper.open_round is not None:
                self._tables.send_prefetches(self._stepper.open_round)
            return await self._stepper.step(skip, scale)
        finally:
            if self._tables is not None:
                self._tables.end_step(self._stepper.step_count > before)
            self._stepping = False
            self._totals["steps"] += self._stepper.step_count - before
            self._totals["step_seconds"] += time.perf_counter() - start

    @recovering
    async def pull(self, name: str, out: Any = None) -> Any:
        """The servers' current value. Each block is whole, but blocks may be of different steps."""
        self._check()
        return await self._parameters.pull(name, out)

    @recovering
    async def pull_rows(self, name: str, ids: Any, out: Any = None) -> Any:
        """The servers' current `value[ids]`, in the order of `ids`, repeats included."""
        self._check()
        return (await self._pull_rows([(name, ids, out)]))[0]

    @recovering
    async def pull_many(self, ids: Mapping[str, Any]) -> dict[str, Any]:
        """`pull_rows()` for each name. Tables share one round trip."""
        self._check()
        if not isinstance(ids, Mapping):
            raise InvalidType(
                f"pull_many() takes a dict of names and ids, got {type(ids).__name__}"
            )
        wanted = [(name, each, None) for name, each in ids.items()]
        return dict(zip(ids, await self._pull_rows(wanted), strict=True))

    @recovering
    async def create_table(
        self,
        name: str,
        dim: int,
        optimizer: Optimizer | None = None,
        *,
        init: Init = _NORMAL,
        seed: int = 0,
        min_count: int = 1,
        ttl_steps: int | None = None,
        max_rows: int | None = None,
        max_candidates: int = TableSpec.max_candidates,
    ) -> None:
        """A table of float32 rows, keyed by any 64-bit id, that lives on the servers alone. Every
        trainer that trains it calls this, with the same arguments."""
        self._require_idle_trainer("create_table()")
        self._require_mode_for_tables()
        limits = min_count, ttl_steps, max_rows, max_candidates
        spec = TableSpec(name, dim, optimizer, init, seed, *limits)
        await self._table_access()
        await self._parameters.create_table(spec)

    @recovering
    async def prefetch_rows(self, name: str, ids: Any) -> None:
        """Announces the `pull_rows()` of a table that follows this step. In Sync, the servers
        send the rows as the round ends, so they are as fresh as any."""
        self._require_idle_trainer("prefetch_rows()")
        at_once = isinstance(self.mode, Async) and self.mode.staleness is None
        tables, table = await self._table(name)
        await tables.prefetch(table, ids, at_once)

    @recovering
    async def assign_rows(self, name: str, ids: Any, values: Any) -> None:
        """Sets rows of a table, and keeps their optimizer state. Of repeats, the last counts."""
        self._require_trainer("assign_rows()")
        tables, table = await self._table(name)
        await self._stepper.drain(table)
        await tables.assign(table, ids, values)

    @recovering
    async def delete_rows(self, name: str, ids: Any) -> int:
        """Returns how many there were. An id that comes again starts anew."""
        self._require_trainer("delete_rows()")
        tables, table = await self._table(name)
        await self._stepper.drain(table)
        return await tables.delete(table, ids)

    @recovering
    async def count_rows(self, name: str) -> int:
        tables, table = await self._table(name)
        return await tables.count(table)

    async def scan_rows(self, name: str) -> AsyncIterator[tuple[Array, Array]]:
        """A table's ids and rows, in chunks. A row that exists all the while comes once."""
        tables, table = await self._table(name)
        async for chunk in tables.scan(table):
            yield chunk

    @recovering
    async def set_hyperparameters(
        self, /, name: str | list[str] | None = None, **values: Any
    ) -> None:
        """Changes, from the current step on, settings such as `lr=` of the named parameters, or
        of all parameters and tables in use that have them. The lowest calling rank wins."""
        self._require_idle_trainer("set_hyperparameters()")
        if name is None:
            placements = self._parameters.own()
        else:
            names = name if isinstance(name, list) else [name]
            placements = [await self._parameters.find(each) for each in names]
            self._require_idle_trainer("set_hyperparameters()")
        self._stepper.tune(changes := checked_changes(placements, values, name))
        if self._settings.allow_lost_steps:
            for group, checked in changes:
                for placement in group:
                    self._tuned.setdefault(placement.spec.name, {}).update(checked)

    @recovering
    async def flush(self) -> None:
        """Sends what the mode holds of finished steps, waits until it is applied, and refreshes
        the registered arrays. It commits no unfinished step."""
        self._check()
        if self.rank is not None:
            self._require_idle_trainer("flush()")
            if self._writing_arrays and not isinstance(self.mode, Sync):
                raise InvalidArgument(f"flush() during {self._writing_arrays[0]}; await that first")
            with self._writing("flush()"):
                if self._step_is_void:
                    await self._start_over(self._stepper.step_count, "flush()")
                else:
                    await self._stepper.flush()
            if self._tables is not None:
                self._tables.outdate()

    @recovering
    async def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the servers' state of the job to a folder on this machine, in place of the
        checkpoint that it holds. One client calls it. In Sync it captures one step boundary."""
        self._check()
        from aiops.client import saving

        if self.rank is None:
            await saving.save(self._cluster, self._parameters, path)
            return
        self._require_idle_trainer("save()")
        if self._stepper.is_mid_update:
            raise InvalidArgument("with eager=True, call save() before a step's first send_grad()")
        with self._writing("save()"):
            await self._stepper.settle()
            await saving.save(self._cluster, self._parameters, path)

    @recovering
    async def load(self, path: str | os.PathLike[str]) -> None:
        """Puts a checkpoint on the servers, and refreshes the registered arrays. Every trainer
        calls it, and only rank 0 reads the folder. This step's gradients are dropped."""
        self._require_idle_trainer("load()")
        from aiops.client import loading

        if self._writing_arrays or self._stepper.is_mid_update:
            raise InvalidArgument("load() during another call, or within an eager step")
        with self._writing("load()"):
            await self._stepper.settle()
            step = await loading.load(self._cluster, self._parameters, self._collectives, path)
            self._tuned.clear()
            await self._start_over(step, "load()")
            self._step_is_void = False

    def on_load(self, callback: Callable[[], object]) -> None:
        """Has `callback()` called whenever `load()` has refreshed the registered arrays."""
        self._on_load.append(callback)

    async def all_reduce(self, name: str, array: Any, op: str = "mean") -> None:
        """Replaces `array` with the "mean", "sum", "min" or "max" over all trainers."""
        self._require_trainer("all_reduce()")
        await self._collectives.all_reduce(name, array, op)

    async def broadcast(self, name: str, array: Any, root: int | None = 0) -> None:
        """Replaces `array` with that of rank `root`, or with None, of the lowest rank present."""
        self._require_trainer("broadcast()")
        await self._collectives.broadcast(name, array, root)

    @recovering
    async def barrier(self) -> None:
        """Waits until all trainers have called it."""
        self._require_trainer("barrier()")
        await self._collectives.barrier()
        if self._tables is not None:  # Another trainer may have assigned rows before it.
            self._tables.outdate()

    @recovering
    async def stats(self) -> dict[str, Any]:
        """Bytes, times and counts of this client, and under "servers" those of each server."""
        cluster = self._cluster
        self._check()
        answers = await cluster.ask_each(cluster.channels, "stats", {}, "stats()")
        servers = {
            channel.address: {
                "transport": "shm" if channel.shares_memory else "tcp",
                "bytes_sent": channel.connection.bytes_sent,
                "bytes_received": channel.connection.bytes_received,
                **answers[channel].fields,
            }
            for channel in cluster.channels
        }
        return {
            **self._totals,
            **self._stepper.stats(),
            "bytes_sent": sum(server["bytes_sent"] for server in servers.values()),
            "bytes_received": sum(server["bytes_received"] for server in servers.values()),
            "queued_bytes": cluster.queued_bytes(),
            "servers": servers,
        }

    async def delete_job(self) -> None:
        """Removes the job from the servers, and closes this client and the job's others."""
        cluster = self._cluster
        with contextlib.suppress(JobDeleted):  # Another trainer was quicker, and does the rest.
            self._require_idle_trainer("delete_job()")
            try:
                # The arbiter goes first: what a crash leaves on the others is then recognised.
                await cluster.ask(cluster.arbiter, "delete_job", {}, "delete_job()")
                await cluster.ask_each(cluster.channels[1:], "delete_job", {}, "delete_job()")
            finally:
                cluster.abort("delete_job() was called")

    async def close(self) -> None:
        """Flushes if finished steps are unsent, and leaves the job, which goes on without this
        trainer. An unfinished step is dropped."""
        await self._leave(flush=True)

    async def _leave(self, *, flush: bool) -> None:
        self._has_left = self._stepper.leaving = True
        idle = not (self._cluster.closed or self._stepping or self._writing_arrays)
        try:
            if flush and idle and self._stepper.has_unsent_steps:
                with self._writing("flush()"):
                    await self._stepper.flush()
            if flush:
                self._stepper.check()
        finally:
            if not self._cluster.closed:
                await self._cluster.leave(min(_LEAVE_SECONDS, self._settings.timeout))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A flush may wait long for others, and its error would hide the first.
        await self._leave(flush=kind is None)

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
        cluster = Cluster(dataclasses.replace(self._asked, exists=True), monitor)
        try:
            if self._cluster is failed:
                failed.abort(str(crash))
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

    async def _table_access(self) -> Tables:
        if self._tables is None:
            module = await kernels.load(self._cluster.monitor, "aiops.client.tables")
            self._tables = self._tables or module.Tables(self._cluster, self._transfers)
        return self._tables

    async def _table(self, name: str) -> tuple[Tables, TablePlacement]:
        self._check()
        if not isinstance(table := await self._parameters.find(name), TablePlacement):
            raise InvalidArgument(f"{name!r} is a parameter, and this call is for tables")
        return await self._table_access(), table

    async def _pull_rows(self, wanted: list[tuple[str, Any, Any]]) -> list[Any]:
        found = [(await self._parameters.find(name), ids, out) for name, ids, out in wanted]
        of_tables = [(p, ids, out) for p, ids, out in found if isinstance(p, TablePlacement)]
        rows = iter(await (await self._table_access()).pull(of_tables) if of_tables else ())
        return [
            next(rows)
            if isinstance(placement, TablePlacement)
            else await self._parameters.pull_rows(placement.spec.name, ids, out)
            for placement, ids, out in found
        ]

    def _require_mode_for_tables(self) -> None:
        if not isinstance(self.mode, Sync | Async):
            raise InvalidArgument(
                f"tables train in Sync and Async, and {type(self.mode).__name__} needs a replica "
                "on each trainer; register() an array, or change the mode"
            )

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
