"""Overlap, stalls, cancellation and memory."""

import asyncio
import socket
import time
import tracemalloc

import numpy as np
import pytest

import aiops
from tests.support import MIB, Proxy, RawClient, eventually, memory_of, python, step_all

SIZE = 8 * MIB  # 32 MiB of float32: more than socket buffers hold.
ZEROS, ONES = np.zeros(SIZE, "f4"), np.ones(SIZE, "f4")


@pytest.fixture
async def behind_proxy(connect, servers):
    """A lone trainer with "w" registered, whose link to one server can be stalled."""
    with Proxy(servers[0]) as proxy:

        async def make(**options):
            client = await connect(at=proxy.address, **options)
            client.w = ZEROS.copy()
            await client.register("w", client.w, aiops.SGD(lr=1))
            return client, proxy

        yield make


@pytest.mark.parametrize("size", [10, SIZE])
async def test_bytes_leave_while_the_callers_loop_is_blocked(connect, own_server, job, size):
    client = await connect(at=own_server.address)
    await client.register("w", ZEROS[:size].copy(), aiops.SGD())
    with RawClient(own_server.address).hello(job) as watcher:
        watcher.ask("observe", servers=[watcher.id])

        def bytes_from_the_client():
            return watcher.ask("stats")["server"]["bytes_received"] - watcher.bytes_sent

        for _ in range(3):
            before = bytes_from_the_client()
            await client.send_grad("w", ONES[:size])
            deadline = time.monotonic() + 30  # No `await` from here on.
            while bytes_from_the_client() - before < 4 * size:
                assert time.monotonic() < deadline


