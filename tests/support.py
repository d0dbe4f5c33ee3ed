"""Helpers for tests: a second client written from the protocol's page alone, a proxy, and more."""

import asyncio
import contextlib
import itertools
import socket
import struct
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import msgpack
import numpy as np

MIB = 1 << 20
PREFIX = struct.Struct("<4sHHII")
CODES = {"float32": "f32", "float64": "f64", "int64": "i64"}
DTYPES = {code: np.dtype(name) for name, code in CODES.items()}


def step_all(clients, **options):
    return asyncio.gather(*(client.step(**options) for client in clients))


async def eventually(condition, seconds=30):
    """For a state that has no event of its own, such as a counter on a server."""
    deadline = time.monotonic() + seconds
    while not (await result if asyncio.iscoroutine(result := condition()) else result):
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.005)


def memory_of(pid, key="VmHWM"):
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition(f"{key}:")[2].split()[0])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


@contextlib.contextmanager
def python(source, *args, **options):
    """Runs a script, with pipes for its input and output."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, args)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def frame(header, payload=b"", flags=0):
    header = header if isinstance(header, bytes) else msgpack.packb(header)
    return PREFIX.pack(b"TWF\n", 1, flags, len(header), len(payload)) + header + payload


class RawClient:
    """Speaks to one server, and can stop or lie wherever a test wants."""

    def __init__(self, address, receive_buffer=None):
        host, port = address.rsplit(":", 1)
        self.sock = socket.socket()
        if receive_buffer:
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        self.sock.settimeout(30)
        self.sock.connect((host, int(port)))
        self._numbers, self._inbox, self.bytes_sent = itertools.count(1), [], 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.sock.close()

    def encode(self, op, tensors=(), /, **fields):
        described = [[CODES[tensor.dtype.name], tensor.size] for tensor in tensors]
        payload = b"".join(tensor.tobytes() for tensor in tensors)
        return frame([[op, next(self._numbers), fields, described]], payload)

    def send(self, op, tensors=(), /, **fields):
        self.sock.sendall(data := self.encode(op, tensors, **fields))
        self.bytes_sent += len(data)

    def receive(self):
        """The next (operation, fields, tensors)."""
        while not self._inbox:
            *_, header_bytes, _ = PREFIX.unpack(self._read(PREFIX.size))
            entries = msgpack.unpackb(self._read(header_bytes))
            if isinstance(entries[0], int):
                self.receipt = entries.pop(0)
            for op, _, fields, described in entries:
                tensors = [
                    np.frombuffer(self._read(DTYPES[code].itemsize * count), DTYPES[code])
                    for code, count in described
                ]
                self._inbox.append((op, fields, tensors))
        return self._inbox.pop(0)

    def ask(self, op, tensors=(), /, **fields):
        self.send(op, tensors, **fields)
        answer, fields, _ = self.receive()
        assert answer == "ok", fields
        return fields

    def hello(self, job, timeout=30):
        self.id = self.ask("hello", versions=[2], session="s", job=job, timeout=timeout)["server"]
        return self

    def join(self, servers, rank, world_size, eager=False, **more):
        mode = {"kind": "sync", "max_grad_norm": None, "eager": eager}
        return self.ask(
            "join", servers=servers, rank=rank, world_size=world_size, mode=mode, **more
        )

    def last_words(self):
        """The error that ends the session, after which the server closes."""
        while (message := self.receive())[0] != "error":
            pass
        assert self.sock.recv(1) == b""
        return message[1]["message"]

    def _read(self, count):
        data = bytearray()
        while len(data) < count:
            if not (piece := self.sock.recv(count - len(data))):
                raise EOFError
            data += piece
        return data


@contextlib.contextmanager
def raw_trainer(addresses, job, rank, world_size, name, eager=False):
    """Joined and bound on every shard. Gives the connections, arbiter first, and the placement."""
    with contextlib.ExitStack() as stack:
        links = [stack.enter_context(RawClient(address)).hello(job) for address in addresses]
        links.sort(key=lambda link: link.id)
        ids = [link.id for link in links]
        ticket = links[0].join(ids, rank, world_size, eager)["ticket"]
        for link in links[1:]:
            link.join(ids, rank, world_size, eager, ticket=ticket)
        placement = links[0].ask("lookup", name=name)
        for shard in set(np.frombuffer(placement["owners"], "<u2")):
            links[shard].ask("bind", **placement, draft=False)
        yield links, placement


class Valve:
    """One direction of a proxy, for all its connections. After `allow(n)` it passes n more bytes,
    and then stalls. After `cut_after(gaps)` it breaks a connection at the end of each gap."""

    def __init__(self):
        self.stalled = threading.Event()
        self.cuts = 0
        self._changed, self._left = threading.Condition(), float("inf")
        self.cut_after(())

    def allow(self, nbytes=float("inf")):
        with self._changed:
            self._left = nbytes
            self.stalled.clear()
            self._changed.notify_all()

    def cut_after(self, gaps):
        with self._changed:
            self._gaps = iter(gaps)
            self._until_cut = next(self._gaps, float("inf"))

    async def until_stalled(self):
        assert await asyncio.to_thread(self.stalled.wait, 30)

    def pump(self, source, target, flowing, record):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                flowing.wait()
                record(data)
                while data:
                    count, cut = self._take(len(data))
                    target.sendall(data[:count])
                    data = data[count:]
                    if cut:
                        raise ConnectionAbortedError
        flowing.wait()

    def _take(self, wanted):
        with self._changed:
            while not self._left:
                self.stalled.set()
                self._changed.wait()
            count = min(wanted, self._left, self._until_cut)
            self._left -= count
            self._until_cut -= count
            if cut := not self._until_cut:
                self.cuts += 1
                self._until_cut = next(self._gaps, float("inf"))
            return count, cut


class Proxy:
    """Carries any number of connections to `target`, through the valves `up` and `down`. While
    `target` is None, it hangs up on new ones. `record` is given all that passes."""

    def __init__(self, target, record=lambda data: None):
        self.target, self.connections = target, 0
        self.up, self.down = Valve(), Valve()
        self._record, self._sockets, self._flowing = record, set(), []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self._acceptor.join()
        self._listener.close()
        self.cut()
        self.up.allow()
        self.down.allow()

    def cut(self):
        """Breaks the present connections."""
        _hang_up(*self._sockets.copy())
        for _, flowing in self._flowing:
            flowing.set()

    def strand(self, *valves):
        """In these directions, the present connections carry nothing more, not even their end."""
        for valve, flowing in self._flowing:
            if valve in valves:
                flowing.clear()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                self._sockets.add(client)
                self.connections += 1
                threading.Thread(target=self._carry, args=(client,), daemon=True).start()

    def _carry(self, client):
        with client, socket.socket() as server, contextlib.suppress(OSError):
            if (target := self.target) is None:
                return
            self._sockets.add(server)
            server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
            server.connect(("127.0.0.1", int(target.rpartition(":")[2])))
            down = threading.Thread(
                target=self._pump, args=(self.down, server, client), daemon=True
            )
            down.start()
            self._pump(self.up, client, server)
            down.join()

    def _pump(self, valve, source, target):
        self._flowing.append((valve, flowing := threading.Event()))
        flowing.set()
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        valve.pump(source, target, flowing, self._record)
        _hang_up(target)


def _hang_up(*sockets):
    for sock in sockets:
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
