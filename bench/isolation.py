"""Runs a module in a network namespace that has only loopback.

Some peers listen on every interface whatever they are told, and ask for no password.
"""

from __future__ import annotations

import fcntl
import os
import runpy
import socket
import struct
import subprocess
import sys
from pathlib import Path

CONGESTION_CONTROL = "BENCH_CONGESTION_CONTROL"
CONGESTION_CONTROL_FILE = Path("/proc/sys/net/ipv4/tcp_congestion_control")
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def command(module: str, *args: str, python: str = sys.executable) -> list[str]:
    """Its own process namespace too, so that no process is left behind."""
    as_root = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    unshare = ["unshare", *as_root, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return [*unshare, python, "-m", "bench.isolation", module, *args]


def available() -> bool:
    try:
        return subprocess.run(command("platform"), capture_output=True, timeout=60).returncode == 0
    except FileNotFoundError:
        return False


def enter(module: str, is_inside: bool, environment: dict[str, str] | None = None) -> None:
    """Runs this program again in namespaces of its own, with `--inside`. Only there it returns."""
    if not is_inside:
        again = command(module, "--inside", *sys.argv[1:])
        sys.exit(subprocess.run(again, env=os.environ | (environment or {})).returncode)
    require_inside()


def require_inside() -> None:
    if os.getpid() != 1:
        raise SystemExit(
            "this changes the network and the mounts, so it runs only in its namespaces"
        )


def require_loopback_only() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("this peer may reach out or listen anywhere: run it by `python -m bench`")


if __name__ == "__main__":
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    if control := os.environ.get(CONGESTION_CONTROL):  # It holds in this namespace alone.
        CONGESTION_CONTROL_FILE.write_text(control)
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
