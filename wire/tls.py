"""TLS behind the few socket calls that the connections make.

An `ssl.SSLSocket` has no `sendmsg`, and is not safe for a reading and a writing thread at once.
Here only the cipher is under a lock, and the socket's calls block outside it.
"""

from __future__ import annotations

import contextlib
import socket
import ssl
import threading
from collections.abc import Sequence
from typing import TypeAlias

PIECE_BYTES = 256 << 10  # Encrypted or read at a time.


class TlsStream:
    """Wraps a socket in TLS, and offers its `recv_into()` and `sendmsg()`."""

    def __init__(
        self, sock: socket.socket, context: ssl.SSLContext, server_hostname: str | None
    ) -> None:
        """Without a `server_hostname`, this side is the server."""
        self.socket = sock
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._cipher = context.wrap_bio(
            self._incoming, self._outgoing, server_hostname is None, server_hostname
        )
        self._lock = threading.Lock()
        self._unsent = memoryview(b"")
        self._unsent_plain_bytes = 0
        self._scratch: memoryview | None = None

    def feed(self, ciphertext: bytes | memoryview) -> None:
        with self._lock:
            self._incoming.write(ciphertext)

    def shake_hands(self) -> bool:
        """Advances the handshake with the bytes fed so far, and says whether it is over."""
        try:
            self._cipher.do_handshake()
        except ssl.SSLWantReadError:
            return False
        finally:
            with contextlib.suppress(ConnectionError):  # The next read gives a clearer error.
                self.socket.sendall(self._outgoing.read())  # After a failure, that is the alert.
        return True

    def decrypt_into(self, buffer: memoryview) -> int:
        """Decrypts what has been fed into `buffer`, and returns the number of bytes, or 0."""
        filled = 0
        with self._lock, contextlib.suppress(ssl.SSLWantReadError):
            while filled < len(buffer):
                nbytes: int = self._cipher.read(len(buffer) - filled, buffer[filled:])  # type: ignore[assignment]
                if not nbytes and not filled:
                    raise ssl.SSLEOFError("the peer has ended TLS")
                if not nbytes:
                    break
                filled += nbytes
        return filled

    def recv_into(self, buffer: memoryview, nbytes: int = 0, flags: int = 0) -> int:
        if self._scratch is None:
            self._scratch = memoryview(bytearray(PIECE_BYTES))
        while not (filled := self.decrypt_into(buffer)):
            if not (read := self.socket.recv_into(self._scratch, 0, flags & ~socket.MSG_WAITALL)):
                break
            self.feed(self._scratch[:read])
        return filled

    def sendmsg(
        self, views: Sequence[memoryview], ancillary: tuple[()] = (), flags: int = 0
    ) -> int:
        """Encrypts and sends the start of `views`. Bytes count as sent once all their ciphertext
        is, so after `BlockingIOError` the next call must begin with the same bytes."""
        if not self._unsent:
            taken = 0
            with self._lock:
                for view in views:
                    if taken < PIECE_BYTES:
                        taken += self._cipher.write(view[: PIECE_BYTES - taken])
                self._unsent, self._unsent_plain_bytes = memoryview(self._outgoing.read()), taken
        while self._unsent:
            self._unsent = self._unsent[self.socket.send(self._unsent, flags) :]
        return self._unsent_plain_bytes


Stream: TypeAlias = socket.socket | TlsStream


def socket_of(stream: Stream) -> socket.socket:
    return stream.socket if isinstance(stream, TlsStream) else stream
