"""Servers with a state folder are stopped, killed and started again, under running trainers."""

import asyncio
import contextlib
import random
import signal

import numpy as np
import pytest

import aiops
from aiops.checkpoint import Reader
from aiops.spawn import ServerProcess
from tests.support import Proxy, eventually, free_port, step_all

SHAPE, IDS = (100_000, 8), np.arange(50) * 2**50


class Durable:
    """A server that keeps its port and its folder."""

    def __init__(self, folder, *args):
        self.folder, self.address = folder, f"127.0.0.1:{(port := free_port())}"
        self._args = ["--port", str(port), "--state-dir", str(folder), *args]
        self._log, self.server = folder.with_suffix(".log"), None
        self.start()

    def start(self):
        with self._log.open("ab") as log:
            self.server = ServerProcess(self._args, stderr=log)

    def stop(self, how):
        self.server.wait_until_ready()
        self.server.process.send_signal(how)
        assert self.server.process.wait(30) == (0 if how == signal.SIGTERM else -how)
        self.server.close_pipes()

    async def restart(self, how=signal.SIGTERM):
        await asyncio.to_thread(self.stop, how)
        self.start()

    def snapshot_step(self):
        with Reader(next(self.folder.glob("job-*"))) as reader:
            return reader.meta["step"] if reader.entries else None

    def close(self):
        self.server.stop()
        assert "Traceback" not in self._log.read_text()


@pytest.fixture
def durable(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(name, *args):
            return stack.enter_context(contextlib.closing(Durable(tmp_path / name, *args)))

        yield start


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
        await asyncio.to_thread(server.server.wait_until_ready)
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


def test_a_damaged_or_shared_state_folder_stops_the_start(durable, tmp_path):
    first = durable("a")
    with aiops.connect_blocking(first.address) as client:
        client.register("w", np.zeros(3))
    second = durable("a")
    assert second.server.process.wait(60) == 1
    first.stop(signal.SIGTERM)
    next(first.folder.glob("job-*/*.safetensors")).write_bytes(b"")
    first.start()
    assert first.server.process.wait(60) == 1
    shared, damaged = (tmp_path / "a.log").read_text().splitlines()
    assert "another server uses the state folder" in shared
    assert ".safetensors" in damaged
