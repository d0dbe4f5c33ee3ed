"""Looks up the rows of tables, and keeps those that were fetched ahead for the next step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from aiops.client import fetches
from aiops.client.cluster import Cluster
from aiops.client.fetches import Fetch
from aiops.client.routing import Feature, Routing
from aiops.client.row_batch import RowBatch
from aiops.client.row_buffers import RowBuffers
from aiops.protocol.placement import Placement
from aiops.protocol.tables import TablePlacement
from wire import Array

PREFETCHES_MAX = 64  # Calls for one table. An older one is forgotten.


@dataclass(eq=False)
class _Prefetch:
    """The features of one call, or of several single ones that leave together."""

    features: list[Feature]
    is_single: bool
    fetch: Fetch | None = None  # Once it is requested.
    is_usable: bool = False  # Its rows wait for no round that this trainer has yet to end.
    steps: int = 0  # How many have ended since the call.
    used: set[int] = field(default_factory=set)  # The features that a pull has taken.


class Lookups:
    """A trainer's or reader's lookups. `latest` has the last one's ids, for their gradient."""

    def __init__(self, cluster: Cluster) -> None:
        self.buffers = RowBuffers(cluster)
        self.latest: Routing | None = None
        self._cluster = cluster
        self._prefetches: list[_Prefetch] = []

    async def pull(
        self, features: Sequence[Feature], doing: str, out: Array | None = None
    ) -> list[tuple[RowBatch, int]]:
        """Returns for each feature a batch that has its rows, and its index there. A lone feature
        may be received straight into `out`, which the batch then has for its values."""
        found = self._take_prefetched(features)
        if missing := [at for at, each in enumerate(found) if each is None]:
            routing = self.route([features[at] for at in missing])
            if out is not None and routing.is_unchanged and not self.buffers.are_shared:
                fetch = Fetch(routing, out, is_own=False)
            else:
                fetch = Fetch(routing, self.buffers.take(routing.size))
            fetch.ask(self._cluster)
            for index, at in enumerate(missing):
                found[at] = fetch, index
        batches: dict[Fetch, RowBatch] = {}
        for fetch, _ in filter(None, found):
            if fetch not in batches:
                await self._cluster.wait(fetch.call, doing)
                batches[fetch] = RowBatch(fetch.routing, fetch.values)
                self.latest = fetch.routing
        return [(batches[fetch], index) for fetch, index in filter(None, found)]

    async def pull_batch(self, features: Sequence[Feature], doing: str) -> RowBatch:
        sources = await self.pull(features, doing)
        first = sources[0][0]
        if sources == [(first, index) for index in range(len(first._routing.features))]:
            return first
        # The features were prefetched in other company.
        routing = self.latest = self.route(features)
        batch = RowBatch(routing, self.buffers.take(routing.size))
        for at, (source, index) in enumerate(sources):
            if len(rows := source.rows(index)):
                windows = np.lib.stride_tricks.sliding_window_view(
                    batch._values, rows.shape[1], writeable=True
                )
                windows[batch.places(at)] = rows
        return batch

    def prefetch(self, features: Sequence[Feature], at_once: bool, round: int | None) -> None:
        """Announces the next step's lookup. It is requested `at_once` if its rows may be stale.
        Else it waits for the step's end, unless rows can set out before that `round` ends."""
        self._make_room_for({table for table, _ in features})
        # The caller may refill its arrays.
        prefetch = _Prefetch([(table, ids.copy()) for table, ids in features], len(features) == 1)
        self._prefetches.append(prefetch)
        if at_once:
            self._request(prefetch, None)
            prefetch.is_usable = True
        elif round is not None and any(map(fetches.is_far, self._cluster.channels)):
            self._request(prefetch, round, early=True)

    def send_prefetches(self, after: int | None) -> None:
        """Requests the announced rows, those of single features in one batch. The shards answer
        when round `after` has ended, or for None at once."""
        singles = [each for each in self._prefetches if each.fetch is None and each.is_single]
        for single in singles[1:]:
            singles[0].features += single.features
            self._prefetches.remove(single)
        for prefetch in self._prefetches:
            if prefetch.fetch is None:
                self._request(prefetch, after)

    def end_step(self, taken: bool) -> None:
        """Drops the prefetches that have gone unused for a whole step, and requests the others."""
        if not taken:
            self.drop_fetched()
        elif self._prefetches:
            self._prefetches = [each for each in self._prefetches if not each.steps]
            self.send_prefetches(None)
            for prefetch in self._prefetches:
                prefetch.steps, prefetch.is_usable = 1, True

    def drop_fetched(self) -> None:
        """Drops the prefetches whose rows may have been read already, as those may have changed."""
        self._prefetches = [each for each in self._prefetches if not each.is_usable]

    def forget(self, table: Placement) -> None:
        """Drops what is kept for a table that is about to be removed."""
        self.latest = None
        self._prefetches = [
            each for each in self._prefetches if all(own is not table for own, _ in each.features)
        ]

    def route(self, features: Sequence[Feature]) -> Routing:
        return Routing(features, len(self._cluster.channels), self.buffers.take)

    def _request(self, prefetch: _Prefetch, after: int | None, early: bool = False) -> None:
        routing = self.route(prefetch.features)
        prefetch.features = [*map(routing.feature, range(len(routing.features)))]
        prefetch.fetch = Fetch(routing, self.buffers.take(routing.size))
        prefetch.fetch.ask(self._cluster, after, early)

    def _make_room_for(self, tables: set[TablePlacement]) -> None:
        if len(self._prefetches) >= PREFETCHES_MAX:
            calls, kept = Counter(tables), []
            for prefetch in reversed(self._prefetches):
                calls.update(own := {table for table, _ in prefetch.features} & tables)
                if all(calls[table] <= PREFETCHES_MAX for table in own):
                    kept.append(prefetch)
            self._prefetches = kept[::-1]

    def _take_prefetched(self, features: Sequence[Feature]) -> list[tuple[Fetch, int] | None]:
        """Finds each feature among those that were announced and that no pull has taken yet."""
        found: list[tuple[Fetch, int] | None] = [None] * len(features)
        if not self._prefetches:
            return found
        offers: dict[tuple[TablePlacement, int], list[tuple[_Prefetch, Fetch, int]]] = {}
        for prefetch in self._prefetches:
            if not prefetch.is_usable or (fetch := prefetch.fetch) is None:
                continue
            if not prefetch.used and fetch.routing.has(features):
                self._prefetches.remove(prefetch)
                return [(fetch, index) for index in range(len(features))]
            for index, (table, ids) in enumerate(prefetch.features):
                if index not in prefetch.used:
                    offers.setdefault((table, len(ids)), []).append((prefetch, fetch, index))
        for at, (table, ids) in enumerate(features):
            for prefetch, fetch, index in offers.get((table, len(ids)), ()):
                if index not in prefetch.used and np.array_equal(prefetch.features[index][1], ids):
                    prefetch.used.add(index)
                    found[at] = fetch, index
                    break
        self._prefetches = [
            each for each in self._prefetches if len(each.used) < len(each.features)
        ]
        return found
