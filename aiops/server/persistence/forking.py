"""Runs work in a forked child, which sees the server's state as it was at the fork."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import logging
import os
import signal
import warnings
from collections.abc import Callable
from typing import NoReturn

from aiops.errors import Error

log = logging.getLogger("aiops.server")

_PR_SET_PDEATHSIG = 1


def fork(work: Callable[[], None], subject: str, kept_descriptor: int = 2) -> int:
    """Returns the pid of a child that exits with status 0 if `work()` returns. It has only the
    standard descriptors and `kept_descriptor`, and logs a failure under `subject`."""
    parent = os.getpid()
    with warnings.catch_warnings(action="ignore"):  # No other thread holds a lock that it needs.
        pid = os.fork()
    if not pid:
        _be_child(work, subject, kept_descriptor, parent)
    return pid


def _be_child(work: Callable[[], None], subject: str, kept: int, parent: int) -> NoReturn:
    status = 1
    try:
        gc.disable()  # It would close descriptors that have new owners, and touch every page.
        signal.set_wakeup_fd(-1)
        if kept > 3:  # Clients must see the server's death.
            os.closerange(3, kept)
        os.closerange(max(3, kept + 1), os.sysconf("SC_OPEN_MAX"))
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == parent:
            work()
            status = 0
    except Exception as error:
        log.error("%s: %s", subject, error, exc_info=not isinstance(error, Error))
    finally:
        os._exit(status)
