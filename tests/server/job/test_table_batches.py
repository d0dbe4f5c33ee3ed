"""What many tables cost one shard, without sockets."""

import numpy as np
import pytest

from aiops import FTRL, SGD, Adagrad, Async, Sync, Zeros
from aiops.kernels import table_rows, table_updates
from aiops.protocol import modes
from aiops.protocol.tables import TABLE_IDS, TableSpec
from aiops.server.job.shard import Shard
from aiops.server.store.memory import Memory
from aiops.server.store.tables import Sums
from tests.fuzz.handlers import Asker
from tests.server.job.test_buckets import python_calls
from tests.server.store.sharded import gather

IDS = np.arange(3)
KINDS = [
    {"dim": 2, "optimizer": SGD(lr=1, momentum=0.5)},
    {"dim": 3, "optimizer": Adagrad(), "ttl_steps": 1},
    {"dim": 9, "optimizer": FTRL(), "min_count": 2, "max_rows": 4},
]


class Team:
    def __init__(self, kinds, mode, limit=1 << 30):
        self.shard, self.steps, self.tables = Shard(Memory(limit)), 0, [*TABLE_IDS[: len(kinds)]]
        self.trainers, self.dims = [Asker(self.shard) for _ in range(2)], [k["dim"] for k in kinds]
        wish = {"servers": [self.shard.id], "mode": modes.to_fields(mode), "world_size": 2}
        for rank, trainer in enumerate(self.trainers):
            trainer.ask("hello", versions=[2], session="s", job="job", timeout=10.0)
            trainer.ask("join", **wish, rank=rank)
            for id, kind in zip(self.tables, kinds, strict=True):
                spec = TableSpec(f"t{id}", init=Zeros(), max_candidates=1, **kind).to_fields()
                trainer.ask("open_table", **trainer.ask("declare_table", **spec))
        self.job = self.shard.jobs["job"]

    def step(self, ids):
        """Takes each table's ids, and returns the first trainer's last answer."""
        sizes, flat = [*map(len, ids)], np.concatenate(ids)
        batch, values = (
            {"tables": self.tables, "sizes": sizes},
            np.ones(np.dot(sizes, self.dims), "f4"),
        )
        for trainer in self.trainers:
            trainer.ask("pull_ids", flat, **batch)
        for trainer in self.trainers:
            trainer.tell("push_ids", flat, values, **batch, last=True)
            if self.job.has_rounds:
                sent = [[id, 0, 1] for id in self.tables]
                trainer.tell("commit", step=self.steps, skip=False, scale=1.0, sent=sent)
            else:
                trainer.tell("advance", clock=self.steps + 1)
        self.steps += 1
        while self.job.work():
            pass
        first, _ = (trainer.heard()[-1].fields for trainer in self.trainers)
        return first


@pytest.mark.parametrize(
    "mode", [Sync(), Sync(eager=True), Sync(max_grad_norm=1.0), Async()], ids=str
)
def test_one_more_table_adds_no_python_call(mode):
    def calls_of_a_step(count):
        team = Team(KINDS * count, mode)
        for step in range(3):  # Rows come and go in each.
            team.step([IDS + step] * 3 * count)
        calls = python_calls(lambda: team.step([IDS + 3] * 3 * count))
        assert gather(team.job.store.tables[team.tables[-3]], IDS[:1] + 5).all()
        return calls

    calls_of_a_step(1)  # It fills the caches.
    assert calls_of_a_step(40) == calls_of_a_step(2)


def test_an_id_is_looked_up_once_in_a_step(monkeypatch):
    team, find, sought = Team(KINDS[:1] * 2, Sync()), table_updates.find, []

    def watched(pieces, ids, rows):
        versions = [table.header.get("version") for table in team.job.store.tables.values()]
        sought.append((pieces[:, table_rows.VERSION] != versions).tolist())
        find(pieces, ids, rows)

    monkeypatch.setattr(table_updates, "find", watched)
    for step in range(3):
        team.step([IDS + step, IDS])
    assert sought == [[False, False]] * 3


def test_a_table_without_room_is_refused_and_the_others_of_its_batch_are_not():
    team = Team([{"dim": 8, "optimizer": SGD(lr=1)}] * 3, Sync())
    team.step([IDS] * 3)
    team.shard.memory.limit_bytes = team.shard.memory.used_bytes
    assert f"'t{team.tables[1]}'" in team.step([IDS, np.arange(5000), IDS])["refusal"]
    tables = team.job.store.tables.values()
    assert [(gather(each, IDS)[0], each.step) for each in tables] == [(-2, 2), (-1, 2), (-2, 2)]
    team.shard.delete(team.job)
    assert team.shard.memory.used_bytes == 0


@pytest.mark.parametrize("mode", [Sync(), Async()], ids=str)
@pytest.mark.parametrize("slice_bytes", [300, 1 << 20], ids=["long", "short"])
def test_a_sum_that_the_system_has_no_memory_for_is_refused(monkeypatch, mode, slice_bytes):
    def refusing(tables, sizes):
        if any(sizes):
            raise MemoryError
        return Sums(tables, sizes)

    team = Team(KINDS[:1], mode)
    monkeypatch.setattr("aiops.server.store.slices.SLICE_BYTES", slice_bytes)
    monkeypatch.setattr("aiops.server.job.updates.tables.Sums", refusing)
    assert "out of memory" in team.step([IDS])["refusal"]
    (table,) = team.job.store.tables.values()
    assert (table.count(), table.step) == (0, 1 if team.job.has_rounds else 2)


def test_many_small_pushes_are_charged_for_what_they_keep():
    team = Team(KINDS, Sync())
    before, batch = team.shard.memory.used_bytes, {"tables": team.tables, "sizes": [0, 0, 1]}
    for _ in range(100):
        team.trainers[0].tell("push_ids", IDS[:1], np.ones(9, "f4"), **batch, last=False)
    assert team.shard.memory.used_bytes - before > 100 * 2000


def test_a_lookup_into_shared_memory_counts_against_a_turn():
    team = Team(KINDS[:1], Sync())
    trainer = team.trainers[0]
    trainer.shared_array = lambda offset, dtype, count: np.empty(count, dtype)
    for _ in range(2):
        trainer.tell("pull_ids", IDS, tables=team.tables, sizes=[3], into=0)
    assert [trainer.outbox.next_frame().shared_bytes for _ in range(2)] == [3 * 2 * 4] * 2
