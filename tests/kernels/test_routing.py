from collections import Counter

import numpy as np
import pytest

from aiops import errors
from aiops.kernels.routing import IdRouting, shards_of
from aiops.protocol.tables import TableSpec
from aiops.server.store.memory import Memory
from aiops.server.store.tables import IdSums
from tests.server.store.sharded import EDGE_IDS, random_ids


def batch(rng, size):
    pool = np.concatenate([EDGE_IDS, random_ids(rng, size // 3)])
    ids, values = rng.choice(pool, size), rng.normal(size=(size, 5)).astype("f4")
    ids.flags.writeable = values.flags.writeable = False
    return ids, values


def add_in_order(sums, ids, values):
    for key, row in zip(ids.tolist(), values, strict=True):
        sums[key] = sums[key] + row if key in sums else row
    return sums


@pytest.mark.parametrize("size", [0, 1, 3000])
@pytest.mark.parametrize("shards", [1, 3])
def test_a_route_removes_repeats_sums_in_order_and_expands(shards, size):
    ids, values = batch(np.random.default_rng(0), size)
    route, sums = IdRouting(ids, shards), add_in_order({}, ids, values)
    distinct = np.array(list(sums), np.int64)
    for shard in range(shards):
        own = distinct[shards_of(distinct, shards) == shard]
        assert np.array_equal(route.ids[route.part(shard)], own)
    assert dict(zip(route.ids.tolist(), route.counts, strict=True)) == Counter(ids.tolist())
    assert route.unchanged == (shards == 1 and size < 2)
    out = np.empty_like(values)
    route.expand(route.sum(values, 5), 5, out)
    assert out.tobytes() == b"".join(sums[key].tobytes() for key in ids.tolist())


@pytest.mark.parametrize("stride", [1, 3, 4096, 1 << 40])
@pytest.mark.parametrize("shards", [3, 8])
def test_regular_ids_spread_evenly(shards, stride):
    loads = np.bincount(shards_of(np.arange(100_000) * stride, shards), minlength=shards)
    assert loads.max() < 1.05 * loads.min()


def test_sums_grow_keep_the_order_of_arrival_and_are_reused():
    rng, memory = np.random.default_rng(0), Memory(1 << 30)
    held = IdSums(TableSpec("t", 5), memory)
    for sizes in ([1, 0, 10, 300, 3000], [5, 5], [2000, 2000]):
        sums, counts = {}, Counter()
        for size in sizes:
            ids, values = batch(rng, size)
            held.add(ids, values, np.full(size, 2), divisor=3.0)
            add_in_order(sums, ids, values / np.float32(3))
            counts.update(ids.tolist() * 2)
        held.divide(2.0)
        assert held.ids.tolist() == list(sums)
        assert held.counts.tolist() == list(counts.values())
        assert held.values.tobytes() == (np.array(list(sums.values())) / 2).tobytes()
        held.clear()
    held.release()
    assert memory.used_bytes == 0


def test_sums_are_bounded_and_tell_of_nan():
    held = IdSums(TableSpec("t", 5), Memory(10_000))
    ids, values = batch(np.random.default_rng(0), 1000)
    held.add(ids[:1], values[:1])
    with pytest.raises(errors.LimitExceeded, match="a gradient of 't'"):
        held.add(ids, values)
    assert (len(held), held.all_finite()) == (1, True)
    held.add(ids[:1], values[:1] * np.nan)
    assert (held.counts.tolist(), held.all_finite()) == ([2], False)