async def test_blocks_come_back_while_later_ones_are_still_going_up(behind_proxy):
    client, proxy = await behind_proxy()
    proxy.up.allow(0)
    await client.send_grad("w", ONES)
    step = asyncio.create_task(client.step())
    await asyncio.sleep(0)
    proxy.up.allow(16 * MIB)
    await eventually(lambda: client.w[SIZE // 4] == -1)
    assert client.w[-1] == 0
    proxy.up.allow()
    await step
    assert (client.w == -1).all()


async def test_a_server_that_stops_reading_blocks_the_sender(behind_proxy):
    client, proxy = await behind_proxy(timeout=1)
    proxy.up.allow(0)
    accepted = 0
    with pytest.raises(aiops.Timeout, match=f"send_grad.*{proxy.address}"):  # noqa: PT012
        for _ in range(10):
            await client.send_grad("w", ONES, copy=True)
            accepted += 1
    assert accepted <= 2
    proxy.up.allow()
    await client.step()
    assert (client.w == -accepted).all()


@pytest.mark.parametrize("ending", ["cancel", "timeout"])
async def test_an_interrupted_step_stops_writing_and_register_repairs(
    behind_proxy, connect, ending
):
    client, proxy = await behind_proxy(timeout=1)
    proxy.down.allow(3 * MIB // 2)
    await client.send_grad("w", ONES)
    step = asyncio.create_task(client.step())
    await proxy.down.until_stalled()
    if ending == "cancel":
        step.cancel()
    with pytest.raises(asyncio.CancelledError if ending == "cancel" else aiops.Timeout):
        await step
    at_return = client.w.copy()
    proxy.down.allow()
    with pytest.raises(aiops.ClientClosed):
        await client.step()
    again = await connect(1)
    assert np.array_equal(client.w, at_return)
    await again.register("w", client.w, aiops.SGD(lr=1))
    assert np.array_equal(client.w, await again.pull("w"))
    assert all(np.ptp(block) == 0 for block in np.split(client.w, 32))


async def test_a_cancelled_pull_stops_writing_and_leaves_the_client_usable(behind_proxy):
    client, proxy = await behind_proxy()
    proxy.down.allow(3 * MIB // 2)
    pull = asyncio.create_task(client.pull("w", out := ONES.copy()))
    await proxy.down.until_stalled()
    pull.cancel()
    await asyncio.wait([pull])
    at_return = out.copy()
    proxy.down.allow()
    await client.send_grad("w", ONES)
    await client.step()
    assert np.array_equal(out, at_return)
    assert out[-1] == 1
    assert (client.w == -1).all()


async def test_a_cancelled_upload_leaves_no_half_frame(behind_proxy):
    client, proxy = await behind_proxy()
    proxy.up.allow(3 * MIB // 2)
    assign = asyncio.create_task(client.assign("w", ONES))
    await proxy.up.until_stalled()
    assign.cancel()
    await asyncio.wait([assign])
    proxy.up.allow()
    blocks = np.split(await client.pull("w"), 32)
    assert all(np.ptp(block) == 0 for block in blocks)
    assert (blocks[0][0], blocks[-1][0]) == (1, 0)


async def test_a_stalled_reader_delays_nobody_and_sees_only_whole_blocks(team, connect, servers):
    (trainer,) = await team(1, {"w": ZEROS}, shards=1)
    with Proxy(servers[0]) as proxy:
        reader = await connect(at=proxy.address, readonly=True)
        proxy.down.allow(MIB // 2)
        pull = asyncio.create_task(reader.pull("w"))
        for _ in range(3):
            await proxy.down.until_stalled()
            await trainer.send_grad("w", ONES)
            await trainer.step()
            proxy.down.allow(5 * MIB)
        proxy.down.allow()
        blocks = np.split(await pull, 32)
    assert all(np.ptp(block) == 0 for block in blocks)
    assert (blocks[0][0], blocks[-1][0]) == (0, -3)


@pytest.mark.parametrize("sparse", [False, True])
async def test_an_assign_does_not_leak_into_a_slower_trainers_last_step(
    behind_proxy, connect, sparse
):
    slow, proxy = await behind_proxy(rank=0, world_size=2)
    fast, replica = await connect(1, rank=1, world_size=2), ZEROS.copy()
    await fast.register("w", replica, aiops.SGD(lr=1))
    await fast.send_grad("w", aiops.SelectedRows(np.arange(SIZE), 2 * ONES) if sparse else 2 * ONES)
    proxy.down.allow(0)  # Only now: loading numba may take longer than a link may be silent.
    step = asyncio.create_task(slow.step())
    await fast.step()
    await fast.assign("w", 7 * ONES)
    proxy.down.allow()
    await step
    assert (slow.w == -1).all()
    await step_all([slow, fast])
    assert (slow.w == 7).all()
    assert (replica == 7).all()


async def test_a_client_that_never_reads_is_paused_and_costs_little(team, own_server, job):
    (trainer,) = await team(1, {"w": ZEROS}, at=own_server.address)
    before = memory_of(own_server.pid, "VmRSS")
    with RawClient(own_server.address, receive_buffer=4096).hello(job) as raw:
        raw.ask("observe", servers=[raw.id])
        requests = raw.encode("pull", param=0) + raw.encode("pull_rows", [np.arange(9000)], param=0)
        raw.sock.settimeout(1)
        with pytest.raises(socket.timeout):  # noqa: PT012
            for _ in range(10_000):
                raw.sock.sendall(requests)
        assert memory_of(own_server.pid, "VmRSS") - before < 32 * MIB
        await trainer.send_grad("w", ONES)
        assert (await trainer.step()).applied


@pytest.mark.parametrize("mode", [aiops.Sync(), aiops.Sync(1.0)], ids=["plain", "clip"])
async def test_a_server_holds_weights_state_and_a_gradient_per_trainer(team, own_server, mode):
    idle, weights = memory_of(own_server.pid, "VmRSS"), np.zeros(3 * SIZE, "f4")
    clients = await team(2, {"w": weights}, aiops.Adam(), at=own_server.address, mode=mode)
    for _ in range(3):
        for client in clients:
            for _ in range(2):
                await client.send_grad("w", weights)
        await step_all(clients)
    trainers_own = memory_of(own_server.pid, "RssShmem")
    assert trainers_own <= 2 * (weights.nbytes + 17 * MIB)  # A slot for each block, and the rings.
    assert (
        memory_of(own_server.pid) - trainers_own - idle <= (1 + 2 + 2) * weights.nbytes + 64 * MIB
    )
    await clients[0].delete_job()
    (fresh,) = await team(1, at=own_server.address)
    assert (await fresh.stats())["servers"][own_server.address]["server"]["reserved_bytes"] == 0


TRACED_SERVER = """
    import sys, threading, tracemalloc
    import aiops.server.service
    from aiops.server.command import main

    def report():
        for _ in sys.stdin:
            print(tracemalloc.get_traced_memory()[1], flush=True)
            tracemalloc.start()

    threading.Thread(target=report, daemon=True).start()
    main(["--port", "0", "--log-level", "error"], "server")
"""


@pytest.mark.parametrize("dtype", ["f4", "f2"])
async def test_a_steady_round_allocates_not_even_one_block_on_either_side(team, dtype):
    with python(TRACED_SERVER) as server:

        def server_peak():
            print(file=server.stdin, flush=True)
            return int(server.stdout.readline())

        async def rounds():
            for _ in range(3):
                for client in clients:
                    await client.send_grad("w", grad)
                await step_all(clients)
                await clients[0].pull("w", out)

        address, grad, out = (
            server.stdout.readline().split()[-1],
            ONES.astype(dtype),
            ONES.astype(dtype),
        )
        clients = await team(2, {"w": grad}, aiops.Adam(), at=address)
        await rounds()
        server_peak()
        tracemalloc.start()
        try:
            await rounds()
            client_peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert 0 < client_peak < MIB // 2
        assert 0 < server_peak() < MIB // 2


async def test_calls_that_would_race_with_a_step_are_refused(team):
    a, b = await team(2, {"w": ZEROS[:4]})
    step = asyncio.create_task(a.step())
    await asyncio.sleep(0)
    for call in (a.step(), a.send_grad("w", ONES[:4]), a.flush(), a.register("v", np.ones(1))):
        with pytest.raises(aiops.InvalidArgument, match="during step"):
            await call
    await asyncio.gather(step, b.step())


async def test_close_wakes_a_waiting_step(team):
    a, _ = await team(2)
    step = asyncio.create_task(a.step())
    await asyncio.sleep(0)
    await a.close()
    with pytest.raises(aiops.ClientClosed):
        await step


async def test_a_server_that_dies_fails_the_step_by_name(team, own_server):
    a, _ = await team(2, at=own_server.address, timeout=1)
    step = asyncio.create_task(a.step())
    await asyncio.sleep(0)
    own_server.stop()
    with pytest.raises(aiops.ConnectionLost, match=own_server.address):
        await step


async def test_stats_add_up(team):
    (client,) = await team(1, {"w": ZEROS}, aiops.Adam())
    await client.send_grad("w", ONES)
    await client.step()
    stats = await client.stats()
    assert (stats["steps"], stats["gradients"], stats["gradient_bytes"]) == (1, 1, ONES.nbytes)
    assert stats["bytes_sent"] == pytest.approx(2 * ONES.nbytes, rel=0.001)
    assert stats["bytes_received"] == pytest.approx(ONES.nbytes, rel=0.001)
    for server in stats["servers"].values():
        assert (server["step"], server["ranks"]) == (1, [0])
        assert server["stored_bytes"] == 3 * ONES.nbytes / 2


async def test_a_cancelled_register_leaves_nothing_on_the_server(behind_proxy):
    client, proxy = await behind_proxy()
    proxy.up.allow(3 * MIB // 2)
    register = asyncio.create_task(client.register("v", ONES.copy()))
    await proxy.up.until_stalled()
    register.cancel()
    await asyncio.wait([register])
    proxy.up.allow()
    assert (await client.stats())["servers"][proxy.address]["stored_bytes"] == ZEROS.nbytes
