"""The base class of modules whose rows are in a table on the servers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

import aiops
from aiops import checks
from aiops.protocol.columns import Column
from aiops.protocol.ids import table_column, table_ids
from aiops.protocol.tables import Init, Normal, TableSpec
from aiops.torch import anchors, pending, table_settings
from aiops.torch.client import Readable, readable
from aiops.torch.table_gradient import Ids, Rows
from aiops.torch.table_state import MAX_STATE_BYTES, TableState

F = TypeVar("F", bound=Callable[..., Any])


class TableModule(nn.Module):
    """Looks up rows of a table, and keeps their gradients until a step commits them.

    Its only parameter, `anchor`, is empty. Freezing it, or zeroing or clipping its `.grad`, acts on
    the table. Its device and dtype are those of the output.
    """

    anchor: nn.Parameter

    @table_settings.checking_options
    def __init__(
        self,
        name: str,
        dim: int,
        optimizer: aiops.Optimizer | None = None,
        *,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = True,
        init: Init = Normal(0.01),  # noqa: B008 (frozen)
        seed: int | None = None,
        min_count: int = 1,
        ttl_steps: int | None = None,
        max_rows: int | None = None,
        max_candidates: int = TableSpec.max_candidates,
        max_accumulation: int = 100,
        max_state_bytes: int = MAX_STATE_BYTES,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        client: Readable | None = None,
    ) -> None:
        super().__init__()
        settings: dict[str, Any] = {"optimizer": optimizer, "init": init}
        settings |= {"min_count": min_count, "ttl_steps": ttl_steps, "max_rows": max_rows}
        settings["max_candidates"] = max_candidates
        self.name, self.dim = name, TableSpec(name, dim, **settings).dim
        self.padding_idx = None
        if padding_idx is not None:
            padding_idx = checks.integer("padding_idx", padding_idx, -(2**63), 2**64 - 1)
            self.padding_idx = int(table_ids(name, [padding_idx])[0])
        self.max_norm = None if max_norm is None else checks.number("max_norm", max_norm)
        if norm_type != math.inf:
            norm_type = checks.number("norm_type", norm_type, positive=True)
        self.norm_type = norm_type
        self.scale_grad_by_freq = checks.flag("scale_grad_by_freq", scale_grad_by_freq)
        if not checks.flag("sparse", sparse):
            table_settings.require_same_when_dense(name, optimizer)
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise aiops.InvalidType(f"dtype must be a floating-point dtype of torch, got {dtype!r}")
        self.max_accumulation = checks.integer("max_accumulation", max_accumulation, 1, 2**31)
        max_state_bytes = checks.integer("max_state_bytes", max_state_bytes, 0, 2**63)
        like = torch.empty(0, dtype=dtype or torch.float32, device=device)
        self.source = source = readable(client)
        self._is_trainer = isinstance(source, aiops.BlockingClient) and source.rank is not None
        self._has_optimizer, self._has_rows = optimizer is not None, False
        if max_norm is not None and self._is_trainer:
            table_settings.require_renorm_possible(name, self.client.mode, min_count)
        if self._is_trainer:
            with table_settings.hyperparameters(self.client).declaring(name, optimizer):
                self.client.create_table(name, dim, seed=seed, **settings)
        self._state = TableState(source, name, self.dim, max_state_bytes)
        # Not through register_parameter(), which some libraries patch to make copies.
        self._parameters["anchor"] = anchors.new_anchor().requires_grad_(self._is_trainer)  # type: ignore[assignment]
        if self._is_trainer:
            self._gradient = pending.of(self.client).track(name, self.dim, self.anchor)
            pending.note_table(self.client)
        self._apply(lambda _: like)

    @classmethod
    def from_pretrained(cls, *args: object, **options: object) -> NoReturn:
        """Raises, as a table needs a name and an optimizer of its own."""
        raise aiops.InvalidType(
            f"{cls.__name__} has no from_pretrained(); {table_settings.LOAD_WEIGHTS}"
        )

    @property
    def client(self) -> aiops.BlockingClient:
        if not isinstance(self.source, aiops.BlockingClient):
            raise AttributeError("client")  # Not an error of aiops, so that hasattr() works.
        return self.source

    @property
    def embedding_dim(self) -> int:
        return self.dim

    def prefetch(self, ids: Any) -> None:
        """Announces the ids of the next step's lookup. Call it before this step ends. On a
        readonly client, which takes no steps, it does nothing."""
        uncompiled(self._prefetch)(ids)

    def set_hyperparameters(self, **values: Any) -> None:
        """Changes settings of the table's optimizer, such as `lr=`, from this step on."""
        self._require_trainer()
        table_settings.hyperparameters(self.client).set(self.name, values)

    def torch_optimizer(self) -> torch.optim.Optimizer:
        """Returns an optimizer for torch's schedulers. Its one param group has the settings of the
        table's optimizer, and each commit sends those that have changed."""
        return torch_optimizer([self])

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients that no step has committed yet, even after a local optimizer's."""
        if self._is_trainer:
            pending.of(self.client).drop(self.name)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.name!r}, dim={self.dim}{padding}"

    def __getstate__(self) -> NoReturn:
        raise aiops.InvalidType(
            f"the module of table {self.name!r} cannot be copied or pickled, as a copy would share "
            "its rows on the servers; copy or save the model's state_dict(), and for a second "
            "model that stays as it is, load that into one whose tables have other names"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves the anchor in place, where torch might replace it with an unmarked parameter."""
        with torch.inference_mode(False):
            like = fn(self.anchor.data)
            device = "cpu" if like.is_meta else like.device
            empty = torch.empty(0, dtype=like.dtype, device=device)
            if self._is_trainer:
                self._gradient.move(self.anchor, empty)
            else:
                self.anchor.data = empty
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}anchor"]
        for key, value in self._state.entries().items():
            destination[prefix + key] = value

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, missing: Any, *args: Any
    ) -> None:
        # A subclass may have parameters, buffers and layers beside the table.
        others = {*self._parameters, *self._buffers, *self._modules, "_extra_state"}
        keys = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
        own = {key: state_dict[prefix + key] for key in keys if key.split(".")[0] not in others}
        if own:
            self._state.load(own)
        else:
            self._state.note_absence()
        rest = {prefix + key: state_dict[prefix + key] for key in {*keys} - {*own, "anchor"}}
        super()._load_from_state_dict(rest, prefix, metadata, strict, missing, *args)
        missing[:] = [key for key in missing if key != f"{prefix}anchor"]

    def _combine(self, ids: Column, rows: Tensor, input: Any, *args: Any) -> Tensor:
        """Makes the output from a row for each id, and from the arguments of `forward()`."""
        raise NotImplementedError

    def _require_trainer(self) -> None:
        if not self._is_trainer:
            raise aiops.InvalidArgument(
                f"table {self.name!r} is read through a readonly client, a mirror or a checkpoint, "
                "which cannot change its optimizer; make the module with a trainer's client"
            )

    def _prefetch(self, ids: Any) -> None:
        if self._is_trainer:
            self.client.prefetch_rows(self.name, self._on_host(ids).values)

    def _on_host(self, ids: Any) -> Column:
        """Returns a copy of the ids, since a loader may refill its buffer before backward."""
        if type(ids) is Tensor and ids.dtype is torch.int64 and ids.layout is torch.strided:
            if not ids.is_nested:  # The usual case, which a collection meets for each feature.
                return Column(ids.numpy(force=True).copy())
        elif _is_masked(ids):
            raise aiops.InvalidType(
                f"ids of table {self.name!r} are masked; fill the masked places with the module's "
                "padding_idx"
            )
        return table_column(self.name, ids)

    def _device_for(self, ids: object) -> torch.device:
        """Returns the output's device: the module's, or if that is the CPU, that of its ids."""
        device = self.anchor.device
        return ids.device if device.type == "cpu" and isinstance(ids, Tensor) else device

    def _in_graph(self, ids: Ids, rows: np.ndarray[Any, Any], device: torch.device) -> Tensor:
        """Makes a tensor of the row of each id, whose gradient comes back to this module."""
        if self.padding_idx is not None:
            rows[ids.reshape(-1) == self.padding_idx] = 0
        if self.max_norm is not None:
            self._renorm(ids.reshape(-1), rows, self.max_norm)
        anchor = self.anchor if self._is_trainer else None
        rows = rows.reshape(*ids.shape, self.dim)
        tensor: Tensor = _Lookup.apply(anchor, self, ids, rows, device)  # type: ignore[no-untyped-call]
        return tensor

    def _renorm(self, ids: Ids, rows: np.ndarray[Any, Any], max_norm: float) -> None:
        """Shrinks the rows that are longer than `max_norm`, here and in the table."""
        norms = np.linalg.norm(rows, self.norm_type, axis=1, keepdims=True)
        if len(long := np.flatnonzero(norms > max_norm)):
            rows[long] *= max_norm / (norms[long] + 1e-7)
            if self._is_trainer:
                self.client.assign_rows(self.name, ids[long], rows[long])

    def _accumulate(self, ids: Ids, grad: Tensor) -> None:
        """Keeps a copy of a lookup's gradient, whose memory may be shared with a parameter's."""
        if not self._takes_gradient():
            return
        ids = ids.reshape(-1)
        values = grad.new_empty(grad.shape, dtype=torch.float32).copy_(grad.detach())
        values = values.view(len(ids), self.dim)
        if self.padding_idx is not None:
            kept = np.flatnonzero(ids != self.padding_idx)
            ids, values = ids[kept], values[torch.from_numpy(kept)]
        if self.scale_grad_by_freq:
            _, inverse, counts = np.unique(ids, return_inverse=True, return_counts=True)
            values /= torch.from_numpy(counts[inverse, None]).to(values.device)
        pending.of(self.client).add(self.client, [(self.name, [self.anchor], Rows(ids, values))])

    def _takes_gradient(self) -> bool:
        """Raises for a table without an optimizer, unless it has rows, such as pretrained ones."""
        if self._has_optimizer:
            return True
        self._has_rows = self._has_rows or self.client.count_rows(self.name) > 0
        if not self._has_rows:
            raise aiops.InvalidArgument(
                f"table {self.name!r} has neither an optimizer nor any rows, so it would stay "
                "random, as torch's optimizers do not train it; give it one, such as "
                "optimizer=aiops.Adagrad(lr=0.05), or load its rows, or call requires_grad_(False)"
            )
        return False


class _Lookup(torch.autograd.Function):
    """Puts fetched rows into the graph, and hands their gradient to the module."""

    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor | None,
        table: TableModule,
        ids: Ids,
        rows: np.ndarray[Any, Any],
        device: torch.device,
    ) -> Tensor:
        ctx.table, ctx.ids = table, ids
        return torch.from_numpy(rows).to(device, table.anchor.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table = ctx.table
        if accumulates(ctx.next_functions[0][0]):
            table._accumulate(ctx.ids, grad)
        else:
            table._gradient.note_autograd_grad(table.anchor)
        return torch.empty_like(table.anchor), None, None, None, None  # DDP waits for this one.


def accumulates(node: Any) -> bool:
    """Says whether this backward pass adds to the `.grad` of the node's parameter."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It is raised for the inputs of autograd.grad().
        return False


def torch_optimizer(modules: Sequence[TableModule]) -> torch.optim.Optimizer:
    """Returns the optimizer of these modules' tables, which have one client."""
    modules[0]._require_trainer()
    anchors = [(module.name, module.anchor) for module in modules]
    return table_settings.hyperparameters(modules[0].client).torch_optimizer(anchors)


def _is_masked(ids: Any) -> bool:
    if isinstance(ids, np.ma.MaskedArray):  # is_masked() alone would take pandas' nulls for masks.
        return bool(np.ma.is_masked(ids))
    return isinstance(ids, torch.masked.MaskedTensor)


def uncompiled(function: F) -> F:
    """Keeps `torch.compile` out of a function. Call it late, as `disable` loads the compiler."""
    return cast(F, torch.compiler.disable(function)) if torch.compiler.is_compiling() else function
