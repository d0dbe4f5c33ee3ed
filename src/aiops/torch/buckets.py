"""Groups of gradients that are averaged together."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

import aiops


class Bucket:
    def __init__(self, name: str, params: list[Tensor]) -> None:
        self.name, self.params = name, params
        sizes = [param.numel() for param in params]
        self.flat = params[0].new_zeros(sum(sizes), requires_grad=False)
        parts = zip(params, self.flat.split(sizes), strict=True)
        self.views = {param: part.view(param.shape) for param, part in parts}

    def fill(self) -> None:
        for param, view in self.views.items():
            if param.grad is None or param.grad.is_sparse:
                view.zero_()
            else:
                view.copy_(param.grad.detach())


def group(prefix: str, params: Iterable[Tensor], bucket_bytes: float) -> list[Bucket]:
    """In the order given, which should be that of backward."""
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[Tensor], int]] = {}
    groups = []
    for param in params:
        members, nbytes = filling.pop((param.device, param.dtype), ([], 0))
        members.append(param)
        if nbytes + param.nbytes >= bucket_bytes:
            groups.append(members)
        else:
            filling[param.device, param.dtype] = members, nbytes + param.nbytes
    groups += [members for members, _ in filling.values()]
    return [Bucket(f"{prefix}/bucket {index}", members) for index, members in enumerate(groups)]


@dataclass(frozen=True)
class Handover:
    """Orders a tensor's use on a worker thread against the stream of the thread that made it."""

    stream: torch.cuda.Stream | None

    @classmethod
    def of(cls, tensor: Tensor, streams: dict[str, torch.cuda.Stream], name: str) -> Handover:
        if not tensor.is_cuda:
            return cls(None)
        if name not in streams or streams[name].device != tensor.device:
            streams[name] = torch.cuda.Stream(tensor.device)
        streams[name].wait_stream(torch.cuda.current_stream(tensor.device))
        return cls(streams[name])

    def on_worker(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self.stream is None else torch.cuda.stream(self.stream)

    def take_back(self) -> None:
        if self.stream is not None:
            torch.cuda.current_stream(self.stream.device).wait_stream(self.stream)


def mean_of_sparse(client: aiops.BlockingClient, name: str, param: Tensor) -> Tensor:
    """The trainers first agree on the union of their rows, then average those."""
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
