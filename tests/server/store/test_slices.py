"""Long work on one shard without sockets, where the test gives the job each of its turns."""

import itertools

import numpy as np
import pytest

from aiops import SGD, Adagrad, Adam, Async, Sync, Zeros
from aiops.kernels import arithmetic, table_kernels, table_rows, table_updates
from aiops.protocol import modes
from aiops.protocol.spec import FLOAT32, Spec
from aiops.protocol.tables import TABLE_IDS, TableSpec
from aiops.server.job.shard import Shard
from aiops.server.store import contents, slices
from aiops.server.store.memory import Memory
from aiops.server.store.tables import Table
from tests.fuzz.handlers import Asker
from tests.server.store import sharded

DIM, SLICE_ROWS, BLOCK_ROWS, TABLE = 2, 50, 32, TABLE_IDS[0]
MODES = [Sync(), Sync(eager=True), Sync(max_grad_norm=0.5), Async()]
IDS = np.arange(400)
ONES = np.ones((len(IDS), DIM), FLOAT32)
# The kernels that go through rows, each with how many its arguments have.
KERNELS = [
    (table_rows, "find_alive", lambda *given: len(given[2])),
    (table_rows, "evict", lambda *given: given[2]),
    (table_kernels, "deal", lambda *given: len(given[0])),
    (table_updates, "add_segments", lambda *given: given[5][:, table_updates.LENGTH].sum()),
    *(
        (table_updates, name, lambda pieces, *_: pieces[:, table_rows.SIZE].sum())
        for name in ("find", "admit", "update")
    ),
    (arithmetic, "sum_rows", lambda *given: len(given[4])),
    (arithmetic, "update", lambda *given: len(given[7])),
]


def tell_push(trainer, ids, counts, values, last):
    trainer.tell("push_ids", ids, counts, values, tables=[TABLE], sizes=[len(ids)], last=last)


