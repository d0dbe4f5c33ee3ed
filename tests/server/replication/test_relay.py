"""A snapshot that a forked child sends into a pipe."""

import asyncio
import itertools
import os
import socket
import types

import numpy as np
import pytest

from aiops.server.persistence import forking
from aiops.server.replication.relay import Relay, _write
from aiops.server.replication.socket_pipe import SocketPipe
from tests.launch.processes import descendants
from tests.support import MIB, eventually
from wire import Connection, Message


class End:
    def __init__(self):
        self.sums, self.is_closed = [], False

    def receive(self, message):
        self.sums.append(int(message.tensors[0].sum()))

    def after_read(self):
        pass

    def closed(self):
        self.is_closed = True


async def pipe_on(sock):
    pipe = SocketPipe(set())
    pipe.end = End()
    handler = types.SimpleNamespace(
        destinations=pipe.destinations,
        deliver=pipe.deliver,
        after_read=pipe.after_read,
        connected=lambda: pipe.attach(connection),
        disconnected=pipe.close,
    )
    connection = Connection(handler)
    await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, sock)
    return types.SimpleNamespace(pipe=pipe, end=pipe.end, connection=connection)


@pytest.fixture
async def ends():
    others = set(descendants(os.getpid()))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = await pipe_on(socket.create_connection(listener.getsockname()))
        far = await pipe_on(listener.accept()[0])
    yield near, far
    near.connection.abort()
    far.connection.abort()
    await eventually(lambda: near.end.is_closed and set(descendants(os.getpid())) <= others)


async def test_it_is_of_the_moment_of_the_fork_and_waits_for_room(ends):
    near, far = ends
    values, done = np.ones(MIB // 8, np.int64), asyncio.Event()

    def messages():
        return (Message("block", 0, {}, [values * number]) for number in range(64))

    far.connection.hold_reading(True)
    Relay(messages, near.pipe, done.set, "a job")
    values[:] = 0
    await eventually(lambda: near.pipe.queued_bytes > 2 * MIB)
    far.connection.hold_reading(False)
    while not done.is_set():
        assert near.pipe.queued_bytes < 5 * MIB
        await asyncio.sleep(0)
    await eventually(lambda: len(far.end.sums) == 64)
    assert far.end.sums == [number * values.size for number in range(64)]


async def test_a_child_that_dies_closes_the_pipe(ends):
    near, far = ends
    Relay(lambda: os._exit(0), near.pipe, pytest.fail, "a job")
    await eventually(lambda: near.end.is_closed and far.end.is_closed)


async def test_a_pipe_that_closes_ends_the_child(ends):
    near, far = ends
    block, before = Message("block", 0, {}, [np.ones(1 << 16)]), set(descendants(os.getpid()))
    Relay(lambda: itertools.repeat(block), near.pipe, pytest.fail, "a job")
    (child,) = set(descendants(os.getpid())) - before
    await eventually(lambda: far.end.sums)
    far.connection.abort()
    await eventually(lambda: child not in descendants(os.getpid()))


def test_a_child_whose_server_is_gone_ends_without_an_error():
    ours, theirs = socket.socketpair()
    ours.close()  # A killed server's sockets close before its children get their signal.
    with theirs:
        blocks = itertools.repeat(Message("block", 0, {}, [np.ones(1 << 16)]))
        child = forking.fork(lambda: _write(blocks, theirs), "a job", theirs.fileno())
    assert os.waitpid(child, 0)[1] == 0
