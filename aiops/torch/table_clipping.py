"""Clipping of tables' gradients, of which each of several trainers has only its own share.

Beside DDP or `DataParallel`, `clip_grad_norm_()` must find the same norm on every trainer, that of
the mean. The tables' mean is not known before the step, so the trainers work it out on demand.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

import aiops
from aiops.torch.callers import frames
from aiops.torch.table_gradient import TableGradient

_CLIPPERS = ("torch.nn.utils.clip_grad", "accelerate.accelerator")  # Modules that have their own.


@dataclass
class DenseOptimizers:
    """What trains the dense layers beside one client's tables."""

    on_servers: weakref.WeakSet[object] = field(default_factory=weakref.WeakSet)
    local: bool = False  # Known only once one has stepped.
    mean_factor: float = 1.0  # Below 1 where trainers that have run out of data count as zeros.


class TableClipping:
    """Gives `clip_grad_norm_()` the mean over trainers, and refuses other ways to clip."""

    def __init__(
        self,
        client: aiops.BlockingClient,
        tables: Mapping[str, TableGradient],
        dense: DenseOptimizers,
    ) -> None:
        self._client, self._tables, self._dense = weakref.proxy(client), tables, dense
        self._means: dict[str, Tensor] | None = None

    def mean_to_clip(self, name: str) -> Tensor | None:
        if not self._is_clipping_the_mean():
            return None
        if self._means is None:
            self._means = self._average()
        return self._means[name]

    def before_edit(self, name: str, alike: bool) -> None:
        self.forget_means()
        if self._client.world_size == 1 or self._is_clipping_the_mean():
            return
        if alike or _inside_clip_grad_norm(limited=False):
            return
        if isinstance(self._client.mode, aiops.Sync):
            raise aiops.InvalidArgument(
                f"each trainer has only its own share of the gradient of table {name!r}, so it "
                "cannot be clamped, or scaled by a norm computed from it; beside a local "
                "optimizer call torch.nn.utils.clip_grad_norm_(), and with a ServerOptimizer, "
                "optimizer.clip_grad_norm_()"
            )
        if self._dense.local and not self._dense.on_servers:
            raise aiops.InvalidArgument(
                f"in Async each trainer clips with its own gradient of table {name!r}, so the "
                "local optimizers' replicas would drift apart; use Sync, or clip only the "
                "parameters with numel() > 0"
            )

    def forget_means(self) -> None:
        """Called whenever a table's gradient changes."""
        self._means = None

    def _is_clipping_the_mean(self) -> bool:
        """Under a ServerOptimizer it is not, as the dense gradients are no means either."""
        client = self._client
        shared = client.world_size != 1 and isinstance(client.mode, aiops.Sync)
        return shared and not self._dense.on_servers and _inside_clip_grad_norm()

    def _average(self) -> dict[str, Tensor]:
        """Returns each table's mean gradient, in three collectives however many there are."""
        client, names = self._client, sorted(self._tables)
        own = [self._tables[name].total() for name in names]
        counts = np.zeros((len(names), client.world_size), np.int64)
        counts[:, client.rank] = [len(rows.ids) for rows in own]
        client.all_reduce("clip_grad_norm_: counts of table ids", counts, "sum")
        ids = np.zeros(counts.sum(), np.int64)
        by_table = np.split(ids, counts.sum(1).cumsum()[:-1])
        for rows, everyones, row in zip(own, by_table, counts, strict=True):
            everyones[row[: client.rank].sum() :][: len(rows.ids)] = rows.ids
        client.all_reduce("clip_grad_norm_: table ids", ids, "sum")
        unions = [np.unique(everyones) for everyones in by_table]
        shapes = [(len(ids), rows.values.shape[1]) for ids, rows in zip(unions, own, strict=True)]
        sizes = [math.prod(shape) for shape in shapes]
        flat = torch.zeros(sum(sizes), dtype=torch.float32, device="cpu")
        means = [part.view(shape) for part, shape in zip(flat.split(sizes), shapes, strict=True)]
        for rows, union, mean in zip(own, unions, means, strict=True):
            mean[torch.from_numpy(np.searchsorted(union, rows.ids))] = rows.values.cpu()
        client.all_reduce("clip_grad_norm_: table gradients", flat)
        flat *= self._dense.mean_factor
        return dict(zip(names, means, strict=True))


def _inside_clip_grad_norm(limited: bool = True) -> bool:
    """Says whether a `clip_grad_norm_()` is running, with a finite limit or without one.

    Every trainer calls it with a limit. Any other norm may be one trainer's logging, which a
    collective would block.
    """
    for frame in frames():
        module = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "clip_grad_norm_" and module in _CLIPPERS:
            return math.isfinite(frame.f_locals["max_norm"]) == limited
    return False
