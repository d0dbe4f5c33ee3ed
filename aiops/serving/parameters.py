"""A parameter in this process."""

from __future__ import annotations

from contextlib import AbstractContextManager

import numpy as np

from aiops.protocol.placement import grid
from aiops.protocol.spec import Spec
from wire import Array

_PATCHED_SHARE = 4  # Lookups wait for patches, so more than this part of an array goes into a copy.


class ParameterUpdate:
    """Collects changes aside, so that lookups see none of them or all. If it is `whole`, it
    replaces `old`, and else it changes that."""

    def __init__(self, spec: Spec, old: Array | None, whole: bool) -> None:
        self._spec, self._old = spec, old
        self._new = np.zeros(spec.shape, spec.dtype) if whole or old is None else None
        self._patches: list[tuple[slice | Array, Array]] = []
        self._patch_bytes = 0
        self._written: list[slice | Array] = []
        self.updated = self.deleted = np.empty(0, np.int64)

    def add(self, where: slice | Array, values: Array) -> None:
        """Takes flat values for a span of elements, or for some rows."""
        self._patches.append((where, values))
        self._written.append(where)
        self._patch_bytes += values.nbytes
        if self._new is None and self._patch_bytes > self._spec.nbytes // _PATCHED_SHARE:
            assert self._old is not None
            self._new = self._old.copy()
        if self._new is not None:
            self._patch(self._new)

    def prepare(self) -> None:
        """Works out which places along the first axis are `updated`, and `deleted`."""
        shape = self._spec.shape
        width = max(1, int(np.prod(shape[1:])))
        rows = [
            np.arange(each.start // width, -(-each.stop // width))
            if isinstance(each, slice)
            else each
            for each in self._written
        ]
        updated = np.sort(np.concatenate([self.updated, *rows]), kind="stable")
        self.updated = updated[np.diff(updated, prepend=-1) > 0]
        if self._old is not None and self._old.ndim:
            self.deleted = np.arange(shape[0] if shape else 1, len(self._old))

    def publish(self) -> Array:
        """Returns the array as it is with the changes. No lookup may run beside it."""
        array = self._old if self._new is None else self._new
        assert array is not None
        self._patch(array)
        return array

    def merge(self, lock: AbstractContextManager[object]) -> None:
        return

    def _patch(self, array: Array) -> None:
        for where, values in self._patches:
            if isinstance(where, slice):
                array.reshape(-1)[where] = values
            else:
                array.reshape(grid(self._spec))[where] = values.reshape(len(where), -1)
        self._patches.clear()
