"""The pieces that staging is made of, without a server."""

import asyncio
import gc
import queue
import types

import numpy as np
import pytest

import aiops
from aiops import device
from aiops.device import cuda
from tests.device.holding import hold

F4 = np.dtype("f4")
PARTS = [np.arange(size, dtype=F4).reshape(-1, 2) + size for size in range(2, 200, 2)]
WHOLE = np.concatenate(PARTS, axis=None)


def span(array):
    return device.flattened("an array", device.readable("an array", array), F4)


class Uploads:
    """An uploader whose buffers come back only when a test takes what is in them."""

    def __init__(self):
        self._arrived = queue.SimpleQueue()
        self.uploader = device.Uploader("test", self._arrived.put)

    def submit(self, key, span):
        self.uploader.submit(span, key, lambda *copy: self._arrived.put((key, *copy)))

    def take(self):
        key, copy, release = self._arrived.get(timeout=10)
        values = copy.copy()
        release()
        return key, values


@pytest.fixture
def uploads():
    yield (uploads := Uploads())
    uploads.uploader.close()


def test_a_pack_waits_for_each_stream_that_computes_a_part(cp, uploads):
    uploads.submit("first use", device.concatenated([span(cp.asarray(part)) for part in PARTS]))
    uploads.take()
    arrays, other = [cp.asarray(part * 0) for part in PARTS], cp.cuda.Stream(non_blocking=True)
    sources = [cp.asarray(part) for part in PARTS]
    cp.copyto(arrays[0], sources[0])
    gate = hold(cp)
    for array, source in zip(arrays, sources, strict=True):
        cp.copyto(array, source)
    spans = [span(array) for array in arrays]
    with other:
        uploads.submit("pack", pack := device.concatenated(spans))
    del arrays, array, spans
    assert not pack.fence.reached
    gate.set()
    assert np.array_equal(uploads.take()[1], WHOLE)


def test_a_pack_goes_up_with_one_copy_and_one_event(simulated_cupy, uploads):
    pack = device.concatenated([span(simulated_cupy.asarray(part)) for part in PARTS])
    simulated_cupy.calls.clear()
    uploads.submit("pack", pack)
    assert np.array_equal(uploads.take()[1], WHOLE)
    assert (simulated_cupy.calls["memcpyAsync"], simulated_cupy.calls["eventRecord"]) == (1, 1)


async def test_a_pack_comes_down_with_one_event_and_the_stream_waits_once(simulated_cupy):
    cp, staging = simulated_cupy, device.Staging()
    with cp.cuda.Stream():
        arrays = [cp.asarray(part * 0) for part in PARTS[:-1]] + [cp.asarray(PARTS[-1].T.copy()).T]
        arrays[-1].fill(0)
        targets = [device.DeviceDestination("w", device.writable("w", a), staging) for a in arrays]
        stops = np.cumsum([part.size for part in PARTS]).tolist()

        def receive():
            values = staging.pack_landing(targets[0], WHOLE.size)
            values[:] = WHOLE
            staging.pack_landed(values, zip(targets, [0, *stops[:-1]], stops, strict=True))

        staging.begin(targets)
        cp.calls.clear()
        await asyncio.to_thread(receive)
        assert cp.calls["eventRecord"] == 1
        staging.end(targets)
        assert cp.calls["streamWaitEvent"] == 1
        targets[-1].finish()
        assert all(np.array_equal(a.get(), part) for a, part in zip(arrays, PARTS, strict=True))


def test_only_what_the_gpu_has_produced_is_reordered(cp, uploads):
    array, buffers = cp.asarray(WHOLE), device.uploader.UPLOAD_BUFFERS
    ready = span(array)
    array.get()
    for _ in range(buffers):
        uploads.submit(0, ready)
    gate = hold(cp)
    for key, each in [(4, ready), (3, ready), (2, span(array)), (1, span(array))]:
        uploads.submit(key, each)
    uploads.uploader.reorder(lambda key: key)
    assert [uploads.take()[0] for _ in range(buffers + 2)] == [0] * buffers + [3, 4]
    gate.set()
    assert [uploads.take()[0] for _ in range(2)] == [2, 1]


async def test_all_shards_share_two_streams_and_events_are_used_again(simulated_cupy, connect):
    cp, client = simulated_cupy, await connect(3)
    start = np.arange(6 << 20, dtype=F4)
    await client.register("w", weights := cp.asarray(start), aiops.SGD(lr=1))
    for _ in range(10):
        await client.send_grad("w", cp.asarray(start * 0 + 1))
        await client.step()
    assert cp.calls["streamCreate"] == 2
    assert cp.calls["eventCreate"] < cp.calls["eventRecord"] / 4
    await asyncio.to_thread(cuda.to_device(0).mark().wait)
    assert np.array_equal(weights.get(), start - 10)


@pytest.mark.both_transports
async def test_a_client_of_another_gpu_takes_no_memory_on_the_first(simulated_cupy, connect):
    cp, client = simulated_cupy, await connect()
    gc.collect()  # Earlier tests' buffers are unpinned on the first GPU.
    cp.contexts.clear()

    def on_second_gpu(array):
        cp.set_device(1)
        with cp.cuda.Stream():
            return cp.asarray(array)

    weights, grad = [await asyncio.to_thread(on_second_gpu, WHOLE) for _ in range(2)]
    try:
        await client.register("w", weights, aiops.SGD(lr=1))
        await client.send_grad("w", grad)
        await client.step()
        assert not (await client.pull("w")).any()
        assert cp.contexts == {1}
    finally:
        cp.set_device(0)


def test_a_thread_gets_back_the_gpu_that_it_was_using(cp):
    cp.empty((1,), F4)
    chosen = []  # This asks the real driver about GPU 0, on a machine that has no other.
    with cuda._on(types.SimpleNamespace(getDevice=lambda: 0, setDevice=chosen.append), 1):
        assert chosen == [1]
    assert chosen == [1, 0]


async def test_a_refusal_to_pin_is_logged_once(simulated_cupy, connect, monkeypatch, caplog):
    def refuse(*_):
        raise RuntimeError("cudaErrorInvalidValue")

    monkeypatch.setattr(simulated_cupy.runtime, "hostRegister", refuse)
    client, start = await connect(), np.arange(4 << 20, dtype=F4)
    await client.register("w", simulated_cupy.asarray(start), aiops.SGD(lr=1))
    await client.send_grad("w", simulated_cupy.asarray(start))
    await client.step()
    assert not (await client.pull("w")).any()
    assert caplog.text.count("refuses to pin") == caplog.text.count("cudaErrorInvalidValue") == 1
