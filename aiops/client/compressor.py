"""Compresses gradients, and makes up in later steps for what int8 has rounded away."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import numpy as np

from aiops.client.gradients import Gradient, widened
from aiops.device import DeviceSpan, encoding
from aiops.kernels import arithmetic, codecs
from aiops.kernels.sums import RowSums
from aiops.protocol.compression import WORD, Layout
from aiops.protocol.placement import Placement
from aiops.protocol.spec import sum_dtype
from aiops.protocol.tables import TablePlacement
from wire import Array


class _Debt:
    """What the servers are still owed of one parameter. A step's share is booked only once the
    step counts, and its scale is known: it may yet be discarded, or skipped."""

    def __init__(self, placement: Placement) -> None:
        self._placement, self._dtype = placement, sum_dtype(placement.spec.dtype)
        self._booked = np.zeros(placement.size, self._dtype)
        self._dense = np.empty(placement.size, self._dtype)  # Resident only once it is used.
        self._rows: RowSums | None = None
        self._distinct: RowSums | None = None
        self._has_dense = self._carried = False

    def encode_dense(self, layout: Layout, values: Array, unit: float) -> Array:
        owed = np.empty_like(self._dense) if self._has_dense else self._dense
        words = codecs.encode(layout, values, self._carry(self._booked), unit, owed)
        if self._has_dense:
            arithmetic.add_divided(self._dense, owed, 1.0)
        self._has_dense = True
        return words

    def encode_rows(
        self, layout: Layout, rows: Array, values: Array, unit: float
    ) -> tuple[Array, Array]:
        if self._rows is None or self._distinct is None:
            shape = self._placement.height, layout.width, self._dtype
            self._rows, self._distinct = RowSums(*shape), RowSums(*shape)
        self._distinct.clear()
        self._distinct.add(rows, values)  # Else a repeated row would carry its debt twice.
        rows, values = self._distinct.rows.copy(), self._distinct.values
        carried = self._carry(self._booked.reshape(-1, layout.width).take(rows, axis=0).ravel())
        words = codecs.encode(layout, values, carried, unit, owed := np.empty_like(values))
        self._rows.add(rows, owed)
        return rows, words

    def settle(self, scale: float) -> None:
        if self._has_dense:
            arithmetic.add_divided(self._booked, self._dense, scale)
        if (rows := self._rows) is not None:
            width = self._placement.width
            arithmetic.add_rows_within(self._booked, 0, rows.rows, rows.values, width, scale)
        self.discard()

    def discard(self) -> None:
        self._has_dense = self._carried = False
        if self._rows is not None:
            self._rows.clear()

    def _carry(self, booked: Array) -> Array:
        """Only a step's first gradient does."""
        first, self._carried = not self._carried, True
        return booked if first else booked[:0]


class Compressor:
    def __init__(self, codec: str) -> None:
        self._codec = codec
        self._scale = 1.0  # The last step's, and the best guess at this one's.
        self._on_host: dict[Placement, _Debt] = {}
        self._on_gpu: dict[Placement, encoding.Debt] = {}
        self._open: dict[_Debt | encoding.Debt, Placement] = {}

    def encode(self, gradient: Gradient) -> Gradient:
        """What would not get smaller is left as it is."""
        placement, rows, values = gradient.placement, gradient.rows, gradient.values
        if not values.size:
            return gradient
        layout = Layout(self._codec, placement.size if rows is None else placement.width)
        if not layout.saves_bytes(values.dtype):
            return gradient
        if isinstance(values, DeviceSpan):
            words: Array | DeviceSpan = self._encode_on_gpu(placement, layout, values)
        elif self._codec != "int8" or isinstance(placement, TablePlacement):  # No room for debts.
            wide = widened(values)
            words = codecs.encode(layout, wide, wide[:0])
        else:
            if (debt := self._on_host.get(placement)) is None:
                debt = self._on_host[placement] = _Debt(placement)
            self._open[debt] = placement
            if rows is None:
                words = debt.encode_dense(layout, widened(values), self._scale)
            else:
                rows, words = debt.encode_rows(layout, rows, widened(values), self._scale)
        assert words.dtype == WORD
        return dataclasses.replace(gradient, values=words, rows=rows, layout=layout)

    def settle(self, scale: float) -> None:
        self._scale = scale
        while self._open:
            self._open.popitem()[0].settle(scale)

    def discard(self, placements: Collection[Placement]) -> None:
        for debt in [debt for debt, placement in self._open.items() if placement in placements]:
            debt.discard()
            del self._open[debt]

    def _encode_on_gpu(self, placement: Placement, layout: Layout, span: DeviceSpan) -> DeviceSpan:
        debt = None
        if self._codec == "int8":
            debt = self._on_gpu.setdefault(placement, encoding.Debt())
            self._open[debt] = placement
        words = encoding.encode(layout, span.array, sum_dtype(span.dtype), debt, self._scale)
        return DeviceSpan(words, words.fence(), 0, words.size)
