"""Each runs on a simulated GPU, and with `-m gpu` on a real one."""

import asyncio

import numpy as np
import pytest

import aiops
from aiops import SelectedRows
from aiops.device import cuda, staging, uploader
from tests.device.holding import HOLD_SECONDS, hold
from tests.support import MIB, Proxy, eventually, step_all

pytestmark = pytest.mark.both_transports

# More blocks than there are pinned buffers, and each different.
START = np.random.default_rng(0).integers(0, 1000, (24 * 1024, 256)).astype("f4")
SGD = aiops.SGD(lr=1)


async def registered(cp, connect, **options):
    client, weights = await connect(**options), cp.asarray(START)
    await client.register("w", weights, SGD)
    return client, weights


async def warmed_up(cp, connect, **options):
    """Has used each stream, buffer and kernel once. CUDA may wait for a held stream to make one."""
    client, weights = await registered(cp, connect, **options)
    cp.copyto(zeros := cp.asarray(START), weights)
    zeros.fill(0)
    await client.send_grad("w", zeros)
    await client.step()
    return client, weights


@pytest.mark.parametrize("eager", [False, True])
async def test_sending_waits_for_a_late_producer_and_the_loop_does_not(cp, connect, eager):
    client, weights = await warmed_up(cp, connect, mode=aiops.Sync(eager=eager))
    grad = cp.asarray(START * 0 + 999)
    gate = hold(cp)
    grad.fill(1)
    await client.send_grad("w", grad)
    step = asyncio.create_task(client.step())
    assert np.array_equal(await client.pull("w"), START)
    gate.set()
    await step
    assert np.array_equal(weights.get(), START - 1)


async def test_new_weights_wait_for_queued_readers_and_buffers_for_late_copies(cp, connect):
    client, weights = await warmed_up(cp, connect)
    seen = cp.asarray(START * 0)
    await client.send_grad("w", START * 2)
    gate = hold(cp)
    cp.copyto(seen, weights)  # As a backward pass that is queued, and has not run.
    asyncio.get_running_loop().call_later(0.3, gate.set)
    await client.step()
    assert np.array_equal(weights.get(), -START)
    assert np.array_equal(seen.get(), START)


async def test_pinned_memory_is_bounded_reused_and_sent_uncopied(
    simulated_cupy, connect, servers, monkeypatch
):
    cp, sent = simulated_cupy, []
    first = len(cp.pinned_blocks)
    with Proxy(servers[0]) as proxy:
        client, weights = await registered(cp, connect, at=proxy.address)
        connection = client._state.cluster.arbiter.connection
        send = connection.send
        monkeypatch.setattr(
            connection, "send", lambda batch, **k: (sent.extend(batch), send(batch, **k))
        )
        for step in range(1, 4):
            proxy.up.allow(MIB)
            await client.send_grad("w", cp.asarray(START))
            await proxy.up.until_stalled()
            proxy.up.allow()
            await client.step()
            assert np.array_equal(weights.get(), START * (1 - step))
    pinned = cp.pinned_blocks[first:]
    assert len(pinned) <= 2 * uploader.UPLOAD_BUFFERS + staging.RING_BUFFERS
    payloads = [message.tensors[0] for message in sent if message.op == "push"]
    assert len(payloads) == 3 * 16
    assert all(any(np.shares_memory(payload, block) for block in pinned) for payload in payloads)


async def test_discarding_gives_the_buffers_back(cp, connect, servers):
    with Proxy(servers[0]) as proxy:
        client, weights = await registered(cp, connect, at=proxy.address)
        grad = cp.asarray(START)
        for _ in range(4):
            proxy.up.allow(0)
            await client.send_grad("w", grad)
            await proxy.up.until_stalled()
            await client.discard_grads()
            proxy.up.allow()
        await client.send_grad("w", grad)
        await client.step()
    assert not weights.get().any()


async def test_copy_frees_the_gradient_in_stream_order(cp, connect):
    (client, weights), grad = await registered(cp, connect), cp.asarray(START)
    await client.send_grad("w", grad, copy=True)
    grad.fill(5)
    await client.step()
    assert not weights.get().any()


