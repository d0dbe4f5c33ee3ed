"""Groups of gradients that are averaged together."""

from __future__ import annotations

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

import aiops


class ReduceBucket:
    """One flat tensor with room for the gradients of several parameters."""

    def __init__(self, params: list[Tensor]) -> None:
        sizes = [param.numel() for param in params]
        self.flat = params[0].new_zeros(sum(sizes), requires_grad=False)
        parts = zip(params, self.flat.split(sizes), strict=True)
        self.views = {param: part.view(param.shape) for param, part in parts}

    def fill(self) -> None:
        """Copies the dense gradients in, and zeros for the parameters that have none."""
        views, grads = [], []
        for param, view in self.views.items():
            if (grad := param.grad) is None or grad.is_sparse:
                view.zero_()
            else:
                views.append(view)
                grads.append(grad.detach())
        if views:
            torch._foreach_copy_(views, grads)

    def copy_out(self, params: list[Tensor], factor: float) -> None:
        """Makes what the bucket holds, times `factor`, the gradient of these parameters."""
        if params:
            if factor != 1:
                self.flat.mul_(factor)
            grads = [dense_gradient(param) for param in params]
            torch._foreach_copy_(grads, [self.views[param] for param in params])


def group(params: Iterable[Tensor], bucket_bytes: float) -> list[list[Tensor]]:
    """Fills buckets with the parameters in the order given, which should be that of backward."""
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[Tensor], int]] = {}
    groups = []
    for param in params:
        members, nbytes = filling.pop((param.device, param.dtype), ([], 0))
        members.append(param)
        if nbytes + param.nbytes >= bucket_bytes:
            groups.append(members)
        else:
            filling[param.device, param.dtype] = members, nbytes + param.nbytes
    return groups + [members for members, _ in filling.values()]


class Buckets:
    """A model's buckets, in the order that they leave on all trainers."""

    def __init__(self, names: dict[Tensor, str], order: list[Tensor], bucket_bytes: float) -> None:
        """`order` has those of the named parameters whose gradients are expected to be dense."""
        self.order = order
        self.all = [ReduceBucket(params) for params in group(order, bucket_bytes)]
        self.index_of = {param: i for i, each in enumerate(self.all) for param in each.views}
        layout = [*names.values()], [[names[param] for param in each.views] for each in self.all]
        self.about = (
            f"{len(names)} parameters that need a gradient, in {len(self.all)} buckets, with the "
            f"checksum {zlib.crc32(ascii(layout).encode()):08x} of their names"
        )


def dense_gradient(param: Tensor) -> Tensor:
    """Returns the parameter's `.grad`, after making it dense if it is sparse or None."""
    if (grad := param.grad) is None or grad.is_sparse:
        zeros = torch.zeros_like(param)
        param.grad = grad = zeros if grad is None else zeros.add_(grad)
    return grad


def mean_of_sparse(client: aiops.BlockingClient, name: str, param: Tensor) -> Tensor:
    """Averages a sparse gradient: the trainers agree on the union of their rows, then on those."""
    assert client.rank is not None
    assert client.world_size is not None
    grad = None if param.grad is None else param.grad.detach().coalesce()
    rows = param.new_empty(0, dtype=torch.int64) if grad is None else grad.indices()[0]
    counts = torch.zeros(client.world_size, dtype=torch.int64)
    counts[client.rank] = len(rows)
    client.all_reduce(f"{name} counts", counts, "sum")
    everyones, start = rows.new_zeros(int(counts.sum())), int(counts[: client.rank].sum())
    everyones[start : start + len(rows)] = rows
    client.all_reduce(f"{name} rows", everyones, "sum")
    union = everyones.unique()
    values = param.new_zeros((len(union), *param.shape[1:]), requires_grad=False)
    if grad is not None:
        values[torch.searchsorted(union, rows)] = grad.values()
    client.all_reduce(f"{name} values", values)
    return torch.sparse_coo_tensor(
        union[None], values, param.shape, is_coalesced=True, check_invariants=False
    )
