"""A table on several shards, driven the way clients and servers drive it."""

import numpy as np

from aiops.errors import LimitExceeded
from aiops.kernels.routing import shards_of
from aiops.server.store.memory import Buffer, Memory
from aiops.server.store.slices import finish
from aiops.server.store.tables import Push, RowBatch, Sums, Table, stepping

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


def gather(table, ids):
    return RowBatch([table], [len(ids)], ids.copy()).gather(np.empty(len(ids) * table.dim, "f4"))


def summed(table, *gradients, scale=1.0):
    """Takes each trainer's ids and values."""
    segments = []
    for ids, values in gradients:
        buffer = Buffer(np.ascontiguousarray(values, "f4").ravel(), None)
        push = Push(RowBatch([table], [len(ids)], ids.copy()), None, buffer)
        segments.append((0, (push, len(ids), 0, 0, 0)))
    sums = Sums([table], [sum(len(ids) for ids, _ in gradients)])
    return sums, finish(sums.adding(segments, [scale] * len(segments), in_slices=False))


def step(table, sums, divisor=1.0):
    """Says whether no element was left alone."""
    outcome = stepping.step(sums, [table.optimizer], divisor)
    if outcome.refusal:
        raise LimitExceeded(outcome.refusal)
    return not outcome.overflowed


class LoneTable(Table):
    """Has shorthands for batches that have nothing else."""

    gather = gather

    def update(self, ids, grad, counts=1, divisor=1.0):
        return step(self, Sums.restored([self], [len(ids)], ids, grad, counts), divisor)


class Sharded:
    def __init__(self, spec, shards):
        self.spec, self.memory = spec, Memory(1 << 30)
        self.tables = [LoneTable(spec, self.memory, shard, shards) for shard in range(shards)]

    def pull(self, ids):
        rows, owners = np.empty((len(ids), self.spec.dim), "f4"), shards_of(ids, len(self.tables))
        for shard, table in enumerate(self.tables):
            rows[owners == shard] = table.gather(ids[owners == shard]).reshape(-1, self.spec.dim)
        return rows

    def step(self, *gradients):
        """Takes each trainer's ids and values."""
        for shard, table in enumerate(self.tables):
            chosen = [shards_of(ids, len(self.tables)) == shard for ids, _ in gradients]
            own = [(ids[at], rows[at]) for (ids, rows), at in zip(gradients, chosen, strict=True)]
            assert step(table, summed(table, *own)[0], len(gradients))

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
