"""The counterparts of torch's Embedding and EmbeddingBag, for any 64-bit id."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import aiops
from aiops import checks
from aiops.protocol import columns
from aiops.protocol.columns import Column
from aiops.torch.lookups import lookup
from aiops.torch.table_gradient import Ids
from aiops.torch.table_module import TableModule
from aiops.torch.table_settings import checking_options


class Embedding(TableModule):
    """Looks up rows of the table `name`, which it creates as `create_table()` does.

    `ServerOptimizer.step()` or `aiops.torch.step()` commits its gradients. `padding_idx` is an id,
    not a position: it gives zeros, and never gets a gradient or a row.
    """

    def forward(self, input: Any) -> Tensor:
        return lookup((self, input))[0]

    def _combine(self, ids: Column, rows: Tensor, input: Any, *args: Any) -> Tensor:
        if args:
            raise aiops.InvalidType(f"the Embedding {self.name!r} takes only ids; use EmbeddingBag")
        if ids.offsets is None:
            return rows
        # torch takes two jagged shapes for the same only if they have one tensor of offsets.
        if not columns.is_jagged(input) or (offsets := input.contiguous().offsets())[0]:
            offsets = torch.from_numpy(ids.offsets)
        return torch.nested.nested_tensor_from_jagged(rows, offsets.to(rows.device))


class EmbeddingBag(TableModule):
    """Reduces each bag of rows to its "sum", "mean" or "max". Other arguments are `Embedding`'s."""

    @checking_options
    def __init__(
        self,
        name: str,
        dim: int,
        optimizer: aiops.Optimizer | None = None,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        mode = checks.choice("mode", mode, ("sum", "mean", "max"))
        include_last_offset = checks.flag("include_last_offset", include_last_offset)
        if mode == "max" and options.get("scale_grad_by_freq"):
            raise aiops.InvalidArgument("mode='max' cannot have scale_grad_by_freq, as in torch")
        super().__init__(name, dim, optimizer, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: Any, offsets: Any = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Reduces the bags of `input`: its rows, which may be jagged or a column's lists, or its
        parts between `offsets` if it is flat."""
        return lookup((self, input, offsets, per_sample_weights))[0]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def _combine(self, ids: Column, rows: Tensor, input: Any, *args: Any) -> Tensor:
        if len(args) > 2:
            raise aiops.InvalidType(
                f"the EmbeddingBag {self.name!r} takes ids, offsets and per_sample_weights; got "
                f"{1 + len(args)} arguments"
            )
        return self._reduce(ids.values, rows, *self._bags(ids, *args))

    def _bags(
        self, ids: Column, offsets: Any = None, weights: Any = None
    ) -> tuple[Ids, Tensor | None]:
        """Checks the arguments of `forward()`, and returns the bags' bounds and flat weights."""
        values, bounds = ids
        if bounds is None:
            return self._bounds(values, offsets), self._weights(values, weights)
        if offsets is not None:
            raise aiops.InvalidArgument(
                f"ragged ids of {self.name!r} take no offsets, as their lists are the bags"
            )
        if values.ndim != 1:
            raise aiops.InvalidArgument(
                f"each bag of {self.name!r} must be a flat list of ids, got entries of shape "
                f"{values.shape[1:]}; flatten them"
            )
        return bounds, self._weights(values, weights, bounds)

    def _reduce(self, ids: Ids, rows: Tensor, bounds: Ids, weights: Tensor | None) -> Tensor:
        places, padding = np.arange(ids.size), None
        if self.padding_idx is not None and len(padded := np.flatnonzero(ids == self.padding_idx)):
            places[padded] = padding = int(padded[0])
        rows = rows.view(ids.size, self.dim)
        return functional.embedding_bag(
            torch.from_numpy(places).to(rows.device),
            rows,
            torch.from_numpy(bounds[:-1]).to(rows.device),
            mode=self.mode,
            # Under autocast they come in 16 bits.
            per_sample_weights=None if weights is None else weights.to(rows),
            padding_idx=padding,
        )

    def _bounds(self, ids: Ids, offsets: Any) -> Ids:
        """Returns where each bag starts and the last ends. torch's kernels would trust offsets."""
        what = f"the offsets of {self.name!r}"
        if offsets is None and ids.shape == (
            0,
        ):  # An empty column does not show that it has lists.
            return np.zeros(1, np.int64)
        if ids.ndim != (2 if offsets is None else 1):
            raise aiops.InvalidArgument(
                f"the EmbeddingBag {self.name!r} takes 2-D ids, or 1-D ids with offsets; got shape "
                f"{ids.shape} {'without' if offsets is None else 'with'} offsets"
            )
        if offsets is None:
            return np.asarray(np.arange(len(ids) + 1) * ids.shape[1])
        if not isinstance(offsets, (Tensor, list, tuple)):
            offsets = columns.read(what, offsets).values.copy()
        try:
            array = torch.as_tensor(offsets).cpu()
        except (TypeError, ValueError, RuntimeError) as error:
            raise aiops.InvalidType(f"{what} must be a 1-D tensor of integers: {error}") from None
        if array.numel() and (array.is_floating_point() or array.dtype == torch.bool):
            raise aiops.InvalidType(f"{what} must be integers, got {array.dtype}; use .long()")
        if array.ndim != 1:
            raise aiops.InvalidArgument(f"{what} must be 1-D, got shape {tuple(array.shape)}")
        bounds: Ids = array.long().numpy()
        bounds = np.append(bounds, np.full(int(not self.include_last_offset), ids.size))
        if not len(bounds) or bounds[0] or bounds[-1] != ids.size or (np.diff(bounds) < 0).any():
            end = "end at" if self.include_last_offset else "stay within"
            raise aiops.InvalidArgument(
                f"{what} must start at 0, never fall, and {end} the number of ids, {ids.size}; "
                f"got {np.array2string(array.numpy(), threshold=8)}"
            )
        return bounds

    def _weights(self, ids: Ids, weights: Any, lists: Ids | None = None) -> Tensor | None:
        """Returns flat weights. `lists` has the offsets of ragged ids."""
        if weights is None:
            return None
        what = f"per_sample_weights of {self.name!r}"
        if self.mode != "sum":
            raise aiops.InvalidArgument(f"{what} need mode='sum', and it has mode={self.mode!r}")
        tensor, own_lists = _read_weights(what, weights)
        if own_lists is not None:
            if lists is None and ids.ndim == 2:
                lists, ids = self._bounds(ids, None), ids.reshape(-1)
            if lists is not None:
                _require_same_lists(what, lists, own_lists)
        if tensor.shape != ids.shape:
            raise aiops.Mismatch(
                f"{what} must have the ids' shape {ids.shape}, got {tuple(tensor.shape)}"
            )
        return tensor.reshape(-1)


def _read_weights(what: str, weights: Any) -> tuple[Tensor, Ids | None]:
    """Returns a plain tensor, which keeps the weights' graph, and the offsets of ragged ones."""
    if isinstance(weights, Tensor):
        if weights.layout != torch.jagged:
            return weights, None
        flat, offsets = columns.jagged_parts(what, weights)
        bounds = offsets.numpy(force=True)
        return flat[int(bounds[0]) : int(bounds[-1])], bounds - bounds[0]
    values, lists = columns.read(what, weights)
    if values.dtype.kind == "O":
        kinds = set(map(type, values.flat))
    else:
        kinds = {values.dtype.type} if values.size else set()
    if others := [kind.__name__ for kind in kinds if not issubclass(kind, numbers.Real)]:
        raise aiops.InvalidType(
            f"{what} must be a tensor or a column of numbers, got {min(others)}"
        )
    return torch.from_numpy(values.astype(np.float32, order="C")), lists


def _require_same_lists(what: str, of_ids: Ids, of_weights: Ids) -> None:
    if len(of_ids) != len(of_weights):
        raise aiops.Mismatch(
            f"{what} must have a list for each of the {len(of_ids) - 1} bags, got "
            f"{len(of_weights) - 1}"
        )
    wanted, got = np.diff(of_ids), np.diff(of_weights)
    for bag in np.flatnonzero(wanted != got):
        raise aiops.Mismatch(
            f"{what} must have a weight for each id, and bag {bag} has {wanted[bag]} ids and "
            f"{got[bag]} weights"
        )
