"""Servers with a state folder are stopped, killed and started again, under running trainers."""

import asyncio
import itertools
import json
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import aiops
from tests.support import Proxy, eventually, step_all

SHAPE, IDS = (100_000, 8), np.arange(50) * 2**50
SAMPLE = Path(__file__).with_name("state-format-1")


MODES = {
    "plain": aiops.Sync(),
    "clipped": aiops.Sync(max_grad_norm=1.0),
    "eager": aiops.Sync(eager=True),
    "async": aiops.Async(staleness=2),
    "geo": aiops.Geo(every=2),
    "diloco": aiops.DiLoCo(every=2),
}


async def train(connect, job, rank, mode, more, **where):
    client = await connect(job=f"{job} {mode}", rank=rank, world_size=2, mode=MODES[mode], **where)
    exact_in_any_order, has_table = mode in ("async", "geo"), mode not in ("geo", "diloco")
    optimizer = aiops.SGD(lr=1) if exact_in_any_order else aiops.Adam(lr=0.1)
    arrays = {"w": np.zeros(SHAPE, np.float32), "e": np.zeros((1000, 4))}
    for name, array in arrays.items():
        await client.register(name, array, optimizer)
    if has_table:
        await client.create_table("t", 4, optimizer, init=aiops.Zeros())
    rng, going = np.random.default_rng(rank), np.ones(1)
    while going[0]:
        await client.set_hyperparameters(
            lr=1 if exact_in_any_order else 0.1 / (1 + client.step_count)
        )
        await client.send_grad("w", np.full(SHAPE, rng.integers(9), np.float32))
        rows = aiops.SelectedRows(rng.integers(50, size=9), rng.integers(9, size=(9, 4)))
        await client.send_grad("e", rows)
        if has_table:
            await client.pull_rows("t", IDS)
            await client.prefetch_rows("t", IDS)
            await client.send_grad("t", aiops.SelectedRows(IDS[rows.rows], rows.values))
        await asyncio.sleep(0.01)
        await client.step()
        going[0] = more(client.step_count)
        await client.all_reduce("going", going, "min")
    for _ in range(40 if mode == "geo" else 2):
        await client.flush()
        await client.barrier()
    table = await client.pull_rows("t", IDS) if has_table else np.zeros(1)
    return client.step_count, [*arrays.values(), table]


async def test_sigterm_and_a_restart_lose_nothing_in_any_mode(connect, job, durable):
    """Each stop finds the six jobs somewhere within their steps."""
    servers, steps, over = [durable("a"), durable("b")], dict.fromkeys(MODES, 0), asyncio.Event()

    def both(mode, more, **where):
        return asyncio.gather(*(train(connect, job, rank, mode, more, **where) for rank in (0, 1)))

    def until_over(mode):
        return lambda step: steps.update({mode: step}) or not over.is_set()

    at = [server.address for server in servers]
    runs = asyncio.gather(*(both(mode, until_over(mode), at=at) for mode in MODES))
    for victims in ([0], [1], [0, 1]):
        before = dict(steps)
        await eventually(lambda b=before: runs.done() or all(steps[m] > b[m] + 1 for m in MODES))
        await asyncio.sleep(random.Random(len(victims)).random() / 20)
        await asyncio.gather(*(servers[victim].restart() for victim in victims))
    over.set()
    for mode, results in zip(MODES, await runs, strict=True):
        expected = await both(mode, lambda step, last=results[0][0]: step < last)
        for (_, arrays), (_, reference) in zip(results, expected, strict=True):
            for ours, theirs in zip(arrays, reference, strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=1e-5 * (mode == "geo"), err_msg=mode)


@pytest.mark.parametrize("mode", ["clipped", "eager"])
async def test_a_stop_in_the_middle_of_a_round(connect, durable, mode):
    server = durable("a")
    with Proxy(server.address) as proxy:
        await server.until_ready()
        clients, arrays = [], [np.zeros(SHAPE, np.float32) for _ in range(2)]
        for rank, at in enumerate([server.address, proxy.address]):
            clients.append(await connect(at=at, rank=rank, world_size=2, mode=MODES[mode]))
            await clients[rank].register("w", arrays[rank], aiops.SGD(lr=1))
        proxy.up.allow(2_500_000)
        for client, value in zip(clients, (1, 3), strict=True):
            await client.send_grad("w", np.full(SHAPE, value, np.float32))
        stepping = step_all(clients)
        await proxy.up.until_stalled()
        await clients[0].stats()
        await server.restart()
        proxy.cut()
        proxy.up.allow()
        await stepping
    for w in arrays:
        np.testing.assert_allclose(w, -2 if mode == "eager" else -(w.size**-0.5), rtol=1e-6)


