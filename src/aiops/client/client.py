"""The asyncio client. It guards each call, and leaves the work to the modules beside it."""

from __future__ import annotations

import contextlib
import ssl
import time
from collections.abc import AsyncIterator, Generator, Iterator, Sequence
from typing import Any, Self

from aiops import checks
from aiops.client import gradients, joining, modes
from aiops.client.cluster import Cluster
from aiops.client.collectives import Collectives
from aiops.client.mixed import MixedMonitor
from aiops.client.modes.stepper import Changes, Start, Stepper, StepResult
from aiops.client.parameters import Parameters
from aiops.client.settings import Settings, resolve
from aiops.client.transfers import Transfers
from aiops.client.waiting import Monitor
from aiops.errors import InvalidArgument, JobDeleted, ProtocolError, Timeout
from aiops.modes import Mode, Sync
from aiops.optim import Optimizer, optimizers
from aiops.placement import Placement
from aiops.spawn import START_SECONDS
from wire import WireError

QUEUE_BYTES_MIN = 64 << 20  # The send queue holds this much, or one whole gradient of the model.
_LEAVE_SECONDS = 2.0


class Client:
    """A trainer's or a reader's place in one job. Get one from `aiops.connect()`."""

    def __init__(self, cluster: Cluster, stepper: type[Stepper], start: Start) -> None:
        self._cluster = cluster
        self._settings = cluster.settings
        self._transfers = Transfers(cluster)
        self._parameters = Parameters(cluster, self._transfers)
        self._stepper = stepper(cluster, self._parameters, self._transfers, start)
        self._collectives = Collectives(cluster, self._transfers)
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

    async def register(self, name: str, array: Any, optimizer: Optimizer | None = None) -> None:
        """Binds `array` as this trainer's replica, and overwrites it with the servers' value.

        Rank 0's value starts the parameter, unless the servers hold it already.
        """
        self._require_idle_trainer("register()")
        with self._writing(f"register({name!r})"):
            async with self._overwriting(name):
                await self._parameters.register(name, array, optimizer)

    async def unregister(self, name: str) -> None:
        """Lets go of the replica, and of this step's gradients for it. The parameter stays."""
        self._require_idle_trainer("unregister()")
        placement = self._parameters.replica(name).placement
        if self._writing_arrays:
            raise InvalidArgument(
                f"unregister() during {self._writing_arrays[0]}; await that first"
            )
        self._stepper.forget(placement)
        self._parameters.unregister(name)

    async def assign(self, name: str, value: Any) -> None:
        """Overwrites the servers' value. Registered arrays follow at their next step or flush."""
        self._require_trainer("assign()")
        async with self._overwriting(name):
            await self._parameters.assign(name, value)

    async def names(self) -> list[str]:
        """The job's parameters, in the order that rank 0 registered them."""
        self._check()
        return await self._parameters.names()

    async def send_grad(self, name: str, grad: Any, *, copy: bool = False) -> None:
        """Queues an array or `SelectedRows`. Several calls for one name in one step add up.

        `grad` must stay unchanged until `step()` returns, unless `copy` is set.
        """
        self._require_idle_trainer("send_grad()")
        copy = checks.flag("copy", copy)
        gradient = await gradients.checked(self._parameters, self._transfers, name, grad, copy)
        limit = max(QUEUE_BYTES_MIN, self._parameters.registered_bytes * 9 // 8)
        if self._cluster.queued_bytes() + gradient.values.nbytes > limit:
            await self._cluster.wait_for_room(gradient.values.nbytes, limit, "send_grad()")
        if self._stepping or self._cluster.closed:  # Either may have come about meanwhile.
            self._require_idle_trainer("send_grad()")
        await self._stepper.send(gradient)
        self._totals["gradients"] += 1

    async def discard_grads(self, name: str | None = None) -> None:
        """Takes back what this step has sent, of one parameter or of all."""
        self._require_idle_trainer("discard_grads()")
        self._stepper.discard(None if name is None else [self._parameters.replica(name).placement])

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
            return await self._stepper.step(skip, scale)
        finally:
            self._stepping = False
            self._totals["steps"] += self._stepper.step_count - before
            self._totals["step_seconds"] += time.perf_counter() - start

    async def pull(self, name: str, out: Any = None) -> Any:
        """The servers' current value. Each block is whole, but blocks may be of different steps."""
        self._check()
        return await self._parameters.pull(name, out)

    async def pull_rows(self, name: str, ids: Any, out: Any = None) -> Any:
        """The servers' current `value[ids]`, in the order of `ids`, repeats included."""
        self._check()
        return await self._parameters.pull_rows(name, ids, out)

    async def set_hyperparameters(
        self, /, name: str | list[str] | None = None, **values: Any
    ) -> None:
        """Changes, from the current step on, settings such as `lr=` of the named parameters, or
        of all registered ones whose optimizer has them. The lowest calling rank wins."""
        self._require_idle_trainer("set_hyperparameters()")
        if name is None:
            placements = [replica.placement for replica in self._parameters.registered.values()]
        else:
            names = name if isinstance(name, list) else [name]
            placements = [await self._parameters.find(each) for each in names]
            self._require_idle_trainer("set_hyperparameters()")
        self._stepper.tune(_changes(placements, values, name))

    async def flush(self) -> None:
        """Sends what the mode holds of finished steps, waits until it is applied, and refreshes
        the registered arrays. It commits no unfinished step."""
        self._check()
        if self.rank is not None:
            self._require_idle_trainer("flush()")
            if self._writing_arrays and not isinstance(self.mode, Sync):
                raise InvalidArgument(f"flush() during {self._writing_arrays[0]}; await that first")
            with self._writing("flush()"):
                await self._stepper.flush()

    async def all_reduce(self, name: str, array: Any, op: str = "mean") -> None:
        """Replaces `array` with the "mean", "sum", "min" or "max" over all trainers."""
        self._require_trainer("all_reduce()")
        await self._collectives.all_reduce(name, array, op)

    async def broadcast(self, name: str, array: Any, root: int | None = 0) -> None:
        """Replaces `array` with that of rank `root`, or with None, of the lowest rank present."""
        self._require_trainer("broadcast()")
        await self._collectives.broadcast(name, array, root)

    async def barrier(self) -> None:
        """Waits until all trainers have called it."""
        self._require_trainer("barrier()")
        await self._collectives.barrier()

    async def stats(self) -> dict[str, Any]:
        """Bytes, times and counts of this client, and under "servers" those of each server."""
        cluster = self._cluster
        self._check()
        answers = await cluster.ask_each(cluster.channels, "stats", {}, "stats()")
        servers = {
            channel.address: {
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
            await self._stepper.drain(registered[name])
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


def _changes(placements: list[Placement], values: dict[str, Any], name: object) -> Changes:
    """The checked values for each group of parameters that share an optimizer."""
    groups: dict[Optimizer, list[Placement]] = {}
    for placement in placements:
        if placement.spec.optimizer is not None:
            groups.setdefault(placement.spec.optimizer, []).append(placement)
    known = dict.fromkeys(key for optimizer in groups for key in optimizers.settings(optimizer))
    for key in values.keys() - known.keys():
        whose = "the registered parameters" if name is None else repr(name)
        raise InvalidArgument(
            f"no optimizer of {whose} has a hyperparameter {key!r}; "
            f"there are: {', '.join(known) or 'none'}"
        )
    changes = []
    for optimizer, group in groups.items():
        own = {key: values[key] for key in values.keys() & optimizers.settings(optimizer)}
        if own:
            settings = optimizers.settings(optimizers.tuned(optimizer, own))
            changes.append((group, {key: settings[key] for key in sorted(own)}))
    return changes


async def _load_mode(settings: Settings, monitor: Monitor) -> type[Stepper]:
    if isinstance(settings.mode, Sync) and settings.compression is None:
        return modes.load(settings)
    loading = monitor.start(lambda: modes.load(settings))
    await monitor.wait(loading.done, START_SECONDS)
    if not loading.done():
        raise Timeout(f"the kernels did not compile within {START_SECONDS:g} s")
    return loading.result()


async def open_client(settings: Settings, monitor: Monitor) -> Client:
    cluster = Cluster(settings, monitor)
    try:
        stepper = await _load_mode(settings, monitor)  # First, so that no round waits for it.
        return Client(cluster, stepper, await joining.join(cluster))
    except BaseException as error:
        cluster.abort("connect() failed")
        if isinstance(error, WireError):
            raise ProtocolError(f"a server's handshake is not that of aiops: {error}") from None
        raise


class Connecting:
    """What `connect()` returns: await it, or use it with `async with`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def __await__(self) -> Generator[Any, None, Client]:
        return open_client(self._settings, MixedMonitor()).__await__()

    async def __aenter__(self) -> Client:
        self._client = await self
        return self._client

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._client.__aexit__(kind)


def connect(
    servers: str | Sequence[str] | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    mode: Mode = Sync(),
    job: str = "default",
    exists: bool | None = None,
    readonly: bool = False,
    timeout: float = 300,
    token: str | None = None,
    transport: str = "auto",
    compression: str | None = None,
    dispatcher: str = "balanced",
    tls: ssl.SSLContext | None = None,
) -> Connecting:
    """Joins `job` on `servers`, a comma-separated string or a list of HOST:PORT in any order.

    Defaults come from AIOPS_SERVERS, AIOPS_TOKEN, RANK and WORLD_SIZE. With no servers and one
    trainer, it starts a server of its own, which stops on `close()`.
    """
    return Connecting(resolve(**locals()))
