"""What a result was measured on."""

from __future__ import annotations

import mmap
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

from bench.isolation import CONGESTION_CONTROL_FILE

PACKAGES = ("aiops-ps", "numpy", "numba", "uvloop", "torch")


def describe() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in cpuinfo if line.startswith("model name")]
    return {
        "cpu": models[0] if models else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE / (1 << 30)),
        "kernel": platform.release().partition("-")[0],
        "congestion_control": CONGESTION_CONTROL_FILE.read_text().strip(),
        "python": platform.python_version(),
        "packages": {name: _version(name) for name in PACKAGES},
    }


def resident_bytes(pid: int | str = "self") -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # Such as aiops itself, when it runs from PYTHONPATH.
        return None
