"""A network namespace for each host, with a link of its own to a hub. Needs iproute2."""

from __future__ import annotations

import contextlib
import ctypes
import subprocess
from collections.abc import Iterable, Iterator

HUB = "10.0.0.1"


def build(hosts: Iterable[int]) -> None:
    shell("mount -t tmpfs none /run", "ip link add hub type bridge", "ip link set hub up")
    shell("ip link set hub address 02:00:00:00:00:01")  # Or it changes as hosts are cut off.
    shell(f"ip address add {HUB}/24 dev hub")
    for host in hosts:
        shell(
            f"ip netns add host{host}",
            f"ip link add port{host} type veth peer name eth0 netns host{host}",
            f"ip link set port{host} master hub up",
            f"ip -n host{host} address add {address(host)}/24 dev eth0",
            f"ip -n host{host} link set dev eth0 up",
            f"ip -n host{host} link set lo up",
        )


def address(host: int) -> str:
    return f"10.0.0.{host + 2}"


def slow_down(
    hosts: Iterable[int], bits_per_second: float, burst: str = "256k", queue: str = "20ms"
) -> None:
    """Limits each host's link to this rate in each direction. A longer `queue` loses packets."""
    limit = f"root tbf rate {bits_per_second:.0f}bit burst {burst} latency {queue}"
    for host in hosts:
        shell(f"tc qdisc add dev port{host} {limit}")
        shell(f"tc -n host{host} qdisc add dev eth0 {limit}")


def cut_off(host: int) -> None:
    """Drops all packets from and to a host. Its link stays up, so neither side is told."""
    shell(f"ip link set port{host} nomaster")


def plug_in(host: int) -> None:
    shell(f"ip link set port{host} master hub")


def set_congestion_control(host: int, name: str) -> None:
    """Chooses the congestion control of the host's future connections to other hosts."""
    shell(f"ip -n host{host} route replace 10.0.0.0/24 dev eth0 congctl {name}")


@contextlib.contextmanager
def entered(host: int) -> Iterator[None]:
    """Moves this thread to a host. The sockets and processes that it makes there stay there."""
    with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/host{host}") as away:
        _enter(away.fileno())
        try:
            yield
        finally:
            _enter(home.fileno())


def _enter(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
        raise OSError(ctypes.get_errno(), "cannot enter a network namespace")


def inside(host: int) -> list[str]:
    """What to put before a command, for it to run on that host."""
    return ["ip", "netns", "exec", f"host{host}"]


def shell(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)