def cut_small(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_BYTES", SLICE_ROWS * (4 * DIM + slices.LOOKUP_BYTES))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for name in ("BLOCK_BYTES", "_BLOCK_BYTES_WANTED"):
        monkeypatch.setattr(f"aiops.protocol.placement.{name}", BLOCK_ROWS * 4 * DIM)
    monkeypatch.setattr("aiops.server.job.job.TURN_BYTES", 1)


@pytest.fixture
def small_slices(monkeypatch):
    cut_small(monkeypatch)


class Team:
    """Two trainers of a job with a table and a parameter. Nothing works unless it is told to."""

    def __init__(self, mode, optimizer=SGD(lr=1), height=len(IDS), limit=1 << 30, **options):  # noqa: B008
        self.shard, self.steps = Shard(Memory(limit)), 0
        self.trainers = [Asker(self.shard) for _ in range(2)]
        spec = TableSpec("t", DIM, optimizer, Zeros(), **options).to_fields()
        array = Spec("w", (height, DIM), FLOAT32, optimizer).to_fields()
        wish = {"servers": [self.shard.id], "mode": modes.to_fields(mode), "world_size": 2}
        for rank, trainer in enumerate(self.trainers):
            trainer.ask("hello", versions=[2], session="s", job="job", timeout=10.0)
            trainer.ask("join", **wish, rank=rank)
            trainer.ask("declare_table", **spec)
            trainer.ask("open_table", **spec, table=TABLE)
            trainer.ask("bind", **trainer.ask("declare", **array, dispatcher="balanced"))
            self.job = self.shard.jobs["job"]
            self.table, self.parameter = self.job.store.tables[TABLE], self.job.store.parameters[0]
            if rank == 0:
                for block in self.parameter.blocks:
                    trainer.ask("assign", block.values, param=0, block=block.number, draft=True)
                trainer.ask("publish", param=0)

    def send(self, *gradients, to=TABLE, scale=1.0):
        """Each trainer pushes its ids and values, and ends its step."""
        self.steps += 1
        for trainer, (ids, values) in zip(self.trainers, gradients, strict=True):
            for part in (parts := slices.cut(len(ids), SLICE_ROWS)):
                some, last = ids[part], part is parts[-1]
                if to == TABLE:
                    tell_push(trainer, some, 1 + some % 2, values[part], last)
                else:
                    trainer.tell("push_rows", some, values[part], param=to, last=last)
            if self.job.has_rounds:
                sent = [[to, 0, 1]] if len(ids) else []
                trainer.tell("commit", step=self.steps - 1, skip=False, scale=scale, sent=sent)
            else:
                trainer.tell("advance", clock=self.steps)

    def run(self, turns=10**6):
        """Says whether there is more to do after so many turns."""
        return all(self.job.work() for _ in range(turns))

    def answers(self):
        return [trainer.heard()[-1].fields for trainer in self.trainers]

    def rows(self, to=TABLE):
        values = sharded.gather(self.table, IDS) if to == TABLE else self.parameter.values.copy()
        return values.reshape(-1, DIM)

    def state(self):
        saved = list(sharded.chunks(self.table, 10**6, saving=True))
        order = np.argsort(saved[0]["ids"])
        saved[0] = {key: array[order] for key, array in saved[0].items()}
        pieces = [contents.piece_of(self.parameter, at) for at in self.parameter.numbers]
        arrays = [*saved, *(piece.rows for piece in pieces)]
        bits = [{key: array.tobytes() for key, array in each.items()} for each in arrays]
        return bits, [piece.meta for piece in pieces], self.table.progress()

    def end(self):
        self.shard.delete(self.job)
        assert not self.run()
        assert self.shard.memory.used_bytes == 0


def at_each_turn(mode, *gradients, to=TABLE, before=lambda _: None, **options):
    """Yields one team for each turn of a step, which has come just that far."""
    for turns in itertools.count(1):
        before(team := Team(mode, **options))
        team.send(*gradients, to=to)
        if not team.run(turns):
            assert turns > len(IDS) // SLICE_ROWS
            return
        yield team


def train(mode, optimizer, options):
    team, rng, answers = Team(mode, optimizer, 3000, **options), np.random.default_rng(0), []
    for step, to in itertools.product(range(6), (TABLE, 0)):
        if step == 3 and isinstance(optimizer, SGD):
            team.trainers[0].tell("tune", params=[to], values={"momentum": 0.5})
        sizes = rng.choice([3, 700, 1500], 2)
        gradients = [
            (rng.permutation(3000)[:size], rng.normal(size=(size, DIM)).astype(FLOAT32))
            for size in sizes
        ]
        gradients[step % 2][1][1, 0] = np.nan if step in (1, 4) else 0
        team.send(*gradients, to=to, scale=1.0 if getattr(mode, "eager", True) else 3.0)
        team.run()
        answers += team.answers()
    state = team.state()
    team.end()
    return state, answers


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (SGD(lr=0.1, dampening=0.3), {}),
        (Adam(lr=0.1), {"ttl_steps": 2, "min_count": 2}),
        (Adagrad(lr_decay=0.1, initial_accumulator_value=0.5), {"max_rows": 900}),
    ],
    ids=str,
)
def test_slices_give_the_same_bits_and_answers(monkeypatch, mode, optimizer, options):
    monkeypatch.setattr("aiops.server.job.updates.rows._COLD_BLOCKS", 10**6)
    whole = train(mode, optimizer, options)
    assert sum(bool(answer["rejected"]) for answer in whole[1]) == 4
    monkeypatch.setattr("aiops.server.job.updates.rows._COLD_BLOCKS", 4)
    cut_small(monkeypatch)
    assert train(mode, optimizer, options) == whole


@pytest.mark.usefixtures("small_slices")
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_no_turn_goes_through_more_than_a_few_slices_of_rows(monkeypatch, mode):
    count, turns = 100 * SLICE_ROWS, [0]
    team, ids = Team(mode, height=count, max_rows=count), np.arange(count)

    def counted(call, rows=None):
        def counting(*arguments):
            if rows is None:
                turns.append(0)
            else:
                turns[-1] += rows(*arguments)
            return call(*arguments)

        return counting

    for module, name, rows in KERNELS:
        monkeypatch.setattr(module, name, counted(getattr(module, name), rows))
    monkeypatch.setattr(Asker, "say", counted(Asker.say))
    monkeypatch.setattr(team.job, "work", counted(team.job.work))
    values = np.ones((count, DIM), FLOAT32)
    values[-1] = np.inf
    for to, shift in (0, 0), (TABLE, 0), (TABLE, count):
        team.send((ids + shift, values), (ids[::-1] + shift, values), to=to)
        team.run()
    assert (team.table.count(), team.table.absent(ids[:1])) == (count, 1)
    assert sum(turns) > 15 * count
    assert max(turns) < 15 * SLICE_ROWS


@pytest.mark.usefixtures("small_slices")
@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("to", [TABLE, 0])
def test_a_trainer_that_leaves_meanwhile_counts_wholly_or_not_at_all(mode, to):
    for rank in range(2):
        found = set()
        for team in at_each_turn(mode, (IDS, ONES), (IDS[::-1], 2 * ONES), to=to):
            team.trainers[rank].hang_up(0.0)
            team.run()
            assert not team.trainers[1 - rank].heard()[-1].fields["rejected"]
            (value,) = np.unique(team.rows(to))
            found.add(value)
            team.end()
        if not getattr(mode, "max_grad_norm", None):
            divisor = 2 if team.job.has_rounds else 1
            assert -3 / divisor in found
            assert found <= {-3 / divisor, (rank - 2) / divisor}


