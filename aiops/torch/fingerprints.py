"""Finds which tensors have been written to, without keeping a copy of them.

No version counter sees a write through `.data` or through a NumPy view, so the values must tell.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COLUMNS = 509  # A prime, so that swapped rows of a matrix fall into different columns.
_SUMMED_BYTES_MIN = 16 << 10  # A smaller tensor is cheaper to keep whole.
_SAMPLES = 64
_REWRITTEN = 0.9  # The share of changed samples from which a tensor counts as rewritten.


class _Part(NamedTuple):
    tensor: int
    values: Tensor
    is_sample: bool = False


class Fingerprints:
    """A fingerprint is a sample of a tensor's elements and, if `exact`, sums over all its bits:
    they are read as a matrix of 64-bit integers, whose columns are added up.

    It holds views, so it lasts only while the tensors stay in the same memory.
    """

    def __init__(self, tensors: Sequence[Tensor], exact: bool) -> None:
        self._sums: dict[int, tuple[Tensor, Tensor]] = {}
        groups: dict[tuple[torch.device, torch.dtype], list[_Part]] = {}
        for index, tensor in enumerate(tensors):
            if tensor.numel():
                flat = bits(_memory_of(tensor))
                parts = groups.setdefault((flat.device, flat.dtype), [])
                parts.append(_Part(index, sample(flat), is_sample=True))
                if exact:
                    parts += [_Part(index, values) for values in self._covering(index, flat)]
        self._groups = list(groups.values())
        self._values = [[part.values for part in parts] for parts in self._groups]
        self._taken = [torch.cat(values) for values in self._values]
        self._by_tensor: dict[int, tuple[list[Tensor], Tensor]] = {}  # And its part of `_taken`.
        for parts, taken in zip(self._groups, self._taken, strict=True):
            for index, own in itertools.groupby(parts, lambda part: part.tensor):
                size = sum(map(len, values := [part.values for part in own]))
                self._by_tensor[index], taken = (values, taken[:size]), taken[size:]

    def take(self) -> None:
        """Remembers the present values. It does not wait for a GPU."""
        with torch.inference_mode():
            for taken, values in zip(self._taken, self._read(), strict=True):
                taken.copy_(values)

    def take_one(self, index: int) -> None:
        """Does `take()` for the tensor at this position alone."""
        if (own := self._by_tensor.get(index)) is not None:
            with torch.inference_mode():
                if index in self._sums:
                    _add_up(*self._sums[index])
                torch.cat(own[0], out=own[1])

    def changes(self) -> dict[int, bool]:
        """The positions of the tensors that have changed since `take()`, and for each whether
        nearly all of its elements have. If none has, it waits for a GPU once."""
        masks = [now != before for now, before in zip(self._read(), self._taken, strict=True)]
        if not masks or not torch.stack([mask.any().to(masks[0].device) for mask in masks]).any():
            return {}
        changes: dict[int, bool] = {}
        for parts, mask in zip(self._groups, masks, strict=True):
            pieces = mask.cpu().split([len(part.values) for part in parts])
            for part, piece in zip(parts, pieces, strict=True):
                if count := int(piece.count_nonzero()):
                    rewritten = part.is_sample and count >= _REWRITTEN * len(piece)
                    changes[part.tensor] = changes.get(part.tensor, False) or rewritten
        return changes

    def _covering(self, index: int, flat: Tensor) -> list[Tensor]:
        """The column sums, and the elements at either end that fill no row."""
        if flat.nbytes < _SUMMED_BYTES_MIN:
            return [flat]
        per_word = 8 // flat.itemsize
        start = -int(flat.storage_offset()) % per_word
        stop = len(flat) - (len(flat) - start) % (per_word * _COLUMNS)
        matrix = flat[start:stop].view(torch.int64).view(-1, _COLUMNS)
        sums = matrix.new_empty(_COLUMNS)
        self._sums[index] = matrix, sums
        return [part for part in (flat[:start], sums.view(flat.dtype), flat[stop:]) if len(part)]

    def _read(self) -> list[Tensor]:
        with torch.inference_mode():  # It may write to `sums` in whichever mode they were made.
            for matrix, sums in self._sums.values():
                _add_up(matrix, sums)
            return [torch.cat(values) for values in self._values]


def bits(tensor: Tensor) -> Tensor:
    """The same memory as integers, among which NaN equals itself."""
    if tensor.itemsize > 8:
        tensor = torch.view_as_real(tensor).flatten(-2 if tensor.dim() else 0)
    return tensor.view(_INTEGERS[tensor.itemsize])


def sample(flat: Tensor) -> Tensor:
    """A view of a few elements that are spread over a vector."""
    return flat[:: len(flat) // _SAMPLES | 1]


def _add_up(matrix: Tensor, sums: Tensor) -> None:
    if matrix.is_cpu:  # NumPy takes little more than half as long.
        np.add.reduce(matrix.numpy(), 0, out=sums.numpy())
    else:
        torch.sum(matrix, 0, out=sums)


def _memory_of(tensor: Tensor) -> Tensor:
    """A vector from the tensor's first element to its last, in whatever order it has them."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.detach().as_strided((1 + sum((size - 1) * step for size, step in steps),), (1,))
