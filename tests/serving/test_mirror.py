"""A mirror, held to what the servers themselves answer."""

import asyncio
import gc
import signal
import threading

import numpy as np
import pytest

import aiops
from aiops.spawn import ServerProcess
from tests.support import MIB, Proxy, RawClient, eventually

DIM = 4


async def push(client, name, ids, dim=DIM, value=1.0):
    await client.send_grad(name, aiops.SelectedRows(ids, np.full((len(ids), dim), value, "f4")))


async def stored(client, name):
    return {
        id: row.tobytes()
        async for ids, rows in client.scan_rows(name)
        for id, row in zip(ids.tolist(), rows, strict=True)
    }


async def received(client):
    return (await client.stats())["bytes_received"]


class History:
    """Does random things to a job. `fed` is another store, which only `Changes` keep up to date."""

    def __init__(self, rng, trainer, admin, folder):
        self.rng, self.trainer, self.admin, self.folder = rng, trainer, admin, folder
        self.tables, self.fed = ["plain", "ageing", "bounded"], {}

    async def start(self):
        trainer, sgd = self.trainer, aiops.SGD(lr=0.5)
        await trainer.create_table("plain", DIM, aiops.Adagrad(lr=0.5), min_count=2)
        await trainer.create_table("ageing", DIM, sgd, ttl_steps=3)
        await trainer.create_table("bounded", DIM, sgd, max_rows=2000)
        await trainer.register("dense", np.zeros(70_000, "f4"), sgd)
        await trainer.register("sparse", np.zeros((20_000, DIM), "f4"), sgd)
        await trainer.register("count", np.zeros((), "i8"))
        await trainer.save(self.folder)

    def ids(self, most=6000):
        return self.rng.integers(9000, size=self.rng.choice([0, 5, 300, most]))

    async def train(self):
        for name in (*self.tables, "sparse"):
            if self.rng.random() < 0.8:
                await push(self.trainer, name, self.ids(), value=self.rng.normal())
        if self.rng.random() < 0.5:
            await self.trainer.send_grad("dense", self.rng.normal(size=70_000).astype("f4"))
        await self.trainer.step()
        await self.trainer.flush()

    async def delete(self):
        await self.admin.delete_rows(self.rng.choice(self.tables), self.ids(most=20_000))

    async def assign(self):
        ids = self.ids(most=40_000) * self.rng.choice([1, 7919])
        values = self.rng.normal(size=(len(ids), DIM)).astype("f4")
        await self.admin.assign_rows(self.rng.choice(self.tables), ids, values)
        await self.admin.assign("count", self.rng.integers(99))

    async def save(self):
        await self.admin.save(self.folder)

    async def load(self):
        await self.trainer.load(self.folder, only=[None, ["plain"]][self.rng.integers(2)])

    async def replace(self):
        await self.trainer.drop("ageing")
        seed, ttl = map(int, self.rng.integers(1, 5, size=2))
        await self.trainer.create_table("ageing", DIM, aiops.SGD(lr=1), seed=seed, ttl_steps=ttl)
        await self.save()

    def feed(self, mirror, updated, deleted):
        for name in self.tables:
            rows = self.fed.setdefault(name, {})
            for id in deleted[name].tolist():
                del rows[id]
            new = mirror.pull_rows(name, updated[name])
            rows |= {id: row.tobytes() for id, row in zip(updated[name].tolist(), new, strict=True)}

    async def check(self, mirror):
        before = {name: mirror.pull(name) for name in ("dense", "sparse")}
        changes, probes = await mirror.refresh(), np.arange(-50, 9000, 7)
        assert changes.step == mirror.step == self.trainer.step_count
        self.feed(mirror, changes.updated, changes.deleted)
        for name in self.tables:
            assert self.fed[name] == await stored(self.admin, name)
            assert mirror.digest(name) == await self.admin.digest(name)
            assert mirror.count_rows(name) == len(self.fed[name])
            assert (
                mirror.pull_rows(name, probes) == await self.admin.pull_rows(name, probes)
            ).all()
        for name in ("dense", "sparse", "count"):
            np.testing.assert_array_equal(mirror.pull(name), await self.admin.pull(name))
        for name, old in before.items():
            old[changes.updated[name]] = mirror.pull_rows(name, changes.updated[name])
            np.testing.assert_array_equal(old, mirror.pull(name))