@pytest.mark.usefixtures("small_slices")
@pytest.mark.parametrize("mode", [Sync(), Async()], ids=str)
@pytest.mark.parametrize("to", [TABLE, 0])
def test_rows_and_blocks_are_read_whole_and_all_else_waits_for_the_whole_update(mode, to):
    shuffled, mixed = np.random.default_rng(0).permutation(IDS), 0
    for team in at_each_turn(mode, (shuffled, ONES), (IDS[:0], ONES[:0]), to=to):
        rows, snapshots, saver = team.rows(to), [], team.trainers[1]
        mixed += len(np.unique(rows)) > 1
        pieces = rows if to == TABLE else [block.values for block in team.parameter.blocks]
        assert all(len(np.unique(piece)) == 1 for piece in pieces)
        team.job.boundaries.wait(0, lambda: snapshots.append(team.rows(to)))  # noqa: B023
        team.job.reach_boundary()
        saver.heard()
        saver.tell("hold")
        while not any("clean" in each.fields for each in saver.heard()):
            assert not team.trainers[0].heard() or team.rows(to).all()
            team.job.work()
        assert [len(np.unique(each)) for each in (*snapshots, team.rows(to))] == [1, 1]
        assert team.rows(to).all()
    assert mixed > 3


@pytest.mark.usefixtures("small_slices")
def test_async_applies_pushes_in_order_and_before_their_advance():
    team = Team(Async(), Adagrad(lr=1, eps=0))
    team.send((IDS, 3 * ONES), (IDS[-1:], 4 * ONES[-1:]))
    for trainer, last in zip(team.trainers, (-1, -1.8), strict=True):
        while not trainer.heard():
            team.job.work()
        assert team.rows()[[0, -1], 0] == pytest.approx([-1, last])
    for _ in range(2):  # The second does not wait for the first to be answered.
        for part in (parts := slices.cut(len(IDS), SLICE_ROWS)):
            tensors, last = (IDS[part] + 1000, 1 + 0 * IDS[part], ONES[part]), part is parts[-1]
            tell_push(team.trainers[0], *tensors, last)
    team.run()
    assert sharded.gather(team.table, IDS + 1000) == pytest.approx(-1 - 0.5**0.5)


def holding_half(team):
    team.trainers[1].ask("assign_ids", IDS[::2], 10 * ONES[::2], table=TABLE)


@pytest.mark.usefixtures("small_slices")
def test_a_server_that_fills_up_during_an_update_leaves_out_only_new_ids():
    outcomes = set()
    for team in at_each_turn(Async(), (IDS, ONES), (IDS[:0], ONES[:0]), before=holding_half):
        editor, memory = team.trainers[1], team.shard.memory
        assert editor.ask("delete_ids", IDS[:100], table=TABLE)["count"] >= 50
        editor.ask("assign_ids", IDS[100:102], 20 * ONES[:2], table=TABLE)
        memory.limit_bytes = memory.used_bytes
        for start in itertools.count(1000, 20):
            if "code" in editor.ask("assign_ids", start + IDS[:20], ONES[:20], table=TABLE):
                break
        team.run()
        refused, rows = team.trainers[0].heard()[-1].fields["refusal"], team.rows()[:, 0]
        outcomes.add(bool(refused))
        assert set(rows[:100]) <= {0, -1}
        assert set(rows[100:102]) <= {20, 19}
        assert set(rows[102::2]) == {9}
        assert set(rows[103::2]) <= ({0, -1} if refused else {-1})
        assert team.table.step == 1
        team.end()
    assert outcomes == {False, True}


@pytest.mark.usefixtures("small_slices")
@pytest.mark.parametrize("mode", [Sync(), Async()], ids=str)
def test_a_table_that_is_swapped_or_deleted_meanwhile_gets_all_of_the_update_or_none(mode):
    gradients = (IDS, ONES), (IDS[:0], ONES[:0])
    for team in at_each_turn(mode, *gradients):
        team.trainers[1].ask("clear_table", table=TABLE)
        team.trainers[1].ask("swap_tables", tables=[TABLE])
        team.run()
        assert (team.table.count(), team.table.step) in [(0, 0), (len(IDS), 1)]
        team.end()
    for team in at_each_turn(mode, *gradients):
        team.end()


@pytest.mark.usefixtures("small_slices")
def test_a_table_that_is_dropped_meanwhile_leaves_no_memory_behind():
    for team in at_each_turn(Async(), (IDS, ONES), (IDS[:0], ONES[:0])):
        team.trainers[0].hang_up(0.0)
        assert team.trainers[1].ask("drop", param=TABLE, name="t", check=False) == {}
        team.run()
        team.end()


