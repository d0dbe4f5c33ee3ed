import asyncio
import gc
import os
import random
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import aiops
from tests.support import MIB, Proxy, RawClient, eventually, frame, memory_of, python, step_all
from wire.segment import OwnSegment

SHAPE = (700_000, 8)  # More than both rings together.


async def transports(client):
    return {each["transport"] for each in (await client.stats())["servers"].values()}


def shared(client, values):
    array = client.empty(values.shape, values.dtype)
    array[...] = values
    return array


async def test_auto_shares_memory_only_with_a_direct_neighbour(
    connect, servers, monkeypatch, caplog
):
    assert await transports(await connect()) == {"shm"}
    assert await transports(await connect(transport="tcp")) == {"tcp"}
    with Proxy(servers[3]) as proxy:
        assert await transports(await connect(at=proxy.address, readonly=True, job="-")) == {"tcp"}
    monkeypatch.setattr(os, "getpid", os.getppid)  # As in a container of its own.
    with caplog.at_level("INFO"):
        client = await connect(rank=0)
    assert "so TCP is used: the server cannot map it" in caplog.text
    assert await transports(client) == {"tcp"}
    assert client.empty((2, 3), "int8").shape == (2, 3)
    with pytest.raises(aiops.InvalidArgument, match="cannot map it"):
        await connect(transport="shm")


@pytest.mark.parametrize(
    "mode", [aiops.Sync(), aiops.Sync(eager=True), aiops.Sync(max_grad_norm=1.0)], ids=str
)
@pytest.mark.parametrize("size", [1, 2])
async def test_every_way_gives_the_same_bits_and_leaves_gradients_alone(team, job, mode, size):
    results, rng = [], np.random.default_rng(0)
    grads = rng.random((2, 200_000, 8), np.float32)
    rows = aiops.SelectedRows(rng.integers(200_000, size=9000), grads[0, :9000])
    for way in ("tcp", "shm", "empty"):
        options = {"transport": way.replace("empty", "shm"), "job": f"{job} {way}", "mode": mode}
        clients, own = await team(size, **options), []
        for client in clients:
            place = (lambda x, c=client: shared(c, x)) if way == "empty" else np.copy
            own.append((place(np.zeros_like(grads[0])), place(grads[client.rank])))
            await client.register("w", own[-1][0], aiops.Adam(lr=0.1))
        for step in range(4):
            for client, (_, grad) in zip(clients, own, strict=True):
                await client.send_grad("w", rows if step == 1 else grad)
                if step == 2 and not mode.eager:
                    await client.send_grad("w", grad)
                    await client.send_grad("w", rows)
            await step_all(clients, grad_scale=1 if mode.eager or step < 3 else 4)
        for rank, (w, grad) in enumerate(own):
            np.testing.assert_array_equal(grad, grads[rank])
            results.append(w.tobytes())
    assert len(set(results)) == 1


async def test_a_gradient_that_the_caller_has_dropped_is_still_applied(connect):
    client = await connect()
    await client.register("w", w := shared(client, np.zeros(SHAPE, np.float32)), aiops.SGD(lr=1))
    rows = aiops.SelectedRows(np.arange(9000), shared(client, np.zeros((9000, 8), np.float32)))
    await client.send_grad("w", rows)
    await client.send_grad("w", shared(client, np.ones(SHAPE, np.float32)))
    await client.pull("w")
    await client.pull("w")  # Its answer confirms the pushes, so the client keeps none of them.
    gc.collect()
    usurper = shared(client, np.full(SHAPE, 9, np.float32))
    await client.step()
    assert (w == -1).all()
    assert (usurper == 9).all()


async def test_a_cancelled_step_is_neither_read_nor_written_to(connect, servers):
    with Proxy(servers[0]) as proxy:
        place = {"world_size": 2, "transport": "shm"}
        first = await connect(at=proxy.address, rank=0, **place)
        second = await connect(at=servers[0], rank=1, **place)
        await first.register("w", w := shared(first, np.zeros(SHAPE)), aiops.SGD(lr=1))
        await second.register("w", np.zeros(SHAPE), aiops.SGD(lr=1))
        await first.send_grad("w", grad := shared(first, np.full(SHAPE, 2.0)))
        await first.pull("w")
        stepping = asyncio.ensure_future(first.step())
        await asyncio.sleep(0)
        await first.pull_rows("w", [0])  # The commit has arrived, and the goodbye never will.
        proxy.strand(proxy.up)
        stepping.cancel()
        await asyncio.wait([stepping])
        grad[...] = 1000
        await second.send_grad("w", np.ones(SHAPE))
        assert (await second.step()).trainers == 2
        assert not w.any()
        assert (await second.pull("w") == -0.5).all()
        await second.delete_job()


