"""The autograd node of an `EmbeddingBagCollection`, which pools all its features at once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import aiops
from aiops.torch import pending
from aiops.torch.embedding import EmbeddingBag
from aiops.torch.features import Feature
from aiops.torch.table_gradient import BatchRows
from aiops.torch.table_module import accumulates


@dataclass
class _Call:
    """What the node needs besides tensors. The first three go by feature."""

    modules: Sequence[EmbeddingBag]
    anchors: list[Tensor]
    bounds: list[np.ndarray[Any, Any]]
    weighted: list[int]  # The features that have weights.
    batch: aiops.RowBatch
    like: Tensor  # It has the output's device and dtype.
    _bags: list[aiops.Bags] | None = None

    def bags(self, weights: Sequence[Tensor]) -> list[aiops.Bags]:
        """Returns the same objects each time, which the batch then checks only once."""
        if self._bags is not None:
            return self._bags
        on_host = dict(zip(self.weighted, map(_on_host, weights), strict=True))
        self._bags = [
            aiops.Bags(bounds, on_host.get(at), module.mode == "mean")
            for at, (module, bounds) in enumerate(zip(self.modules, self.bounds, strict=True))
        ]
        return self._bags


def pool(
    modules: Sequence[EmbeddingBag],
    features: list[Feature],
    batch: aiops.RowBatch,
    device: torch.device,
) -> Tensor:
    """Returns the features' pooled rows side by side, in the widest of the modules' dtypes."""
    anchors: list[Tensor] = [module.anchor for module in modules]
    dtype = functools.reduce(torch.promote_types, {anchor.dtype for anchor in anchors})
    like = torch.empty(0, dtype=dtype, device=device)
    if not modules[0]._is_trainer:  # They all have one client.
        anchors = [like] * len(anchors)
    weights = {at: each.weights for at, each in enumerate(features) if each.weights is not None}
    call = _Call(modules, anchors, [each.bounds for each in features], [*weights], batch, like)
    pooled: Tensor = _Pooling.apply(*anchors, *weights.values(), call)  # type: ignore[no-untyped-call]
    return pooled


class _Pooling(torch.autograd.Function):
    """Takes each feature's anchor, then the weights, and then a `_Call`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.call = call = inputs[-1]
        ctx.save_for_backward(*(weights := inputs[len(call.modules) : -1]))
        if pools_on_host(call.like.device):
            return torch.from_numpy(call.batch.pool(call.bags(weights))).to(call.like)
        return _pool_on_device(call, dict(zip(call.weighted, weights, strict=True))).to(call.like)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, call = ctx.saved_tensors, ctx.call
        if call is None:
            raise aiops.InvalidArgument(
                "backward has been through this output of an EmbeddingBagCollection already, and "
                "has freed its rows; pass retain_graph=True the first time"
            )
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.call = None  # A script that keeps its losses must not keep all their rows.
        bags, host_grad, needed = call.bags(weights), _on_host(grad), ctx.needs_input_grad
        found: list[Tensor | None] = [None] * len(needed)
        trained: list[aiops.Bags | None] = [None] * len(bags)
        anchors: dict[str, list[Tensor]] = {}
        for at, (module, (node, _)) in enumerate(
            zip(call.modules, ctx.next_functions, strict=False)
        ):
            if not needed[at]:
                continue
            anchor, is_accumulated = call.anchors[at], accumulates(node)
            if is_accumulated and module._takes_gradient():  # Its `.grad` is set below.
                trained[at] = bags[at]
                anchors.setdefault(module.name, []).append(anchor)
                continue
            found[at] = torch.empty_like(anchor)  # DDP waits for some gradient.
            if not is_accumulated:
                module._gradient.note_autograd_grad(anchor)
        if anchors:
            client, sums = call.modules[0].client, call.batch.gradient(trained, host_grad)
            rows = [(name, own, BatchRows(sums, name)) for name, own in anchors.items()]
            pending.of(client).add(client, rows)
        for at, (feature, tensor) in enumerate(zip(call.weighted, weights, strict=True), len(bags)):
            if needed[at]:
                products = call.batch.weights_gradient(feature, bags, host_grad)
                found[at] = torch.from_numpy(products).to(tensor)
        return tuple(found)


def pools_on_host(device: torch.device) -> bool:
    return device.type == "cpu"


def _pool_on_device(call: _Call, weights: dict[int, Tensor]) -> Tensor:
    """Copies the distinct rows to the device, and pools all features of a kind in one go."""
    batch, device = call.batch, call.like.device
    kinds: dict[tuple[int, str, bool], list[int]] = {}
    for at, module in enumerate(call.modules):
        kinds.setdefault((module.dim, module.mode, at in weights), []).append(at)
    indices = []
    for features in kinds.values():
        places = [batch.places(at) for at in features]
        firsts = np.cumsum([0, *map(len, places)])
        bounds = [call.bounds[at] for at in features]
        starts = [own[:-1] - own[0] + first for own, first in zip(bounds, firsts, strict=False)]
        indices += [np.concatenate(places), np.concatenate(starts)]
    rows, *on_device = _to_device([batch.values, *indices], device)
    pooled: dict[int, Tensor] = {}
    for (dim, mode, is_weighted), features in kinds.items():
        places_there, starts_there, *on_device = on_device
        # A row may begin anywhere, so they are picked from a view that has one at every value.
        picked = (
            rows.unfold(0, dim, 1)[places_there] if len(places_there) else rows.new_zeros(1, dim)
        )
        factors = torch.cat([weights[at].to(rows) for at in features]) if is_weighted else None
        each = torch.arange(len(places_there), device=device)
        bags = functional.embedding_bag(
            each, picked, starts_there, mode=mode, per_sample_weights=factors
        )
        pooled.update(
            zip(features, bags.view(len(features), len(call.bounds[0]) - 1, dim), strict=True)
        )
    return torch.cat([pooled[at] for at in range(len(call.modules))], 1)


def _to_device(arrays: list[np.ndarray[Any, Any]], device: torch.device) -> list[Tensor]:
    """Copies flat arrays through one pinned buffer, without waiting for the device."""
    sizes = [each.nbytes + -each.nbytes % 8 for each in arrays]
    is_cuda = device.type == "cuda"
    staged = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
    for part, array in zip(staged.split(sizes), arrays, strict=True):
        part.numpy()[: array.nbytes] = array.view(np.uint8)
    parts = staged.to(device, non_blocking=is_cuda).split(sizes)
    return [
        part[: array.nbytes].view(getattr(torch, array.dtype.name))
        for part, array in zip(parts, arrays, strict=True)
    ]


def _on_host(tensor: Tensor) -> np.ndarray[Any, Any]:
    """Returns it as float32. From a GPU it comes through pinned memory, which is faster."""
    if not tensor.is_cuda:
        return tensor.detach().float().numpy(force=True)
    pinned = torch.empty(tensor.shape, dtype=torch.float32, device="cpu", pin_memory=True)
    return pinned.copy_(tensor.detach().float()).numpy()