@pytest.mark.parametrize("transposed", [False, True])
async def test_every_call_takes_and_fills_gpu_arrays(cp, team, transposed):
    def on_gpu(array):
        return cp.asarray(np.ascontiguousarray(array.T)).T if transposed else cp.asarray(array)

    a, b = clients = await team(2)
    start, ids = START[:3000], np.array([2999, 0, 2999, 1500])
    replicas = [on_gpu(start), on_gpu(start * 0)]
    for client, replica in zip(clients, replicas, strict=True):
        await client.register("w", replica, SGD)
    assert np.array_equal(replicas[1].get(), start)

    await a.send_grad("w", on_gpu(start.astype("f8") * 4))
    await step_all(clients)
    await b.send_grad("w", SelectedRows(cp.asarray(ids), on_gpu(np.full((4, 256), 2, "f4"))))
    await step_all(clients)
    expected = -start
    np.subtract.at(expected, ids, 1)
    assert all(np.array_equal(replica.get(), expected) for replica in replicas)

    out, rows = on_gpu(start * 0), on_gpu(start[:4] * 0)
    assert await a.pull("w", out) is out
    await a.pull_rows("w", cp.asarray(ids), rows)
    assert np.array_equal(out.get(), expected)
    assert np.array_equal(rows.get(), expected[ids])

    await a.assign("w", on_gpu(start + 1))
    await b.flush()
    assert np.array_equal(replicas[1].get(), start + 1)

    arrays = [on_gpu(start), on_gpu(start * 3)]
    await asyncio.gather(*(client.all_reduce("x", arrays[client.rank]) for client in clients))
    assert np.array_equal(arrays[0].get(), start * 2)
    arrays[1].fill(4)
    await asyncio.gather(*(client.broadcast("x", arrays[client.rank], 1) for client in clients))
    assert (arrays[0].get() == 4).all()


async def test_rows_do_not_overwrite_a_later_assignment(cp, connect):
    client, weights = await registered(cp, connect, mode=aiops.Sync(eager=True))
    await client.send_grad("w", SelectedRows([7], np.ones((1, 256))))

    async def applied():
        return (await client.pull_rows("w", 7) != START[7]).all()

    await eventually(applied)
    await client.assign("w", START * 2)
    await client.step()
    assert np.array_equal(weights.get(), START * 2)


class Foreign:
    """An array of a library that offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


async def test_dlpack_gradients_from_the_host_and_the_gpu(cp, connect):
    client, weights = await registered(cp, connect)
    await client.send_grad("w", Foreign(START))
    await client.send_grad("w", Foreign(cp.asarray(START)))
    await client.step()
    assert np.array_equal(weights.get(), -START)


async def test_mistakes_are_refused_on_a_gpu_too(cp, connect):
    client, weights = await registered(cp, connect)
    for call, words in [
        (client.send_grad("w", cp.asarray(START[1:])), "shape"),
        (client.send_grad("w", SelectedRows(cp.asarray([-1]), cp.asarray(START[:1]))), "negative"),
        (client.assign("w", cp.asarray(START + np.inf)), "NaN or infinity"),
        (client.register("v", weights), "shares memory"),
    ]:
        with pytest.raises(aiops.Error, match=words):
            await call
    await client.step()
    assert np.array_equal(weights.get(), START)


async def test_a_copy_that_fails_ends_the_step(simulated_cupy, connect, monkeypatch):
    client, _ = await registered(simulated_cupy, connect, timeout=600)
    monkeypatch.setattr(simulated_cupy.runtime, "memcpyAsync", lambda *_: 1 / 0)
    await client.send_grad("w", simulated_cupy.asarray(START))
    with pytest.raises(aiops.Error, match="copy from the GPU failed: division"):
        await client.step()


async def test_no_copy_lands_after_what_is_queued_once_the_client_is_closed(
    simulated_cupy, connect, monkeypatch
):
    client, weights = (
        await connect(1, mode=aiops.Sync(eager=True)),
        simulated_cupy.asarray(START[:1]),
    )
    await client.register("w", weights, SGD)
    monkeypatch.setattr(simulated_cupy, "COPY_DELAY_SECONDS", 0.3)
    await client.send_grad("w", START[:1])
    await eventually(lambda: client._state.parameters.staged["w"].copying)
    await client.close()
    weights.fill(42)
    await asyncio.to_thread(cuda.to_device(0).mark().wait)
    assert (weights.get() == 42).all()


async def test_eager_weights_do_not_wait_for_the_rest_of_backward(cp, connect):
    client, weights = await warmed_up(cp, connect, mode=aiops.Sync(eager=True))
    await client.send_grad("w", START)
    gate, start = hold(cp), asyncio.get_running_loop().time()
    await client.step()
    assert asyncio.get_running_loop().time() - start < HOLD_SECONDS  # The hold has not run out.
    gate.set()
    assert not weights.get().any()