async def one_step(client):
    await client.send_grad("w", np.ones(SHAPE, np.float32))
    return await client.step()


async def test_after_a_kill_trainers_are_told_how_many_steps_were_lost(connect, durable):
    server = durable("a", "--snapshot-every", "1000")
    client = await connect(at=server.address)
    await client.register("w", w := np.zeros(SHAPE, np.float32), aiops.SGD(lr=1))
    await one_step(client)
    await eventually(lambda: server.snapshot_step() is not None)  # New parameters get one soon.
    kept = server.snapshot_step()
    while client.step_count < kept + 3:
        await one_step(client)
    await server.restart(signal.SIGKILL)
    for call in (
        one_step(client),
        connect(at=server.address),
        connect(at=server.address, readonly=True),
    ):
        with pytest.raises(aiops.StepsLost, match=f"{server.address}.* 3 steps") as raised:
            await call
        assert raised.value.steps == 3
    client = await connect(at=server.address, allow_lost_steps=True)
    await client.register("w", w, aiops.SGD(lr=1))
    assert (w == -kept).all()
    assert (await one_step(client)).step == kept + 4
    await client.delete_job()
    assert not list(server.folder.glob("job-*"))


async def test_trainers_that_chose_to_go_on_survive_a_kill_of_either_server(connect, durable):
    servers = [durable(name, "--snapshot-every", "0.1") for name in "ab"]
    at, over, clients = [server.address for server in servers], asyncio.Event(), {}

    async def run(mode, rank):
        place = {"job": mode, "rank": rank, "world_size": 2, "allow_lost_steps": True}
        client = clients[mode, rank] = await connect(at=at, mode=MODES[mode], **place)
        await client.register("w", w := np.zeros(SHAPE, np.float32), aiops.SGD(lr=1))
        await client.set_hyperparameters(lr=2)
        while not over.is_set():
            await one_step(client)
            await asyncio.sleep(0.01)
        await client.close()
        return w

    def all_are_past(step):
        return runs.done() or (
            len(clients) == 4 and min(c.step_count for c in clients.values()) > step
        )

    def have_snapshots():
        folders = [folder for server in servers for folder in server.folder.glob("job-*")]
        return all(any(folder.glob("*.safetensors")) for folder in folders)

    runs = asyncio.gather(*(run(mode, rank) for mode in ("plain", "async") for rank in (0, 1)))
    await eventually(lambda: all_are_past(20) and have_snapshots())
    for server in servers:
        await server.restart(signal.SIGKILL)
        reached = max(client.step_count for client in clients.values())
        await eventually(lambda reached=reached: all_are_past(reached + 15))
    over.set()
    await runs
    reader = await connect(at=at, job="plain", readonly=True)
    w = await reader.pull("w")
    assert -2 * reader.step_count <= w.min() <= w.max() < -2 * 20
    assert not (w % 2).any()


async def test_a_trainer_that_hears_late_of_the_arbiters_crash_goes_on_too(connect, durable):
    servers = [durable(name, "--snapshot-every", "0.1") for name in "ab"]
    await asyncio.gather(*(server.until_ready() for server in servers))
    arbiter, other = sorted(servers, key=lambda each: (each.folder / "server.json").read_text())
    with Proxy(arbiter.address) as proxy:
        clients, place = [], {"world_size": 2, "allow_lost_steps": True}
        for rank, at in enumerate([arbiter.address, proxy.address]):
            clients.append(await connect(at=[at, other.address], rank=rank, **place))
            await clients[rank].register("w", np.zeros(SHAPE, np.float32), aiops.SGD(lr=1))
        await eventually(lambda: arbiter.snapshot_step() == 0)
        proxy.target = None
        await arbiter.restart(signal.SIGKILL)
        assert not (await clients[0].step()).applied
        await eventually(lambda: clients[1]._state.cluster.channels[1].failure)
        proxy.target = arbiter.address
        assert not (await clients[1].step()).applied
        assert [each.trainers for each in await step_all(clients)] == [2, 2]


