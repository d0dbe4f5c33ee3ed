import asyncio
import contextlib
import queue
import select
import socket
import weakref

import numpy as np
import pytest
import uvloop

from tests.support import frame
from wire import Connection, FrameDecoder, Ledger, Message, Outbox, ThreadedConnection
from wire.sockets import WakeMark


class Echo:
    def __init__(self):
        self.connection = Connection(self)

    def destinations(self, message, wanted):
        return [np.empty(count, dtype) for dtype, count in wanted]

    def deliver(self, message):
        self.connection.outbox.put(message)

    def after_read(self):
        self.connection.flush()

    def failed(self, error):
        raise error

    def connected(self): ...

    def disconnected(self): ...


class Inbox:
    destinations = Echo.destinations

    def __init__(self):
        self.messages = queue.Queue()
        self.deliver = self.messages.put

    def abandons_message(self): ...

    def will_poll(self): ...

    def frame_sent(self): ...

    def disconnected(self, error):
        self.messages.put(error)


def shrink_buffers(sock):
    for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
        sock.setsockopt(socket.SOL_SOCKET, option, 4096)


@pytest.mark.parametrize("shape", [(50, 100), (300, 301)])
def test_a_matrix_arrives_exact_through_tiny_socket_buffers(shape):
    matrix = np.random.default_rng(0).random(shape, np.float32)

    async def echo():
        listener, sock, inbox = socket.create_server(("127.0.0.1", 0)), socket.socket(), Inbox()
        shrink_buffers(listener)
        shrink_buffers(sock)
        sock.connect(listener.getsockname())
        loop = asyncio.get_running_loop()
        with listener:
            transport, _ = await loop.connect_accepted_socket(
                lambda: Echo().connection, listener.accept()[0]
            )
        connection = ThreadedConnection(sock, inbox, "test")
        connection.start()
        for number in range(3):
            connection.send([Message("echo", number, {}, [matrix.ravel()])])
        echoes = [await asyncio.to_thread(inbox.messages.get, timeout=30) for _ in range(3)]
        transport.abort()
        assert await asyncio.to_thread(inbox.messages.get, timeout=30) is None
        connection.close()
        return echoes

    for number, message in enumerate(uvloop.run(echo())):
        assert message.request == number
        assert np.array_equal(message.tensors[0].reshape(shape), matrix)


async def test_a_lost_connection_lets_go_of_a_half_received_tensor():
    landings, lost = [], asyncio.Event()

    class Watched(Echo):
        def destinations(self, message, wanted):
            arrays = super().destinations(message, wanted)
            landings.extend(map(weakref.ref, arrays))
            return arrays

        def disconnected(self):
            lost.set()

    handler, whole = Watched(), frame([["large", 1, {}, [["f32", 1000]]]], bytes(4000))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as writer:
            writer.sendall(whole[:-1])
        await asyncio.get_running_loop().connect_accepted_socket(
            lambda: handler.connection, listener.accept()[0]
        )
    await lost.wait()
    assert [landing() is None for landing in landings] == [True]


def test_a_reader_is_woken_for_a_whole_tensor_and_then_for_any_byte():
    outbox, decoder = Outbox(), FrameDecoder(Inbox())
    outbox.put(Message("large", 1, {}, [np.ones(5000)]))
    head, payload = outbox.next_frame().views
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as writer,
        listener.accept()[0] as reader,
    ):
        mark = WakeMark(reader)

        def wakes_for(data, seconds=30):
            writer.sendall(data)
            if not select.select([reader], [], [], seconds)[0]:
                return False
            with contextlib.suppress(BlockingIOError):
                while True:
                    decoder.advance(reader.recv_into(decoder.free_space(), 0, socket.MSG_DONTWAIT))
                    mark.follow(decoder)
            return True

        assert wakes_for(head)
        assert not wakes_for(payload[:-1], seconds=0)
        assert wakes_for(payload[-1:])
        assert wakes_for(head[:1])


def test_a_sender_that_is_stuck_on_a_new_socket_does_not_block_the_receiver():
    class Returning(Inbox):
        def reconnect(self, error, received):
            return socket.create_connection(listener.getsockname()), 0

    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as peers:
        shrink_buffers(listener)
        listener.settimeout(30)
        inbox = Returning()
        connection = ThreadedConnection(inbox.reconnect(None, 0)[0], inbox, "test", Ledger())
        peers.callback(connection.close)
        connection.start()
        connection.send([Message("never read", 1, {}, [np.zeros(1 << 20)])])
        for number in range(50):
            peer = peers.enter_context(listener.accept()[0])
            peer.sendall(frame([["news", number, {}, []]]))
            assert inbox.messages.get(timeout=10).request == number
            peer.shutdown(socket.SHUT_WR)
        peers.enter_context(listener.accept()[0])
