"""A module that takes the place of DistributedDataParallel."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

import aiops
from aiops.torch.averaging import Averager
from aiops.torch.buffers import PackedBuffers
from aiops.torch.client import trainer

_numbers: weakref.WeakKeyDictionary[aiops.BlockingClient, Iterator[int]] = (
    weakref.WeakKeyDictionary()
)


class DataParallel(nn.Module):
    """Starts from rank 0's parameters and buffers. After `backward()`, each `.grad` holds the mean
    over the trainers, and the buffers are those of the lowest rank."""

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
        client, buffers = trainer(client), PackedBuffers(module)
        name = f"model {next(_numbers.setdefault(client, itertools.count()))}"
        _require_same_count(client, name, module)
        for index, param in enumerate(module.parameters()):
            client.broadcast(f"{name}/parameter {index}", param, root=None)
        client.broadcast(f"{name}/buffers", buffers.pack(), root=None)
        buffers.unpack()
        shared = buffers if broadcast_buffers else None
        self._averager = Averager(module, client, name, bucket_cap_mb * 2**20, shared)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        averager = self._averager
        averager.before_forward()
        if torch.is_grad_enabled():
            averager.paused = self._no_sync
        output = self.module(*args, **kwargs)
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

    def __getstate__(self) -> NoReturn:
        raise aiops.InvalidType("a DataParallel cannot be copied or saved; use its .module")


def _require_same_count(client: aiops.BlockingClient, name: str, module: nn.Module) -> None:
    """Else the trainers would wait for each other in different broadcasts."""
    count = len(list(module.parameters()))
    extremes = torch.tensor([count, -count])
    try:
        client.all_reduce(f"{name}/count", extremes, "max")
    except aiops.InvalidArgument as error:
        client.close()  # They would wait for this trainer's gradients.
        raise aiops.InvalidArgument(
            "the other trainers are training already, and DataParallel cannot join them, because "
            "its optimizer's state is local; restart them all, or use ServerOptimizer"
        ) from error
    most, fewest = extremes.abs().tolist()
    if most != fewest:
        raise aiops.Mismatch(
            f"one trainer's model has {fewest} parameters and another's {most}; build the same "
            "model on all"
        )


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
