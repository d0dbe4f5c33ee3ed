"""Socket options that both kinds of connection use."""

from __future__ import annotations

import contextlib
import ipaddress
import socket

# What waits in the kernel cannot be overtaken, and has left the cache by the time it is read.
_UNSENT_BYTES_MAX = 64 << 10


def tune(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(OSError, AttributeError):  # Not every system has these.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES_MAX)
        if ipaddress.ip_address(sock.getpeername()[0]).is_loopback:
            # Loopback has no congestion, and BBR's pacing timers slow it by a third.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
