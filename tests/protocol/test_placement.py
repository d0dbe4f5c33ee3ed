import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiops.protocol.placement import DISPATCHERS, Dispatcher, Placement
from aiops.protocol.spec import Spec
from tests.support import MIB

shapes = st.lists(st.sampled_from([0, 1, 3, 64, 1000, 100_003, 700_001]), max_size=3).filter(
    lambda shape: np.prod(shape, dtype=float) < 1e9
)


@given(shapes, st.sampled_from(["u1", "f2", "f8"]), st.integers(1, 5), st.sampled_from(DISPATCHERS))
def test_blocks_tile_the_parameter_on_row_boundaries(shape, dtype, shards, policy):
    spec = Spec("w", tuple(shape), np.dtype(dtype), None)
    placement = Dispatcher(shards).place(0, spec, policy)
    fields = {**placement.to_fields(), "shape": shape}
    assert Placement.from_fields(fields, shards).bounds == placement.bounds
    sizes = np.diff(placement.bounds) * spec.dtype.itemsize
    assert sizes.sum() == spec.nbytes
    assert all(min(MIB // 8, spec.nbytes) <= size <= 4 * MIB for size in sizes)
    row = int(np.prod(shape[1:]))
    if spec.nbytes and row * spec.dtype.itemsize <= 4 * MIB:
        assert all(bound % row == 0 for bound in placement.bounds)
    if spec.nbytes:
        edges, blocks = np.array(placement.row_bounds), np.arange(len(sizes))
        assert np.array_equal(placement.blocks_of_rows(edges[:-1]), blocks)
        assert np.array_equal(placement.blocks_of_rows(edges[1:] - 1), blocks)


@pytest.mark.parametrize("policy", DISPATCHERS)
@pytest.mark.parametrize("shards", [2, 3, 4, 8])
@pytest.mark.parametrize("mib", [1, 9, 64, 147])
def test_every_layer_is_spread_evenly_in_few_messages(policy, shards, mib):
    dispatcher = Dispatcher(shards)
    dispatcher.place(0, Spec("lopsided", (1, MIB), np.dtype("f4"), None), policy)
    placement = dispatcher.place(1, Spec("w", (mib << 10, 256), np.dtype("f4"), None), policy)
    counts = [len(placement.blocks_by_shard[shard]) for shard in range(shards)]
    assert max(counts) - min(counts) <= 1
    runs = placement.runs(range(sum(counts)))
    assert [block for first, count in runs for block in range(first, first + count)] == [
        *range(sum(counts))
    ]
    assert len(runs) <= mib + 2 * shards
    for first, count in runs:
        assert len(set(placement.shards[first : first + count])) == 1
        assert placement.bounds[first + count] - placement.bounds[first] <= 2 * MIB // 4


def owners(policy, names):
    dispatcher = Dispatcher(4)
    specs = [Spec(name, (3,), np.dtype("f4"), None) for name in names]
    return {spec.name: int(dispatcher.place(0, spec, policy).owners[0]) for spec in specs}


def test_round_robin_takes_turns():
    assert list(owners("round_robin", "abcdef").values()) == [0, 1, 2, 3, 0, 1]


def test_the_hash_depends_on_the_name_alone():
    names = [f"layer{number}" for number in range(30)]
    assert owners("hash", names) == owners("hash", names[::-1])
    assert set(owners("hash", names).values()) == {0, 1, 2, 3}


@pytest.mark.parametrize("huge_first", [True, False])
async def test_one_huge_and_many_small_tensors_are_balanced(connect, huge_first):
    client = await connect(4)
    sizes = [41 * MIB, *np.random.default_rng(0).integers(1, 100_000, 100)]
    for number, size in enumerate(sizes if huge_first else sizes[::-1]):
        await client.register(f"p{number}", np.zeros(size, "u1"))
    held = [server["weight_bytes"] for server in (await client.stats())["servers"].values()]
    assert sum(held) == sum(sizes)
    assert max(held) <= 1.1 * min(held)


@pytest.mark.parametrize(("policy", "blocks"), [("balanced", [1, 3]), ("round_robin", [2, 2])])
async def test_the_dispatcher_is_selectable(connect, policy, blocks):
    client = await connect(dispatcher=policy)
    for name, size in zip("abcd", (1000, 1, 1, 1), strict=True):
        await client.register(name, np.zeros(size))
    assert sorted(each["blocks"] for each in (await client.stats())["servers"].values()) == blocks
