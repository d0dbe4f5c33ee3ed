"""Connections that are cut, stall or never come back."""

import asyncio
import contextlib
import itertools
import random
import signal
import time

import numpy as np
import pytest

import aiops
from aiops import SelectedRows
from tests.support import MIB, Proxy, RawClient, eventually, python, step_all

SHAPES = {"large": (9000, 128), "table": (6000, 128), "small": (7,), "medium": (20_000,)}
ZEROS, ONES = np.zeros(MIB, "f4"), np.ones(MIB, "f4")


def gaps(seed):
    """Bytes between cuts, spread evenly over the magnitudes, so handshakes are cut too."""
    rng = random.Random(seed)
    return (
        int(2 ** rng.choice([rng.uniform(0, 20), rng.uniform(20, 23)])) for _ in itertools.count()
    )


async def train(client, on_device):
    """Uses every kind of message, and returns all that the trainer gets to see."""
    rng, seen = np.random.default_rng(client.rank), []
    weights = {name: on_device(rng.random(shape, "f4")) for name, shape in SHAPES.items()}
    for name, array in weights.items():
        await client.register(name, array, aiops.Adam(lr=0.1))
    for _ in range(2):
        await client.send_grad("large", on_device(rng.random(SHAPES["large"], "f4")))
        await client.discard_grads("large")
        for name in ("large", "small", "medium", "small"):
            await client.send_grad(name, on_device(rng.random(SHAPES[name], "f4")))
        rows = rng.integers(0, 6000, 2000)
        await client.send_grad("table", SelectedRows(rows, rng.random((2000, 128), "f4")))
        seen.append(await client.step())
        seen += [
            (each if on_device is np.asarray else each.get()).tobytes() for each in weights.values()
        ]
        seen.append((await client.pull("large")).tobytes())
        seen.append((await client.pull_rows("table", rows)).tobytes())
        await client.all_reduce("sum", total := rng.random(300_000, "f4"), "sum")
        await client.broadcast("copy", copy := rng.random(100_000), root=1)
        seen += [total.tobytes(), copy.tobytes()]
        series, parts = client.open_series("parts"), [rng.random(n, "f4") for n in (200_000, 9)]
        for part in (parts := [on_device(part) for part in parts]):
            series.all_reduce(part)
        series.end()
        await series.wait()
        seen += [(each if on_device is np.asarray else each.get()).tobytes() for each in parts]
    return seen


@pytest.mark.parametrize(
    ("seed", "kind"), list(enumerate(["plain", "clip", "gpu", "token", "tls"]))
)
async def test_cuts_at_random_bytes_change_no_bit(connect, servers, special, request, seed, kind):
    addresses, options, on_device = servers[:2], {"world_size": 2}, np.asarray
    if kind == "clip":
        options["mode"] = aiops.Sync(max_grad_norm=1.0)
    elif kind == "gpu":
        on_device = request.getfixturevalue("simulated_cupy").asarray
    elif kind == "token":
        addresses, options["token"] = [special.guarded], special.token
    elif kind == "tls":
        addresses = [special.encrypted]
        options |= {"token": special.token, "tls": special.tls()}

    async def run(job, routes, valves=()):
        clients = [await connect(at=routes[rank], rank=rank, job=job, **options) for rank in (0, 1)]
        for index, valve in enumerate(valves):
            valve.cut_after(gaps(f"{seed} {index}"))
        seen = await asyncio.gather(*(train(client, on_device) for client in clients))
        await clients[0].delete_job()
        await clients[1].close()
        return seen

    expected = await run(f"whole {seed}", [addresses] * 2)
    with contextlib.ExitStack() as stack:
        proxies = [[stack.enter_context(Proxy(each)) for each in addresses] for _ in range(2)]
        valves = [valve for own in proxies for proxy in own for valve in (proxy.up, proxy.down)]
        routes = [[proxy.address for proxy in own] for own in proxies]
        same = await run(f"cut {seed}", routes, valves) == expected
    assert same
    assert all(valve.cuts for valve in valves)


@pytest.mark.parametrize(
    "mode",
    [aiops.Async(), aiops.Geo(2), aiops.DiLoCo(2, aiops.SGD(lr=1))],
    ids=["async", "geo", "diloco"],
)
async def test_every_mode_applies_each_gradient_once_despite_cuts(team, servers, mode):
    with Proxy(servers[0]) as first, Proxy(servers[1]) as second:
        at, valves = [first.address, second.address], [first.up, first.down, second.up, second.down]
        (client,) = await team(1, {"w": ZEROS}, at=at, mode=mode)
        for index, valve in enumerate(valves):
            valve.cut_after(gaps(f"{mode} {index}"))
        grad = np.empty_like(ONES)
        for step in range(1, 13):
            grad.fill(step)
            await client.send_grad("w", grad)
            await client.step()
        await client.flush()
        assert (client.w["w"] == -78).all()
        assert (await client.pull("w") == -78).all()
        assert all(valve.cuts for valve in valves)
        await client.delete_job()


