"""A network namespace for each trainer, with a link of its own to a hub. Needs iproute2."""

from __future__ import annotations

import subprocess
from collections.abc import Iterable

HUB = "10.0.0.1"


def build(ranks: Iterable[int]) -> None:
    _shell("mount -t tmpfs none /run", "ip link add hub type bridge", "ip link set hub up")
    _shell(f"ip address add {HUB}/24 dev hub")
    for rank in ranks:
        _shell(
            f"ip netns add trainer{rank}",
            f"ip link add port{rank} type veth peer name eth0 netns trainer{rank}",
            f"ip link set port{rank} master hub up",
            f"ip -n trainer{rank} address add 10.0.0.{rank + 2}/24 dev eth0",
            f"ip -n trainer{rank} link set dev eth0 up",
            f"ip -n trainer{rank} link set lo up",
        )


def slow_down(
    ranks: Iterable[int], bits_per_second: float, half_duplex: bool = False, burst: str = "256k"
) -> None:
    limit = f"root tbf rate {bits_per_second:.0f}bit burst {burst} latency 20ms"
    for rank in ranks:
        if half_duplex:  # Both directions go through one queue.
            _shell(
                f"ip link add name queue{rank} up type ifb", f"tc qdisc add dev queue{rank} {limit}"
            )
            _shell(f"tc qdisc add dev port{rank} clsact")
            for direction in ("ingress", "egress"):
                redirect = f"u32 match u32 0 0 action mirred egress redirect dev queue{rank}"
                _shell(f"tc filter add dev port{rank} {direction} {redirect}")
        else:
            _shell(f"tc qdisc add dev port{rank} {limit}")
            _shell(f"tc -n trainer{rank} qdisc add dev eth0 {limit}")


def inside(rank: int) -> list[str]:
    """What to put before a command, for it to run as that trainer."""
    return ["ip", "netns", "exec", f"trainer{rank}"]


def _shell(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)
