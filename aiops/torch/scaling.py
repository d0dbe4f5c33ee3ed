"""Reads and edits GradScaler's record of overflows, for which it has no public API."""

from __future__ import annotations

import torch
from torch.amp import GradScaler

from aiops.torch.callers import frames


def calling_scaler() -> GradScaler | None:
    """Returns the enabled GradScaler whose `step()` is running on this thread, if there is one."""
    for frame in frames():
        if frame.f_code.co_name == "step" and isinstance(
            scaler := frame.f_locals.get("self"), GradScaler
        ):
            return scaler if scaler.is_enabled() else None
    return None


def owners(scaler: GradScaler) -> list[int]:
    """Returns the `id()` of each optimizer that the scaler has checked since its `update()`."""
    return list(scaler._per_optimizer_states)


def found_overflow(scaler: GradScaler) -> bool:
    """Says whether the scaler has found an infinite or NaN gradient since its `update()`."""
    states = scaler._per_optimizer_states.values()
    return any(found for state in states for found in state["found_inf_per_device"].values())


def record(scaler: GradScaler, owner: int, overflowed: bool) -> None:
    """Adds a check's result to an optimizer's. After an overflow, `update()` lowers the scale."""
    found, host = scaler._per_optimizer_states[owner]["found_inf_per_device"], torch.device("cpu")
    found[host] = found.get(host, torch.zeros((), dtype=torch.float32, device=host)) + overflowed
