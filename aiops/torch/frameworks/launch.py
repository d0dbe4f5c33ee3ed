"""Starts `torch.distributed` on the backend "aiops" before a framework picks another."""

from __future__ import annotations

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from aiops.torch.distributed.process_group import NAME as BACKEND

__all__ = ["BACKEND", "is_launched", "needs_cpu_flag", "start_process_group"]


def is_launched() -> bool:
    """Says whether torchrun, `aiops run` or the like has started this process."""
    return all(os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))


def needs_cpu_flag() -> bool:
    """Without a GPU, Accelerate ignores the other processes unless it is told to use the CPU."""
    if hasattr(torch, "accelerator"):
        return is_launched() and not torch.accelerator.is_available()
    return is_launched() and not torch.cuda.is_available()


def start_process_group(timeout: timedelta | None) -> None:
    if is_launched() and not dist.is_initialized():
        dist.init_process_group(BACKEND, timeout=timeout)
