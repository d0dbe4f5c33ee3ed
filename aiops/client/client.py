"""The asyncio client. It checks each call, and leaves the work to the modules beside it."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeAlias, TypeVar

import numpy as np

from aiops import checks
from aiops.client import deleting, lazy_imports, reading, sending, standby
from aiops.client.loading.options import LoadOptions, LoadResult
from aiops.client.mirror import Mirror
from aiops.client.modes.stepper import StepResult
from aiops.client.recovery import Recovery, has_moved
from aiops.client.series import Series
from aiops.client.state import ClientState
from aiops.client.steps import OpenStep, PendingStep
from aiops.device import wire_dtype
from aiops.errors import (
    ClientClosed,
    ConnectionLost,
    InvalidArgument,
    InvalidType,
    LimitExceeded,
    UnknownName,
)
from aiops.optim import Optimizer
from aiops.protocol.ids import table_ids
from aiops.protocol.modes import Async, Mode, Sync
from aiops.protocol.tables import Init, Normal, TableSpec, default_seed
from aiops.rows.batch import RowBatch
from wire import Array

_NORMAL = Normal(0.01)
_BESIDE_A_STEP = "names", "stats"  # These calls leave a pending step open.

P = ParamSpec("P")
T = TypeVar("T")
_Features: TypeAlias = Mapping[str, Any] | Sequence[tuple[str, Any]]


def _recovering(
    method: Callable[Concatenate[Client, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Client, P], Coroutine[Any, Any, T]]:
    """Repeats a call that a server's crash broke off, if the client can rejoin its job, and one
    that has met a name which another client has dropped or replaced. It first ends a pending
    step, and waits while the job moves."""
    ends_pending_step = method.__name__ not in _BESIDE_A_STEP

    @functools.wraps(method)
    async def call(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if self._state.end_pending_step is not None and ends_pending_step:
            await self._state.end_pending_step()
        looked_again, gate = False, self._state.gate
        while True:
            if not gate.try_to_enter():
                await gate.enter()
            cluster = self._state.cluster
            try:
                return await method(self, *args, **kwargs)
            except (ConnectionLost, ClientClosed):
                if not await self._recovery.rejoin(cluster):
                    raise
            except UnknownName:
                if looked_again or cluster.closed or not self._state.parameters.forget_unbound():
                    raise
                looked_again = True
            finally:
                gate.leave()

    return call


class Client:
    """A trainer's or a reader's place in one job. Get one from `aiops.connect()`."""

    def __init__(self, state: ClientState, recovery: Recovery) -> None:
        self._state = state
        self._recovery = recovery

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
        """The steps that the job had finished when this client last stepped, or connected. A
        pending step counts."""
        return self._state.stepper.step_count + (self._state.end_pending_step is not None)

    @property
    def mode(self) -> Mode:
        return self._state.settings.mode

    @property
    def lowest_rank(self) -> int:
        """The lowest rank that took part in this client's last step, or 0 before any. Use it to
        pick one trainer for a task, even after rank 0 has left."""
        return self._state.stepper.lowest_rank

    @property
    def leader(self) -> int:
        """The rank whose hyperparameters count, and whose value starts a new parameter: the lowest
        of the trainers that have been in the job longest, as of this client's last step."""
        return self._state.stepper.leader

    @property
    def joined_late(self) -> bool:
        """Whether it joined trainers that were training already, and has yet to finish a step."""
        return self._state.joined_late

    @property
    def compression(self) -> str | None:
        return self._state.settings.compression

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
    async def register(
        self,
        name: str,
        array: Any,
        optimizer: Optimizer | None = None,
        *,
        replaceable: bool = False,
        frozen: bool = False,
    ) -> None:
        """Binds `array` as this trainer's replica, and overwrites it with the servers' value.

        Rank 0's value starts the parameter, unless the servers hold it already. If `replaceable`,
        a `load()` that has it in another shape or dtype unregisters the array and takes that.
        If `frozen`, it gets no gradient room and no optimizer state until `unfreeze()`.
        """
        state = self._state
        state.require_idle_trainer("register()")
        state.require_job_is_meant(doing := f"register({name!r})")
        if checks.flag("replaceable", replaceable) and optimizer is not None:
            raise InvalidArgument(f"{name!r} has an optimizer, so it cannot be replaceable")
        frozen = checks.flag("frozen", frozen)
        with state.writing(doing):
            async with state.overwriting(name):
                await state.parameters.register(name, array, optimizer, replaceable, frozen)

    @_recovering
    async def unfreeze(self, names: Sequence[str]) -> None:
        """Lets this trainer train replicas that it has registered as frozen."""
        state = self._state
        state.require_idle_trainer("unfreeze()")
        replicas = [*map(state.parameters.replica, checks.names("unfreeze()", names))]
        with state.writing("unfreeze()"):
            await state.stepper.unfreeze(replicas)

    async def unregister(self, name: str) -> None:
        """Forgets a replica or a table, and its unsent gradients. It stays on the servers."""
        state = self._state
        await state.settle()
        state.require_idle_trainer("unregister()")
        if state.writing_arrays:
            raise InvalidArgument(
                f"unregister() during {state.writing_arrays[0]}; await that first"
            )
        cluster = state.cluster
        try:
            async with state.gate:
                await state.unregister(name)
        except (ConnectionLost, ClientClosed):
            if not await self._recovery.rejoin(cluster):
                raise
            if name in state.parameters.registered or state.parameters.known_table(name):
                await self.unregister(name)

    @_recovering
    async def assign(
        self, name: str, value: Any, *, create: bool = False, wait: bool = True
    ) -> None:
        """Overwrites the servers' value. Registered arrays follow when they are next refreshed.

        With `create`, it makes a parameter without an optimizer if the name is new, and replaces
        such a one that has another shape or dtype. Without `wait`, in Sync, up to 2 MiB of such
        plain state is only queued, ahead of any gradients, and the next step confirms it.
        """
        state = self._state
        state.require_writer("assign()")
        if checks.flag("create", create):
            state.require_trainer("assign(create=True)")
            state.require_job_is_meant(f"assign({name!r}, create=True)")
        wait = checks.flag("wait", wait) or not isinstance(self.mode, Sync) or self.rank is None
        async with state.overwriting(name):
            if create:
                await state.parameters.create(name, value)
            else:
                await state.parameters.assign(name, value, wait)

    @_recovering
    async def names(self) -> list[str]:
        """The job's parameters, in the order that rank 0 registered them."""
        state = self._state
        state.check()
        return await state.parameters.names()

    @_recovering
    async def send_grad(self, name: str, grad: Any, *, copy: bool = False) -> None:
        """Queues an array, `SelectedRows` or a `RowBatch`. Calls for one name in a step add up.

        `grad` must stay unchanged until `step()` returns, unless `copy` is set.
        """
        if type(name) is not str:
            checks.name("a parameter's name", name)
        await sending.send(self._state, {name: grad}, copy, "send_grad()")

    @_recovering
    async def send_grads(self, grads: Mapping[str, Any], *, copy: bool = False) -> None:
        """Does `send_grad()` for each name and gradient, at a far lower cost for small ones. If one
        is refused, none is sent."""
        checks.mapping("send_grads()", "names and gradients", grads)
        await sending.send(self._state, dict(grads), copy, "send_grads()")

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
    async def step(
        self, *, skip: bool = False, grad_scale: float = 1.0, max_grad_norm: float | None = None
    ) -> StepResult:
        """Commits this step's gradients, divided by `grad_scale`, and refreshes the registered
        arrays as the mode says. In Sync, one trainer's `skip` drops the step for all, and
        its `max_grad_norm` clips the norm of this step's mean gradient.

        If it is cancelled or times out, the client is closed.
        """
        state, start = self._state, time.perf_counter()
        step = OpenStep(state, "step()", skip, grad_scale, max_grad_norm)
        try:
            if state.step_is_void:
                return await state.end_void_step()
            return await state.stepper.step(step.skip, step.scale)
        finally:
            step.close()
            state.totals["step_seconds"] += time.perf_counter() - start

    @_recovering
    async def commit(
        self, *, skip: bool = False, grad_scale: float = 1.0, max_grad_norm: float | None = None
    ) -> PendingStep:
        """The first half of `step()`. In Sync it returns at once, and the registered arrays change
        until the step has ended. In the other modes it takes the whole step."""
        pending = PendingStep(self._state, self._recovery, self.step)
        await pending._begin(skip, grad_scale, max_grad_norm)
        return pending

    @_recovering
    async def pull(self, name: str, out: Any = None) -> Any:
        """The servers' current value. Each block is whole, but blocks may be of different steps."""
        state = self._state
        state.check()
        return await state.parameters.pull(name, out)

    @_recovering
    async def pull_all(self, names: Sequence[str]) -> dict[str, Array]:
        """The servers' values of these parameters. In Sync and DiLoCo all are of one step."""
        state = self._state
        await state.before_reading("pull_all()")
        return await reading.pull_all(
            state.cluster, state.parameters, checks.names("pull_all()", names)
        )

    @_recovering
    async def pull_state(
        self, names: Sequence[str], *, skip_frozen: bool = False
    ) -> dict[str, dict[str, Array]]:
        """The values and optimizer state of these parameters and tables, as `pull_all()` reads.
        `skip_frozen` leaves out the frozen replicas of which the servers keep no state."""
        state = self._state
        await state.before_reading("pull_state()")
        wanted = checks.names("pull_state()", names)
        if checks.flag("skip_frozen", skip_frozen):
            wanted = await state.parameters.without_stateless(wanted)
        return await state.pull_state(wanted)

    @_recovering
    async def assign_state(
        self, name: str, state: Mapping[str, Any], *, replicated: bool = False
    ) -> None:
        """Replaces a parameter's optimizer state, with its values if they are given, or the whole
        of a table. It takes what `pull_state()` gives, and what is left out starts anew.

        `replicated` is for a table in Sync that all trainers assign alike, each at its own pace. A
        slow trainer's call then never undoes a later one of a fast trainer, or the leader's.
        """
        own = self._state
        own.require_idle_trainer("assign_state()")
        checks.mapping("assign_state()", "arrays", state)
        arrays = {
            checks.name("a key of the state", key): await own.transfers.on_host(repr(key), value)
            for key, value in state.items()
            if key != "ids"
        }
        if "ids" in state:
            arrays["ids"] = table_ids(name, await own.transfers.ids_on_host("'ids'", state["ids"]))
        await own.assign_state(name, arrays, checks.flag("replicated", replicated))

    @_recovering
    async def drop(self, name: str) -> None:
        """Removes a parameter or a table, and frees its memory. No other trainer may have it."""
        state = self._state
        state.require_writer("drop()", idle=True)
        placement = await state.parameters.find(name, fresh=True)
        await state.stepper.before_overwrite(placement)
        await state.parameters.drop(placement, check_only=True)
        is_known = name in state.parameters.registered or state.parameters.known_table(name)
        if is_known and self.rank is not None:
            await self.unregister(name)
        await state.parameters.drop(placement)

    @_recovering
    async def pull_rows(self, name: str, ids: Any, out: Any = None) -> Any:
        """The servers' current `value[ids]`, in the order of `ids`, repeats included."""
        state = self._state
        state.check()
        return (await state.pull_rows([(name, ids, out)], f"pull_rows({name!r})"))[0]

    @_recovering
    async def pull_many(self, ids: Mapping[str, Any]) -> dict[str, Any]:
        """Does `pull_rows()` for each name in `ids`. Tables share one round trip."""
        state = self._state
        state.check()
        checks.mapping("pull_many()", "names and ids", ids)
        wanted = [(name, each, None) for name, each in ids.items()]
        return dict(zip(ids, await state.pull_rows(wanted, "pull_many()"), strict=True))

    @_recovering
    async def pull_batch(self, features: _Features) -> RowBatch:
        """Looks up the ids of several tables, and returns one row for each distinct id. Given as
        pairs of a name and ids, several features may share a table."""
        tables, checked = await self._state.features("pull_batch()", features)
        return await tables.lookups.pull_batch(checked, "pull_batch()")

    @_recovering
    async def create_table(
        self,
        name: str,
        dim: int,
        optimizer: Optimizer | None = None,
        *,
        init: Init = _NORMAL,
        seed: int | None = None,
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
        seed = default_seed(name) if seed is None else seed
        spec = TableSpec(name, dim, optimizer, init, seed, *limits)
        state.require_job_is_meant(f"create_table({name!r})")
        await state.table_access()
        await state.parameters.create_table(spec)

    @_recovering
    async def prefetch_rows(self, name: str, ids: Any) -> None:
        """Announces the `pull_rows()` of a table that follows this step. In Sync, the servers
        send the rows as the round ends, so they are as fresh as any."""
        await self._prefetch("prefetch_rows()", [(name, ids)])

    @_recovering
    async def prefetch_batch(self, features: _Features) -> None:
        """Does the same for a `pull_batch()` or `pull_many()`."""
        await self._prefetch("prefetch_batch()", features)

    @_recovering
    async def assign_rows(self, name: str, ids: Any, values: Any) -> None:
        """Sets rows of a table, and keeps their optimizer state. Of repeats, the last counts."""
        state = self._state
        state.require_writer("assign_rows()")
        tables, table = await state.table(name)
        await state.stepper.before_overwrite(table)
        await tables.assign(table, ids, values)

    @_recovering
    async def delete_rows(self, name: str, ids: Any) -> int:
        """Deletes rows of a table, and returns how many existed. An id that recurs starts anew."""
        state = self._state
        state.require_writer("delete_rows()")
        tables, table = await state.table(name)
        await state.stepper.before_overwrite(table)
        return await tables.delete(table, ids)

    @_recovering
    async def count_rows(self, name: str) -> int:
        """Returns how many rows a table has."""
        state = self._state
        tables, table = await state.table(name)
        return await tables.count(table)

    @_recovering
    async def digest(self, name: str) -> str:
        """A checksum of a table's ids and rows, which is the same on any number of servers."""
        tables, table = await self._state.table(name)
        await self._state.stepper.wait_until_idle()
        return await tables.digest(table)

    async def scan_rows(self, name: str) -> AsyncGenerator[tuple[Array, Array], None]:
        """Yields a table's ids and rows in chunks. A row that exists throughout comes once."""
        state = self._state
        await state.settle()
        await self._open_table(name)
        async with state.gate:  # Its cursors hold on these shards alone.
            tables, table = await state.table(name)
            async with contextlib.aclosing(tables.scan(table)) as chunks:
                async for chunk in chunks:
                    yield chunk

    @_recovering
    async def mirror(self, names: Sequence[str] | None = None) -> Mirror:
        """Copies these parameters and tables, or all that the job has now or later, into this
        process. The copy answers without the servers, and `refresh()` brings it up to date."""
        state = self._state
        state.check()
        if self.rank is not None:
            raise InvalidArgument(
                "a trainer cannot call mirror(), as a refresh may wait for its step; connect "
                "another client with readonly=True"
            )
        wanted = None if names is None else [*dict.fromkeys(checks.names("mirror()", names))]
        following = await lazy_imports.load(state.cluster.monitor, "aiops.client.following")
        state.feeds.close_unused(state.cluster)
        mirror = Mirror(following.Follower(state, self._recovery, wanted))
        try:
            await mirror.refresh()
        except BaseException:
            mirror.close()
            raise
        return mirror

    @_recovering
    async def set_hyperparameters(
        self, /, name: str | list[str] | None = None, **values: Any
    ) -> None:
        """Changes, from the current step on, settings such as `lr=` of the named parameters, or
        of all parameters and tables in use that have them. The most senior caller wins."""
        state = self._state
        state.require_idle_trainer("set_hyperparameters()")
        if name is None:
            placements = state.parameters.in_use()
        else:
            names = name if isinstance(name, list) else [name]
            placements = [await state.parameters.find(each) for each in names]
            state.require_idle_trainer("set_hyperparameters()")
        state.tune(placements, values, name)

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
            await state.flush()

    @_recovering
    async def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the job's state to a folder on this machine, in place of the checkpoint that it
        holds. One client calls it. In Sync it captures one step boundary."""
        from aiops.checkpoint import disk

        self._state.check()
        disk.absolute(path)
        await self._state.before_reading("save()")
        await self._state.save(path)

    @_recovering
    async def load(
        self,
        path: str | os.PathLike[str],
        *,
        only: Sequence[str] | None = None,
        rename: Mapping[str, str] | None = None,
        strict: bool = True,
    ) -> LoadResult:
        """Puts a checkpoint on the servers, and refreshes the registered arrays. Every trainer
        calls it, and only rank 0 reads the folder. This step's gradients are dropped.

        `only` lists the checkpoint's names to take, and `rename` maps them to the job's. Unless it
        is `strict`, what does not fit stays as it is.
        """
        state = self._state
        state.require_idle_trainer("load()")
        options = LoadOptions(only, rename, strict)
        if state.writing_arrays or state.stepper.is_mid_update:
            raise InvalidArgument("load() during another call, or within an eager step")
        with state.writing("load()"):
            result = await state.load(path, options)
        state.announce_load()
        return result

    def on_load(
        self,
        callback: Callable[[], object],
        before: Callable[[], Mapping[str, Any] | None] | None = None,
    ) -> None:
        """Has `callback()` called whenever `load()` has refreshed the registered arrays, and
        `before()` when it begins. That may return the layouts and buffers of models, by name."""
        self._state.on_load.append(callback)
        if before is not None:
            self._state.before_load.append(before)

    def on_save(self, callback: Callable[[], Mapping[str, Any] | None]) -> None:
        """Has `callback()` called by `save()`. The values that it returns by name go into the
        checkpoint in place of the servers', or beside them. A value of None leaves a name out."""
        self._state.on_save.append(callback)

    def on_flush(self, before: Callable[[], object], after: Callable[[], object]) -> None:
        """Has these called around `flush()`, and in Geo and DiLoCo around that of `close()`."""
        self._state.on_flush.append((before, after))

    async def all_reduce(self, name: str, array: Any, op: str = "mean") -> None:
        """Replaces `array` with the "mean", "sum", "min" or "max" over all trainers."""
        state = self._state
        await state.settle()
        state.require_trainer("all_reduce()")
        async with state.gate:
            await state.collectives.all_reduce(name, array, op)

    async def broadcast(self, name: str, array: Any, root: int | None = 0) -> None:
        """Replaces `array` with that of rank `root`, or with None, of the leader."""
        state = self._state
        await state.settle()
        state.require_trainer("broadcast()")
        async with state.gate:
            await state.collectives.broadcast(name, array, root)

    def open_series(self, name: str, about: str = "") -> Series:
        """Begins collectives that travel while the caller goes on. It does not wait. `about` is
        text that must be the same on all trainers."""
        state = self._state
        state.require_trainer("open_series()")
        return Series(state.collectives, name, about)

    @_recovering
    async def stand_by(
        self, label: str, *, min_trainers: bool = False, joining: bool = False
    ) -> standby.Recall:
        """Lets the others' collectives go on without this trainer, until all trainers stand by or
        the others need its `step()`. They see `label` in each series' `attendance()`. With
        `min_trainers`, standing by also lasts until the job has that many again. With
        `joining`, this trainer is a newcomer after the next collective: if it then calls one that
        the others are past, that fails at once."""
        state = self._state
        state.require_idle_trainer("stand_by()")
        recall = await standby.stand_by(state.cluster, label, min_trainers, joining)
        if state.tables is not None and recall.missed:  # They may have assigned rows.
            state.tables.lookups.drop_fetched()
        return recall

    @_recovering
    async def barrier(self) -> None:
        """Waits until all trainers have called it."""
        state = self._state
        state.require_trainer("barrier()")
        await state.parameters.wait_for_queued()
        await state.collectives.barrier()
        if state.tables is not None:  # Another trainer may have assigned rows before it.
            state.tables.lookups.drop_fetched()

    @_recovering
    async def stats(self) -> dict[str, Any]:
        """Bytes, times and counts of this client, and under "servers" those of each server."""
        state = self._state
        cluster = state.cluster
        state.check()
        answers = await cluster.ask_each(cluster.channels, "stats", {}, "stats()")
        servers = {
            channel.dialer.name: {
                "primary": channel.address,
                "transport": "shm" if channel.shares_memory else "tcp",
                "bytes_sent": channel.connection.bytes_sent,
                "bytes_received": channel.connection.bytes_received,
                **answers[channel].fields,
            }
            for channel in cluster.channels
        }
        return {
            **state.totals,
            **state.stepper.stats(),
            "bytes_sent": sum(server["bytes_sent"] for server in servers.values()),
            "bytes_received": sum(server["bytes_received"] for server in servers.values()),
            "queued_bytes": cluster.queued_bytes(),
            "servers": servers,
        }

    async def resize(self, servers: str | Sequence[str]) -> None:
        """Moves the running job onto these servers, more or fewer, and returns once it is there.
        One trainer or admin calls it, and all clients follow by themselves."""
        from aiops.client.resizing import mover

        await mover.resize_for(self._state, servers)

    async def delete_job(self) -> None:
        """Removes the job from the servers, and closes this client and the job's others."""
        if self._state.rank is None and has_moved(self._state.cluster):
            await self._recovery.rejoin(self._state.cluster)
        await deleting.delete_job(self._state)

    async def close(self) -> None:
        """Ends a pending step, flushes if finished steps are unsent, and leaves the job, which goes
        on without this trainer. A step that was not committed is dropped."""
        await self._state.leave(failed=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._state.leave(failed=kind is not None)

    @_recovering
    async def _open_table(self, name: str) -> None:
        await self._state.table(name)

    async def _prefetch(self, doing: str, features: _Features) -> None:
        state = self._state
        state.require_idle_trainer(doing)
        tables, checked = await state.features(doing, features)
        state.require_idle_trainer(doing)
        at_once = isinstance(self.mode, Async) and self.mode.staleness is None
        tables.lookups.prefetch(checked, at_once, state.stepper.open_round)
