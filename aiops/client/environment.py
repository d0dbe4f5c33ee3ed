"""What a launcher has told this process through its environment."""

from __future__ import annotations

import os

from aiops.errors import InvalidArgument

REPLICAS_VARIABLE = "AIOPS_REPLICAS"


def rank() -> int | None:
    given = _integer("RANK")
    return _integer("SLURM_PROCID") if given is None and _placed_by_srun() else given


def world_size() -> int | None:
    return _integer("SLURM_STEP_NUM_TASKS" if _placed_by_srun() else "WORLD_SIZE")


def replicas() -> int | None:
    if (given := _integer(REPLICAS_VARIABLE)) not in (None, 1, 2):
        raise InvalidArgument(f"{REPLICAS_VARIABLE} must be 1 or 2, got {given}")
    return given


def torchrun_nodes() -> int:
    return _integer("GROUP_WORLD_SIZE") or 1


def can_host(world_size: int | None) -> bool:
    """Says whether a job of this size can start servers of its own, and find them."""
    return world_size == 1 or is_torchrun_job(world_size)


def is_torchrun_job(world_size: int | None) -> bool:
    """Says whether torchrun started this process, in a job of this size."""
    return "TORCHELASTIC_RUN_ID" in os.environ and world_size == _integer("WORLD_SIZE")


def _placed_by_srun() -> bool:
    """Says whether the rank comes from srun. It does not in a bare sbatch script, which also has
    SLURM_PROCID, nor under a launcher that srun started and that sets WORLD_SIZE."""
    return _integer("WORLD_SIZE") is None and _integer("SLURM_STEP_NUM_TASKS") is not None


def _integer(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise InvalidArgument(f"{variable} must be an integer, got {text!r}") from None
