"""Runs one trainer, and ends all its descendants when it exits or the launcher dies.

It is run by its path, as `reaper.py LAUNCHER_PID COMMAND...`, and loads nothing of aiops.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Iterator

PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
END_ALL = signal.SIGUSR1
_AWAITED = {*PASSED_ON, END_ALL, signal.SIGCHLD}
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


def main(launcher: int, command: list[str]) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _prctl(_SET_CHILD_SUBREAPER, 1)  # Orphans come here, even from another session.
    _prctl(_SET_PARENT_DEATH_SIGNAL, END_ALL)
    if os.getppid() != launcher:
        return 1
    if not (trainer := os.fork()):
        _become(command)
    try:
        return _wait_for(trainer)
    finally:
        _end_descendants()


def _become(command: list[str]) -> None:
    os.setsid()
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED)
    os.execv(command[0], command)


def _wait_for(trainer: int) -> int:
    """Passes signals on to the trainer until it exits. Returns its status, as a shell would."""
    while (received := signal.sigwait(_AWAITED)) != END_ALL:
        if received != signal.SIGCHLD:
            try:
                os.killpg(trainer, received)
            except ProcessLookupError:  # It has no group of its own yet.
                os.kill(trainer, received)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == trainer:
                status = os.waitstatus_to_exitcode(ended[1])
                return status if status >= 0 else 128 - status
    return 128 + signal.SIGKILL


def _end_descendants() -> None:
    """Kills children until none is left. This process inherits the children of each that dies."""
    out_of_reach: set[int] = set()  # Another user's, such as under sudo.
    with contextlib.suppress(ChildProcessError):
        while True:
            children = set(_children()) - out_of_reach
            if out_of_reach and not children:
                return
            for child in children:
                try:
                    os.kill(child, signal.SIGKILL)
                except PermissionError:
                    out_of_reach.add(child)
            if not os.waitpid(-1, os.WNOHANG)[0]:
                signal.sigtimedwait([signal.SIGCHLD], 0.1)


def _children() -> Iterator[int]:
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(name)


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
