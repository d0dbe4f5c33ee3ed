"""Closes the clients that are still open when the process ends, so that no step is left unsent."""

from __future__ import annotations

import atexit
import logging
import os
import sys
from collections.abc import Callable

from aiops.errors import Error

log = logging.getLogger("aiops.client")

# Each takes whether the process is ending with an error.
_closers: dict[object, Callable[[bool], None]] = {}


def remember(key: object, close: Callable[[bool], None]) -> None:
    """Has `close` called at exit, unless `forget(key)` comes first."""
    # A forked worker of multiprocessing ends without atexit, but runs these finalizers.
    workers = sys.modules.get("multiprocessing.process")
    if not _closers and workers is not None and workers.parent_process() is not None:
        sys.modules["multiprocessing.util"].Finalize(None, _close_all, exitpriority=0)
    _closers[key] = close


def forget(key: object) -> None:
    _closers.pop(key, None)


def _close_all() -> None:
    error = sys.exception() or getattr(sys, "last_value", None)
    failed = bool(error.code) if isinstance(error, SystemExit) else error is not None
    while _closers:
        try:
            _closers.popitem()[1](failed and not hasattr(sys, "ps1"))  # A prompt keeps old errors.
        except Error as failure:
            log.error("a client that was left open could not send its last steps: %s", failure)


atexit.register(_close_all)
os.register_at_fork(after_in_child=_closers.clear)