@pytest.mark.parametrize("sizes", [[1], [1, 10], [1, 10, 100]])
async def test_what_a_cancelled_step_takes_back_counts_as_not_sent(connect, own_server, sizes):
    client = await connect(at=own_server.address)
    reader = await connect(at=own_server.address, readonly=True)
    await client.register("w", np.full(10_000, 1000.0), aiops.SGD(lr=1, weight_decay=0.5))
    connection = client._state.cluster.arbiter.connection
    os.kill(own_server.pid, signal.SIGSTOP)
    try:
        for size in sizes:
            await client.send_grad("w", np.full(10_000, float(size)))
        stepping = asyncio.ensure_future(client.step())
        await asyncio.sleep(0)
        await eventually(lambda: not (connection.queued_bytes or connection._writer_busy))
        stepping.cancel()
        await asyncio.wait([stepping])
    finally:
        os.kill(own_server.pid, signal.SIGCONT)
    async with asyncio.timeout(30):
        while (await reader.stats())["servers"][own_server.address]["server"]["connections"] > 1:
            pass
    assert np.unique(await reader.pull("w")).tolist() in ([1000], [500 - sum(sizes)])


async def test_a_step_cancelled_in_the_middle_of_a_copy_leaves_no_zeros(connect):
    client, copying = await connect(1), threading.Event()
    await client.register("w", w := np.full(SHAPE, 5.0), aiops.SGD(lr=1))
    replica, channel = client._state.parameters.replica("w"), client._state.cluster.arbiter
    destinations = replica.destinations

    def late_destinations(*args):
        copying.set()
        channel.connection._needed.clear()
        while not channel.connection._closed:
            channel.connection._needed.wait(1)
        return destinations(*args)

    replica.destinations, client._state.cluster.polls = late_destinations, False
    await client.send_grad("w", np.ones(SHAPE))
    stepping = asyncio.ensure_future(client.step())
    assert await asyncio.to_thread(copying.wait, 30)
    stepping.cancel()
    await asyncio.wait([stepping])
    assert np.unique(w).tolist() == [4, 5]


