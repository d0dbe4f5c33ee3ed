"""The asyncio client. It checks each call, and leaves the work to the modules beside it."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import numpy as np

from aiops import checks
from aiops.client import gradients
from aiops.client.modes.stepper import StepResult
from aiops.client.recovery import Recovery
from aiops.client.state import ClientState
from aiops.client.timeline import now
from aiops.client.tuning import checked_changes
from aiops.device import wire_dtype
from aiops.errors import (
    ClientClosed,
    ConnectionLost,
    InvalidArgument,
    InvalidType,
    JobDeleted,
    LimitExceeded,
)
from aiops.optim import Optimizer
from aiops.protocol.modes import Async, Mode, Sync
from aiops.protocol.tables import Init, Normal, TableSpec
from wire import Array

QUEUE_BYTES_MIN = 64 << 20  # The send queue holds this much, or one whole gradient of the model.
_LEAVE_SECONDS = 2.0
_NORMAL = Normal(0.01)

P = ParamSpec("P")
T = TypeVar("T")


def _recovering(
    method: Callable[Concatenate[Client, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Client, P], Coroutine[Any, Any, T]]:
    """Repeats a call that a server's crash broke off, if the client can rejoin its job."""

    @functools.wraps(method)
    async def call(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> T:
        while True:
            cluster = self._state.cluster
            try:
                return await method(self, *args, **kwargs)
            except (ConnectionLost, ClientClosed):
                if not await self._recovery.rejoin(cluster):
                    raise

    return call


class Client:
    """A trainer's or a reader's place in one job. Get one from `aiops.connect()`."""

    def __init__(self, state: ClientState, recovery: Recovery) -> None:
        self._state = state
        self._recovery = recovery
        self._totals: dict[str, float] = {"steps": 0, "step_seconds": 0, "gradients": 0}

    @property
    def rank(self) -> int | None:
        """This trainer's rank, or None if readonly. In Async the servers give one if none was
        named."""
        return self._state.rank

    @property
    def world_size(self) -> int | None:
        """The world size given to `connect()`. None if readonly, or if Async was given none."""
        return self._state.world_size

    @property
    def step_count(self) -> int:
        """The steps that the job had finished when this client last stepped, or connected."""
        return self._state.stepper.step_count

    @property
    def mode(self) -> Mode:
        return self._state.settings.mode

    @property
    def lowest_rank(self) -> int:
        """The lowest rank that took part in this client's last step, or 0 before any. Use it to
        pick one trainer for a task, even after rank 0 has left."""
        return self._state.stepper.lowest_rank

    def empty(self, shape: int | Sequence[int], dtype: Any = "float32") -> Array:
        """Like `np.empty`, in the memory shared with the servers on this machine, if there are
        any. Gradients and replicas there need no copy by this client."""
        state = self._state
        state.check()
        try:
            like = np.broadcast_to(np.empty((), dtype), shape)
        except TypeError:
            raise InvalidType(
                f"empty() takes integers and a NumPy dtype, got {shape!r} and {dtype!r}; for a "
                "tensor, pass its result to torch.from_numpy()"
            ) from None
        except ValueError as error:
            raise InvalidArgument(f"empty({shape!r}, {dtype!r}) is no array: {error}") from None
        wire_dtype("an array from empty()", like.dtype)
        try:
            if not any(channel.shares_memory for channel in state.cluster.channels):
                return np.empty(like.shape, like.dtype)
            return state.settings.memory.allocate(like.nbytes).view(like.dtype).reshape(like.shape)
        except MemoryError:
            raise LimitExceeded(f"this machine has no room for {like.nbytes} bytes more") from None

    @_recovering
    async def register(self, name: str, array: Any, optimizer: Optimizer | None = None) -> None:
        """Binds `array` as this trainer's replica, and overwrites it with the servers' value.

        Rank 0's value starts the parameter, unless the servers hold it already.
        """
        state = self._state
        state.require_idle_trainer("register()")
        with state.writing(f"register({name!r})"):
            async with state.overwriting(name):
                await state.parameters.register(name, array, optimizer)

    async def unregister(self, name: str) -> None:
        """Forgets the replica, and its unsent gradients. The parameter stays on the servers."""
        state = self._state
        state.require_idle_trainer("unregister()")
        placement = state.parameters.replica(name).placement
        if state.writing_arrays:
            raise InvalidArgument(
                f"unregister() during {state.writing_arrays[0]}; await that first"
            )
        state.stepper.forget(placement)
        state.parameters.unregister(name)

    @_recovering
    async def assign(self, name: str, value: Any) -> None:
        """Overwrites the servers' value. Registered arrays follow when they are next refreshed."""
        state = self._state
        state.require_trainer("assign()")
        async with state.overwriting(name):
            await state.parameters.assign(name, value)

    @_recovering
    async def names(self) -> list[str]:
        """The job's parameters, in the order that rank 0 registered them."""
        state = self._state
        state.check()
        return await state.parameters.names()

    @_recovering
    async def send_grad(self, name: str, grad: Any, *, copy: bool = False) -> None:
        """Queues an array or `SelectedRows`. Several calls for one name in one step add up.

        `grad` must stay unchanged until `step()` returns, unless `copy` is set.
        """
        state = self._state
        state.require_idle_trainer("send_grad()")
        copy = checks.flag("copy", copy)
        gradient: gradients.Gradient
        if (table := state.parameters.known_table(name)) is None:
            gradient = await gradients.checked(state.parameters, state.transfers, name, grad, copy)
        else:
            state.require_mode_for_tables()
            gradient = await (await state.table_access()).gradient(table, grad, copy)
        limit = max(QUEUE_BYTES_MIN, state.parameters.registered_bytes * 9 // 8)
        if state.cluster.queued_bytes() + gradient.values.nbytes > limit:
            await state.cluster.wait_for_room(gradient.values.nbytes, limit, "send_grad()")
        if state.stepping or state.cluster.closed:  # Either may have changed in the waits.
            state.require_idle_trainer("send_grad()")
        if not state.step_is_void:
            began = 0 if (tracer := state.cluster.tracer) is None else now()
            await state.stepper.send(gradient)
            if tracer is not None:
                tracer.add("staging", name, began, bytes=gradient.nbytes)
        self._totals["gradients"] += 1

    @_recovering
    async def discard_grads(self, name: str | None = None) -> None:
        """Takes back what this step has sent, of one parameter or of all."""
        state = self._state
        state.require_idle_trainer("discard_grads()")
        if name is None:
            state.stepper.discard(None)
        else:
            parameters = state.parameters
            state.stepper.discard(
                [parameters.known_table(name) or parameters.replica(name).placement]
            )

    @_recovering
    async def step(self, *, skip: bool = False, grad_scale: float = 1.0) -> StepResult:
        """Commits this step's gradients, divided by `grad_scale`, and refreshes the registered
        arrays as the mode says. In Sync, one trainer's `skip` drops the step for all.

        If it is cancelled or times out, the client is closed.
        """
        state = self._state
        state.require_idle_trainer("step()")
        if state.writing_arrays:
            raise InvalidArgument(f"step() during {state.writing_arrays[0]}; await that first")
        skip = checks.flag("skip", skip)
        scale = checks.number("grad_scale", grad_scale, positive=True)
        state.stepping, start, before = True, time.perf_counter(), state.stepper.step_count
        began = 0 if (tracer := state.cluster.tracer) is None else now()
        try:
            if state.step_is_void:
                return await state.end_void_step()
            if state.tables is not None and state.stepper.open_round is not None:
                state.tables.send_prefetches(state.stepper.open_round)
            return await state.stepper.step(skip, scale)
        finally:
            if tracer is not None:
                tracer.add("step", f"step {before + 1}", began)
            if state.tables is not None:
                state.tables.end_step(state.stepper.step_count > before)
            state.stepping = False
            self._totals["steps"] += state.stepper.step_count - before
            self._totals["step_seconds"] += time.perf_counter() - start

    @_recovering
    async def pull(self, name: str, out: Any = None) -> Any:
        """The servers' current value. Each block is whole, but blocks may be of different steps."""
        state = self._state
        state.check()
        return await state.parameters.pull(name, out)

    @_recovering
    async def pull_rows(self, name: str, ids: Any, out: Any = None) -> Any:
        """The servers' current `value[ids]`, in the order of `ids`, repeats included."""
        state = self._state
        state.check()
        return (await state.pull_rows([(name, ids, out)]))[0]

    @_recovering
    async def pull_many(self, ids: Mapping[str, Any]) -> dict[str, Any]:
        """Does `pull_rows()` for each name in `ids`. Tables share one round trip."""
        state = self._state
        state.check()
        if not isinstance(ids, Mapping):
            raise InvalidType(
                f"pull_many() takes a dict of names and ids, got {type(ids).__name__}"
            )
        wanted = [(name, each, None) for name, each in ids.items()]
        return dict(zip(ids, await state.pull_rows(wanted), strict=True))

    @_recovering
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
        """Creates a table of float32 rows, keyed by any 64-bit id, that lives on the servers alone.
        Every trainer that trains it calls this, with the same arguments."""
        state = self._state
        state.require_idle_trainer("create_table()")
        state.require_mode_for_tables()
        limits = min_count, ttl_steps, max_rows, max_candidates
        spec = TableSpec(name, dim, optimizer, init, seed, *limits)
        await state.table_access()
        await state.parameters.create_table(spec)

    @_recovering
    async def prefetch_rows(self, name: str, ids: Any) -> None:
        """Announces the `pull_rows()` of a table that follows this step. In Sync, the servers
        send the rows as the round ends, so they are as fresh as any."""
        state = self._state
        state.require_idle_trainer("prefetch_rows()")
        at_once = isinstance(self.mode, Async) and self.mode.staleness is None
        tables, table = await state.table(name)
        await tables.prefetch(table, ids, at_once)

    @_recovering
    async def assign_rows(self, name: str, ids: Any, values: Any) -> None:
        """Sets rows of a table, and keeps their optimizer state. Of repeats, the last counts."""
        state = self._state
        state.require_trainer("assign_rows()")
        tables, table = await state.table(name)
        await state.stepper.before_overwrite(table)
        await tables.assign(table, ids, values)

    @_recovering
    async def delete_rows(self, name: str, ids: Any) -> int:
        """Deletes rows of a table, and returns how many existed. An id that recurs starts anew."""
        state = self._state
        state.require_trainer("delete_rows()")
        tables, table = await state.table(name)
        await state.stepper.before_overwrite(table)
        return await tables.delete(table, ids)

    @_recovering
    async def count_rows(self, name: str) -> int:
        """Returns how many rows a table has."""
        state = self._state
        tables, table = await state.table(name)
        return await tables.count(table)

    async def scan_rows(self, name: str) -> AsyncIterator[tuple[Array, Array]]:
        """Yields a table's ids and rows in chunks. A row that exists throughout comes once."""
        state = self._state
        tables, table = await state.table(name)
        async for chunk in tables.scan(table):
            yield chunk

    @_recovering
    async def set_hyperparameters(
        self, /, name: str | list[str] | None = None, **values: Any
    ) -> None:
        """Changes, from the current step on, settings such as `lr=` of the named parameters, or
        of all parameters and tables in use that have them. The lowest calling rank wins."""
        state = self._state
        state.require_idle_trainer("set_hyperparameters()")
        if name is None:
            placements = state.parameters.in_use()
        else:
            names = name if isinstance(name, list) else [name]
            placements = [await state.parameters.find(each) for each in names]
            state.require_idle_trainer("set_hyperparameters()")
        state.stepper.tune(changes := checked_changes(placements, values, name))
        if state.settings.allow_lost_steps:
            for group, checked in changes:
                for placement in group:
                    state.tuned.setdefault(placement.spec.name, {}).update(checked)

    @_recovering
    async def flush(self) -> None:
        """Sends the finished steps that the mode has buffered, waits until they are applied, and
        refreshes the registered arrays. It commits no unfinished step."""
        state = self._state
        state.check()
        if self.rank is not None:
            state.require_idle_trainer("flush()")
            if state.writing_arrays and not isinstance(self.mode, Sync):
                raise InvalidArgument(f"flush() during {state.writing_arrays[0]}; await that first")
            with state.writing("flush()"):
                if state.step_is_void:
                    await state.start_over(state.stepper.step_count, "flush()")
                else:
                    await state.flush()
            if state.tables is not None:
                state.tables.drop_fetched()

    @_recovering
    async def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the servers' state of the job to a folder on this machine, in place of the
        checkpoint that it holds. One client calls it. In Sync it captures one step boundary."""
        state = self._state
        state.check()
        from aiops.client import saving

        if self.rank is None:
            await saving.save(state.cluster, state.parameters, path)
            return
        state.require_idle_trainer("save()")
        if state.stepper.is_mid_update:
            raise InvalidArgument("with eager=True, call save() before a step's first send_grad()")
        with state.writing("save()"):
            await state.stepper.wait_until_idle()
            await saving.save(state.cluster, state.parameters, path)

    @_recovering
    async def load(self, path: str | os.PathLike[str]) -> None:
        """Puts a checkpoint on the servers, and refreshes the registered arrays. Every trainer
        calls it, and only rank 0 reads the folder. This step's gradients are dropped."""
        state = self._state
        state.require_idle_trainer("load()")
        from aiops.client import loading

        if state.writing_arrays or state.stepper.is_mid_update:
            raise InvalidArgument("load() during another call, or within an eager step")
        with state.writing("load()"):
            await state.stepper.wait_until_idle()
            step = await loading.load(state.cluster, state.parameters, state.collectives, path)
            state.tuned.clear()
            await state.start_over(step, "load()")
            state.step_is_void = False

    def on_load(self, callback: Callable[[], object]) -> None:
        """Has `callback()` called whenever `load()` has refreshed the registered arrays."""
        self._state.on_load.append(callback)

    async def all_reduce(self, name: str, array: Any, op: str = "mean") -> None:
        """Replaces `array` with the "mean", "sum", "min" or "max" over all trainers."""
        state = self._state
        state.require_trainer("all_reduce()")
        await state.collectives.all_reduce(name, array, op)

    async def broadcast(self, name: str, array: Any, root: int | None = 0) -> None:
        """Replaces `array` with that of rank `root`, or with None, of the lowest rank present."""
        state = self._state
        state.require_trainer("broadcast()")
        await state.collectives.broadcast(name, array, root)

    @_recovering
    async def barrier(self) -> None:
        """Waits until all trainers have called it."""
        state = self._state
        state.require_trainer("barrier()")
        await state.collectives.barrier()
        if state.tables is not None:  # Another trainer may have assigned rows before it.
            state.tables.drop_fetched()

    @_recovering
    async def stats(self) -> dict[str, Any]:
        """Bytes, times and counts of this client, and under "servers" those of each server."""
        state = self._state
        cluster = state.cluster
        state.check()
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
            **state.stepper.stats(),
            "bytes_sent": sum(server["bytes_sent"] for server in servers.values()),
            "bytes_received": sum(server["bytes_received"] for server in servers.values()),
            "queued_bytes": cluster.queued_bytes(),
            "servers": servers,
        }

    async def delete_job(self) -> None:
        """Removes the job from the servers, and closes this client and the job's others."""
        state = self._state
        cluster = state.cluster
        with contextlib.suppress(JobDeleted):  # Another trainer was quicker, and does the rest.
            state.require_idle_trainer("delete_job()")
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
        state = self._state
        state.has_left = state.stepper.leaving = True
        idle = not (state.cluster.closed or state.stepping or state.writing_arrays)
        try:
            if flush and idle and state.stepper.has_unsent_steps:
                with state.writing("flush()"):
                    await state.flush()
            if flush:
                state.stepper.check()
        finally:
            if not state.cluster.closed:
                await state.cluster.leave(min(_LEAVE_SECONDS, state.settings.timeout))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A flush may wait long for others, and its error would hide the first.
        await self._leave(flush=kind is None)
