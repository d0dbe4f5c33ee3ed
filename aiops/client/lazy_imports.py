"""Imports modules with compiled kernels on a thread, since that would stall a loop for seconds."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType

from aiops.client.waiting import Monitor
from aiops.errors import Timeout
from aiops.spawn import START_SECONDS

_loaded: dict[str, ModuleType] = {}


async def load(monitor: Monitor, module: str) -> ModuleType:
    if module not in _loaded:
        loading = monitor.start(functools.partial(importlib.import_module, module))
        await monitor.wait(loading.done, START_SECONDS)
        if not loading.done():
            raise Timeout(f"the kernels of {module} did not compile within {START_SECONDS:g} s")
        _loaded[module] = loading.result()
    return _loaded[module]