async def test_a_stop_between_the_requests_of_register(connect, durable):
    server = durable("a")
    await server.until_ready()
    with Proxy(server.address) as proxy:
        client, w = await connect(at=proxy.address), np.ones(SHAPE, np.float32)
        proxy.up.allow(100_000)  # It is declared and bound, and no block has come.
        registering = asyncio.ensure_future(client.register("w", w, aiops.SGD(lr=2)))
        await proxy.up.until_stalled()
        await server.restart()
        proxy.cut()
        proxy.up.allow()
        await registering
        await one_step(client)
    assert (w == -1).all()


async def trained(connect, server):
    """Leaves it stopped, with a snapshot of step 2."""
    client = await connect(at=server.address)
    await client.register("w", np.zeros(SHAPE, np.float32), aiops.SGD(lr=1))
    for _ in range(2):
        await one_step(client)
    await client.close()
    await server.stop()


@pytest.mark.parametrize("fault", ["reboot", "no progress", "altered progress"])
async def test_a_loss_of_unknown_size_is_told_even_after_more_restarts(connect, durable, fault):
    await trained(connect, server := durable("a"))
    shutil.rmtree(server.folder / "sessions")
    identity, progress = server.folder / "server.json", server.job_folder() / "progress"
    if fault == "reboot":
        identity.write_text(json.dumps(json.loads(identity.read_text()) | {"boot": "another"}))
    elif fault == "no progress":
        progress.unlink()
    else:
        progress.write_bytes(b"\1" + progress.read_bytes()[1:])
    server.start()
    for how in (signal.SIGKILL, signal.SIGTERM):
        await server.restart(how)
        with pytest.raises(aiops.StepsLost, match=r"perhaps other changes.* of step 2"):
            await connect(at=server.address)


async def test_a_state_folder_serves_one_server(durable):
    await durable("a").until_ready()
    assert await (second := durable("a")).exit_status() == 1
    assert "another server uses the state folder" in second.log


@pytest.mark.parametrize(
    "name", ["job-*/*.safetensors", "job-*/manifest.json", "sessions/*.safetensors", "server.json"]
)
@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_bytes(b"")])
async def test_a_damaged_state_folder_stops_the_start(durable, tmp_path, name, harm):
    harm(file := next(shutil.copytree(SAMPLE, tmp_path / "a").glob(name)))
    assert await (server := durable("a")).exit_status() == 1
    assert str(file) in server.log


async def test_a_job_from_another_server_stops_the_start(durable, tmp_path):
    await (server := durable("a")).stop()
    job = next(SAMPLE.glob("job-*"))
    shutil.copytree(job, server.folder / job.name)
    server.start()
    assert await server.exit_status() == 1
    assert "another server's" in server.log


async def fill_sample(client, steps):
    await client.register("w", w := np.ones((3, 2), np.float32), aiops.SGD(lr=1, momentum=0.5))
    await client.create_table("t", 2, aiops.SGD(lr=1), init=aiops.Zeros())
    for _ in range(steps):
        if not client.step_count:
            await client.set_hyperparameters(lr=2)
        await client.send_grad("w", np.ones_like(w))
        await client.send_grad("t", aiops.SelectedRows([7], np.ones((1, 2))))
        await client.step()
    return w


async def test_the_stored_state_folder_of_format_1_still_restores(connect, durable, tmp_path):
    """The sample is two steps of `fill_sample()`, then SIGTERM with the trainer connected."""
    job = next(shutil.copytree(SAMPLE, tmp_path / "a").glob("job-*"))
    shutil.copytree(job, job.with_suffix(".bak"))  # A copy is no job.
    client = await connect(at=durable("a").address, job="sample", exists=True)
    assert (await fill_sample(client, 1) == 1 - 2 * (1 + 1.5 + 1.75)).all()
    assert (await client.pull_rows("t", [7]) == -6).all()
    assert client.step_count == 3


async def test_hyperparameters_that_wait_for_their_round_outlast_a_stop(durable, connect):
    server = durable("a")
    clients = restarted, plain = await connect(at=server.address), await connect()
    for client in clients:
        await client.register("w", np.zeros(2), aiops.Adam())
        await client.set_hyperparameters(betas=(0.5, 0.6))
        await client.stats()
    await server.restart()
    for client, grad in itertools.product(clients, ([1.0, 2.0], [3.0, -1.0])):
        await client.send_grad("w", np.array(grad))
        await client.step()
    assert (await restarted.pull("w") == await plain.pull("w")).all()
