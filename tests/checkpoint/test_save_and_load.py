"""`save()` and `load()` through real servers."""

import asyncio
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import aiops
from aiops.checkpoint import Reader
from tests.support import Proxy, step_all

SHAPE, IDS = (80_000, 8), np.arange(-20, 20) * 2**57
SAMPLE = Path(__file__).with_name("job-format-1")


async def build(client, shape=SHAPE, seed=None):
    client.w = {
        "w": np.ones(shape, np.float32),
        "half": np.ones((9, 3), ml_dtypes.bfloat16),
        "nothing": np.ones((0, 3)),
    }
    for name, array in client.w.items():
        await client.register(name, array, aiops.Adam(lr=0.01, amsgrad=True))
    await client.register("../count", np.arange(3))
    await client.create_table("t", 4, aiops.Adam(lr=0.01), seed=seed, min_count=2, ttl_steps=4)


async def train(clients, steps):
    """All trainers send the same, so the result does not depend on their number."""
    for step in steps:
        for client in clients:
            rng = np.random.default_rng(step)
            if step == 2:
                await client.set_hyperparameters(lr=0.02)
            for name, array in client.w.items():
                await client.send_grad(name, rng.integers(-4, 5, array.shape).astype(np.float32))
            ids = np.tile(rng.choice(IDS, 12), 2 // len(clients))
            await client.send_grad(
                "t", aiops.SelectedRows(ids, np.full((len(ids), 4), len(clients)))
            )
        await step_all(clients)


async def state(client):
    bits = {name: array.tobytes() for name, array in client.w.items()}
    return bits, (await client.pull_rows("t", IDS)).tobytes(), client.step_count


async def start(team, size, **options):
    clients = await team(size, **options)
    await asyncio.gather(*map(build, clients))
    return clients


@pytest.mark.parametrize(("shards", "size", "register_first"), [(3, 1, True), (1, 2, False)])
async def test_five_steps_save_load_and_five_more_are_ten(
    team, job, tmp_path, shards, size, register_first
):
    first = await start(team, 2)
    await train(first, range(5))
    await first[1].save(tmp_path)
    await train(first, range(5, 10))
    second = await (start if register_first else lambda team, n, **o: team(n, **o))(
        team, size, shards=shards, job=f"{job} again"
    )
    await asyncio.gather(*(c.load("nowhere" if c.rank else tmp_path) for c in second))
    if not register_first:
        await asyncio.gather(*map(build, second))
    await train(second, range(5, 10))
    assert await state(second[-1]) == await state(first[0])


@pytest.mark.parametrize(
    "mode",
    [aiops.Sync(), aiops.Async(staleness=0), aiops.Geo(every=2), aiops.DiLoCo(every=2)],
    ids=lambda mode: type(mode).__name__,
)
async def test_a_running_job_goes_back(connect, tmp_path, mode):
    client, w = await connect(mode=mode), np.zeros(5)
    await client.register("w", w, aiops.SGD(lr=1))

    async def four_steps():
        for _ in range(4):
            await client.send_grad("w", w + 1.5)
            await client.step()
        await client.flush()
        return list(w), client.step_count

    saved = await four_steps()
    await client.save(tmp_path)
    later = await four_steps()
    await client.send_grad("w", np.full(5, 1000))
    await client.load(tmp_path)
    assert (list(w), client.step_count) == saved
    assert await four_steps() == later


@pytest.mark.parametrize("eager", [False, True])
async def test_a_reader_saves_one_step_boundary_while_training_goes_on(
    team, connect, tmp_path, eager
):
    arrays = {name: np.zeros(SHAPE, np.float32) for name in "abc"}
    clients = await team(2, arrays, shards=3, mode=aiops.Sync(eager=eager))
    reader, done = await connect(3, readonly=True), asyncio.Event()

    async def run(client):
        while not done.is_set():
            for name in arrays:
                await client.send_grad(name, np.ones(SHAPE, np.float32))
                await asyncio.sleep(0.003)
            await client.step()
        await client.close()

    training, steps = asyncio.gather(*map(run, clients)), set()
    while len(steps) < 5:
        await reader.save(tmp_path)
        with Reader(tmp_path) as saved:
            steps.add(step := saved.meta["step"])
            assert all((part.rows["values"] == -step).all() for part in saved.parts())
    done.set()
    await training


async def test_a_save_that_outlasts_the_timeout_drops_nobody(connect, servers, tmp_path):
    with Proxy(servers[0]) as proxy:
        saver = await connect(at=proxy.address, rank=0, world_size=2)
        other = await connect(at=servers[0], rank=1, world_size=2, timeout=0.4)
        await saver.register("w", np.zeros(SHAPE))
        proxy.down.allow(100_000)
        saving = asyncio.ensure_future(saver.save(tmp_path))
        await proxy.down.until_stalled()
        waiting = asyncio.ensure_future(other.step())
        assert not (await asyncio.wait([waiting], timeout=1.6))[0]
        proxy.down.allow()
        await saving
        assert (await saver.step()).trainers == (await waiting).trainers == 2
        await saver.delete_job()


@pytest.mark.parametrize("fault", ["cut", "altered", "newer", "missing", "other shape"])
async def test_a_bad_checkpoint_is_refused_on_all_trainers_and_changes_nothing(
    team, job, tmp_path, fault
):
    (source,) = await team(1, job=f"{job} source")
    await build(source, (5, 8) if fault == "other shape" else SHAPE)
    await source.save(tmp_path)
    (data,), manifest = tmp_path.glob("*.safetensors"), tmp_path / "manifest.json"
    if fault == "newer":
        manifest.write_text(manifest.read_text().replace('"format":1', '"format":2'))
    elif fault == "missing":
        shutil.rmtree(tmp_path)
    elif fault != "other shape":
        data.write_bytes(data.read_bytes()[:-1] + b"\x55" * (fault == "altered"))
    clients = await start(team, 2)
    await train(clients, range(3))
    before = await state(clients[0])
    errors = await asyncio.gather(*(c.load(tmp_path) for c in clients), return_exceptions=True)
    for error in errors:
        assert isinstance(error, aiops.Mismatch if fault == "other shape" else aiops.BadCheckpoint)
        assert tmp_path.name in str(error)
    await clients[0].flush()
    assert await state(clients[0]) == before
    await train(clients, [3])


async def test_a_load_that_was_cut_short_is_never_trained_on(connect, servers, tmp_path):
    with Proxy(servers[0]) as proxy:
        first = await connect(at=proxy.address)
        await first.register("w", np.zeros(SHAPE), aiops.SGD())
        await first.save(tmp_path)
        proxy.up.allow(3_000_000)
        loading = asyncio.ensure_future(first.load(tmp_path))
        await proxy.up.until_stalled()
        second = await connect(at=servers[0])
        proxy.up.allow()
        with pytest.raises(aiops.Dropped):
            await loading
    with pytest.raises(aiops.InvalidArgument, match="nothing is saved"):
        await second.save(tmp_path)
    with pytest.raises(aiops.InvalidArgument, match="has not finished"):
        await second.step()
    third = await connect(1)
    await third.load(tmp_path)
    assert (await third.step()).step == 1


async def test_a_save_that_a_load_overtakes_fails(connect, servers, tmp_path):
    trainer = await connect(1)
    await trainer.register("w", np.zeros(SHAPE))
    await trainer.save(tmp_path / "old")
    with Proxy(servers[0]) as proxy:
        reader = await connect(at=proxy.address, readonly=True)
        proxy.down.allow(100_000)
        saving = asyncio.ensure_future(reader.save(tmp_path / "new"))
        await proxy.down.until_stalled()
        await trainer.load(tmp_path / "old")
        proxy.down.allow()
        with pytest.raises(aiops.Timeout, match="met a load"):
            await saving


async def test_a_folder_that_cannot_be_written_leaves_the_job_running(connect, tmp_path):
    await (client := await connect()).register("w", np.zeros(1))
    (tmp_path / "file").touch()
    with pytest.raises(aiops.StorageError):
        await client.save(tmp_path / "file" / "below")
    assert (await client.step()).applied


async def test_the_stored_job_of_format_1_still_trains_to_the_same_values(team, job):
    """The sample is `build(client, (5, 8))` after five steps of one trainer. Its table has
    the seed 0, and keeps that in a script that names none."""
    clients = [(await team(1, job=f"{job} {name}"))[0] for name in ("loaded", "fresh")]
    await clients[0].load(SAMPLE)
    for client, steps, seed in zip(clients, [range(5, 8), range(8)], [None, 0], strict=True):
        await build(client, (5, 8), seed)
        await train([client], steps)
    np.testing.assert_allclose(clients[0].w["w"], clients[1].w["w"], rtol=1e-6)
    np.testing.assert_allclose(*[await c.pull_rows("t", IDS) for c in clients], atol=1e-7)


async def test_an_empty_job_and_a_url_leave_the_disk_alone(connect, job, tmp_path, monkeypatch):
    await (good := await connect()).register("w", np.ones(2))
    await good.save(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.chdir(tmp_path)
    empty = await connect(job=f"{job} empty")
    for client, path, words in [
        (empty, tmp_path, "nothing to save"),
        (empty, "new", "nothing to save"),
        (good, "s3://bucket/run", "URL"),
    ]:
        with pytest.raises(aiops.InvalidArgument, match=words):
            await client.save(path)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("mode", [aiops.Geo(), aiops.DiLoCo()], ids=["Geo", "DiLoCo"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
async def test_a_save_before_the_first_exchange_has_the_steps(connect, job, tmp_path, mode, dtype):
    client, later = [await connect(job=f"{job} {n}", mode=mode) for n in range(2)]
    await client.register("w", w := np.zeros(SHAPE, dtype), aiops.SGD(lr=1))
    for _ in range(3):
        await client.send_grad("w", np.ones(SHAPE, dtype))
        await client.step()
    w[0] = 7
    await client.save(tmp_path)
    await later.load(tmp_path)
    assert later.step_count == 3
    np.testing.assert_array_equal(await later.pull("w"), w)
    assert (w[1:] == -3).all()


async def test_on_save_replaces_adds_and_leaves_out(connect, job, tmp_path):
    client, later = [await connect(job=f"{job} {n}") for n in range(2)]
    await build(client)
    await train([client], range(2))
    edited = np.full((9, 3), 2, ml_dtypes.bfloat16)
    client.on_save(lambda: {"half": edited, "w": None, "../count": [1.5], "new": np.eye(2)})
    await client.save(tmp_path)
    await later.load(tmp_path)
    assert sorted(await later.names()) == ["../count", "half", "new", "nothing", "t"]
    ours, theirs = [(await each.pull_state(["half"]))["half"] for each in (client, later)]
    assert (theirs["values"] == 2).all()
    assert (theirs["master"] == 2).all()
    assert (ours["values"] < 2).all()
    np.testing.assert_array_equal(theirs["exp_avg"], ours["exp_avg"])
    assert (await later.pull("../count")).tolist() == [1.5]
    np.testing.assert_array_equal(await later.pull("new"), np.eye(2))


async def test_a_cancelled_save_does_not_break_the_next(connect, servers, tmp_path):
    with Proxy(servers[0]) as proxy:
        client = await connect(at=proxy.address)
        await client.register("w", np.ones(SHAPE))
        proxy.down.allow(100_000)
        first = asyncio.ensure_future(client.save(tmp_path))
        await proxy.down.until_stalled()
        first.cancel()
        await asyncio.wait([first])
        second = asyncio.ensure_future(client.save(tmp_path))
        await asyncio.sleep(0)
        proxy.down.allow()
        await second
        await client.delete_job()
    with Reader(tmp_path) as saved:
        assert sum(part.rows["values"].sum() for part in saved.parts()) == np.prod(SHAPE)


@pytest.mark.parametrize("large", ["table", "state", "parameter"])
async def test_a_load_without_room_changes_nothing(connect, special, job, tmp_path, large):
    """The small server has 8 MiB."""

    async def make(client, value):
        await client.register("w", np.full(3 << 18, value, np.float32), aiops.SGD(lr=1))
        await client.create_table("t", 64, aiops.SGD(lr=1))
        await client.assign_rows("t", [value], np.full((1, 64), value, np.float32))

    await make(source := await connect(job=f"{job} source"), 1)
    if large == "table":
        await source.assign_rows("t", np.arange(40_000), np.ones((40_000, 64), np.float32))
    elif large == "state":
        await source.assign_state("w", {"momentum_buffer": np.ones(3 << 18)})
    else:
        await source.register("more", np.ones(1 << 20))
    await source.save(tmp_path)
    await make(client := await connect(at=special.small), 2)

    async def reserved():
        return (await client.stats())["servers"][special.small]["server"]["reserved_bytes"]

    before = await reserved()
    with pytest.raises(aiops.LimitExceeded):
        await client.load(tmp_path)
    assert await client.names() == ["w", "t"]
    assert (await client.pull("w") == 2).all()
    assert [ids.tolist() async for ids, _ in client.scan_rows("t")] == [[2]]
    assert (await client.step()).applied
    assert await reserved() == before
    await client.delete_job()


async def test_a_reader_sees_the_old_rows_until_the_new_are_whole(connect, servers, tmp_path):
    ids = np.arange(50_000)
    with Proxy(servers[0]) as proxy:
        client = await connect(at=proxy.address)
        await client.create_table("t", 16)
        await client.assign_rows("t", ids, np.ones((len(ids), 16)))
        await client.save(tmp_path)
        await client.assign_rows("t", ids, np.full((len(ids), 16), 2))
        reader = await connect(1, readonly=True)
        proxy.up.allow(2_500_000)
        loading = asyncio.ensure_future(client.load(tmp_path))
        await proxy.up.until_stalled()
        assert (await reader.pull_rows("t", ids) == 2).all()
        proxy.up.allow()
        await loading
        assert (await reader.pull_rows("t", ids) == 1).all()


async def test_a_table_that_the_job_lacks_is_not_brought_back(connect, job, tmp_path):
    old, new = [await connect(job=f"{job} {n}") for n in range(2)]
    for client, name in [(old, "kept"), (old, "gone"), (new, "kept")]:
        await client.create_table(name, 2)
    await old.save(tmp_path)
    with pytest.raises(aiops.Mismatch, match=r"'gone'.*not in the job.*only="):
        await new.load(tmp_path)
    await new.create_table("gone", 2)
    await new.load(tmp_path)
    await new.drop("gone")
    assert await new.names() == ["kept"]


async def test_plain_state_of_another_shape_loads_where_that_is_allowed(team, job, tmp_path):
    (source,) = await team(1, job=f"{job} source")
    for name in ("same", "grown", "loose"):
        await source.register(name, np.arange(3))
    await source.save(tmp_path)
    clients, arrays = await team(2), []
    for client in clients:
        arrays.append(same := np.zeros(3, int))
        await client.register("same", same, replaceable=True)
        await client.register("grown", np.zeros(2, int), replaceable=True)
    await clients[1].assign("loose", np.ones((2, 2)), create=True)
    assert (await clients[0].pull("loose")).shape == (2, 2)
    await asyncio.gather(*(client.load(tmp_path) for client in clients))
    for client, same in zip(clients, arrays, strict=True):
        assert same.tolist() == [0, 1, 2]
        assert [(await client.pull(name)).tolist() for name in ("grown", "loose")] == [
            [0, 1, 2]
        ] * 2


@pytest.mark.parametrize("load_first", [False, True])
async def test_a_script_with_other_hyperparameters_resumes_with_its_own(
    connect, job, tmp_path, load_first
):
    async def one_step(client, lr, load):
        if load and load_first:
            await client.load(tmp_path)
        await client.register("w", w := np.zeros(1), aiops.SGD(lr=lr))
        await client.create_table("t", 1, aiops.SGD(lr=lr), init=aiops.Zeros())
        if load and not load_first:
            await client.load(tmp_path)
        await client.send_grad("w", [-1])
        await client.send_grad("t", aiops.SelectedRows([5], [[-1]]))
        await client.step()
        return w.item(), (await client.pull_rows("t", 5)).item()

    first = await connect()
    assert await one_step(first, 1, False) == (1, 1)
    await first.save(tmp_path)
    await first.close()
    assert await one_step(await connect(job=f"{job} loaded"), 10, True) == (11, 11)
    assert await one_step(await connect(), 100, False) == (101, 101)


async def test_a_trainer_that_joins_late_loads_nothing(team, connect, tmp_path):
    first, second = await team(2, {"w": np.zeros(1)})
    await first.save(tmp_path)
    await first.close()
    await second.send_grad("w", [-5])
    await second.step()
    again = await connect(rank=0, world_size=2)
    await again.register("w", w := np.zeros(1), aiops.SGD(lr=1))
    stepping = asyncio.ensure_future(second.step())
    await again.load(tmp_path)
    assert (w.item(), again.step_count, (await second.pull("w")).item()) == (5, 1, 5)
    await asyncio.gather(again.step(), stepping)


async def test_a_table_is_hidden_until_a_load_has_filled_it(connect, servers, job, tmp_path):
    await (source := await connect(job=f"{job} source")).create_table("t", 16)
    await source.assign_rows("t", np.arange(50_000), np.ones((50_000, 16)))
    await source.save(tmp_path)
    with Proxy(servers[0]) as proxy:
        client, reader = await connect(at=proxy.address), await connect(1, readonly=True)
        proxy.up.allow(1_000_000)
        loading = asyncio.ensure_future(client.load(tmp_path))
        await proxy.up.until_stalled()
        with pytest.raises(aiops.UnknownName):
            await reader.pull_rows("t", [1])
        proxy.up.allow()
        await loading
        assert (await reader.pull_rows("t", [1]) == 1).all()


async def test_a_save_in_diloco_has_an_assignment_and_the_steps_since(connect, tmp_path):
    client = await connect(mode=aiops.DiLoCo())
    await client.register("w", np.zeros(1), aiops.SGD(lr=1))
    await client.assign("w", [50])
    await client.send_grad("w", [1])
    await client.step()
    await client.save(tmp_path)
    await client.load(tmp_path)
    assert (await client.pull("w")).item() == 49
