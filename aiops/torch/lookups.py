"""The base class of modules whose rows are in a table on the servers, and their lookups."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn

import aiops
from aiops import checks
from aiops.protocol.tables import Init, Normal, TableSpec, table_ids
from aiops.torch import pending
from aiops.torch.client import trainer
from aiops.torch.pending import Ids

# Autograd records a function only if an input requires a gradient, which ids cannot.
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class TableModule(nn.Module):
    """Looks up rows of a table, and keeps their gradients until a step commits them."""

    def __init__(
        self,
        name: str,
        dim: int,
        optimizer: aiops.Optimizer | None = None,
        *,
        padding_idx: int | None = None,
        init: Init = Normal(0.01),  # noqa: B008 (frozen)
        seed: int = 0,
        min_count: int = 1,
        ttl_steps: int | None = None,
        max_rows: int | None = None,
        max_candidates: int = TableSpec.max_candidates,
        max_accumulation: int = 100,
        device: torch.device | str | int | None = None,
        client: aiops.BlockingClient | None = None,
    ) -> None:
        super().__init__()
        settings: dict[str, Any] = {"optimizer": optimizer, "init": init, "seed": seed}
        settings |= {"min_count": min_count, "ttl_steps": ttl_steps, "max_rows": max_rows}
        settings["max_candidates"] = max_candidates
        self.name, self.dim = name, TableSpec(name, dim, **settings).dim
        self.padding_idx = None
        if padding_idx is not None:
            padding_idx = checks.integer("padding_idx", padding_idx, -(2**63), 2**64 - 1)
            self.padding_idx = int(table_ids(name, [padding_idx])[0])
        self.max_accumulation = checks.integer("max_accumulation", max_accumulation, 1, 2**31)
        self._like = torch.empty(0, dtype=torch.float32, device=device)  # It follows `.to()`.
        self.client = trainer(client)
        self._trainable = optimizer is not None and self.client.rank is not None
        self._takes_gradients = self._trainable
        if self.client.rank is not None:
            self.client.create_table(name, dim, **settings)
        pending.note_table(self.client)

    @property
    def embedding_dim(self) -> int:
        return self.dim

    def prefetch(self, ids: Any) -> None:
        """Announces the ids of the next step's lookup. Call it before this step ends."""
        self.client.prefetch_rows(self.name, self._on_host(ids).reshape(-1))

    def set_hyperparameters(self, **values: Any) -> None:
        """Changes settings of the table's optimizer, such as `lr=`, from this step on."""
        self.client.set_hyperparameters(self.name, **values)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients that no step has committed yet."""
        pending.of(self.client).drop(self.name)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes or thaws this module's lookups. A parent module's call does not reach it."""
        self._takes_gradients = self._trainable and requires_grad
        return self

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.name!r}, dim={self.dim}{padding}"

    def __getstate__(self) -> NoReturn:
        raise aiops.InvalidType(
            f"the rows of table {self.name!r} are on the servers, so its module cannot be copied "
            "or pickled; save the model's state_dict(), and the table with client.save()"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._like = fn(self._like)
        return self

    def _combine(self, ids: Ids, rows: Tensor, *args: Any) -> Tensor:
        """Makes the output from a row for each id, and from the other arguments of `forward()`."""
        raise NotImplementedError

    def _on_host(self, ids: Any) -> Ids:
        """Returns a copy of the ids, since a loader may refill its buffer before backward."""
        if isinstance(ids, Tensor):
            if ids.is_floating_point() or ids.is_nested or ids.layout != torch.strided:
                raise aiops.InvalidType(
                    f"ids of table {self.name!r} must be a plain tensor of integers, got dtype "
                    f"{ids.dtype} and layout {ids.layout}; keep them as int64 from the start, as "
                    "floats round large ids, and give bags of unequal lengths with offsets"
                )
            ids = ids.numpy(force=True)
        return table_ids(self.name, ids)

    def _output(self, ids: Ids, rows: np.ndarray[Any, Any], call: Sequence[Any]) -> Tensor:
        if rows.shape[1:] != (self.dim,):  # A readonly client has not compared the settings.
            raise aiops.Mismatch(
                f"{self.name!r} has rows of shape {rows.shape[1:]}, and this module has "
                f"dim={self.dim}; give it the dim that the table was created with"
            )
        if self.padding_idx is not None:
            rows[ids.reshape(-1) == self.padding_idx] = 0
        device = self._like.device
        if device.type == "cpu" and isinstance(call[0], Tensor):
            device = call[0].device
        anchor = _ANCHOR if self._takes_gradients else None
        rows = rows.reshape(*ids.shape, self.dim)
        tensor = _Rows.apply(anchor, self, ids, rows, device)  # type: ignore[no-untyped-call]
        return self._combine(ids, tensor, *call[1:])

    def _accumulate(self, ids: Ids, grad: Tensor) -> None:
        """Keeps a copy of a lookup's gradient, whose memory may be shared with a parameter's."""
        ids = ids.reshape(-1)
        values = grad.new_empty(grad.shape, dtype=torch.float32).copy_(grad.detach())
        values = values.view(len(ids), self.dim)
        if self.padding_idx is not None:
            kept = np.flatnonzero(ids != self.padding_idx)
            ids, values = ids[kept], values[torch.from_numpy(kept)]
        pending.of(self.client).add(self.client, self.name, ids, values)


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor | None,
        table: TableModule,
        ids: Ids,
        rows: np.ndarray[Any, Any],
        device: torch.device,
    ) -> Tensor:
        ctx.table, ctx.ids, ctx.training = table, ids, table.training
        return torch.from_numpy(rows).to(device, table._like.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        if ctx.training:
            ctx.table._accumulate(ctx.ids, grad)
        return (None,) * 5


def lookup(*calls: tuple[Any, ...]) -> list[Tensor]:
    """The outputs of several tables, fetched in one round trip. Each call is a module and the
    arguments of its `forward()`: `lookup((users, user_ids), (tags, tag_ids, offsets))`."""
    if torch.compiler.is_compiling():  # Asked late, because `disable` loads the whole compiler.
        return list(torch.compiler.disable(lookup)(*calls))
    tables = [_table_of(call) for call in calls]
    if any(table.client is not tables[0].client for table in tables):
        raise aiops.InvalidArgument("these tables have different clients; look them up apart")
    all_ids = [table._on_host(call[1]) for table, call in zip(tables, calls, strict=True)]
    # A checkpoint looks rows up again during backward.
    adds_gradients = torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1
    wanted: dict[str, list[Ids]] = {}
    for table, ids in zip(tables, all_ids, strict=True):
        if adds_gradients and table.training:
            pending.of(table.client).require_room(table.client, table.name, table.max_accumulation)
        wanted.setdefault(table.name, []).append(ids.reshape(-1))
    joined = {name: np.concatenate(parts) for name, parts in wanted.items()}
    left, outputs = dict(tables[0].client.pull_many(joined)) if calls else {}, []
    for table, ids, call in zip(tables, all_ids, calls, strict=True):
        rows, left[table.name] = left[table.name][: ids.size], left[table.name][ids.size :]
        outputs.append(table._output(ids, rows, call[1:]))
    return outputs


def tables_in(model: nn.Module) -> set[str]:
    return {module.name for module in model.modules() if isinstance(module, TableModule)}


def _table_of(call: object) -> TableModule:
    if isinstance(call, tuple) and len(call) > 1 and isinstance(call[0], TableModule):
        return call[0]
    raise aiops.InvalidType(
        "lookup() takes tuples of an Embedding or EmbeddingBag of aiops and its arguments, such "
        f"as lookup((users, user_ids), (items, item_ids)); got {type(call).__name__}"
    )
