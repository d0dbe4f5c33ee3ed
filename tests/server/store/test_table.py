from collections import Counter

import numpy as np
import pytest

from aiops import errors
from aiops.kernels.table_kernels import PAGE_SLOTS
from aiops.optim import SGD, Adagrad
from aiops.protocol.tables import Normal, TableSpec, Uniform, Zeros
from aiops.server.store.memory import Memory
from tests.server.store.sharded import EDGE_IDS, LoneTable, chunks, contents, random_ids
from wire import mappings


def make(dim=1, optimizer=SGD(lr=1.0), init=Zeros(), memory=None, **options):  # noqa: B008
    return LoneTable(TableSpec("t", dim, optimizer, init, **options), memory or Memory(1 << 30))


def ones(ids, dim=1):
    return np.ones((len(ids), dim), "f4")


@pytest.mark.parametrize(
    "limits",
    [{}, {"ttl_steps": 4}, {"max_rows": 7000}, {"min_count": 3, "ttl_steps": 6, "max_rows": 5000}],
    ids=str,
)
def test_a_table_is_a_dict_through_growth_deletion_and_eviction(limits):
    rng, table = np.random.default_rng(0), make(**limits)
    pool = np.concatenate([EDGE_IDS, random_ids(rng, 15000), np.arange(1, 5000) << 33])
    model, seen, step = {}, Counter(), 0  # The model keeps (value, step), oldest first.
    for _ in range(40):
        ids = rng.choice(pool, rng.choice([0, 1, 500, 5000]))
        match rng.choice(["update", "update", "assign", "delete"]):
            case "update":
                ids, counts = np.unique(ids, return_counts=True)
                assert table.update(ids, -ones(ids), counts)
                step += 1
                for key, count in zip(ids.tolist(), counts.tolist(), strict=True):
                    seen[key] += 0 if key in model else count
                    if key in model or seen[key] >= table.spec.min_count:
                        seen[key] *= key in model
                        model[key] = model.pop(key, (0,))[0] + 1, step
            case "assign":
                values = rng.integers(1, 99, len(ids)).astype("f4")
                table.assign(ids, values)
                for key, value in zip(ids.tolist(), values.tolist(), strict=True):
                    model.pop(key, None)
                    model[key], seen[key] = (value, step), 0
            case "delete":
                assert table.delete(ids) == sum(bool(model.pop(key, 0)) for key in ids.tolist())
                seen -= Counter({key: seen[key] for key in ids.tolist()})
        alive = [item for item in model.items() if step - item[1][1] < limits.get("ttl_steps", 99)]
        model = dict(alive[-limits.get("max_rows", len(pool)) :])
        assert table.count() == len(model)
        assert table.gather(pool).tolist() == [model.get(key, (0,))[0] for key in pool.tolist()]
    assert contents(table) == {key: np.float32(row[0]).tobytes() for key, row in model.items()}


@pytest.mark.parametrize("remap", [True, False])
def test_many_rows_stay_distinct_and_cost_at_most_40_bytes_more(remap, monkeypatch):
    """There are enough for dozens of pairs with the same tag."""
    monkeypatch.setattr(mappings, "CAN_MOVE", remap and mappings.CAN_MOVE)
    table, ids = make(max_rows=10**9), random_ids(np.random.default_rng(0), 600_000)
    values = np.arange(len(ids), dtype="f4")
    for part in np.split(np.arange(len(ids)), 20):
        table.assign(ids[part], values[part])
    assert table.nbytes <= len(ids) * (4 + 40)
    assert np.count_nonzero(table.storage.index._fills.flat) * PAGE_SLOTS * 8 < len(ids) * 16
    assert table.delete(ids[::2]) == table.absent(ids) == len(ids) // 2
    values[::2] = 0
    assert np.array_equal(table.gather(ids), values)


def test_rows_expire_at_once_and_their_room_is_taken_back_bit_by_bit():
    table, ids = make(optimizer=Adagrad(lr=1.0), ttl_steps=1), np.arange(100_000)
    table.update(ids, ones(ids))
    table.update(ids[:0], ones([]))
    assert 0 < len(table.storage.index) < len(ids)
    assert (table.count(), contents(table), table.delete(ids)) == (0, {}, 0)
    assert not table.gather(ids).any()
    table.update(ids[-2:], ones([1, 2]))
    assert table.gather(ids[-3:]).tolist() == [0, -1, -1]  # Their state is new too.
    for _ in range(6):
        table.update(ids[:0], ones([]))
    assert len(table.storage.index) == 0


@pytest.mark.parametrize("limits", [{"ttl_steps": 2}, {"max_rows": 3000}], ids=str)
def test_freed_room_is_reused(limits):
    table, sizes = make(**limits), []
    for ids in np.arange(100_000).reshape(50, -1):
        table.update(ids, ones(ids))
        sizes.append(table.nbytes)
    assert sizes[-1] == sizes[3]


