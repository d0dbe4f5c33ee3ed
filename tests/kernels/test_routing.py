from collections import Counter

import numpy as np
import pytest

from aiops.kernels.routing import checksums, shards_of
from aiops.protocol.tables import TablePlacement, TableSpec
from aiops.rows.routing import Routing
from aiops.server.store.memory import Memory
from aiops.server.store.tables import Table
from tests.server.store.sharded import EDGE_IDS, random_ids, summed


def batch(rng, size, dim=5):
    pool = np.concatenate([EDGE_IDS, random_ids(rng, size // 3)])
    ids, values = rng.choice(pool, size), rng.normal(size=(size, dim)).astype("f4")
    ids.flags.writeable = values.flags.writeable = False
    return ids, values


def room(count):
    return np.empty(count, "f4")


def add_in_order(sums, ids, values):
    for key, row in zip(ids.tolist(), values, strict=True):
        sums[key] = sums[key] + row if key in sums else row
    return sums


@pytest.mark.parametrize("size", [0, 1, 3000])
@pytest.mark.parametrize("shards", [1, 3])
def test_a_routing_removes_repeats_within_each_table_sums_in_order_and_expands(shards, size):
    wide, narrow = (
        TablePlacement(id, TableSpec("t", dim), shards) for id, dim in [(0, 19), (1, 5)]
    )
    tables, rng = [wide, narrow, wide], np.random.default_rng(0)
    ids, values = zip(*(batch(rng, size, table.width) for table in tables), strict=True)
    routing = Routing([*zip(tables, ids, strict=True)], shards, room)
    bags = routing.described(routing.singly(*each) for each in enumerate(values))
    found = routing.spread(bags, np.full(routing.size, np.nan, "f4"))
    for table, own in (wide, slice(0, 3, 2)), (narrow, slice(1, 2)):
        sums = add_in_order({}, np.concatenate(ids[own]), np.concatenate(values[own]))
        distinct, counts = np.array([*sums], np.int64), Counter(np.concatenate(ids[own]).tolist())
        for shard, span in enumerate(routing.spans_of(table)):
            keys = distinct[shards_of(distinct, shards) == shard].tolist()
            assert routing.ids[span].tolist() == keys
            assert routing.counts[span].tolist() == [counts[key] for key in keys]
            expected = b"".join(sums[key].tobytes() for key in keys)
            assert found[routing.values_in(span)].tobytes() == expected
    routing.pool(routing.described([routing.singly(1, out := np.empty_like(values[1]))]), found)
    assert out.tobytes() == b"".join(sums[key].tobytes() for key in ids[1].tolist())


@pytest.mark.parametrize("one_width", [False, True])
@pytest.mark.parametrize("nbytes", [1, 100, 1000, 10**6])
def test_parts_cover_each_table_of_a_shard_once_and_keep_to_their_size(nbytes, one_width):
    tables = [TablePlacement(id, TableSpec("t", dim), 2) for id, dim in enumerate([7, 2, 7, 2])]
    routing = Routing(
        [(t, np.arange(n)) for t, n in zip(tables, [40, 0, 3, 90], strict=True)], 2, room
    )
    ids = values = 0
    for shard in range(2):
        sizes, ended = Counter(), []
        for part in routing.parts(shard, nbytes, one_width):
            assert (part.ids.start, part.values.start) == (ids, values)
            ids, values = part.ids.stop, part.values.stop
            size = 4 * (values - part.values.start) + 8 * sum(part.sizes)
            assert size <= nbytes or sum(part.sizes) == 1
            assert not one_width or len({table.width for table in part.tables}) == 1
            sizes.update(dict(zip(part.tables, part.sizes, strict=True)))
            ended += part.tables if part.is_last else part.tables[:-1]
        assert ended == routing.tables
        assert [sizes[table] for table in ended] == routing.sizes[shard]
    assert (ids, values) == (133, routing.size)


def test_a_checksum_sees_each_bit_and_the_order_of_a_row():
    rows = np.zeros((130, 4), np.uint32)
    rows[np.arange(128), np.arange(128) // 32] = 1 << np.arange(128) % 32
    rows[128, :2] = 1
    assert len(set(checksums(rows.view("f4").ravel(), np.arange(131) * 4).tolist())) == 130


@pytest.mark.parametrize("stride", [1, 3, 4096, 1 << 40])
@pytest.mark.parametrize("shards", [3, 8])
def test_regular_ids_spread_evenly(shards, stride):
    loads = np.bincount(shards_of(np.arange(100_000) * stride, shards), minlength=shards)
    assert loads.max() < 1.05 * loads.min()


@pytest.mark.parametrize("scale", [1.0, 3.0])
def test_a_server_sums_in_order_of_arrival_and_leaves_out_rows_with_nan(scale):
    rng, table = np.random.default_rng(0), Table(TableSpec("t", 13), Memory(1 << 30))
    gradients = [batch(rng, size, 13) for size in (1, 0, 10, 300, 3000)]
    gradients[3] = gradients[3][0], gradients[3][1].copy()
    gradients[3][1][[0, 7], 12] = np.nan, np.inf
    sums, spoiled = summed(table, *gradients, scale=scale)
    ids, values = map(np.concatenate, zip(*gradients, strict=True))
    finite = np.isfinite(values).all(axis=1)
    expected = add_in_order({}, ids[finite], values[finite] / np.float32(scale))
    found, rows, counts = sums.of_table(0)
    assert (found.tolist(), spoiled) == ([*expected], [3])
    assert counts.tolist() == [*Counter(ids[finite].tolist()).values()]
    assert rows.tobytes() == np.array([*expected.values()]).tobytes()
