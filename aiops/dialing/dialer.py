"""Reaches one server: at first to open a session, and after each break to resume it."""

from __future__ import annotations

import contextlib
import ipaddress
import itertools
import logging
import os
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from aiops import errors, protocol
from aiops.dialing import descriptors, users
from aiops.dialing.handshake import Handshake
from aiops.dialing.journal import Journal
from aiops.dialing.memory import SharedMemory
from aiops.protocol.addresses import parse_address
from wire import Message, WireError
from wire.frames import items
from wire.ledger import SILENCE_SECONDS
from wire.sharing import Sharing
from wire.tls import Stream, socket_of

log = logging.getLogger("aiops.client")

_CONNECT_SECONDS = 10.0
_RECONNECT_SECONDS = 1.5  # Short, or TCP's own back-off would outlast the server's grace.
_BACKOFF_SECONDS_MIN, _BACKOFF_SECONDS_MAX = 0.01, 0.5
WARN_AFTER_SECONDS = 3.0
_HANG_UPS_MAX = 5  # A peer that hangs up more often on `hello` is no aiops server.


class ShardFate(errors.ConnectionLost):
    """What has become of a replicated shard, whichever server has told of it."""


@dataclass(frozen=True)
class DialOptions:
    """How to reach a job's servers. Most fields are the arguments of `connect()` of that name."""

    job: str
    timeout: float
    token: str | None = field(repr=False)
    tls: ssl.SSLContext | None
    transport: str
    memory: SharedMemory
    awaits_server: bool  # Whether a lost server may restart, so that a closed port is tried again.


