"""Groups of gradients that are averaged together."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

import aiops

_worker = threading.local()


class ReduceBucket:
    """One flat tensor with room for the gradients of several parameters."""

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


def group(prefix: str, params: Iterable[Tensor], bucket_bytes: float) -> list[ReduceBucket]:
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
    groups += [members for members, _ in filling.values()]
    return [
        ReduceBucket(f"{prefix}/bucket {index}", members) for index, members in enumerate(groups)
    ]


class Handover:
    """Orders a tensor's use on a worker thread against the stream of the thread that fills it."""

    def __init__(self, tensor: Tensor) -> None:
        self._device = tensor.device
        self._event = (
            torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None
        )

    @contextlib.contextmanager
    def on_worker(self) -> Iterator[None]:
        """Each worker has a stream of its own, so it never waits for the rest of backward."""
        if self._event is None:
            yield
            return
        torch.cuda.set_device(self._device)  # Never set back: that would make a context on GPU 0.
        streams = vars(_worker)
        if (key := str(self._device)) not in streams:
            streams[key] = torch.cuda.Stream(self._device)
        torch.cuda.set_stream(stream := streams[key])
        stream.wait_event(self._event)
        yield
        self._event = stream.record_event()

    def take_back(self) -> None:
        if self._event is not None:
            torch.cuda.current_stream(self._device).wait_event(self._event)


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
