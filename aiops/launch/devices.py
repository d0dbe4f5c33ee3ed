"""Finds the machine's GPUs, and turns device names into values for CUDA_VISIBLE_DEVICES."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Sequence

from aiops.errors import InvalidArgument

_GPU = re.compile(r"cuda|(?:cuda:)?([0-9]{1,4})")
_QUERY_SECONDS = 60.0


def visible_gpus() -> list[str]:
    """Lists the visible GPUs as CUDA_VISIBLE_DEVICES names them.

    It does not start CUDA, which would not survive a later fork.
    """
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = []
        for gpu in map(str.strip, named.split(",")):
            if not (gpu.isdecimal() or gpu.startswith(("GPU-", "MIG-"))):
                break  # CUDA too stops at the first that names no GPU, such as -1.
            gpus.append(gpu)
        return gpus
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=_QUERY_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [gpu.decode() for gpu in re.findall(rb"(?m)^GPU ([0-9]+):", listed.stdout)]


def resolve(devices: Sequence[object]) -> list[str]:
    """Returns each device's CUDA_VISIBLE_DEVICES, which is empty for "cpu"."""
    names = [str(device).strip() for device in devices]
    gpus = [] if set(names) == {"cpu"} else visible_gpus()
    return ["" if name == "cpu" else _gpu(name, gpus) for name in names]


def _gpu(name: str, gpus: list[str]) -> str:
    if (match := _GPU.fullmatch(name)) is None:
        raise InvalidArgument(f"{name!r} is not a device; write 'cpu', or a GPU as 0 or 'cuda:0'")
    if (index := int(match[1] or 0)) >= len(gpus):
        raise InvalidArgument(
            f"device {name} was asked for, but the number of visible GPUs is {len(gpus)}; check "
            "nvidia-smi and CUDA_VISIBLE_DEVICES, or use 'cpu'"
        )
    return gpus[index]