async def test_a_cut_at_each_byte_of_a_round(team, servers):
    with Proxy(servers[0]) as proxy:
        (client,) = await team(1, {"w": ZEROS[:2]}, at=proxy.address)
        cuts = [(valve, at) for valve in (proxy.up, proxy.down) for at in range(1, 110)]
        for valve, at in cuts:
            valve.cut_after([at])
            await client.send_grad("w", ONES[:2])
            await client.step()
        assert (client.w["w"] == -len(cuts)).all()
        assert proxy.up.cuts + proxy.down.cuts == len(cuts)
        await client.delete_job()


async def test_a_cut_during_the_first_handshake_is_tried_again(connect, special):
    with Proxy(special.guarded) as proxy:
        proxy.up.cut_after([150])
        proxy.down.cut_after([200])
        async with await connect(at=proxy.address, token=special.token) as client:
            assert await client.names() == []
        assert proxy.connections == 3


async def test_lost_results_are_sent_again_as_they_were_before_an_assign(connect, servers):
    with Proxy(servers[0]) as proxy:
        slow = await connect(at=proxy.address, rank=0, world_size=2)
        fast, weights = await connect(1, rank=1, world_size=2), ZEROS[:10_000].copy()
        await slow.register("w", weights, aiops.SGD(lr=1))
        await fast.register("w", weights.copy(), aiops.SGD(lr=1))
        proxy.strand(proxy.down)
        await fast.send_grad("w", 2 * ONES[:10_000])
        step = asyncio.create_task(slow.step())
        await fast.step()
        await fast.assign("w", 7 * ONES[:10_000])
        proxy.cut()
        await step
        assert (weights == -1).all()
        await slow.close()


async def test_a_cancelled_assign_is_not_sent_again_from_a_changed_array(team, servers):
    with Proxy(servers[0]) as proxy:
        (client,) = await team(1, {"w": ZEROS[:10_000]}, at=proxy.address)
        proxy.up.allow(100)
        assign = asyncio.create_task(client.assign("w", value := np.ones(10_000, "f4")))
        await proxy.up.until_stalled()
        assign.cancel()
        await asyncio.wait([assign])
        value[:] = 9
        proxy.cut()
        proxy.up.allow()
        assert (await client.pull("w") == 1).all()
        await client.delete_job()


TRAINER = """
    import ctypes, sys, aiops, numpy as np
    address, job, timeout, fault = sys.argv[1:]
    client = aiops.connect_blocking(address, job=job, rank=1, world_size=2, timeout=float(timeout))
    client.register("w", w := np.zeros(1 << 20, "f4"), aiops.SGD(lr=1))
    print(flush=True)
    input()
    if fault == "busy":
        ctypes.PyDLL(None).sleep(6)  # It keeps the GIL.
    client.send_grad("w", np.full(1 << 20, 3, "f4"))
    print(client.step().trainers, w.min(), w.max(), flush=True)
"""


