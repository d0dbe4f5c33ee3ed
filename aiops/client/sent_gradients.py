"""The gradients that a trainer has sent in the open round, kept in case the job moves."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from aiops.client.gradients import Gradient, widened
from aiops.client.packs import Pack
from aiops.protocol.placement import Placement
from aiops.protocol.spec import sum_dtype
from wire import Array

_REPEATS_MAX = 3  # More dense gradients of a parameter are added up, as a server would.
_PACKS_BYTES_MAX = 32 << 20


class SentGradients:
    """It only refers to them, as they are borrowed until the step ends anyway. So that copies do
    not pile up over many micro-batches, those on the host are summed now and then."""

    def __init__(self) -> None:
        self._by_placement: dict[Placement, list[Gradient]] = {}
        self._sums: dict[Placement, Gradient] = {}
        self._packs: list[Pack] = []
        self._packs_bytes = 0

    def add(self, gradient: Gradient) -> None:
        if gradient.placement.small:
            self._unpack()  # Two of one parameter must keep their order.
        self._add(gradient)

    def add_pack(self, pack: Pack) -> None:
        self._packs.append(pack)
        self._packs_bytes += pack.nbytes
        if self._packs_bytes > _PACKS_BYTES_MAX:
            self._unpack()

    def take_back(self, packs: list[Pack]) -> None:
        self._packs = [each for each in self._packs if not any(each is pack for pack in packs)]

    def discard(self, placements: Collection[Placement]) -> None:
        if any(placement.small for placement in placements):
            self._unpack()
        for placement in placements:
            self._by_placement.pop(placement, None)
            self._sums.pop(placement, None)

    def take(self) -> list[Gradient]:
        """Returns them all, those of one parameter in their order."""
        self._unpack()
        taken = [each for gradients in self._by_placement.values() for each in gradients]
        self.clear()
        return taken

    def clear(self) -> None:
        self._by_placement, self._sums, self._packs, self._packs_bytes = {}, {}, [], 0

    def _unpack(self) -> None:
        packs, self._packs, self._packs_bytes = self._packs, [], 0
        for pack in packs:
            for placement, values in pack.unpacked():
                self._add(Gradient(placement, values, None))

    def _add(self, gradient: Gradient) -> None:
        placement = gradient.placement
        (kept := self._by_placement.setdefault(placement, [])).append(gradient)
        if len(kept) <= _REPEATS_MAX or not all(map(_is_dense_on_host, kept)):
            return
        total = _values_of(kept[0])
        if kept[0] is not self._sums.get(placement):
            total = total.copy()
        with np.errstate(all="ignore"):  # The servers refuse what is not finite.
            for each in kept[1:]:
                total += _values_of(each)
        self._sums[placement] = Gradient(placement, total, None)
        kept[:] = [self._sums[placement]]


def _is_dense_on_host(gradient: Gradient) -> bool:
    return gradient.rows is None and isinstance(gradient.values, np.ndarray)


def _values_of(gradient: Gradient) -> Array:
    values, placement = gradient.values, gradient.placement
    assert isinstance(values, np.ndarray)
    if gradient.layout is None:
        return widened(values)
    from aiops.kernels import codecs  # Compression has loaded the kernels.

    return codecs.decode(
        gradient.layout, values, np.empty(placement.size, sum_dtype(placement.spec.dtype))
    )
