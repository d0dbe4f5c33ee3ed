"""A module that takes the place of DistributedDataParallel."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

import aiops
from aiops.torch import buffers, parallel_checkpoint
from aiops.torch.averaging import Averager
from aiops.torch.client import is_local, trainer
from aiops.torch.frameworks import plain_trainer
from aiops.torch.replicas import Replicas
from aiops.torch.state import DATA_PARALLEL
from aiops.torch.structure import Structure


class DataParallel(nn.Module):
    """Starts from the leader's parameters and buffers. After `backward()`, each `.grad` holds the
    mean over the trainers, and the buffers are the leader's."""

    def __init__(
        self,
        module: nn.Module,
        *,
        client: aiops.BlockingClient | None = None,
        bucket_cap_mb: float = 1,
        broadcast_buffers: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise aiops.InvalidType(f"module must be an nn.Module, got {type(module).__name__}")
        if not isinstance(bucket_cap_mb, int | float) or not bucket_cap_mb >= 0:
            raise aiops.InvalidArgument(f"bucket_cap_mb must be at least 0, got {bucket_cap_mb!r}")
        self.module = module
        self._no_sync = False
        self._client = client = trainer(client)
        _require_plain_averaging(client)
        if (models := _by_client.get(client)) is None:
            models = _by_client[client] = _Models(client)
        name = models.name_of(module)
        self._replicas = replicas = Replicas(module, client, name)
        buffers.lay_out(replicas.structure)
        _meet(client, name)
        parallel_checkpoint.take_loaded(client, module, name)
        replicas.agree_on_parameters()
        replicas.agree_on_buffers()
        self._mode_is_checked = not isinstance(client.mode, aiops.Async)
        self._averager = Averager(
            replicas,
            client,
            name,
            models.series_name(name),
            bucket_cap_mb * 2**20,
            broadcast_buffers,
            models.averagers,
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        averager = self._averager
        averager.before_forward()
        if not torch.is_grad_enabled():
            return self.module(*args, **kwargs)
        if not self._mode_is_checked:
            _require_tables(self._client)
            self._mode_is_checked = True
        averager.paused = self._no_sync
        averager.follow()
        unhook = self._replicas.structure.after_materializing(averager.follow)
        try:
            output = self.module(*args, **kwargs)
        finally:
            unhook()
        for tensor in _tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda _: averager.backward_began())
        return output

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """After a forward pass inside it, backward only accumulates, until one outside."""
        before, self._no_sync = self._no_sync, True
        try:
            yield
        finally:
            self._no_sync = before

    @property
    def accepts_loss_kwargs(self) -> NoReturn:
        """Hugging Face's Trainer looks for this on each model that it is given."""
        plain_trainer.refuse_data_parallel()
        raise AttributeError("accepts_loss_kwargs")

    def __getstate__(self) -> NoReturn:
        raise aiops.InvalidType("a DataParallel cannot be copied or saved; use its .module")


class _Models:
    """The models that have been wrapped on one client, which its checkpoints hold."""

    def __init__(self, client: aiops.BlockingClient) -> None:
        self._client = weakref.proxy(client)
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._count = 0
        self._wrappers: Counter[str] = Counter()
        self.averagers: dict[int, int] = {}
        client.on_save(self._values)
        client.on_load(self._loaded, self._layouts)

    def name_of(self, model: nn.Module) -> str:
        if model not in self._names:
            self._count += 1
            self._names[model] = DATA_PARALLEL + (f" {self._count}" if self._count > 1 else "")
        return self._names[model]

    def series_name(self, name: str) -> str:
        """Each wrapper of a model gets its own, as several may take part in one backward pass."""
        self._wrappers[name] += 1
        return f"{name}/gradients" + (f" {count}" if (count := self._wrappers[name]) > 1 else "")

    def _values(self) -> dict[str, Tensor]:
        parts = (parallel_checkpoint.values_of(*each) for each in list(self._names.items()))
        return {name: value for part in parts for name, value in part.items()}

    def _layouts(self) -> dict[str, bytes]:
        return {
            name: parallel_checkpoint.layout_of(Structure(model), name).to_json()
            for model, name in list(self._names.items())
        }

    def _loaded(self) -> None:
        for model, name in list(self._names.items()):
            parallel_checkpoint.take_loaded(self._client, model, name)


_by_client: weakref.WeakKeyDictionary[aiops.BlockingClient, _Models] = weakref.WeakKeyDictionary()


def _require_plain_averaging(client: aiops.BlockingClient) -> None:
    """These settings act on what the servers apply, and here they apply nothing."""
    way_out = "or use ServerOptimizer"
    if is_local(client):
        setting = f"mode={type(client.mode).__name__}()"
    elif client.compression is not None:
        setting = f"compression={client.compression!r}"
    elif isinstance(client.mode, aiops.Sync) and client.mode.max_grad_norm is not None:
        setting, way_out = "Sync(max_grad_norm=)", "and call torch's clip_grad_norm_"
    else:
        return
    raise aiops.InvalidArgument(
        f"the client's {setting} would do nothing to the gradients of a DataParallel, which "
        f"averages them as they are in every step; connect without it, {way_out}"
    )


def _require_tables(client: aiops.BlockingClient) -> None:
    """Beside a DataParallel, Async is for tables, which may be made after the wrapper."""
    if not client.names():
        raise aiops.InvalidArgument(
            "the client's mode=Async() would do nothing: a DataParallel waits for all trainers "
            "in every step, and the job has no tables; connect without it, or use ServerOptimizer"
        )


def _meet(client: aiops.BlockingClient, name: str) -> None:
    try:
        client.all_reduce(f"{name}/start", torch.zeros(1))
    except aiops.InvalidArgument as error:
        client.close()  # They would wait for this trainer's gradients.
        raise aiops.InvalidArgument(
            "the other trainers are training already, and DataParallel cannot join them, because "
            "its optimizer's state is local; restart them all, or use ServerOptimizer"
        ) from error


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in([getattr(value, f.name, None) for f in dataclasses.fields(value)])
