"""Socket options that both kinds of connection use."""

from __future__ import annotations

import contextlib
import ipaddress
import socket

from wire.decoder import FrameDecoder

# What waits in the kernel cannot be overtaken. On loopback it also leaves the cache before it is
# read; on a network, too little lets the link run dry while the sender waits for a core.
UNSENT_BYTES_MAX, _UNSENT_BYTES_MAX_ON_LOOPBACK = 1 << 20, 64 << 10
_WAKE_BYTES_MAX = 1 << 20


def tune(sock: socket.socket) -> bool:
    """Sets a socket's options for low latency, and says whether the peer is on loopback."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    loopback = False
    with contextlib.suppress(OSError, AttributeError):  # Not every system has these.
        loopback = ipaddress.ip_address(sock.getpeername()[0]).is_loopback
        limit_unsent(sock, _UNSENT_BYTES_MAX_ON_LOOPBACK if loopback else UNSENT_BYTES_MAX)
        if loopback:  # It has no congestion, and BBR's pacing timers slow it by a third.
            use_reno(sock)
    return loopback


def limit_unsent(sock: socket.socket, nbytes: int) -> None:
    with contextlib.suppress(OSError, AttributeError):  # Not every system has it.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, nbytes)


def use_reno(sock: socket.socket) -> None:
    """Linux lets every user choose Reno, unless the route is locked to another algorithm."""
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


class WakeMark:
    """Sets the socket's low-water mark, so that a tensor that trickles in wakes the reader once,
    and not for each packet."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._nbytes = 1

    def follow(self, decoder: FrameDecoder | None) -> None:
        """Moves the mark. Call it after every read, as it must never exceed the bytes still due."""
        nbytes = 1
        if decoder is not None and decoder.in_tensor:
            nbytes = min(len(decoder.free_space()), _WAKE_BYTES_MAX)
        if nbytes != self._nbytes:
            self._nbytes = nbytes
            with contextlib.suppress(OSError):  # Closed meanwhile.
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, nbytes)