class Dialer:
    """Connects to one server, with back-off between attempts. It remembers the session, so that a
    later connection can resume it."""

    def __init__(self, address: str, options: DialOptions) -> None:
        self.address = address
        self.name = address  # Among the client's shards. Unlike the address, it never changes.
        self.greeting: Message  # The server's answer to `hello`.
        self.awaits_server = options.awaits_server
        self.memory = options.memory
        self.sharing: Sharing | None = None
        self.journal: Journal | None = None  # Only a replicated session has one.
        self._options = options
        self._given_up = threading.Event()
        self._session = ""
        self._server_uid: int | None = None
        self._attempts = itertools.count(1)
        self._advanced_at = self._resumed_at = 0.0
        self._counts: tuple[int, int] | None = None
        self._backoff = 0.0

    def give_up(self) -> None:
        """Ends the attempts that another thread is making, and all later ones."""
        self._given_up.set()

    def open(self) -> Stream:
        """Opens a new session, and returns its stream. Waits for a server that is not up yet."""
        timeout, start, warned = self._options.timeout, time.monotonic(), False
        hang_ups: list[OSError] = []
        reason: Exception | None = None
        for left in self._tries(start + timeout):
            if time.monotonic() - start > WARN_AFTER_SECONDS and not warned:
                warned = True
                log.warning(
                    "waiting up to %g s for a server at %s (%s)", timeout, self.address, reason
                )
            try:
                sock = connect(self.address, min(_CONNECT_SECONDS, left))
            except OSError as error:  # An unknown name too: a cluster's DNS may learn of it late.
                if not descriptors.can_open(1):
                    raise errors.LimitExceeded(descriptors.shortage("this process")) from None
                reason = error
                continue
            except UnicodeError:
                raise errors.InvalidArgument(f"{self.address!r} has no valid host name") from None
            try:
                return self._greet(sock, start + timeout - time.monotonic())
            except errors.ServerUnavailable as error:
                reason = error
            except errors.Error:
                raise
            except ssl.SSLError as error:
                raise errors.AccessDenied(
                    f"TLS with {self.address} failed ({error}); check that the server has "
                    "--tls-cert, and that each side trusts the other's certificate"
                ) from None
            except TimeoutError:
                if not hang_ups:
                    raise errors.Timeout(
                        f"connect() timed out: nothing came from {self.address} for {timeout:g} "
                        "s; is it an aiops server?"
                    ) from None
            except OSError as error:
                hang_ups.append(reason := error)
                if len(hang_ups) > _HANG_UPS_MAX:
                    break
        if hang_ups:
            raise self._not_aiops(hang_ups[-1])
        raise errors.ServerUnavailable(
            f"no server at {self.address} after {timeout:g} s ({reason}); start one with "
            "`aiops server`, or correct the address"
        )

    def resume(self, cause: OSError | None, received: int) -> tuple[Stream, int]:
        """Reconnects after a break, and reports how many messages this side has `received`. Returns
        the new stream, and how many messages the server has handled."""
        timeout, start = self._options.timeout, time.monotonic()
        reason = cause or ConnectionAbortedError("it closed the connection")
        log.warning("lost the server at %s (%s); trying for %g s", self.address, reason, timeout)
        for left in self._tries(start + timeout):
            try:
                stream, handled = self._ask_to_resume(received, left)
            except errors.ServerUnavailable as error:
                reason = error
            except errors.Error:
                raise
            except OSError as error:
                reason = error
                if isinstance(error, ConnectionRefusedError) and not self.awaits_server:
                    raise errors.ConnectionLost(
                        f"lost the server at {self.address}: its process has ended"
                    ) from None
            else:
                if self._seconds_without_progress((received, handled)) > timeout:
                    socket_of(stream).close()
                    reason = ConnectionAbortedError("each connection broke before it was of use")
                    break
                log.warning("%s is back after %.1f s", self.address, time.monotonic() - start)
                return stream, handled
        raise errors.ConnectionLost(
            f"lost the server at {self.address}, and could not get it back within {timeout:g} s "
            f"({reason}); check that it runs, and connect again"
        )

    def _seconds_without_progress(self, counts: tuple[int, int]) -> float:
        """Returns for how long each new connection has soon broken without carrying a message."""
        now = time.monotonic()
        if counts != self._counts or now - self._resumed_at > 2 * SILENCE_SECONDS:
            self._advanced_at, self._backoff = now, 0.0
        self._counts, self._resumed_at = counts, now
        return now - self._advanced_at

    def _new_hello(self) -> dict[str, Any]:
        self._session = secrets.token_hex(16)
        return {
            "versions": [protocol.VERSION],
            "features": [protocol.RESUME],
            "session": self._session,
            "job": self._options.job,
            "timeout": self._options.timeout,
        }

    def _greet(self, sock: socket.socket, seconds: float) -> Stream:
        hello = self._new_hello()
        with self._authenticated(sock, seconds) as handshake:
            self.greeting = self._ask_offering_memory(handshake, sock, "hello", hello)
            self.greeting.get("incarnation", str)
            if protocol.RESUME not in items(self.greeting.fields, "features", str):
                raise WireError("it cannot resume a session, so it needs an upgrade")
            self._server_uid = self._user_of(sock)
            if self._server_uid not in (None, os.geteuid()):
                log.warning(
                    "the server at %s has no token and belongs to another user, uid %d, who sees "
                    "all that is sent to it; if you meant your own, check the port",
                    *(self.address, self._server_uid),
                )
            self._backoff = 0.0
            return handshake.stream

    def _new_resume(self, received: int) -> dict[str, Any]:
        return {
            "session": self._session,
            "versions": [protocol.VERSION],
            "incarnation": self.greeting.fields["incarnation"],
            "job": self._options.job,
            "attempt": next(self._attempts),
            "received": received,
        }

    def _ask_to_resume(self, received: int, left: float) -> tuple[Stream, int]:
        request = self._new_resume(received)
        sock = connect(self.address, min(_RECONNECT_SECONDS, left))
        with self._authenticated(sock, min(SILENCE_SECONDS, left)) as handshake:
            answer = self._ask_offering_memory(handshake, sock, "resume", request)
            if self._server_uid is not None and (uid := self._user_of(sock)) != self._server_uid:
                if uid is None:
                    raise ConnectionAbortedError("it closed the connection")
                raise errors.AccessDenied(
                    f"this port was that of a server of uid {self._server_uid}, and uid {uid} has "
                    "taken it; start your server on another, and connect again"
                )
            self.greeting.fields["incarnation"] = answer.get("incarnation", str)
            return handshake.stream, answer.get("received", int)

    def _user_of(self, sock: socket.socket) -> int | None:
        """Returns who runs a server on this machine, unless a token or TLS has vouched for it."""
        vouched_for = (self._options.token or "").strip() or self._options.tls is not None
        return None if vouched_for or not _is_near(sock) else users.user_of_peer(sock)

    def _ask_offering_memory(
        self, handshake: Handshake, sock: socket.socket, op: str, fields: dict[str, Any]
    ) -> Message:
        """Sends `hello` or `resume`, with an offer of shared memory if the server is on this
        machine, and returns the answer."""
        options, port, is_near = self._options, sock.getsockname()[1], _is_near(sock)
        required, why_not = options.transport == "shm", "the server is on another machine"
        if op == "hello" and self.sharing is None and options.transport != "tcp" and is_near:
            try:
                self.sharing = options.memory.for_channel()
            except (OSError, MemoryError) as error:
                why_not = f"none could be mapped ({error}), perhaps for ulimit -v or -f"
        if self.sharing is not None and (segment := options.memory.segment) is not None:
            direct = None if required else port
            fields = {
                **fields,
                "memory": {**segment.offer, "area": self.sharing.area, "port": direct},
            }
        answer = handshake.ask(op, fields)
        if self.sharing is not None:
            self.sharing.active = answer.fields.get("shared") is True
            why_not = str(answer.fields.get("why_not"))
        if op == "hello" and not (self.sharing and self.sharing.active):
            if required:
                raise errors.InvalidArgument(
                    f'transport="shm" needs memory shared with every server, but {why_not}; '
                    'use transport="auto"'
                )
            if is_near and options.transport == "auto":
                log.info("no memory is shared with %s, so TCP is used: %s", self.address, why_not)
        return answer

    @contextlib.contextmanager
    def _authenticated(self, sock: socket.socket, seconds: float) -> Iterator[Handshake]:
        """Gives a handshake that is past TLS and the token. Closes the socket on any error."""
        try:
            handshake = Handshake(sock, seconds, self._given_up)
            if self._options.tls is not None:
                handshake.encrypt(self._options.tls, parse_address(self.address)[0])
            if token := (self._options.token or "").strip():
                handshake.prove(token, self._session)
            yield handshake
        except BaseException as error:
            sock.close()
            if isinstance(error, WireError):
                raise self._not_aiops(error) from None
            if isinstance(error, errors.Error) and not isinstance(error, ShardFate):
                raise type(error)(f"{self.address}: {error}") from None
            raise

    def _tries(self, deadline: float) -> Iterator[float]:
        """Yields the seconds left for each attempt, and sleeps ever longer between attempts."""
        last = False
        while not last:
            left = deadline - time.monotonic()
            if self._given_up.wait(min(self._backoff, max(left, 0))):
                raise errors.ClientClosed(f"gave up connecting to {self.address}")
            last = left <= self._backoff
            self._backoff = min(max(2 * self._backoff, _BACKOFF_SECONDS_MIN), _BACKOFF_SECONDS_MAX)
            yield max(deadline - time.monotonic(), 0.05)

    def _not_aiops(self, cause: Exception) -> errors.ProtocolError:
        return errors.ProtocolError(
            f"the handshake of {self.address} is not that of an aiops server ({cause}); "
            "check the port"
        )


def _is_near(sock: socket.socket) -> bool:
    """Says whether a connection stays within this machine."""
    host = sock.getsockname()[0]
    return host == sock.getpeername()[0] or ipaddress.ip_address(host).is_loopback


def connect(address: str, seconds: float) -> socket.socket:
    sock = socket.create_connection(parse_address(address), seconds)
    try:
        # On loopback the kernel may pick the very port that is being tried as our own.
        if sock.getsockname() == sock.getpeername():
            raise ConnectionRefusedError("nothing listens there")
    except OSError:
        sock.close()
        raise
    return sock
