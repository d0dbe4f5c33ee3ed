"""Lets `nn.SyncBatchNorm` work through the servers, where there is no process group.

torch's own would then silently normalise each trainer's batch alone.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

import aiops
from aiops.torch.structure import Structure

_links: weakref.WeakKeyDictionary[nn.Module, tuple[weakref.ref[aiops.BlockingClient], str]] = (
    weakref.WeakKeyDictionary()
)
_in_step: weakref.WeakSet[aiops.BlockingClient] = weakref.WeakSet()


def note_in_step(client: aiops.BlockingClient) -> None:
    """Notes that a trainer which joined late is at the same place in its step as the others."""
    _in_step.add(client)


def link(client: aiops.BlockingClient, prefix: str, structure: Structure, lock_step: bool) -> None:
    """Has the model's SyncBatchNorms use `client`, which needs trainers that are in `lock_step`."""
    if client.world_size == 1 or _has_process_group():
        return
    for path, module in sorted(structure.modules.items()):
        if not isinstance(module, nn.SyncBatchNorm):
            continue
        if not lock_step:
            raise aiops.InvalidArgument(
                f"{path!r} is a SyncBatchNorm, which waits for all trainers in every step, and "
                f"in {type(client.mode).__name__} they go at their own pace; use BatchNorm, or Sync"
            )
        _links[module] = weakref.ref(client), f"{prefix}/{path} statistics"
        _wrap_forward()


class _Sum(torch.autograd.Function):
    """The sum over all trainers. So is its gradient, since each trainer's loss depends on it."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, client: aiops.BlockingClient, name: str) -> Tensor:
        ctx.client, ctx.name = client, name
        client.all_reduce(name, total := values.clone(), "sum")
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Sum.apply(grad, ctx.client, f"{ctx.name}'"), None, None  # type: ignore[no-untyped-call]


def _normalise(module: Any, batch: Tensor, client: aiops.BlockingClient, name: str) -> Tensor:
    module._check_input_dim(batch)
    x = batch.to(torch.promote_types(batch.dtype, torch.float32))
    axes, shape = [0, *range(2, x.dim())], (-1,) + (1,) * (x.dim() - 2)
    count = x.numel() // x.shape[1]
    centre = x.sum(axes) / max(count, 1)
    spread = (x - centre.view(shape)).square().sum(axes).double()
    centre = centre.double()  # The variance is a difference of these sums, which costs digits.
    own = [torch.full_like(centre, count), count * centre, spread + count * centre.square()]
    counts, sums, squares = _Sum.apply(torch.stack(own), client, name)  # type: ignore[no-untyped-call]
    mean = sums / counts
    variance = squares / counts - mean.square()
    if module.track_running_stats:
        with torch.no_grad():
            module.num_batches_tracked += 1
            rate = (
                1 / module.num_batches_tracked.double()
                if module.momentum is None
                else module.momentum
            )
            module.running_mean += rate * (mean - module.running_mean)
            module.running_var += rate * (variance * counts / (counts - 1) - module.running_var)
    x = (x - mean.to(x.dtype).view(shape)) * (variance + module.eps).rsqrt().to(x.dtype).view(shape)
    x = x if module.weight is None else x * module.weight.view(shape)
    output: Tensor = x if module.bias is None else x + module.bias.view(shape)
    return output.to(batch.dtype)


def _has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


@functools.cache
def _wrap_forward() -> None:
    """On the class, so that a copied or pickled model carries nothing of the client."""
    forward = nn.SyncBatchNorm.forward

    @functools.wraps(forward)
    def through_the_servers(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        reference, name = _links.get(self, (None, ""))
        client = None if reference is None else reference()
        # A trainer that has just joined takes part in no collective until its first step is over.
        is_apart = client is not None and client.joined_late and client not in _in_step
        if client is None or is_apart or not self.training or _has_process_group():
            return forward(self, input)
        return _normalise(self, input, client, name)

    nn.SyncBatchNorm.forward = through_the_servers  # type: ignore[method-assign]
