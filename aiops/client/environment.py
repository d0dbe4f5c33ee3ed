"""What a launcher has told this process through its environment."""

from __future__ import annotations

import os

from aiops.errors import InvalidArgument


def rank() -> int | None:
    given = _integer("RANK")
    return _integer("SLURM_PROCID") if given is None and _placed_by_srun() else given


def world_size() -> int | None:
    return _integer("SLURM_STEP_NUM_TASKS" if _placed_by_srun() else "WORLD_SIZE")


def can_host(world_size: int | None) -> bool:
    """Whether so many trainers can start servers of their own, and find them."""
    return world_size == 1 or is_torchrun_job(world_size)


def is_torchrun_job(world_size: int | None) -> bool:
    """Whether torchrun started this process, as one of so many trainers."""
    return "TORCHELASTIC_RUN_ID" in os.environ and world_size == _integer("WORLD_SIZE")


def _placed_by_srun() -> bool:
    """An sbatch script has SLURM_PROCID and SLURM_NTASKS too, but it is in no step of srun's. A
    launcher that srun started has the last word."""
    return _integer("WORLD_SIZE") is None and _integer("SLURM_STEP_NUM_TASKS") is not None


def _integer(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise InvalidArgument(f"{variable} must be an integer, got {text!r}") from None
