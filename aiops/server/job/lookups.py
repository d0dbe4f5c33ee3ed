"""Remembers where a trainer's last ids were found, since their gradient usually follows."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from aiops.server.store.memory import Memory
from aiops.server.store.tables import RowBatch, Table
from wire import Array

_BYTES_MAX, _FREE_SHARE = 16 << 20, 16  # It keeps no more than this, or this part of what is free.
_BYTES_PER_ID, _BYTES_PER_TABLE, _OVERHEAD_BYTES = 16, 128, 1024


class Lookups:
    """One trainer's recent lookups, oldest first. Forgetting one only costs time."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._batches: dict[Hashable, RowBatch] = {}
        self._nbytes = 0

    def batch(self, tables: Sequence[Table], sizes: Sequence[int], ids: Array) -> RowBatch:
        """Hands over the batch in which these very ids were looked up, or else a new one."""
        known = self._take(_key(tables, sizes, ids)) if self._batches else None
        if known is not None and np.array_equal(known.ids, ids):
            return known
        return RowBatch(tables, sizes, ids)

    def remember(self, batch: RowBatch) -> None:
        self._take(key := _key(batch.tables, batch.sizes, batch.ids))
        nbytes, most = _bytes_of(batch), min(_BYTES_MAX, self._memory.free_bytes // _FREE_SHARE)
        while self._batches and self._nbytes + nbytes > most:
            self._take(next(iter(self._batches)))
        if nbytes <= most:
            self._batches[key] = batch
            self._nbytes += nbytes
            self._memory.charge(nbytes)

    def clear(self) -> None:
        self._batches.clear()
        self._memory.refund(self._nbytes)
        self._nbytes = 0

    def _take(self, key: Hashable) -> RowBatch | None:
        if (batch := self._batches.pop(key, None)) is not None:
            self._nbytes -= (nbytes := _bytes_of(batch))
            self._memory.refund(nbytes)
        return batch


def _key(tables: Sequence[Table], sizes: Sequence[int], ids: Array) -> Hashable:
    return *tables, *sizes, ids[:4].tobytes(), ids[-4:].tobytes()


def _bytes_of(batch: RowBatch) -> int:
    return _BYTES_PER_ID * len(batch.ids) + _BYTES_PER_TABLE * len(batch.tables) + _OVERHEAD_BYTES
