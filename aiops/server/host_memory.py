"""Finds how much memory the machine or container has, and how much of it jobs may take."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

_SHARE = 0.9  # The rest is for the kernel, and for the buffers of many connections.
_PROGRAM_BYTES = 192 << 20  # Python, NumPy and numba. Shards share them.
_SHARD_BYTES = 64 << 20  # Each shard's scratch space, and the messages on their way.


def default_limit(available: int, shards: int, snapshots: bool) -> int:
    """Returns the default of --max-memory, for a server that has `available` bytes in all.

    A snapshot is written by a forked child, and each page that training changes meanwhile exists
    twice. So with snapshots, the jobs get half.
    """
    left = int(_SHARE * available) - _PROGRAM_BYTES - shards * _SHARD_BYTES
    return max(left, available // 16) // (2 if snapshots else 1)


def physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_bytes(root: Path = Path("/")) -> int:
    """Returns the machine's memory, or less if a cgroup of this process or one above it says so."""
    limits = [physical_bytes()]
    for file in _limit_files(root):
        with contextlib.suppress(OSError, ValueError):  # Not there, or "max".
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files(root: Path) -> list[Path]:
    files = []
    with contextlib.suppress(OSError, ValueError):
        for entry in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = entry.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount = root / "sys/fs/cgroup" / controllers
            name = "memory.limit_in_bytes" if controllers else "memory.max"  # Version 1, or 2.
            group = Path(path.lstrip("/"))  # In a container, only the top may be visible.
            files += [mount / folder / name for folder in (group, *group.parents)]
    return files