async def test_cuts_lose_nothing(connect, servers):
    with Proxy(servers[0]) as proxy:
        client, gaps = await connect(at=proxy.address, transport="shm"), random.Random(0)
        await client.register("w", w := np.zeros(SHAPE, np.float32), aiops.SGD(lr=1))
        for valve in (proxy.up, proxy.down):
            valve.cut_after([gaps.randrange(300, 1000) for _ in range(10)])
        grad = np.arange(w.size, dtype=np.float32).reshape(SHAPE) % 1001
        for step in range(1, 9):
            await client.send_grad("w", grad * step)
            await client.step()
            np.testing.assert_array_equal(w, -grad * (step * (step + 1) // 2))
        assert proxy.up.cuts + proxy.down.cuts > 8
        await client.delete_job()


async def test_slots_are_reused_whatever_becomes_of_a_step_and_go_with_their_client(connect):
    gc.collect()
    before, client = memory_of(os.getpid(), "RssShmem"), await connect(1)
    await client.register("w", w := np.zeros(SHAPE, np.float32), aiops.SGD(lr=1))
    grad = np.arange(w.size, dtype=np.float32).reshape(SHAPE) % 1001
    for step in range(6):
        for _ in range(3):
            await client.discard_grads()
            await client.send_grad("w", grad)
            await client.stats()
        await client.step(skip=step % 2 == 1)
        await client.send_grad("w", grad)
        await client.step()
    np.testing.assert_array_equal(w, -9 * grad)
    assert memory_of(os.getpid(), "RssShmem") - before < w.nbytes + 17 * MIB
    await client.close()
    assert memory_of(os.getpid(), "RssShmem") - before < 17 * MIB


async def test_a_block_never_comes_back_in_a_slot_of_an_earlier_step(team):
    clients = first, second = await team(2, dict.fromkeys("ab", np.zeros(SHAPE)), shards=1)
    await first.send_grad("a", np.full(SHAPE, np.nan))  # Its slots get no answer.
    outcomes = await asyncio.gather(first.step(), second.step(), return_exceptions=True)
    assert isinstance(outcomes[0], aiops.NonFinite)
    await second.send_grad("a", np.full(SHAPE, 2.0))
    await first.send_grad("b", np.full(SHAPE, 4.0))
    await step_all(clients)
    for client in clients:
        assert [np.unique(client.w[name]).tolist() for name in "ab"] == [[-1], [-2]]


async def test_empty_names_a_wrong_shape_or_dtype(connect):
    client = await connect(1)
    for shape, dtype in ((None, "f4"), ("3", "f4"), (2.5, "f4"), (3, "f3"), (3, object())):
        with pytest.raises(aiops.InvalidType, match="integers and a NumPy dtype"):
            client.empty(shape, dtype)
    with pytest.raises(aiops.InvalidArgument, match="-1"):
        client.empty(-1)


async def test_freed_arrays_give_their_memory_back(connect):
    client, before = await connect(), memory_of(os.getpid(), "RssShmem")
    for _ in range(4):
        client.empty(16 * MIB).fill(1)
    assert memory_of(os.getpid(), "RssShmem") - before < MIB
    with pytest.raises(aiops.LimitExceeded):
        client.empty(1 << 50)


KILLED = """
    import sys, aiops
    client = aiops.connect_blocking(sys.argv[1])
    w, grad = client.empty(1 << 22), client.empty(1 << 22)
    client.register("w", w, aiops.SGD())
    client.send_grad("w", grad)
    print(flush=True)
    while client.step():
        client.send_grad("w", grad)
"""


async def test_a_killed_client_leaves_nothing_behind(own_server):
    def is_mapped():
        return "memfd:wire" in Path(f"/proc/{own_server.pid}/maps").read_text()

    files = set(os.listdir("/dev/shm"))
    with python(KILLED, own_server.address) as trainer:
        trainer.stdout.readline()
        assert is_mapped()
        assert set(os.listdir("/dev/shm")) <= files
    await eventually(lambda: not is_mapped())
    assert own_server.process.poll() is None


def greeted(address, offer):
    raw = RawClient(address)
    hello = {"versions": [2], "features": ["resume"], "job": "-", "timeout": 5}
    memory = {"area": 0, **offer}
    return raw, raw.ask("hello", **hello, session=os.urandom(8).hex(), memory=memory)["shared"]


def test_memory_that_could_crash_the_server_is_refused(servers, tmp_path):
    segment = OwnSegment()
    with pytest.raises(PermissionError):
        os.ftruncate(segment.offer["descriptor"], 0)
    (tmp_path / "file").write_bytes(bytes(MIB))
    unsealed = os.fdopen(os.memfd_create(f"wire-{segment.offer['key'].hex()}"), "wb")
    with unsealed, (tmp_path / "file").open("rb+") as file:
        unsealed.truncate(64 * MIB)
        for wrong in (
            {"descriptor": unsealed.fileno()},
            {"descriptor": file.fileno()},
            {"key": b"?"},
        ):
            raw, accepted = greeted(servers[0], segment.offer | wrong)
            with raw:
                assert not accepted
    raw, accepted = greeted(servers[0], segment.offer)
    with raw:
        assert accepted
        raw.sock.sendall(frame([["push", 2, {}, [["f32", 16, 1 << 60, 0]]]]))
        assert b"outside the shared memory" in b"".join(iter(lambda: raw.sock.recv(4096), b""))


@pytest.mark.parametrize("early", [False, True])
async def test_on_a_slow_link_gradients_keep_their_order_until_commit(connect, servers, early):
    sent = bytearray()
    with Proxy(servers[0], sent.extend) as proxy:
        client = await connect(at=proxy.address)
        for layer in range(8):
            await client.register(f"layer {layer}", np.zeros(MIB // 8), aiops.SGD())
        proxy.up.allow(1000)
        sent.clear()
        for layer in reversed(range(8)):
            await client.send_grad(f"layer {layer}", np.full(MIB // 8, layer + 0.123))
            await proxy.up.until_stalled()
        pending = await client.commit() if early else None
        proxy.up.allow()
        await (pending.wait() if early else client.step())
        order = sorted(range(8), key=lambda layer: sent.index(np.float64(layer + 0.123).tobytes()))
        assert order[0] == 7
        assert order[-5:] == sorted(order[-5:], reverse=not early)
        await client.delete_job()
