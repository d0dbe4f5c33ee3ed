"""What the wrappers need of GradScaler, which has no public way to give it."""

from __future__ import annotations

import inspect

import torch
from torch.amp import GradScaler


def calling_scaler() -> GradScaler | None:
    """The one whose `step()` is running on this thread, if it is enabled."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "step" and isinstance(
            scaler := frame.f_locals.get("self"), GradScaler
        ):
            return scaler if scaler.is_enabled() else None
        frame = frame.f_back
    return None


def owners(scaler: GradScaler) -> list[int]:
    """The `id()` of each optimizer that it has checked since its last `update()`."""
    return list(scaler._per_optimizer_states)


def found_overflow(scaler: GradScaler) -> bool:
    states = scaler._per_optimizer_states.values()
    return any(found for state in states for found in state["found_inf_per_device"].values())


def record(scaler: GradScaler, owner: int, overflowed: bool) -> None:
    """Adds a check to those of an optimizer. After an overflow, `update()` lowers the scale."""
    found, host = scaler._per_optimizer_states[owner]["found_inf_per_device"], torch.device("cpu")
    found[host] = found.get(host, torch.zeros((), dtype=torch.float32, device=host)) + overflowed
