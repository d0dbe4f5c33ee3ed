"""Bounds the bytes that a connection has in the kernel and on the network.

Left alone, TCP fills every queue on its way. Connections that share a link then advance unevenly,
a shard waits for the slowest, and what has been written can no longer be overtaken. So the send
buffer is sized from the rate and the round trip that the kernel has measured.
"""

from __future__ import annotations

import contextlib
import functools
import socket
import struct
import sys
import time
from collections import deque
from typing import NamedTuple

from wire.sockets import UNSENT_BYTES_MAX, use_reno

# How long the link stays busy without the sender, which may be waiting for a core or the GIL.
_SLACK_SECONDS = 0.005
# The queue that is allowed on the way. Acknowledgements wait behind the peer's own data, so with
# much less, one direction of a link that is busy both ways runs dry.
_QUEUE_SECONDS = 0.025
_ROUND_TRIPS = 1.5  # More than one, so that a bound that holds the rate down grows.
_SPARE_BYTES = 64 << 10  # The same for every connection, which evens out their shares of a link.
_BUFFER_BYTES_MAX = 4 << 20  # Linux's own limit, unless it was raised for a reason.
_SAMPLE_SECONDS, _SAMPLE_BYTES, _SAMPLE_ROUND_TRIPS = 0.05, 256 << 10, 4
_SAMPLES_KEPT = 4
# A slower connection takes so little at a time that copying it costs less than lending its pages.
_LENDING_BYTES_PER_SECOND_MIN = 200e6

# BBR paces each burst by the rate of the last one, and CUBIC leaves slow start early after each
# pause. But on a long path, which may lose packets by chance, both recover sooner than Reno.
_SLOW_AFTER_A_PAUSE = b"bbr", b"cubic"
_RENO_ROUND_TRIP_SECONDS_MAX = 0.02

_SO_BUF_LOCK = 72  # Since Linux 5.14.
_TCP_INFO = struct.Struct("=120xQ20xI16xQQ")  # bytes_acked, min_rtt, busy_time, rwnd_limited


class Progress(NamedTuple):
    """A connection's totals since it began, and the shortest of its recent round trips."""

    acked_bytes: int
    sending_seconds: float  # With bytes on their way, and with room for them at the peer.
    round_trip_seconds: float


class Bound(NamedTuple):
    unsent_bytes: int
    total_bytes: int  # Unsent or unacknowledged.
    extra_bytes: int  # On top of that, for its weight.


class BoundFinder:
    """Turns a connection's progress into its bound, without doing any I/O."""

    def __init__(self) -> None:
        self.bytes_per_second: float | None = None
        self.weight = 1  # Connections share a busy link in proportion to this.
        self._last = Progress(0, 0.0, 0.0)
        self._rates: deque[float] = deque(maxlen=_SAMPLES_KEPT)

    def update(self, now: Progress) -> Bound | None:
        """Returns a new bound, or None if too little has happened since the last one."""
        nbytes = now.acked_bytes - self._last.acked_bytes
        seconds = now.sending_seconds - self._last.sending_seconds
        long_enough = max(_SAMPLE_SECONDS, _SAMPLE_ROUND_TRIPS * now.round_trip_seconds)
        if nbytes < _SAMPLE_BYTES or seconds < long_enough:
            return None
        self._last = now
        self._rates.append(nbytes / seconds)
        rate = max(self._rates)  # A stall or a spell of small messages says nothing of the link.
        self.bytes_per_second = rate
        unsent = _SPARE_BYTES + int(rate * _SLACK_SECONDS)
        in_flight = int(rate * (_QUEUE_SECONDS + _ROUND_TRIPS * now.round_trip_seconds))
        extra = (self.weight - 1) * _SPARE_BYTES
        return Bound(min(unsent, UNSENT_BYTES_MAX), unsent + in_flight, extra)


class FlowControl:
    """Keeps a socket to its bound. Where the system reports no progress, it does nothing."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._finder = BoundFinder()
        self._due = 0.0
        self._near = False
        self.adjust()

    @property
    def bytes_per_second(self) -> float | None:
        return self._finder.bytes_per_second

    @property
    def is_too_slow_to_lend(self) -> bool:
        rate = self._finder.bytes_per_second
        return rate is not None and rate < _LENDING_BYTES_PER_SECOND_MIN

    def weigh(self, weight: int) -> None:
        self._finder.weight = weight

    def adjust(self) -> None:
        """Moves the bound if it is time to. Call it after each write."""
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + _SAMPLE_SECONDS / 2
        with contextlib.suppress(OSError):  # Closed meanwhile, which the next write reports.
            if (progress := read_progress(self._socket)) is not None:
                self.follow(progress)

    def follow(self, progress: Progress) -> None:
        sock = self._socket
        # Not decided once and for all, since the handshake may have waited in a queue.
        if not self._near and progress.round_trip_seconds <= _RENO_ROUND_TRIP_SECONDS_MAX:
            self._near = True
            control = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)
            if control.startswith(_SLOW_AFTER_A_PAUSE):
                use_reno(sock)
        if (bound := self._finder.update(progress)) is None:
            return
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, bound.unsent_bytes)
        if bound.total_bytes <= (most := settable_buffer_bytes()):
            nbytes = min(bound.total_bytes + bound.extra_bytes, most)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, nbytes // 2)  # It is doubled.
        elif most:  # The kernel may grow the buffer further than a process may set it.
            sock.setsockopt(socket.SOL_SOCKET, _SO_BUF_LOCK, 0)


def read_progress(sock: socket.socket) -> Progress | None:
    if sys.platform != "linux":
        return None
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    if len(info) < _TCP_INFO.size:
        return None
    acked_bytes, round_trip_us, busy_us, refused_us = _TCP_INFO.unpack(info)
    return Progress(acked_bytes, (busy_us - refused_us) / 1e6, round_trip_us / 1e6)


@functools.cache
def settable_buffer_bytes() -> int:
    """Returns the largest send buffer to set, or 0 if the kernel could never take over again."""
    with socket.socket() as probe:
        try:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES_MAX // 2)
            probe.setsockopt(socket.SOL_SOCKET, _SO_BUF_LOCK, 0)
        except OSError:
            return 0
        return probe.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
