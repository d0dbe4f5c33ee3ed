"""How much memory the machine, or the container, gives this process."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path


def physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or less if a cgroup of this process or one above it says so."""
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
