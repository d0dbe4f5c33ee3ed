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


async def build(client, shape=SHAPE):
    client.w = {
        "w": np.ones(shape, np.float32),
        "half": np.ones((9, 3), ml_dtypes.bfloat16),
        "nothing": np.ones((0, 3)),
    }
    for name, array in client.w.items():
        await client.register(name, array, aiops.Adam(lr=0.01, amsgrad=True))
    await client.register("../count", np.arange(3))
    await client.create_table("t", 4, aiops.Adam(lr=0.01), min_count=2, ttl_steps=4)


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
    client = await connect()
    (tmp_path / "file").touch()
    with pytest.raises(aiops.StorageError):
        await client.save(tmp_path / "file" / "below")
    assert (await client.step()).applied


async def test_the_stored_job_of_format_1_still_trains_to_the_same_values(team, job):
    """The sample is `build(client, (5, 8))` after five steps of one trainer."""
    clients = [(await team(1, job=f"{job} {name}"))[0] for name in ("loaded", "fresh")]
    await clients[0].load(SAMPLE)
    for client, steps in zip(clients, [range(5, 8), range(8)], strict=True):
        await build(client, (5, 8))
        await train([client], steps)
    np.testing.assert_allclose(clients[0].w["w"], clients[1].w["w"], rtol=1e-6)
    np.testing.assert_allclose(*[await c.pull_rows("t", IDS) for c in clients], atol=1e-7)
