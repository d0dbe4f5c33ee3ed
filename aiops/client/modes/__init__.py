"""The client's side of each mode, one to a file, behind `Stepper`."""

from __future__ import annotations

from aiops.client import lazy_imports
from aiops.client.modes.stepper import Stepper, StepResult
from aiops.client.modes.sync import SyncRounds
from aiops.client.settings import Settings
from aiops.client.waiting import Monitor
from aiops.protocol.modes import Async, DiLoCo, Geo, Sync

__all__ = ["StepResult", "Stepper", "load"]

_STEPPERS = {
    Async: ("asynchronous", "AsyncSteps"),
    Geo: ("geo", "GeoSteps"),
    DiLoCo: ("diloco", "DiLoCoSteps"),
}


async def load(settings: Settings, monitor: Monitor) -> type[Stepper]:
    """Returns the mode's stepper class, and loads the kernels if the mode or compression needs
    them."""
    if settings.compression is not None:
        await lazy_imports.load(monitor, "aiops.client.compressor")
    if isinstance(settings.mode, Sync):
        return SyncRounds
    module, name = _STEPPERS[type(settings.mode)]
    stepper: type[Stepper] = getattr(await lazy_imports.load(monitor, f"{__name__}.{module}"), name)
    return stepper
