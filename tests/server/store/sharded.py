"""A table on several shards, driven the way clients and servers drive it."""

import numpy as np

from aiops.kernels.routing import IdRouting, shards_of
from aiops.server.store.memory import Memory
from aiops.server.store.slices import finish
from aiops.server.store.tables import IdSums, Table

EDGE_IDS = np.array([0, -1, 2**31, 2**32, 2**63 - 1, -(2**63)])


def random_ids(rng, count):
    return rng.integers(-(2**63), 2**63, count)


def chunks(table, limit=1000, saving=False):
    cursor = 0
    while cursor is not None:
        chunk, cursor = table.scan(cursor, limit, saving=saving)
        yield chunk


def contents(*tables):
    pairs = [
        (key, row.tobytes())
        for table in tables
        for chunk in chunks(table)
        for key, row in zip(chunk["ids"].tolist(), chunk["values"], strict=True)
    ]
    assert len(pairs) == len(dict(pairs)) == sum(table.count() for table in tables)
    return dict(pairs)


class Sharded:
    def __init__(self, spec, shards):
        self.spec, self.memory = spec, Memory(1 << 30)
        self.tables = [Table(spec, self.memory, shard, shards) for shard in range(shards)]
        self.sums = IdSums(spec, self.memory)

    def pull(self, ids):
        route = IdRouting(ids, len(self.tables))
        parts = [table.gather(route.ids[route.part(k)]) for k, table in enumerate(self.tables)]
        return route.expand(np.concatenate(parts), self.spec.dim)

    def step(self, *gradients):
        """Takes each trainer's ids and values."""
        routes = [IdRouting(ids, len(self.tables)) for ids, _ in gradients]
        for shard, table in enumerate(self.tables):
            self.sums.clear()
            for route, (_, values) in zip(routes, gradients, strict=True):
                part, summed = route.part(shard), route.sum(values, self.spec.dim)
                self.sums.add(route.ids[part], summed[part], route.counts[part])
            assert table.owns(self.sums.ids)
            assert table.update(self.sums.ids, self.sums.values, self.sums.counts, len(routes))

    def tune(self, optimizer):
        for table in self.tables:
            table.optimizer = optimizer

    def reloaded(self, shards):
        other = Sharded(self.spec, shards)
        for table in self.tables:
            for chunk in chunks(table, 5000, saving=True):
                owners = shards_of(chunk["ids"], shards)
                for shard, target in enumerate(other.tables):
                    target.restore({key: array[owners == shard] for key, array in chunk.items()})
        for target in other.tables:
            finish(target.finishing_restore(self.tables[0].progress()))
        return other
