"""Lets `nn.SyncBatchNorm` work through the servers where torch's own does not.

Without a process group, that would silently normalise each trainer's batch alone. With one, it
refuses tensors on the CPU.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

import aiops
from aiops.torch.structure import Structure

_AddUp: TypeAlias = Callable[[str, Tensor], object]  # Sums a named tensor in place.

_backends: set[str] = set()
_links: weakref.WeakKeyDictionary[nn.Module, tuple[weakref.ref[aiops.BlockingClient], str]] = (
    weakref.WeakKeyDictionary()
)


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


@functools.cache
def allow_on_cpu(backend: str) -> None:
    """Lets SyncBatchNorm, and DDP around it, take tensors on the CPU with groups of `backend`."""
    _backends.add(backend)
    _wrap_forward()
    parallel: Any = nn.parallel.DistributedDataParallel
    check = parallel._passing_sync_batchnorm_handle

    @functools.wraps(check)
    def check_others(self: Any, module: nn.Module) -> None:
        for layer in module.modules():
            if isinstance(layer, nn.SyncBatchNorm) and _own_group(layer) is None:
                check(self, layer)

    parallel._passing_sync_batchnorm_handle = check_others


class _Sum(torch.autograd.Function):
    """The sum over all trainers. So is its gradient, since each trainer's loss depends on it."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, add_up: _AddUp, name: str) -> Tensor:
        ctx.add_up, ctx.name = add_up, name
        add_up(name, total := values.clone())
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Sum.apply(grad, ctx.add_up, f"{ctx.name}'"), None, None  # type: ignore[no-untyped-call]


def _normalise(module: Any, batch: Tensor, add_up: _AddUp, name: str) -> Tensor:
    module._check_input_dim(batch)
    x = batch.to(torch.promote_types(batch.dtype, torch.float32))
    axes, shape = [0, *range(2, x.dim())], (-1,) + (1,) * (x.dim() - 2)
    count = x.numel() // x.shape[1]
    centre = x.sum(axes) / max(count, 1)
    spread = (x - centre.view(shape)).square().sum(axes).double()
    centre = centre.double()  # The variance is a difference of these sums, which costs digits.
    own = [torch.full_like(centre, count), count * centre, spread + count * centre.square()]
    counts, sums, squares = _Sum.apply(torch.stack(own), add_up, name)  # type: ignore[no-untyped-call]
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


def _own_group(module: nn.SyncBatchNorm) -> Any:
    """Returns the module's process group, if that is of a backend that takes the CPU's tensors."""
    group = (
        (module.process_group or torch.distributed.group.WORLD) if _has_process_group() else None
    )
    return group if group is not None and group.name() in _backends else None


@functools.cache
def _wrap_forward() -> None:
    """On the class, so that a copied or pickled model carries nothing of the client."""
    forward = nn.SyncBatchNorm.forward

    @functools.wraps(forward)
    def through_the_servers(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        if self.training and input.is_cpu and (group := _own_group(self)) is not None:
            return _normalise(self, input, lambda _, total: group.allreduce(total).wait(), "")
        reference, name = _links.get(self, (None, ""))
        client = None if reference is None else reference()
        # A trainer that has just joined takes part in no collective until its first step is over.
        if client is None or client.joined_late or not self.training or _has_process_group():
            return forward(self, input)
        return _normalise(self, input, functools.partial(client.all_reduce, op="sum"), name)

    nn.SyncBatchNorm.forward = through_the_servers  # type: ignore[method-assign]
