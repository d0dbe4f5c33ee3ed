"""The client without `await`. It needs no event loop, and does not mind a running one."""

from __future__ import annotations

import functools
import ssl
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, overload

from aiops.client.client import Client
from aiops.client.connecting import open_client
from aiops.client.mirror import BlockingMirror
from aiops.client.modes import StepResult
from aiops.client.series import BlockingSeries
from aiops.client.settings import resolve
from aiops.client.steps import PendingStep
from aiops.client.waiting import ThreadMonitor, run_blocking
from aiops.protocol.modes import Mode, Sync
from wire import Array

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[Client, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[BlockingClient, P], T]:
    @functools.wraps(method)
    def call(self: BlockingClient, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run_blocking(method(self._client, *args, **kwargs))

    return call


class BlockingPendingStep:
    """Has the methods of `aiops.PendingStep`. Get one from `BlockingClient.commit()`."""

    def __init__(self, pending: PendingStep) -> None:
        self._pending = pending

    @property
    def ended(self) -> bool:
        return self._pending.ended

    def on_end(self, callback: Callable[[], object]) -> None:
        self._pending.on_end(callback)

    @overload
    def wait(self) -> StepResult: ...
    @overload
    def wait(self, name: str) -> None: ...
    def wait(self, name: str | None = None) -> StepResult | None:
        return run_blocking(self._pending.wait() if name is None else self._pending.wait(name))

    def wait_for_verdict(self) -> StepResult:
        return run_blocking(self._pending.wait_for_verdict())


class BlockingClient:
    """Has the methods of `aiops.Client`. Get one from `aiops.connect_blocking()`."""

    def __init__(self, client: Client) -> None:
        self._client = client

    @property
    def rank(self) -> int | None:
        return self._client.rank

    @property
    def world_size(self) -> int | None:
        return self._client.world_size

    @property
    def step_count(self) -> int:
        return self._client.step_count

    @property
    def mode(self) -> Mode:
        return self._client.mode

    @property
    def lowest_rank(self) -> int:
        return self._client.lowest_rank

    @property
    def leader(self) -> int:
        return self._client.leader

    @property
    def joined_late(self) -> bool:
        return self._client.joined_late

    @property
    def compression(self) -> str | None:
        return self._client.compression

    register = _blocking(Client.register)
    unfreeze = _blocking(Client.unfreeze)
    unregister = _blocking(Client.unregister)
    assign = _blocking(Client.assign)
    names = _blocking(Client.names)
    send_grad = _blocking(Client.send_grad)
    send_grads = _blocking(Client.send_grads)
    discard_grads = _blocking(Client.discard_grads)
    step = _blocking(Client.step)
    pull = _blocking(Client.pull)
    pull_all = _blocking(Client.pull_all)
    pull_state = _blocking(Client.pull_state)
    assign_state = _blocking(Client.assign_state)
    drop = _blocking(Client.drop)
    digest = _blocking(Client.digest)
    pull_rows = _blocking(Client.pull_rows)
    pull_many = _blocking(Client.pull_many)
    pull_batch = _blocking(Client.pull_batch)
    create_table = _blocking(Client.create_table)
    prefetch_rows = _blocking(Client.prefetch_rows)
    prefetch_batch = _blocking(Client.prefetch_batch)
    assign_rows = _blocking(Client.assign_rows)
    delete_rows = _blocking(Client.delete_rows)
    count_rows = _blocking(Client.count_rows)
    set_hyperparameters = _blocking(Client.set_hyperparameters)
    flush = _blocking(Client.flush)
    save = _blocking(Client.save)
    load = _blocking(Client.load)
    all_reduce = _blocking(Client.all_reduce)
    broadcast = _blocking(Client.broadcast)
    stand_by = _blocking(Client.stand_by)
    barrier = _blocking(Client.barrier)
    stats = _blocking(Client.stats)
    resize = _blocking(Client.resize)
    delete_job = _blocking(Client.delete_job)
    close = _blocking(Client.close)

    def commit(
        self, *, skip: bool = False, grad_scale: float = 1.0, max_grad_norm: float | None = None
    ) -> BlockingPendingStep:
        commit = self._client.commit(skip=skip, grad_scale=grad_scale, max_grad_norm=max_grad_norm)
        return BlockingPendingStep(run_blocking(commit))

    def empty(self, shape: int | Sequence[int], dtype: Any = "float32") -> Array:
        return self._client.empty(shape, dtype)

    def open_series(self, name: str, about: str = "") -> BlockingSeries:
        return BlockingSeries(self._client.open_series(name, about))

    def on_load(
        self,
        callback: Callable[[], object],
        before: Callable[[], Mapping[str, Any] | None] | None = None,
    ) -> None:
        self._client.on_load(callback, before)

    def on_save(self, callback: Callable[[], Mapping[str, Any] | None]) -> None:
        self._client.on_save(callback)

    def on_flush(self, before: Callable[[], object], after: Callable[[], object]) -> None:
        self._client.on_flush(before, after)

    def scan_rows(self, name: str) -> Iterator[tuple[Array, Array]]:
        """Yields a table's ids and rows in chunks. A row that exists throughout comes once."""
        chunks = self._client.scan_rows(name)

        async def following() -> tuple[Array, Array] | None:
            return await anext(chunks, None)

        try:
            while (chunk := run_blocking(following())) is not None:
                yield chunk
        finally:
            run_blocking(chunks.aclose())

    def mirror(self, names: Sequence[str] | None = None) -> BlockingMirror:
        return BlockingMirror(run_blocking(self._client.mirror(names)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        run_blocking(self._client.__aexit__(kind))


def connect_blocking(
    servers: str | Sequence[str] | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    mode: Mode = Sync(),
    job: str = "default",
    exists: bool | None = None,
    readonly: bool = False,
    admin: bool = False,
    timeout: float = 300,
    token: str | None = None,
    transport: str = "auto",
    compression: str | None = None,
    dispatcher: str = "balanced",
    tls: ssl.SSLContext | None = None,
    min_trainers: int = 1,
    allow_lost_steps: bool = False,
    replicas: int | None = None,
) -> BlockingClient:
    """Like `aiops.connect()`, for code without `await`."""
    return BlockingClient(run_blocking(open_client(resolve(**locals()), ThreadMonitor())))
