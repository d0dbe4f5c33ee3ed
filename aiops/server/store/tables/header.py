"""A table as the kernels see it, so that one call can go through many tables."""

from __future__ import annotations

import itertools

import numpy as np

from aiops.kernels.routing import SALT
from aiops.kernels.table_rows import HEADER_TYPE
from wire import Array
from wire.dtypes import address_of

_serials = itertools.count(1)
_VERSION_BITS = 44


class Header:
    """One record of `HEADER_TYPE`. Each part of a table keeps its own fields up to date."""

    def __init__(self) -> None:
        record = np.zeros(1, HEADER_TYPE)
        self.fields, self.address = record[0], record.ctypes.data
        # No two tables share a version, so rows that were found in one never pass for another's.
        self.set(version=next(_serials) % (1 << 63 - _VERSION_BITS) << _VERSION_BITS | 1, salt=SALT)

    def get(self, name: str) -> int:
        return int(self.fields[name])

    def set(self, **values: float) -> None:
        for name, value in values.items():
            self.fields[name] = value

    def point_to(self, **arrays: Array | None) -> None:
        """Stores addresses. Call it again whenever one of these arrays may have moved."""
        for name, array in arrays.items():
            self.fields[name] = address_of(array) if array is not None and array.size else 0
