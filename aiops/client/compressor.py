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
from wire import Array


class _Residual:
    """The rounding error of one parameter's gradients, which is added to a later gradient (error
    feedback). A step's error is committed only when the step is applied and its scale is known,
    since it may yet be discarded or skipped."""

    def __init__(self, placement: Placement) -> None:
        self._placement, self._dtype = placement, sum_dtype(placement.spec.dtype)
        self._committed = np.zeros(placement.size, self._dtype)
        self._dense = np.empty(placement.size, self._dtype)  # Resident only once it is used.
        self._rows: RowSums | None = None
        self._distinct: RowSums | None = None
        self._has_dense = self._carried = False

    def encode_dense(self, layout: Layout, values: Array, unit: float) -> Array:
        rounding_error = np.empty_like(self._dense) if self._has_dense else self._dense
        words = codecs.encode(layout, values, self._carry(self._committed), unit, rounding_error)
        if self._has_dense:
            arithmetic.add_divided(self._dense, rounding_error, 1.0)
        self._has_dense = True
        return words

    def encode_rows(
        self, layout: Layout, rows: Array, values: Array, unit: float
    ) -> tuple[Array, Array]:
        if self._rows is None or self._distinct is None:
            shape = self._placement.height, layout.width, self._dtype
            self._rows, self._distinct = RowSums(*shape), RowSums(*shape)
        self._distinct.clear()
        self._distinct.add(rows, values)  # Else a repeated row would carry its residual twice.
        rows, values = self._distinct.rows.copy(), self._distinct.values
        carried = self._carry(self._committed.reshape(-1, layout.width).take(rows, axis=0).ravel())
        rounding_error = np.empty_like(values)
        words = codecs.encode(layout, values, carried, unit, rounding_error)
        self._rows.add(rows, rounding_error)
        return rows, words

    def settle(self, scale: float) -> None:
        if self._has_dense:
            arithmetic.add_divided(self._committed, self._dense, scale)
        if (rows := self._rows) is not None:
            width = self._placement.width
            arithmetic.add_rows_within(self._committed, 0, rows.rows, rows.values, width, scale)
        self.discard()

    def discard(self) -> None:
        self._has_dense = self._carried = False
        if self._rows is not None:
            self._rows.clear()

    def _carry(self, committed: Array) -> Array:
        """Returns the committed error for a step's first gradient, and nothing for later ones."""
        first, self._carried = not self._carried, True
        return committed if first else committed[:0]


class Compressor:
    """Encodes gradients with one codec, and keeps each parameter's rounding error for int8."""

    def __init__(self, codec: str) -> None:
        self._codec = codec
        self._scale = 1.0  # The last step's gradient scale, as a guess at this step's.
        self._on_host: dict[Placement, _Residual] = {}
        self._on_gpu: dict[Placement, encoding.Residual] = {}
        self._open: dict[_Residual | encoding.Residual, Placement] = {}

    def encode(self, gradient: Gradient) -> Gradient:
        """Returns the compressed gradient, or the same one if compressing would save nothing."""
        placement, rows, values = gradient.placement, gradient.rows, gradient.values
        if not values.size:
            return gradient
        layout = Layout(self._codec, placement.size if rows is None else placement.width)
        if not layout.saves_bytes(values.dtype):
            return gradient
        if isinstance(values, DeviceSpan):
            words: Array | DeviceSpan = self._encode_on_gpu(placement, layout, values)
        elif self._codec != "int8":
            wide = widened(values)
            words = codecs.encode(layout, wide, wide[:0])
        else:
            if (residual := self._on_host.get(placement)) is None:
                residual = self._on_host[placement] = _Residual(placement)
            self._open[residual] = placement
            if rows is None:
                words = residual.encode_dense(layout, widened(values), self._scale)
            else:
                rows, words = residual.encode_rows(layout, rows, widened(values), self._scale)
        assert words.dtype == WORD
        return dataclasses.replace(gradient, values=words, rows=rows, layout=layout)

    def settle(self, scale: float) -> None:
        """Commits the rounding errors of a step that was applied with this gradient scale."""
        self._scale = scale
        while self._open:
            self._open.popitem()[0].settle(scale)

    def discard(self, placements: Collection[Placement]) -> None:
        for residual in [each for each, owner in self._open.items() if owner in placements]:
            residual.discard()
            del self._open[residual]

    def _encode_on_gpu(self, placement: Placement, layout: Layout, span: DeviceSpan) -> DeviceSpan:
        residual = None
        if self._codec == "int8":
            residual = self._on_gpu.setdefault(placement, encoding.Residual())
            self._open[residual] = placement
        words = encoding.encode(layout, span.array, sum_dtype(span.dtype), residual, self._scale)
        return DeviceSpan(words, words.fence(), 0, words.size)
