"""A connection to another server, made on the loop: its name, TLS, the token, and `peer`."""

from __future__ import annotations

import asyncio
import logging
import secrets
import socket
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from aiops import errors, protocol
from aiops.protocol.access import NONCE_BYTES, TOKEN_VARIABLE, Challenge
from aiops.protocol.addresses import parse_address
from aiops.server.policy import Policy
from wire import Array, Connection, Message, Receiver, TlsConnection, WireError
from wire.frames import Descriptor

log = logging.getLogger("aiops.server")

_CONNECT_SECONDS = 1.5  # Short, or TCP's own back-off would outlast a partition.
_ANSWER_BYTES_MAX = 16 << 10
_TLS_HINT = (
    "give every server a --tls-cert for the name by which clients call it, and its authority as "
    "--tls-ca"
)


@dataclass
class Endpoint:
    """This process, as its connections with other servers need it."""

    policy: Policy
    incarnation: str
    connections: set[Connection] = field(default_factory=set)
    _closed_bytes_sent: int = 0
    _closed_bytes_received: int = 0

    def remove(self, connection: Connection) -> None:
        if connection in self.connections:
            self.connections.remove(connection)
            self._closed_bytes_sent += connection.bytes_sent
            self._closed_bytes_received += connection.bytes_received

    def stats(self) -> dict[str, int]:
        sent = sum(each.bytes_sent for each in self.connections)
        received = sum(each.bytes_received for each in self.connections)
        return {
            "peer_bytes_sent": self._closed_bytes_sent + sent,
            "peer_bytes_received": self._closed_bytes_received + received,
        }


class Caller(Receiver, Protocol):
    """The owner of a `Call`. It gets the messages that follow the greeting."""

    def answered(self, connection: Connection, greeting: Message) -> None: ...

    def after_read(self) -> None: ...

    def broke(self, why: str, refused: bool) -> None:
        """Called once, unless it has hung up. `refused` says that nothing listens on the port."""


class Call:
    """One attempt to reach a server, and then the connection. It has no timer of its own."""

    def __init__(self, endpoint: Endpoint, address: str, caller: Caller) -> None:
        self._endpoint, self._address, self._caller = endpoint, address, caller
        self._connection: Connection | None = None
        self._session, self._nonce = secrets.token_hex(16), secrets.token_bytes(NONCE_BYTES)
        self._challenge: Challenge | None = None
        self._asked = ""
        self._silent_seconds = 0.0
        self._over = False
        self._dialing = asyncio.create_task(self._dial())

    def age(self, seconds: float, patience: float) -> None:
        """Gives up after `patience` without a byte. Only the time that is passed in counts."""
        self._silent_seconds += seconds
        if self._connection is not None and self._connection.heard:
            self._silent_seconds, self._connection.heard = 0.0, False
        elif self._silent_seconds > patience:
            self._fail("it does not answer")

    def hang_up(self) -> None:
        self._over = True
        if self._connection is None:
            self._dialing.cancel()
        elif self._connection in self._endpoint.connections:
            self._connection.abort()

    def connected(self) -> None:
        assert self._connection is not None
        self._endpoint.connections.add(self._connection)
        if self._over:
            self._connection.abort()
        elif self._endpoint.policy.token is None:
            self._greet()
        else:
            self._ask("challenge", {"nonce": self._nonce, "session": self._session})

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array] | None:
        raise WireError("the answer to a greeting carries no tensors")

    def deliver(self, message: Message) -> None:
        token = self._endpoint.policy.token or ""
        if self._over:
            return
        if message.op != "ok":
            self._fail(f"it says: {message.get('message', str)}")
        elif self._asked == "challenge":
            self._challenge = Challenge(self._nonce, message.get("nonce", bytes), self._session)
            self._ask("prove", {"proof": self._challenge.proof(token, "client")})
        elif self._asked == "prove":
            assert self._challenge is not None
            if self._challenge.is_met(message.get("proof", bytes), token, "server"):
                self._greet()
            else:
                self._fail(f"it could not prove the token; give all the same {TOKEN_VARIABLE}")
        else:
            self._enter(message)

    def after_read(self) -> None:
        if not self._over:
            self._caller.after_read()

    def failed(self, error: Exception) -> None:
        if isinstance(error, ssl.SSLError):
            self._fail(f"TLS failed ({error}); {_TLS_HINT}")
        else:
            if not isinstance(error, WireError | errors.Error):
                log.error("failed to serve %s", self._address, exc_info=error)
            self._fail(str(error))

    def disconnected(self) -> None:
        assert self._connection is not None
        self._endpoint.remove(self._connection)
        self._fail("it closed the connection")

    async def _dial(self) -> None:
        tls = self._endpoint.policy.peer_tls
        try:
            host, port = parse_address(self._address)
            with await _connect(host, port) as sock:
                connection = TlsConnection(self, tls(), host) if tls else Connection(self)
                connection.decoder.frame_bytes_max = _ANSWER_BYTES_MAX
                self._connection = connection
                loop = asyncio.get_running_loop()
                await loop.create_connection(lambda: connection, sock=sock.dup())
        except (OSError, UnicodeError, errors.Error) as error:
            self._fail(str(error) or "it does not answer", type(error) is ConnectionRefusedError)

    def _greet(self) -> None:
        self._ask("peer", {"versions": [protocol.VERSION], "session": self._session})

    def _ask(self, op: str, fields: dict[str, Any]) -> None:
        assert self._connection is not None
        self._asked = op
        self._connection.outbox.put(Message(op, 1, fields))
        self._connection.flush()

    def _enter(self, greeting: Message) -> None:
        connection, policy = self._connection, self._endpoint.policy
        assert connection is not None
        if greeting.get("incarnation", str) == self._endpoint.incarnation:
            self._fail(
                "here, that address leads to this server itself; name the servers by addresses "
                "at which they can reach each other"
            )
        elif policy.tls is None and (sock := connection.raw_socket) and policy.objection_to(sock):
            # Another user may have taken the port of a server that has ended.
            self._fail(f"it is another user's; give all servers the same {TOKEN_VARIABLE}")
        else:
            connection.decoder.frame_bytes_max = None
            connection.decoder.receiver = self._caller
            self._caller.answered(connection, greeting)

    def _fail(self, why: str, refused: bool = False) -> None:
        if not self._over:
            self.hang_up()
            self._caller.broke(why, refused)


async def _connect(host: str, port: int) -> socket.socket:
    """Tries each address of a host. A failure is that of the one that a server would listen on, so
    that a refusal at another does not pass for the server's end."""
    loop, failures = asyncio.get_running_loop(), []
    found = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, *_, address in sorted(found, key=lambda entry: entry[0] != socket.AF_INET):
        try:
            with socket.socket(family) as sock:
                sock.setblocking(False)
                async with asyncio.timeout(_CONNECT_SECONDS):
                    await loop.sock_connect(sock, address)
                # On loopback the kernel may pick the very port that is being tried as our own.
                if sock.getsockname() == sock.getpeername():
                    raise ConnectionRefusedError("nothing listens there")
                return socket.socket(fileno=sock.detach())
        except OSError as error:
            failures.append(error)
    raise failures[0]