async def test_faults_that_take_seconds_to_show(connect, servers, server_log, job, caplog):
    """Side by side, each in a job of its own."""

    async def joined(name, at=servers[0], **options):
        client = await connect(at=at, job=f"{job} {name}", timeout=600, **options)
        await client.register("w", weights := ZEROS.copy(), aiops.SGD(lr=1))
        return client, weights

    @contextlib.asynccontextmanager
    async def other_trainer(name, timeout=600):
        with (
            Proxy(servers[0]) as proxy,
            python(TRAINER, proxy.address, f"{job} {name}", timeout, name) as process,
        ):
            await asyncio.to_thread(process.stdout.readline)
            yield process, proxy

    def logged(name, words):
        return eventually(lambda: f"'{job} {name}': rank 1 {words}" in server_log.read_text())

    async def a_stalled_connection_is_replaced(directions):
        with Proxy(servers[0]) as proxy:
            client, weights = await joined(directions, proxy.address)
            proxy.strand(*(getattr(proxy, each) for each in directions.split()))
            await client.send_grad("w", ONES)
            await asyncio.wait_for(client.step(), 20)
            assert (weights == -1).all()
            assert proxy.connections == 2
            for words in (f"at {proxy.address} (it was silent", f"{proxy.address} is back"):
                assert caplog.text.count(words) == 1
            await client.delete_job()

    async def a_trainer_that_holds_the_gil_is_waited_for():
        client, weights = await joined("busy", rank=0, world_size=2)
        async with other_trainer("busy") as (process, proxy):
            print(file=process.stdin, flush=True)
            await client.send_grad("w", ONES)
            assert (await client.step()).trainers == 2
            assert await asyncio.to_thread(process.stdout.readline) == "2 -2.0 -2.0\n"
            assert proxy.connections == 1
        assert (weights == -2).all()

    async def a_frozen_trainer_is_dropped_although_nobody_waits_for_it():
        await joined("frozen", rank=0, world_size=2)
        async with other_trainer("frozen", timeout=3) as (process, _):
            process.send_signal(signal.SIGSTOP)
            await logged("frozen", "was dropped: it was silent")

    async def a_trainer_is_killed_in_mid_push_and_restarted():
        client, weights = await joined("killed", rank=0, world_size=2)
        async with other_trainer("killed") as (process, proxy):
            proxy.up.allow(5 * MIB // 2)
            print(file=process.stdin, flush=True)
            await proxy.up.until_stalled()
            process.kill()
            proxy.cut()
            start = time.monotonic()
            await client.send_grad("w", ONES)
            await client.step()
            await logged("killed", "lost its connection")
            assert time.monotonic() - start < 5
        # Its commit may or may not have overtaken the cut, and with it its first two blocks.
        blocks = [np.unique(block).tolist() for block in np.split(weights, 4)]
        assert blocks in ([[-1]] * 4, [[-2], [-2], [-0.5], [-0.5]], [[-0.5]] * 4)
        again, replica = await joined("killed", rank=1, world_size=2)
        assert np.array_equal(replica, before := weights.copy())
        for each in (client, again):
            await each.send_grad("w", ONES)
        assert await step_all([client, again]) == [aiops.StepResult(2, True, 2)] * 2
        assert np.array_equal(replica, before - 1)

    async with asyncio.TaskGroup() as group:
        for directions in ("up", "down", "up down"):
            group.create_task(a_stalled_connection_is_replaced(directions))
        group.create_task(a_trainer_that_holds_the_gil_is_waited_for())
        group.create_task(a_frozen_trainer_is_dropped_although_nobody_waits_for_it())
        group.create_task(a_trainer_is_killed_in_mid_push_and_restarted())


async def test_a_client_that_comes_back_too_late_is_told(connect, special, job):
    with Proxy(special.small) as proxy:
        client = await connect(at=proxy.address)
        proxy.target = None
        proxy.cut()
        await eventually(lambda: f"'{job}': rank 0 lost its" in special.log.read_text())
        proxy.target = special.small
        with pytest.raises(aiops.Dropped, match="down for longer than the server keeps a session"):
            await client.step()


async def test_a_client_that_was_replaced_while_away_is_told(connect, servers):
    with Proxy(servers[0]) as proxy:
        old = await connect(at=proxy.address)
        proxy.target = None
        proxy.cut()
        await connect(1)
        proxy.target = servers[0]
        with pytest.raises(aiops.Dropped, match="another trainer joined"):
            await old.step()


async def test_another_server_at_the_address_is_never_taken_for_the_old_one(connect, servers):
    with Proxy(servers[0]) as proxy:
        client = await connect(at=proxy.address, timeout=600)
        proxy.target = servers[1]
        proxy.cut()
        with pytest.raises(aiops.ConnectionLost, match=f"{proxy.address}: the server restarted"):
            await client.step()


@pytest.mark.parametrize("fault", ["gone", "cuts every block"])
async def test_a_client_tries_until_its_timeout(team, servers, caplog, fault):
    with Proxy(servers[0]) as proxy:
        (client,) = await team(1, {"w": ZEROS}, at=proxy.address, timeout=1)
        start = time.monotonic()
        proxy.target = None if fault == "gone" else servers[0]
        proxy.up.cut_after(itertools.repeat(5000))
        with pytest.raises(aiops.ConnectionLost, match=f"{proxy.address}.*within 1 s"):
            await client.assign("w", ONES)
        assert time.monotonic() - start >= 1
        assert 3 < proxy.connections < 30
    assert fault != "gone" or caplog.text.count("lost the server") == 1


async def test_a_cancelled_step_frees_the_others_without_the_grace(team, server_log, job):
    a, _ = await team(2)
    step = asyncio.create_task(a.step())
    await asyncio.sleep(0)
    step.cancel()
    await eventually(lambda: f"'{job}': rank 0 closed its connection" in server_log.read_text())


def test_the_documented_resumption(servers, job):
    with contextlib.ExitStack() as stack:
        first, second, stale = (stack.enter_context(RawClient(servers[0])) for _ in range(3))
        hello = first.ask(
            "hello", versions=[2], features=["resume"], session=job, job=job, timeout=9
        )
        assert "resume" in hello["features"]
        first.ask("observe", servers=[hello["server"]])
        stats = first.ask("stats")
        wish = {"session": job, "incarnation": hello["incarnation"], "received": 1}
        assert second.ask("resume", versions=[2], **wish, attempt=2)["received"] == 2
        assert second.receive()[1] == stats
        stale.send("resume", versions=[2], **wish, attempt=1)
        assert "attempt 1" in stale.last_words()
        assert second.ask("names") == {}
        assert second.receipt == 3
