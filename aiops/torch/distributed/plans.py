"""Spells out each of torch's collectives as routes between ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import aiops
from aiops.torch.distributed.errors import InvalidArgument, InvalidType

_OPS = {
    "SUM": "sum",
    "PREMUL_SUM": "sum",
    "AVG": "mean",
    "PRODUCT": "product",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}


class Plan:
    """One rank's part in one call: its routes, and what is left to do once they have ended.

    Values travel in the order of their indices, so ranks may differ in their tensors' strides.
    """

    def __init__(self, call: str, rank: int, size: int, outputs: Sequence[Tensor]) -> None:
        self.call, self.rank, self.size = call, rank, size
        self.routes: list[aiops.Route] = []
        self.outputs = outputs
        self.before: list[Plan] = []  # Other collectives that it is made of.
        self.afterwards: list[Callable[[], object]] = []

    def finish(self) -> None:
        while self.afterwards:
            self.afterwards.pop(0)()

    def source(self, tensor: Tensor) -> Tensor:
        """Returns the tensor's values, flat and if possible uncopied."""
        return self._dense(tensor).resolve_conj().resolve_neg().contiguous().view(-1)

    def target(self, tensor: Tensor) -> Tensor:
        """Returns a flat tensor whose values are the tensor's once the call has ended."""
        tensor = self._dense(tensor)
        if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
            return tensor.view(-1)
        if any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)):
            raise InvalidArgument(f"{self.call} writes to an expanded tensor; pass a clone")
        twin = tensor.new_empty(tensor.shape)
        self.afterwards.append(lambda: tensor.copy_(twin))
        return twin.view(-1)

    def move(
        self, sender: int, receiver: int | None, source: Tensor | None, target: Tensor | None
    ) -> None:
        """Copies the sender's `source` to the `target` of one rank, or with None, of all."""
        if sender != self.rank:
            assert target is not None
            self.routes.append(aiops.Route(sender, receiver, target=sendable(self.target(target))))
            return
        assert source is not None
        values = self.source(source)
        if target is not None and target is not source:
            self._copy(values, target)
        if receiver != sender:
            self.routes.append(aiops.Route(sender, receiver, source=sendable(values)))

    def reduce(self, receiver: int | None, source: Tensor, target: Tensor, op: Any) -> None:
        """Combines the `source` of all ranks into the `target` of one, or with None, of all."""
        name, values = op_name(op), self.source(source)
        if name == "PREMUL_SUM":
            factor = op.__getstate__()[1]
            factor = factor.to(values.device) if isinstance(factor, Tensor) else factor
            values = (values * factor).to(values.dtype)
        if self.size == 1:
            self._copy(values, target)
            return
        result = self.target(target) if receiver in (None, self.rank) else None
        if name == "AVG" and values.dtype != torch.bool and not _is_inexact(values):
            name = "SUM"
            if result is not None:
                self.afterwards.insert(0, lambda: result.div_(self.size, rounding_mode="trunc"))
        room = None if result is None else _aliased(result)
        self.routes.append(aiops.Route(None, receiver, _aliased(values), room, _OPS[name]))

    def per_rank(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(tensors) != self.size:
            raise InvalidArgument(
                f"{self.call} takes a tensor for each of {self.size} ranks, got {len(tensors)}"
            )
        return tensors

    def shares(self, flat: Tensor, share: Tensor) -> Sequence[Tensor]:
        """Cuts a flat tensor into one part for each rank, of the size of `share`."""
        if flat.numel() != self.size * share.numel():
            raise InvalidArgument(
                f"{self.call} on {self.size} ranks with {share.numel()} values each takes a tensor "
                f"of {self.size * share.numel()} values, got {flat.numel()}"
            )
        return flat.split_with_sizes([share.numel()] * self.size)

    def rows(self, flat: Tensor, shape: Sequence[int], splits: Sequence[int]) -> Sequence[Tensor]:
        """Cuts a flat tensor of this shape into so many rows for each rank, or else evenly."""
        height = shape[0] if shape else 1
        splits = splits or [height // self.size] * self.size
        if len(splits) != self.size or sum(splits) != height or min(splits) < 0:
            raise InvalidArgument(
                f"{self.call} cannot cut {height} rows into {list(splits)} for {self.size} ranks; "
                "give one size for each rank, and let them add up"
            )
        return flat.split_with_sizes([rows * math.prod(shape[1:]) for rows in splits])

    def _copy(self, values: Tensor, target: Tensor) -> None:
        if (values.dtype, values.numel()) != (target.dtype, target.numel()):
            raise InvalidArgument(
                f"{self.call} has {values.numel()} values of {values.dtype} for a tensor with "
                f"{target.numel()} of {target.dtype}; give both the same size and dtype"
            )
        with torch.inference_mode():
            self._dense(target).copy_(values.view(target.shape))

    def _dense(self, tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided:
            raise InvalidType(
                f"{self.call} takes dense tensors, got {tensor.layout}; call to_dense() first"
            )
        return tensor.data  # Its writes leave the version alone, which autograd checks.


def op_name(op: Any) -> str:
    """Takes a `ReduceOp`, or one of its constants."""
    return str(getattr(op, "op", op).name)


def sendable(flat: Tensor) -> Tensor:
    """Views the dtypes that the servers cannot compute with, such as float8, as bytes."""
    is_narrow = _is_inexact(flat) and flat.element_size() < (8 if flat.is_complex() else 2)
    return _aliased(flat.view(torch.uint8) if is_narrow else flat)


def _aliased(flat: Tensor) -> Tensor:
    """The same memory in a storage of its own: one that NumPy has seen can never be resized."""
    if not flat.is_cpu:
        return flat
    storage = flat.untyped_storage()[:]
    return flat.new_empty(0).set_(storage, flat.storage_offset(), flat.shape, (1,))


def apart(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> list[Tensor]:
    """Returns the sources, with copies of those that a target may overwrite before they leave."""
    written = {each.untyped_storage().data_ptr() for each in targets if not each.is_sparse}
    return [
        each.clone()
        if not each.is_sparse and each.untyped_storage().data_ptr() in written
        else each
        for each in sources
    ]


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
