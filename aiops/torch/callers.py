"""Finds out who is calling, where torch or a framework offers no hook that would tell."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def frames() -> Iterator[FrameType]:
    """The calls that are running on this thread, innermost first."""
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame


def calling_trainer() -> Any:
    """Returns the Hugging Face Trainer one of whose methods is running, if there is one."""
    if (module := sys.modules.get("transformers.trainer")) is None:
        return None
    owners = (each.f_locals.get("self") for each in frames() if each.f_globals is vars(module))
    return next((owner for owner in owners if isinstance(owner, module.Trainer)), None)