@pytest.mark.parametrize("seed", range(8))
async def test_it_equals_the_servers_whatever_happens(seed, durable, connect, tmp_path):
    rng, pair = np.random.default_rng(seed), [durable(name) for name in "ab"]
    at, mode = [each.address for each in pair], aiops.Async() if seed % 4 == 3 else aiops.Sync()
    trainer, admin = await connect(at=at, mode=mode), await connect(at=at, admin=True)
    await (history := History(rng, trainer, admin, tmp_path / "saved")).start()
    mirror, other = [await (await connect(at=at, readonly=True)).mirror() for _ in range(2)]

    async def restart():
        await pair[rng.integers(2)].restart()

    events = [history.train] * 10 + [history.delete, history.assign] * 3 + [other.refresh] * 2
    events += [history.save, history.load, history.replace, restart]
    for _ in range(15):
        for event in rng.choice(events, rng.integers(6)):
            await event()
        await history.check(mirror)


@pytest.mark.parametrize(
    "mode", [aiops.Sync(), aiops.Sync(eager=True), aiops.Sync(max_grad_norm=1e9)], ids=str
)
def test_lookups_see_one_step_of_all_shards_while_training_and_refreshes_go_on(servers, job, mode):
    """Each step adds 1 to every value."""
    ids, done, seen = np.arange(3000), threading.Event(), set()

    def train(client):
        while not done.is_set():
            client.send_grad("w", np.full(200_000, -1, "f4"))
            client.send_grad("t", aiops.SelectedRows(ids, np.full((len(ids), DIM), -1, "f4")))
            client.step()

    def look_up():
        while not done.is_set():
            rows = mirror.pull_many({"t": ids, "w": np.arange(0, 200_000, 1000)})
            seen.add(tuple(np.unique(np.concatenate([each.ravel() for each in rows.values()]))))

    with (
        aiops.connect_blocking(servers[:3], job=job, mode=mode, timeout=30) as trainer,
        aiops.connect_blocking(servers[:3], job=job, readonly=True, timeout=30) as reader,
    ):
        trainer.register("w", np.zeros(200_000, "f4"), aiops.SGD(lr=1))
        trainer.create_table("t", DIM, aiops.SGD(lr=1), init=aiops.Zeros())
        mirror, steps = reader.mirror(), {0}
        threads = [threading.Thread(target=train, args=[trainer]), threading.Thread(target=look_up)]
        try:
            for thread in threads:
                thread.start()
            while len(steps) < 25:
                steps.add(step := mirror.refresh().step)
                assert (mirror.pull("w") == step).all()
                assert (mirror.pull_rows("t", ids) == step).all()
        finally:
            done.set()
            for thread in threads:
                thread.join()
        trainer.delete_job()
    assert len(seen) > 1
    assert seen <= {(step,) for step in steps}


@pytest.mark.both_transports
async def test_a_refresh_moves_only_what_has_changed(connect):
    trainer, reader = await connect(), await connect(readonly=True)
    await trainer.create_table("t", 32, aiops.Adam(), max_rows=100_000)
    await trainer.register("rows", np.zeros((100_000, 32), "f4"), aiops.SGD(lr=1))
    await trainer.register("frozen", np.zeros(MIB, "f4"))
    await trainer.assign_rows("t", np.arange(110_000), np.ones((110_000, 32), "f4"))
    mirror, hot = await reader.mirror(), np.arange(50_000, 51_000)
    for _ in range(3):
        await push(trainer, "t", np.append(hot, -1 - np.arange(500)), 32)
        await push(trainer, "rows", hot, 32)
        await trainer.step()
    assert await trainer.delete_rows("t", np.arange(60_000, 70_000)) == 10_000  # It moves rows.
    before, changes = await received(reader), await mirror.refresh()
    assert sorted(changes.updated["t"]) == [*range(-500, 0), *hot]
    assert changes.updated["rows"].tolist() == hot.tolist()
    assert (len(changes.deleted["t"]), len(changes.updated["frozen"])) == (10_500, 0)
    assert await received(reader) - before < 1.1 * (2500 * (128 + 8) + 10_500 * 8)
    before, changes = await received(reader), await mirror.refresh()
    assert not any(map(len, [*changes.updated.values(), *changes.deleted.values()]))
    assert await received(reader) - before < 4096


async def test_a_large_backlog_comes_in_passes(connect, monkeypatch):
    monkeypatch.setattr("aiops.client.following._CUT_BYTES", 100_000)
    trainer, reader, ids = await connect(), await connect(readonly=True), np.arange(100_000)
    await trainer.create_table("t", 32, aiops.SGD(lr=1), init=aiops.Zeros())
    await trainer.register("w", np.zeros(4 * MIB, "f4"), aiops.SGD(lr=1))
    await trainer.assign_rows("t", ids, np.ones((len(ids), 32), "f4"))
    copying = asyncio.create_task(reader.mirror())
    while not copying.done():
        await push(trainer, "t", ids[::500], 32, -1)
        await trainer.step()
    rows = (mirror := copying.result()).pull_rows("t", ids)[:, 0]
    assert (rows == np.where(ids % 500, 1, 1 + mirror.step)).all()


