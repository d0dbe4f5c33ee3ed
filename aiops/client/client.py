"""The asyncio client. It guards each call, and leaves the work to the modules beside it."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from aiops import checks
from aiops.client import gradients
from aiops.client.modes.stepper import StepResult
from aiops.client.recovery import recovering
from aiops.client.row_calls import RowCalls
from aiops.client.tuning import checked_changes
from aiops.device import wire_dtype
from aiops.errors import InvalidArgument, InvalidType, JobDeleted, LimitExceeded
from aiops.optim import Optimizer
from aiops.protocol.modes import Sync
from wire import Array

QUEUE_BYTES_MIN = 64 << 20  # The send queue holds this much, or one whole gradient of the model.
_LEAVE_SECONDS = 2.0


class Client(RowCalls):
    """A trainer's or a reader's place in one job. Get one from `aiops.connect()`."""

    def empty(self, shape: int | Sequence[int], dtype: Any = "float32") -> Array:
        """Like `np.empty`, in the memory shared with the servers on this machine, if there are
        any. Gradients and replicas there need no copy by this client."""
        self._check()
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
