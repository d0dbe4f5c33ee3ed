"""Adds latency between the hosts of `bench.network`, on kernels with or without netem.

Each IP packet that a host sends is diverted to a TAP device. A process reads it there, keeps it
for a while, and writes it back to the hub.
"""

from __future__ import annotations

import contextlib
import fcntl
import multiprocessing
import os
import select
import struct
import time
from collections import deque
from collections.abc import Iterable, Iterator

from bench.network import shell

_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_IFF_TAP, _IFF_NO_PI, _IFF_VNET_HDR = 0x2, 0x1000, 0x4000
_CHECKSUM_AND_TSO = 0x3  # Large packets then pass whole, and not in pieces of 1,500 bytes.
_PACKET_BYTES_MAX = 66 << 10
_TICK_SECONDS = 0.0002  # Packets are handled in batches, which saves most wake-ups.


@contextlib.contextmanager
def round_trip(hosts: Iterable[int], seconds: float) -> Iterator[None]:
    """Makes a round trip between any two of the hosts longer by `seconds`."""
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    flags = _IFF_TAP | _IFF_NO_PI | _IFF_VNET_HDR
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", b"delay", flags))
    fcntl.ioctl(tap, _TUNSETOFFLOAD, _CHECKSUM_AND_TSO)
    shell(
        "ip link set delay txqueuelen 30000 master hub up",
        # The hub must learn where a host is from its ARP packets alone, and never forget it.
        "ip link set delay type bridge_slave learning off flood off",
        "ip link set hub type bridge ageing_time 100000000",
    )
    divert = "protocol ip u32 match u32 0 0 action mirred egress redirect dev delay"
    for host in hosts:
        shell(f"tc qdisc add dev port{host} clsact")
        shell(f"tc filter add dev port{host} ingress {divert}")
    line = multiprocessing.get_context("fork").Process(target=_forward, args=(tap, seconds / 2))
    line.start()
    os.close(tap)
    try:
        yield
    finally:
        line.kill()
        line.join()


def _forward(tap: int, seconds: float) -> None:
    with contextlib.suppress(PermissionError):
        os.nice(-15)  # A wire does not wait for a core.
    packets: deque[tuple[float, bytes]] = deque()
    scratch = memoryview(bytearray(_PACKET_BYTES_MAX))
    while True:
        if packets:
            time.sleep(_TICK_SECONDS)
        else:
            select.select([tap], [], [])
        now = time.monotonic()
        due = now + seconds - _TICK_SECONDS  # It waits half a tick to be read, and half to leave.
        with contextlib.suppress(BlockingIOError):
            while True:
                packets.append((due, bytes(scratch[: os.readv(tap, [scratch])])))
        while packets and packets[0][0] <= now:
            os.write(tap, packets.popleft()[1])