@pytest.mark.usefixtures("small_slices")
def test_an_update_makes_as_many_rows_as_there_is_room_for():
    team, ids = Team(Sync(), limit=4 << 20), np.arange(40_000)
    used = team.shard.memory.used_bytes
    team.shard.memory.limit_bytes = used + 5_300_000  # The gradient fits, and its rows do not.
    team.send((ids, np.ones((len(ids), DIM), FLOAT32)), (IDS[:0], ONES[:0]))
    team.run()
    assert "table 't' needs" in team.answers()[0]["refusal"]
    assert 0 < (count := team.table.count()) < len(ids)
    assert sharded.gather(team.table, ids)[::DIM].tolist() == [-0.5] * count + [0] * (
        len(ids) - count
    )
    assert team.table.step == 1
    assert team.shard.memory.used_bytes == used + count * team.table.storage.bytes_per_row


@pytest.mark.usefixtures("small_slices")
def test_loaded_rows_are_put_in_order_of_age_and_counted_in_slices(monkeypatch):
    monkeypatch.setattr("aiops.server.store.tables.ageing._STAMPS_SAMPLED", 500)
    monkeypatch.setattr("aiops.server.store.tables.ageing.EXPIRED_PER_CALL", 0)
    rng, count = np.random.default_rng(0), 20_000
    ids, steps = sharded.random_ids(rng, count), rng.integers(1, 100_000, count)
    stamps = steps << 30 | rng.permutation(count)
    table = Table(TableSpec("t", 1, max_rows=15_000, ttl_steps=50_002), Memory(1 << 30))
    table.restore({"ids": ids, "values": np.ones(count, FLOAT32), "stamps": stamps})
    table.delete(ids[:100])
    turns = len(list(table.finishing_restore({"step": 100_000, "momentum_steps": 0})))
    assert turns > count // SLICE_ROWS
    index, by_age = table.storage.index, ids[100 + np.argsort(stamps[100:])]
    rows = np.empty(count, np.int64)
    rows = rows[: table_kernels.oldest(index._links.flat, index.stamps.flat, count, 0, rows)]
    assert index.keys.flat[rows].tolist() == by_age[-np.sum(steps[100:] >= 50_000) :].tolist()
    table.header.set(step=120_000)  # More rows expire, and linger.
    alive = np.count_nonzero(steps[100:] >= 70_000)
    assert len(list(table.counting())) > 5
    assert slices.finish(table.counting()) == alive
    assert table.count() == pytest.approx(alive, rel=0.15)


def test_a_large_table_is_unmapped_bit_by_bit(monkeypatch):
    monkeypatch.setattr("aiops.server.store.tables.column._UNMAPPED_AT_ONCE", 1 << 20)
    table = Table(TableSpec("t", 256), memory := Memory(1 << 30))
    table.assign(np.arange(8192), np.ones((8192, 256), FLOAT32))
    table.release()
    assert memory.used_bytes == 0
    assert sum(len(list(chore)) for chore in memory.chores) >= 8


@pytest.mark.usefixtures("small_slices")
@pytest.mark.parametrize("copied_rows", [0, 10**6])
def test_a_refresh_brings_each_row_of_a_long_update_once(monkeypatch, copied_rows):
    monkeypatch.setattr("aiops.server.job.immediate._COPIED_ROWS_MAX", copied_rows)
    team = Team(Async(), height=20_000)
    for step in (1, 2):
        team.send((50 * IDS, ONES), (IDS[:0], ONES[:0]), to=0)
        team.run()
        team.trainers[1].tell("refresh", params=[0])
        sent = [each.tensors for each in team.trainers[1].heard() if each.op == "rows"]
        rows, values = map(np.concatenate, zip(*sent, strict=True))
        assert (sorted(rows), set(values)) == ((50 * IDS).tolist(), {-step})


@pytest.mark.usefixtures("small_slices")
@pytest.mark.parametrize("to", [TABLE, 0])
def test_a_small_step_meets_the_new_pages_of_momentum_bit_by_bit(to):
    team, ids, turns = Team(Sync(), height=20_000), np.arange(20_000), []
    team.table.assign(ids, np.zeros((len(ids), DIM), FLOAT32))
    for momentum in (0.0, 0.0, 0.5, 0.5):
        team.trainers[0].tell("tune", params=[to], values={"momentum": momentum})
        team.send(*[(ids[::1000], ONES[:20])] * 2, to=to)
        turns.append(len(list(iter(team.job.work, False))))
    assert turns[1] == turns[3] == 0
    assert turns[2] > 10
    assert team.rows(to)[0].tolist() == [-4.5] * DIM
