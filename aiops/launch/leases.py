"""Keeps one node's server running for as long as any trainer of the job, on any node, lives.

A small process, the lease server, runs the node's parameter server. Each trainer takes a lease,
which is an open TCP connection to it, and so ends however its trainer does.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import os
import socket
import struct
import sys

from aiops.errors import Error
from aiops.protocol import READY_LINE
from aiops.protocol.addresses import format_address, parse_address
from aiops.spawn import ServerProcess, address_family

_REQUEST = struct.Struct("<32sI")  # A proof of the token, and a rank.
_ANSWER = struct.Struct("<32sH")  # Another proof, and the server's port.
_ALL_HERE = b"!"
_HANDSHAKE_SECONDS = 5.0
_KEEPALIVE = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 20, socket.TCP_KEEPCNT: 12}


class LeaseServer(ServerProcess):
    """Starts a lease server, given HOST and WORLD_SIZE. Trainers ask its address for leases."""

    COMMAND = ("-c", f"from {__name__} import main; main()")


class Lease:
    """One trainer's lease. Raises OSError if no lease server with this token is at `address`."""

    def __init__(self, address: str, token: str, rank: int) -> None:
        host, port = parse_address(address)
        self._socket = socket.create_connection((host, port), _HANDSHAKE_SECONDS)
        try:
            self._socket.sendall(_REQUEST.pack(_proof(token, b"trainer"), rank))
            answer = self._socket.recv(_ANSWER.size)
            if len(answer) != _ANSWER.size or not answer.startswith(_proof(token, b"server")):
                raise ConnectionRefusedError("it refused the token")
        except OSError:
            self.close()
            raise
        self.server = format_address(host, _ANSWER.unpack(answer)[1])

    def wait_for_all(self, seconds: float) -> None:
        """Waits until every rank has taken a lease, after which any of them may exit."""
        self._socket.settimeout(max(seconds, 0.01))
        if self._socket.recv(1) != _ALL_HERE:
            raise ConnectionResetError("it has stopped")

    def close(self) -> None:
        self._socket.close()


def main() -> None:
    """Runs the lease server's process."""
    host, world_size = sys.argv[1], int(sys.argv[2])
    try:
        with ServerProcess(["--host", host], shielded=True) as server:
            asyncio.run(_Leases(server, world_size).run(host))
    except (Error, OSError) as error:
        sys.exit(f"aiops: cannot run this node's server on {host}: {error}")


class _Leases:
    """Grants leases and counts them. `run()` returns when the last has ended."""

    def __init__(self, server: ServerProcess, world_size: int) -> None:
        self._port = parse_address(server.wait_until_ready())[1]
        self._token = os.environ["AIOPS_TOKEN"]
        self._absent = set(range(world_size))
        self._waiting: list[asyncio.StreamWriter] = []
        self._leases = 1  # The starting process has one, through this one's standard input.
        self._released = asyncio.Event()

    async def run(self, host: str) -> None:
        loop = asyncio.get_running_loop()

        def starter_gone() -> None:
            loop.remove_reader(0)
            self._release()

        loop.add_reader(0, starter_gone)
        listener = socket.create_server((host, 0), family=address_family(host))
        service = await asyncio.start_server(self._lend, sock=listener, backlog=1024)
        with contextlib.suppress(BrokenPipeError):
            os.write(1, f"{READY_LINE}{format_address(*listener.getsockname()[:2])}\n".encode())
        await self._released.wait()
        service.close()

    async def _lend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ended = (OSError, EOFError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*ended):
            request = await asyncio.wait_for(reader.readexactly(_REQUEST.size), _HANDSHAKE_SECONDS)
            proof, rank = _REQUEST.unpack(request)
            if not self._leases or not hmac.compare_digest(proof, _proof(self._token, b"trainer")):
                return
            self._leases += 1
            try:
                _notice_dead_peer(writer.get_extra_info("socket"))
                self._admit(rank, writer)
                await reader.read(1)
            finally:
                self._release()

    def _admit(self, rank: int, writer: asyncio.StreamWriter) -> None:
        writer.write(_ANSWER.pack(_proof(self._token, b"server"), self._port))
        self._absent.discard(rank)
        self._waiting.append(writer)
        while self._waiting and not self._absent:
            self._waiting.pop().write(_ALL_HERE)

    def _release(self) -> None:
        self._leases -= 1
        if not self._leases:
            self._released.set()


def _proof(token: str, role: bytes) -> bytes:
    return hmac.digest(os.fsencode(token), b"aiops lease " + role, "sha256")


def _notice_dead_peer(sock: socket.socket) -> None:
    """Turns on TCP keepalive, so that the lease of a vanished node ends too."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        sock.setsockopt(socket.IPPROTO_TCP, option, value)