async def test_one_that_missed_too_many_removals_copies_anew_and_still_reports_them(connect):
    trainer, ids = await connect(shards=1), np.arange(60_000)
    await trainer.create_table("t", DIM)
    await trainer.assign_rows("t", ids, np.ones((len(ids), DIM), "f4"))
    mirror = await (await connect(shards=1, readonly=True)).mirror()
    await trainer.delete_rows("t", ids[10:])
    await trainer.assign_rows("t", [3], np.zeros((1, DIM), "f4"))
    changes = await mirror.refresh()
    assert (changes.updated["t"].tolist(), sorted(changes.deleted["t"])) == ([3], [*ids[10:]])


async def test_a_reader_that_stalls_in_a_refresh_holds_up_nothing_and_yields_its_memory(connect):
    ids, ones = np.arange(100_000), np.ones((100_000, 64), "f4")
    with (
        ServerProcess(["--max-memory", "96M"]) as server,
        Proxy(server.wait_until_ready()) as proxy,
    ):
        trainer = await connect(at=proxy.target)
        await trainer.create_table("t", 64, aiops.SGD(lr=1))
        mirror = await (await connect(at=proxy.address, readonly=True)).mirror()
        await trainer.assign_rows("t", ids, ones)
        proxy.down.allow(MIB)
        refreshing = asyncio.create_task(mirror.refresh())
        await proxy.down.until_stalled()
        for _ in range(20):
            await push(trainer, "t", ids[:1000], 64)
            await trainer.step()
        for start in (100_000, 200_000):  # It fits only without the copy for the reader.
            await trainer.assign_rows("t", ids + start, ones)
        assert (mirror.step, mirror.count_rows("t")) == (0, 0)
        proxy.down.allow()
        assert len((await refreshing).updated["t"]) == 300_000
        assert (mirror.step, mirror.digest("t")) == (20, await trainer.digest("t"))


async def test_what_a_cancelled_refresh_has_changed_is_reported_by_the_next(connect, servers):
    with Proxy(servers[0]) as proxy:
        trainer = await connect(shards=1)
        await trainer.create_table("t", DIM, aiops.SGD(lr=1))
        mirror = await (reader := await connect(at=proxy.address, readonly=True)).mirror()
        await push(trainer, "t", [1, 2])
        await trainer.step()
        proxy.down.allow(0)
        refreshing = asyncio.create_task(mirror.refresh())
        await proxy.down.until_stalled()
        refreshing.cancel()
        proxy.down.allow()
        await eventually(lambda: mirror.step == 1)
        await push(trainer, "t", [3])
        await trainer.step()
        await trainer.delete_rows("t", [2])
        changes = await mirror.refresh()
        assert (changes.updated["t"].tolist(), changes.deleted["t"].tolist()) == ([1, 3], [2])
        await reader.close()


async def test_it_follows_the_names_and_outlives_its_job(connect):
    reader = await connect(readonly=True)
    with pytest.raises(aiops.JobNotFound):
        await reader.mirror()
    trainer = await connect()
    await trainer.create_table("old", DIM)
    await trainer.assign_rows("old", [7], np.ones((1, DIM), "f4"))
    everything, named = await reader.mirror(), await reader.mirror(["old"])
    await trainer.drop("old")
    await trainer.assign("new", np.arange(3), create=True)
    changes = await everything.refresh()
    assert (everything.names(), changes.dropped, [*changes.deleted["old"]]) == (
        ["new"],
        ["old"],
        [7],
    )
    with pytest.raises(aiops.UnknownName, match="'old'"):
        await named.refresh()
    await trainer.delete_job()
    with pytest.raises(aiops.JobNotFound):
        await named.refresh()
    assert named.pull_rows("old", [7]).tolist() == [[1] * DIM]
    await (successor := await connect()).create_table("old", 2, init=aiops.Zeros())
    await successor.assign_rows("old", [8], np.ones((1, 2), "f4"))
    changes = await named.refresh()
    assert ([*changes.updated["old"]], [*changes.deleted["old"]]) == ([8], [7])
    assert named.pull_rows("old", [7, 8]).tolist() == [[0, 0], [1, 1]]