def test_shares_add_up_to_max_rows():
    spec, ids = TableSpec("t", 1, max_rows=100), np.arange(500)
    tables = [LoneTable(spec, Memory(1 << 30), shard, 3) for shard in range(3)]
    for table in tables:
        table.assign(ids, ones(ids))
    assert [table.count() for table in tables] == [34, 33, 33]


def test_a_flood_of_rare_ids_admits_none_of_them_and_takes_no_more_memory():
    table, sizes = make(min_count=3, max_candidates=1), []
    for flood in random_ids(np.random.default_rng(0), 300_000).reshape(60, -1):
        ids = np.concatenate([flood, EDGE_IDS])
        table.update(ids, ones(ids))
        sizes.append(table.nbytes)
    assert contents(table) == dict.fromkeys(EDGE_IDS.tolist(), np.float32(-58).tobytes())
    assert sizes[-1] == sizes[0]


def test_a_scan_meets_each_lasting_row_once_while_the_table_changes():
    table, ids, met = make(), np.arange(5000), []
    table.assign(ids, ones(ids))
    for turn, chunk in enumerate(chunks(table, 500), 1):
        met += chunk["ids"].tolist()
        table.delete(np.arange(turn, 5000, 100) | 1)
        table.assign(turn * 10_000 + ids[:300], ones(ids[:300]))
    assert [key for key in met if key < 5000 and key % 2 == 0] == ids[::2].tolist()


def test_first_values_depend_on_seed_and_id_alone_and_reading_stores_nothing():
    table = make(37, SGD(lr=0.0), Normal(0.01), seed=2**64 - 1)
    first = table.gather(EDGE_IDS).reshape(-1, 37)
    assert (table.count(), len(np.unique(first))) == (0, first.size)
    table.update(EDGE_IDS[::-1], ones(EDGE_IDS, 37))
    assert table.count() == len(EDGE_IDS)
    assert table.gather(EDGE_IDS).tobytes() == first.tobytes()
    narrow = make(3, init=Normal(0.01), seed=2**64 - 1)  # Too short for vector instructions.
    assert narrow.gather(EDGE_IDS).tobytes() == first[:, :3].tobytes()
    assert not np.isin(make(37, init=Normal(0.01), seed=1).gather(EDGE_IDS), first).any()


@pytest.mark.parametrize(
    ("init", "draw"),
    [
        (Normal(2.0, mean=-1), lambda rng, size: rng.normal(-1, 2, size)),
        (Uniform(-3, 5), lambda rng, size: rng.uniform(-3, 5, size)),
    ],
)
def test_first_values_are_independent_draws(init, draw):
    rows = make(32, init=init).gather(np.arange(16384)).reshape(-1, 32).astype("f8")
    expected = np.sort(draw(np.random.default_rng(0), rows.size))
    ranks = np.searchsorted(expected, np.sort(rows, axis=None))
    assert abs(ranks - np.arange(rows.size)).max() / rows.size < 0.004  # Kolmogorov-Smirnov.
    assert rows.std() == pytest.approx(expected.std(), rel=0.005)
    assert abs(np.corrcoef(np.hstack([rows[1:], rows[:-1]]).T) - np.eye(64)).max() < 0.04


def test_what_does_not_fit_changes_nothing_and_what_was_reserved_always_fits():
    memory = Memory(1 << 20)
    table, ids = make(8, memory=memory), np.arange(50_000)
    table.reserve(1000)
    used = memory.used_bytes
    with pytest.raises(errors.LimitExceeded, match="table 't' needs"):
        table.assign(ids, ones(ids, 8))
    assert (table.count(), memory.used_bytes) == (0, used)
    memory.limit_bytes = used
    for _ in range(2):
        assert table.update(ids[:1000], ones(ids[:1000], 8))
    with pytest.raises(errors.LimitExceeded, match="momentum_buffer"):
        table.reserve(0, SGD(momentum=0.9))
    table.release()
    assert memory.used_bytes == 0


@pytest.mark.parametrize("call", ["update", "assign"])
def test_a_full_server_reuses_the_room_of_expired_rows(call):
    memory, old, new = Memory(1 << 30), np.arange(5000), np.arange(5000, 10_000)
    table = make(8, memory=memory, ttl_steps=2)
    table.update(old, ones(old, 8))
    memory.limit_bytes = memory.used_bytes
    with pytest.raises(errors.LimitExceeded):
        table.update(new, ones(new, 8))
    table.update(old[:0], ones([], 8))
    getattr(table, call)(new, ones(new, 8))
    assert sorted(contents(table)) == new.tolist()


def test_bad_rows_are_refused():
    table, ids = make(2), np.arange(3)
    for error, call in [
        (errors.NonFinite, lambda: table.assign(ids, ones(ids, 2) * np.inf)),
        (errors.Mismatch, lambda: table.assign(ids, ones(ids, 2).T)),
        (errors.BadCheckpoint, lambda: table.restore({"ids": ids})),
    ]:
        with pytest.raises(error):
            call()
    assert (table.count(), table.step) == (0, 0)
