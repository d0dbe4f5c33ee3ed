"""Counts the ids that have no row yet, in a fixed amount of memory."""

from __future__ import annotations

import numpy as np

from aiops.kernels import table_kernels
from aiops.kernels.primitives import PARTITIONS
from aiops.kernels.table_kernels import BUCKET
from aiops.protocol.tables import TableSpec
from aiops.server.store.tables.header import Header
from wire import Array


class Candidates:
    """How often each id without a row has occurred.

    Counts are exact, in small buckets where a new id displaces the one seen longest ago. So an id
    can be admitted late, but never early. A bucket belongs to one partition, and sees the same
    ids in the same order however many shards there are.
    """

    def __init__(self, spec: TableSpec, shard: int, shards: int) -> None:
        first, stop = (-(-PARTITIONS * each // shards) for each in (shard, shard + 1))
        buckets_each = -(-spec.max_candidates // (PARTITIONS * BUCKET))
        self._settings = first, buckets_each, spec.min_count
        self.places = max(stop - first, 1) * buckets_each * BUCKET if spec.min_count > 1 else 0
        self.nbytes = 12 * self.places
        self._keys, self._seen = np.zeros(0, np.int64), np.zeros(0, np.int32)

    def allocate(self, header: Header) -> None:
        self._keys, self._seen = np.zeros(self.places, np.int64), np.zeros(self.places, np.int32)
        first, buckets_each, min_count = self._settings
        header.point_to(candidates=self._keys, seen=self._seen)
        header.set(places=self.places, first_partition=first, buckets_each=buckets_each)
        header.set(min_count=min_count)

    def admit(self, ids: Array, counts: Array) -> Array:
        """Adds the occurrences, and marks the ids that now have enough."""
        admitted = np.ones(len(ids), bool)
        if self.places:
            table_kernels.admit(self._keys, self._seen, *self._settings, ids, counts, admitted)
        return admitted

    def restore(self, ids: Array, counts: Array) -> None:
        """Takes what `scan()` gave. No id is admitted, even under a lower `min_count`."""
        self.admit(ids, np.minimum(counts, self._settings[-1] - 1))

    def forget(self, ids: Array) -> None:
        """Drops the counts of these ids, as admitting them does."""
        if self.places:
            self.admit(ids, np.full(len(ids), self._settings[-1]))

    def scan(self, start: int, limit: int) -> tuple[Array, Array, int]:
        """Ids and counts from which `restore()` rebuilds some buckets, and the next start."""
        stop = min(start + max(limit - limit % BUCKET, BUCKET), self.places)
        used = start + np.flatnonzero(self._seen[start:stop])[::-1]
        return self._keys[used], self._seen[used].astype(np.int64), stop
