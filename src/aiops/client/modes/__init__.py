"""The client's side of each mode, one to a file, behind `Stepper`."""

from __future__ import annotations

import importlib

from aiops.client.modes.stepper import Stepper, StepResult
from aiops.client.settings import Settings
from aiops.modes import Async, DiLoCo, Geo, Sync

__all__ = ["StepResult", "Stepper", "load"]

_STEPPERS = {
    Sync: ("sync", "SyncRounds"),
    Async: ("asynchronous", "AsyncSteps"),
    Geo: ("geo", "GeoSteps"),
    DiLoCo: ("diloco", "DiLoCoSteps"),
}


def load(settings: Settings) -> type[Stepper]:
    """Blocks for seconds where it needs the kernels, which plain Sync does not."""
    if settings.compression is not None:
        importlib.import_module("aiops.client.compressor")
    module, name = _STEPPERS[type(settings.mode)]
    stepper: type[Stepper] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return stepper
