"""Starts a run: `torch.distributed` on "aiops" before a framework picks a backend, and its job."""

from __future__ import annotations

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from aiops.protocol.collectives import new_group_name
from aiops.torch.distributed.process_group import NAME as BACKEND

__all__ = ["BACKEND", "is_launched", "needs_cpu_flag", "new_job", "start_process_group"]


def is_launched() -> bool:
    """Says whether torchrun, `aiops run` or the like has started this process."""
    return all(os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))


def needs_cpu_flag() -> bool:
    """Without a GPU, Accelerate ignores the other processes unless it is told to use the CPU."""
    return is_launched() and not torch.accelerator.is_available()


def start_process_group(timeout: timedelta | None) -> None:
    if is_launched() and not dist.is_initialized():
        dist.init_process_group(BACKEND, timeout=timeout)


def new_job(world_size: int) -> str:
    """Returns the same name on all ranks, of a job that ends with them as a group's does. A
    framework resumes from its own checkpoints, so no run must find the weights of another."""
    names = [new_group_name()]
    if world_size > 1:
        dist.broadcast_object_list(names)
    return names[0]
