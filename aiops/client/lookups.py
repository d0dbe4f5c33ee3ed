"""Looks up the rows of tables, and keeps those that were fetched ahead for the next step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from aiops.client import fetches
from aiops.client.cluster import Cluster
from aiops.client.fetches import Fetch
from aiops.client.row_buffers import RowBuffers
from aiops.protocol.placement import Placement
from aiops.protocol.tables import TablePlacement
from aiops.rows.batch import RowBatch
from aiops.rows.routing import Feature, Routing
from wire import Array

PREFETCHES_MAX = 64  # Calls for one table. An older one is forgotten.
_EARLY_MAX = 4  # Calls for one table in a step. Both sides keep each until the round ends.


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
        self._prefetches: dict[_Prefetch, None] = {}  # Oldest first.
        self._by_table: dict[Placement, dict[_Prefetch, list[int]]] = {}  # With its features.
        self._early: Counter[Placement] = Counter()

    async def pull(
        self, features: Sequence[Feature], doing: str, out: Array | None = None
    ) -> list[tuple[RowBatch, int]]:
        """Returns for each feature a batch that has its rows, and its index there. A lone feature
        may be received straight into `out`, which the batch then has for its values."""
        found = self._take_prefetched(features)
        if missing := [at for at, each in enumerate(found) if each is None]:
            fetch = self._ask([features[at] for at in missing], out)
            for index, at in enumerate(missing):
                found[at] = fetch, index
        batches: dict[Fetch, RowBatch] = {}
        for fetch, _ in filter(None, found):
            if fetch not in batches:
                batches[fetch] = await self._arrived(fetch, doing)
        return [(batches[fetch], index) for fetch, index in filter(None, found)]

    async def pull_batch(self, features: Sequence[Feature], doing: str) -> RowBatch:
        if not self._prefetches:
            return await self._arrived(self._ask(features), doing)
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
        tables = {table for table, _ in features}
        for table in tables:
            if len(known := self._by_table.get(table, {})) >= PREFETCHES_MAX:
                self._remove(next(iter(known)))
        # The caller may refill its arrays.
        prefetch = _Prefetch([(table, ids.copy()) for table, ids in features], len(features) == 1)
        self._add(prefetch)
        if at_once:
            self._request(prefetch, None)
            prefetch.is_usable = True
        elif round is not None and any(map(fetches.is_far, self._cluster.channels)):
            self._early.update(tables)
            if max(self._early[table] for table in tables) <= _EARLY_MAX:
                self._request(prefetch, round, early=True)

    def send_prefetches(self, after: int | None) -> None:
        """Requests the announced rows, those of single features in one batch. The shards answer
        when round `after` has ended, or for None at once."""
        singles = [each for each in self._prefetches if each.fetch is None and each.is_single]
        if len(singles) > 1:
            self._add(_Prefetch([each.features[0] for each in singles], is_single=False))
            self._remove(*singles)
        for prefetch in self._prefetches:
            if prefetch.fetch is None:
                self._request(prefetch, after)

    def end_step(self, taken: bool) -> None:
        """Drops the prefetches that have gone unused for a whole step, and requests the others."""
        if not taken:
            self.drop_fetched()
            return
        self._early.clear()
        if self._prefetches:
            self._remove(*[each for each in self._prefetches if each.steps])
            self.send_prefetches(None)
            for prefetch in self._prefetches:
                prefetch.steps, prefetch.is_usable = 1, True

    def drop_fetched(self) -> None:
        """Drops the prefetches whose rows may have been read already, as those may have changed."""
        self._remove(*[each for each in self._prefetches if each.is_usable])

    def forget(self, table: Placement) -> None:
        """Drops what is kept for a table that is about to be removed."""
        self.latest = None
        self._remove(*self._by_table.get(table, ()))

    def follow(self) -> None:
        """Gives up the requests that a resize has left unanswered. The step's end repeats them."""
        for prefetch in list(self._prefetches):
            if prefetch.fetch is not None and prefetch.fetch.call.pending:
                prefetch.fetch, prefetch.is_usable = None, False

    def fits(self, routing: Routing) -> bool:
        """Says whether it is for as many shards as the job has now."""
        return len(routing.sizes) == len(self._cluster.channels)

    def route(self, features: Sequence[Feature]) -> Routing:
        return Routing(features, len(self._cluster.channels), self.buffers.take)

    def _ask(self, features: Sequence[Feature], out: Array | None = None) -> Fetch:
        routing = self.route(features)
        if out is not None and routing.is_unchanged and not self.buffers.are_shared:
            fetch = Fetch(routing, out, is_own=False)
        else:
            fetch = Fetch(routing, self.buffers.take(routing.size))
        fetch.ask(self._cluster)
        return fetch

    async def _arrived(self, fetch: Fetch, doing: str) -> RowBatch:
        await self._cluster.wait(fetch.call, doing)
        self.latest = fetch.routing
        return RowBatch(fetch.routing, fetch.values)

    def _request(self, prefetch: _Prefetch, after: int | None, early: bool = False) -> None:
        routing = self.route(prefetch.features)
        prefetch.features = [*map(routing.feature, range(len(routing.features)))]
        prefetch.fetch = Fetch(routing, self.buffers.take(routing.size))
        prefetch.fetch.ask(self._cluster, after, early)

    def _add(self, prefetch: _Prefetch) -> None:
        self._prefetches[prefetch] = None
        for index, (table, _) in enumerate(prefetch.features):
            self._by_table.setdefault(table, {}).setdefault(prefetch, []).append(index)

    def _remove(self, *prefetches: _Prefetch) -> None:
        for prefetch in prefetches:
            del self._prefetches[prefetch]
            for table in {table for table, _ in prefetch.features}:
                del self._by_table[table][prefetch]
                if not self._by_table[table]:
                    del self._by_table[table]

    def _take_prefetched(self, features: Sequence[Feature]) -> list[tuple[Fetch, int] | None]:
        """Finds each feature among those that were announced and that no pull has taken yet."""
        if not self._prefetches:
            return [None] * len(features)
        for prefetch in self._by_table.get(features[0][0], ()):
            fetch = prefetch.fetch
            if fetch and prefetch.is_usable and not prefetch.used and fetch.routing.has(features):
                self._remove(prefetch)
                return [(fetch, index) for index in range(len(features))]
        return [self._take_feature(table, ids) for table, ids in features]

    def _take_feature(self, table: TablePlacement, ids: Array) -> tuple[Fetch, int] | None:
        for prefetch, indices in self._by_table.get(table, {}).items():
            for index in indices if prefetch.is_usable else ():
                if index not in prefetch.used and np.array_equal(prefetch.features[index][1], ids):
                    prefetch.used.add(index)
                    if len(prefetch.used) == len(prefetch.features):
                        self._remove(prefetch)
                    assert prefetch.fetch is not None
                    return prefetch.fetch, index
        return None
