"""Pages that a socket has been lent: what the peer reads is what was sent."""

import asyncio
import mmap
import os
import select
import signal
import socket
import threading
import weakref

import numpy as np
import pytest

import aiops
from aiops.protocol import modes
from tests.support import MIB, RawClient, eventually
from tests.wire.test_framing import decode
from wire import Ledger, Message, Outbox, mappings, pages
from wire.loans import Loans

NBYTES = 300_001


@pytest.fixture
def link():
    """A sender, and a receiver whose kernel takes a whole message unread."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, MIB)
        with socket.create_connection(listener.getsockname(), 30) as sender:
            sender.setblocking(True)
            sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MIB)
            with listener.accept()[0] as receiver:
                yield sender, receiver


@pytest.fixture
def _lending():
    if (pipe := pages.PIPES.take()) is None:
        pytest.skip("this system does not lend pages")
    pages.PIPES.give_back(pipe)


def sent(sender, *tensors):
    outbox, message = Outbox(ledger := Ledger()), Message("push", 1, {}, tensors)
    message.lendable, loans = True, Loans(ledger)
    outbox.put(message)
    frame = outbox.next_frame()
    while not frame.advance(loans.send(sender, frame)):
        pass
    sender.shutdown(socket.SHUT_WR)
    return loans, ledger


def received(receiver):
    (message,) = decode(b"".join(iter(lambda: receiver.recv(MIB), b"")))
    return message.tensors


@pytest.mark.usefixtures("_lending")
def test_a_large_tensor_is_not_copied_and_a_receipt_ends_its_loan(link):
    loans, ledger = sent(link[0], tensor := np.ones(NBYTES, np.uint8))
    ledger.confirm(1)
    loans.recall()
    tensor[:] = 2
    assert (received(link[1])[0] == 2).mean() > 0.9


@pytest.mark.parametrize("start", [0, 1, 4095])
def test_recalled_memory_may_change_and_keeps_its_contents(link, start):
    memory = pages.aligned_zeros(NBYTES + 8192, np.dtype("u1"))
    memory[:] = original = np.random.default_rng(0).integers(1, 256, len(memory), np.uint8)
    loans, _ = sent(link[0], ids := np.arange(5), memory[start : start + NBYTES])
    loans.recall(memory[NBYTES // 2 :][:1])
    np.testing.assert_array_equal(memory, original)
    memory[:] = 0
    got = received(link[1])
    np.testing.assert_array_equal(got[0], ids)
    np.testing.assert_array_equal(got[1], original[start : start + NBYTES])


def test_no_other_thread_can_tell_that_pages_are_replaced():
    memory, lowest, done = np.ones(MIB, np.uint8), set(), threading.Event()

    def look():
        while not done.is_set():
            lowest.add(int(memory.min()))

    (looker := threading.Thread(target=look)).start()
    for _ in range(100):
        pages.replace(memory.ctypes.data, memory.ctypes.data + MIB)
    done.set()
    looker.join()
    assert lowest == {1}


async def test_a_step_lets_go_of_its_gradient(connect):
    client = await connect(1, transport="tcp")
    await client.register("w", np.zeros(MIB), aiops.SGD())
    await client.send_grad("w", grad := np.ones(MIB))
    await client.step()
    reference = weakref.ref(grad)
    del grad
    await eventually(lambda: reference() is None)


@pytest.mark.parametrize("kind", ["shared", "file", "read-only"])
def test_memory_that_cannot_be_moved_to_new_pages_is_copied(link, tmp_path, kind):
    if kind == "file":
        memory = np.memmap(tmp_path / "file", np.uint8, "w+", shape=NBYTES)
    else:
        flags = mmap.MAP_SHARED if kind == "shared" else mmap.MAP_PRIVATE
        memory = np.frombuffer(mmap.mmap(-1, NBYTES, flags), np.uint8)
    memory[:] = 1
    tensor = np.asarray(memory)[:]
    tensor.flags.writeable = kind != "read-only"
    sent(link[0], tensor)
    memory[:] = 2
    assert (received(link[1])[0] == 1).all()


def open_files():
    return {os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd")}


def test_without_a_pipe_it_is_copied(link, monkeypatch):
    monkeypatch.setattr(pages, "PIPES", pages.Pipes())
    monkeypatch.setattr(mappings, "_MREMAP_MAYMOVE_FIXED", -1)  # As a sandbox would refuse it.
    before = open_files()
    sent(link[0], tensor := np.ones(NBYTES, np.uint8))
    tensor[:] = 2
    assert (received(link[1])[0] == 1).all()
    assert open_files() <= before  # The collector may close what earlier tests have left.


async def test_a_gradient_overwritten_after_a_cancelled_step_is_applied_as_it_was(
    connect, own_server, job
):
    options = {"at": own_server.address, "transport": "tcp"}
    client, reader = await connect(**options), await connect(**options, readonly=True)
    await client.register("w", np.zeros(40_000, "f4"), aiops.SGD(lr=1))
    await client.send_grad("w", grad := np.ones(40_000, "f4"))
    await client.step()  # The socket's buffers have now grown to hold it.
    connection = client._state.cluster.arbiter.connection
    os.kill(own_server.pid, signal.SIGSTOP)
    try:
        await client.send_grad("w", grad)
        stepping = asyncio.ensure_future(client.step())
        await asyncio.sleep(0)
        await eventually(lambda: not (connection.queued_bytes or connection._writer_busy))
        stepping.cancel()
        await asyncio.wait([stepping])
        assert (grad == 1).all()
        grad[:] = 1000
    finally:
        os.kill(own_server.pid, signal.SIGCONT)
    async with asyncio.timeout(30):
        while ((values := await reader.pull("w")) == -1).all():
            pass
    assert (values == -2).all()


@pytest.mark.parametrize("dropped", [False, True])
async def test_weights_that_change_do_not_reach_a_trainer_that_has_yet_to_read_its_step(
    connect, own_server, job, dropped
):
    fast = await connect(at=own_server.address, rank=0, world_size=2)
    await fast.register("w", np.zeros(40_000, "f4"), aiops.SGD(lr=1))
    with RawClient(own_server.address, receive_buffer=MIB) as slow:
        hello = {"versions": [2], "features": ["resume"], "job": job, "timeout": 30}
        place = {"servers": [slow.ask("hello", **hello, session="slow")["server"]], "rank": 1}
        slow.ask("join", **place, world_size=2, mode=modes.to_fields(aiops.Sync()))
        slow.ask("bind", **slow.ask("lookup", name="w"), draft=False)
        slow.send("commit", step=0, skip=False, scale=1.0, sent=[])
        await fast.send_grad("w", np.full(40_000, 2, "f4"))
        await fast.step()
        assert select.select([slow.sock], [], [], 30)[0]
        if dropped:
            await connect(at=own_server.address, rank=1, world_size=2)
        await fast.assign("w", np.full(40_000, 7, "f4"))
        op, _, (values,) = slow.receive()
    assert op == "values"
    assert (values == -1).all()
