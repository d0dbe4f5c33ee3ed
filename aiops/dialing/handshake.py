"""The requests that set up a new socket, in order: TLS, the token, and then the session."""

from __future__ import annotations

import functools
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from aiops import errors
from aiops.protocol.access import NONCE_BYTES, TOKEN_VARIABLE, Challenge
from wire import Message, Outbox, WireError, frames
from wire.tls import Stream, TlsStream

T = TypeVar("T")

_SLICE_SECONDS = 0.2  # How often a wait checks whether dialing has been given up.
_ANSWER_BYTES_MAX = 256 << 10


class Handshake:
    """Sends blocking requests on a new socket, one at a time. Raises `OSError` if the connection
    fails, and `errors.Error` if the server refuses."""

    def __init__(self, sock: socket.socket, seconds: float, given_up: threading.Event) -> None:
        sock.settimeout(_SLICE_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.stream: Stream = sock
        self.refusal: dict[str, Any] = {}  # The fields of the error that the server has sent.
        self._socket = sock
        self._given_up = given_up
        self.allow(seconds)

    def allow(self, seconds: float) -> None:
        """Sets a new deadline."""
        self._deadline = time.monotonic() + seconds

    def encrypt(self, context: ssl.SSLContext, host: str) -> None:
        self.stream = tls = TlsStream(self._socket, context, host)
        while not tls.shake_hands():
            tls.feed(self._until_deadline(lambda: self._socket.recv(1 << 16)))

    def prove(self, token: str, session: str) -> None:
        """Proves to the server that this side knows the token, and checks the server's proof."""
        nonce = secrets.token_bytes(NONCE_BYTES)
        answer = self.ask("challenge", {"nonce": nonce, "session": session})
        challenge = Challenge(nonce, answer.get("nonce", bytes), session)
        answer = self.ask("prove", {"proof": challenge.proof(token, "client")})
        if not challenge.is_met(answer.get("proof", bytes), token, "server"):
            raise errors.AccessDenied(
                f"the server could not prove the token; check its address and {TOKEN_VARIABLE}"
            )

    def ask(self, op: str, fields: dict[str, Any]) -> Message:
        self.send([Message(op, 1, fields)])
        answer = self._read_message()
        if answer.op == "error":
            self.refusal = answer.fields
            raise errors.from_code(answer.get("code", str), answer.get("message", str))
        return answer

    def send(self, messages: Iterable[Message], patience: float | None = None) -> None:
        """With `patience`, each bit of progress moves the deadline that many seconds ahead."""
        outbox = Outbox()
        for message in messages:
            outbox.put(message)
        while (frame := outbox.next_frame()) is not None:
            write = functools.partial(self.stream.sendmsg, frame.views)
            while frame.views:
                frame.advance(self._until_deadline(write))
                if patience is not None:
                    self.allow(patience)

    def _read_message(self) -> Message:
        """Reads one message and nothing after it, since later bytes belong to the session."""
        _, header_bytes, _ = frames.unpack_prefix(self._read(frames.PREFIX.size, is_prefix=True))
        if header_bytes > _ANSWER_BYTES_MAX:
            raise WireError(f"an answer of {header_bytes} bytes: the limit is {_ANSWER_BYTES_MAX}")
        _, messages = frames.unpack_header(self._read(header_bytes), 0)
        if len(messages) != 1:
            raise WireError(f"{len(messages)} answers to one request")
        return messages[0][0]

    def _read(self, nbytes: int, is_prefix: bool = False) -> memoryview:
        buffer, filled = memoryview(bytearray(nbytes)), 0

        def read() -> int:
            return self.stream.recv_into(buffer[filled:])

        while filled < nbytes:
            filled += self._until_deadline(read)
            if is_prefix:
                frames.check_magic(bytes(buffer[:filled]))
        return buffer

    def _until_deadline(self, transfer: Callable[[], T]) -> T:
        """Repeats a socket call that times out, until the deadline or until dialing is given up."""
        late = False
        while not late and not self._given_up.is_set():
            late = time.monotonic() > self._deadline  # One more try: this thread may have paused.
            try:
                result = transfer()
            except TimeoutError:
                continue
            if not result:
                raise ConnectionAbortedError("it closed the connection")
            return result
        raise TimeoutError("it does not answer")