async def test_after_a_crash_it_keeps_its_step_until_the_loss_is_accepted(durable, connect):
    server = durable("a", "--snapshot-every", "1000")
    trainer = await connect(at=server.address, allow_lost_steps=True)
    await trainer.register("w", np.zeros(3, "f4"), aiops.SGD(lr=1))
    await eventually(lambda: server.snapshot_step() == 0)
    await trainer.send_grad("w", np.ones(3, "f4"))
    await trainer.step()
    mirror = await (await connect(at=server.address, readonly=True)).mirror()
    await server.restart(signal.SIGKILL)
    with pytest.raises(aiops.StepsLost):
        await mirror.refresh()
    assert mirror.pull("w").tolist() == [-1] * 3
    await trainer.step()
    await mirror.refresh()
    assert mirror.pull("w").tolist() == [0] * 3


async def test_a_trainer_that_hangs_in_mid_step_leaves_it_at_its_step(connect, servers, job):
    trainer = await connect(mode=aiops.Sync(eager=True))
    for name in "ab":
        await trainer.register(name, np.zeros(MIB, "f4"), aiops.SGD(lr=1))
    mirror = await (await connect(readonly=True, timeout=0.5)).mirror()
    await trainer.send_grad("a", np.ones(MIB, "f4"))

    async def is_applied():
        return (await trainer.pull("a")).all()

    await eventually(is_applied)
    with pytest.raises(aiops.Timeout, match="a step to end"):
        await mirror.refresh()
    assert not mirror.pull("a").any()
    await trainer.step()
    assert ((await mirror.refresh()).step, mirror.pull("a").all()) == (1, True)


async def test_mistakes_are_named(connect):
    trainer, reader = await connect(), await connect(readonly=True)
    await trainer.create_table("t", DIM)
    await trainer.register("w", np.zeros((3, 2), "f4"))
    mirror = await reader.mirror()
    for error, words, call in [
        (aiops.UnknownName, "'x'", lambda: mirror.pull("x")),
        (aiops.InvalidArgument, "pull_rows", lambda: mirror.pull("t")),
        (aiops.InvalidArgument, "for tables", lambda: mirror.count_rows("w")),
        (aiops.InvalidArgument, "has 3 rows", lambda: mirror.pull_rows("w", [3])),
        (aiops.InvalidType, "integers", lambda: mirror.pull_rows("t", [0.5])),
    ]:
        with pytest.raises(error, match=words):
            call()
    with pytest.raises(aiops.InvalidArgument, match="readonly=True"):
        await trainer.mirror()
    with pytest.raises(aiops.InvalidType, match="list of names"):
        await reader.mirror("t")
    with pytest.raises(aiops.UnknownName, match="'x'"):
        await reader.mirror(["x"])
    mirror.close()
    with pytest.raises(aiops.ClientClosed, match="mirror is closed"):
        await mirror.refresh()
    other = await reader.mirror()
    await reader.close()
    with pytest.raises(aiops.ClientClosed, match=r"close\(\)"):
        await other.refresh()
    assert other.pull("w").shape == mirror.pull("w").shape == (3, 2)


async def test_mirrors_that_were_never_closed_do_not_pile_up(connect):
    await (await connect(shards=1)).register("w", np.zeros(1))
    reader = await connect(shards=1, readonly=True)
    for number in range(1100):  # A server takes 1,024 at a time.
        assert (await reader.mirror()).names() == ["w"]
        if not number % 500:
            gc.collect()


@pytest.mark.parametrize("kind", ["table", "dense"])
async def test_a_pass_ends_however_fast_training_and_other_mirrors_are(connect, servers, job, kind):
    trainer, ids = await connect(shards=1), np.arange(60_000)
    await trainer.create_table("table", 64, aiops.SGD(lr=1))
    await trainer.register("dense", np.zeros(4 * MIB, "f4"), aiops.SGD(lr=1))
    await trainer.assign_rows("table", ids, np.ones((len(ids), 64), "f4"))
    other = await (await connect(shards=1, readonly=True)).mirror([kind])
    with RawClient(servers[0]).hello(job) as slow:
        slow.ask("observe", servers=[slow.id])
        found = slow.ask("lookup", name=kind)
        slow.ask(
            "follow", feed=0, anew=True, forget=[], ids=[found.get("table", found.get("param"))]
        )
        for _ in range(6):  # Each brings 4 MiB of the 16.
            slow.send("catch_up", feed=0, hot=True)
            while (answer := slow.receive())[0] != "ok":
                pass
            if not answer[1]["more"]:
                break
            await push(trainer, "table", ids[:30_000], 64)
            await trainer.send_grad("dense", np.ones(4 * MIB, "f4"))
            await trainer.step()
            await other.refresh()
    assert not answer[1]["more"]
