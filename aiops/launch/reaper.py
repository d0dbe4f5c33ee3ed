"""Runs one trainer, passes signals on to it, and ends all its descendants when it or the launcher
ends.

It is run as `python /proc/self/fd/N LAUNCHER_PID COMMAND...`, and loads nothing of aiops.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Iterator

# The launcher gives its orders as real-time signals, which no scheduler sends.
END_ALL = signal.SIGRTMIN
PASS_ON = signal.SIGRTMIN  # Plus the number of the signal that the trainer is to get.

# A scheduler that signals each process of a job in turn is through within this time.
_SWEEP_SECONDS = 0.3
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


def main(launcher: int, command: list[str]) -> int:
    """Runs `command` as the trainer, and returns its exit status."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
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
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.execv(command[0], command)


def _wait_for(trainer: int) -> int:
    """Passes signals on to the trainer until it exits. Returns its status, as a shell would.

    A signal that comes to this process directly has gone to every process of the job, the trainer
    included. It is not passed on as well, since a second one could interrupt the trainer's save.
    """
    ordered: dict[int, float] = {}  # When the launcher asked for each signal that is not sent yet.
    direct: dict[int, float] = {}  # When each signal last came directly.
    while True:
        if ordered:
            info = signal.sigtimedwait(signal.valid_signals(), _SWEEP_SECONDS / 10)
        else:
            info = signal.sigwaitinfo(signal.valid_signals())
        now = time.monotonic()
        if info is not None:
            if info.si_signo == END_ALL:
                return 128 + signal.SIGKILL
            if info.si_signo > PASS_ON:
                ordered.setdefault(info.si_signo - PASS_ON, now)
            else:
                direct[info.si_signo] = now
        for number, asked in list(ordered.items()):
            if now > asked + _SWEEP_SECONDS:
                del ordered[number]
                if number not in direct or direct.pop(number) < asked - _SWEEP_SECONDS:
                    _send(trainer, number)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == trainer:
                status = os.waitstatus_to_exitcode(ended[1])
                return status if status >= 0 else 128 - status


def _send(trainer: int, number: int) -> None:
    """Sends Ctrl-C to the trainer's process group, as a terminal does, and the rest to it alone.

    Its children, such as a DataLoader's workers, would die of them and take the trainer along.
    """
    whole_group = number == signal.SIGINT and os.getpgid(trainer) == trainer
    os.kill(-trainer if whole_group else trainer, number)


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
    os.close(int(os.path.basename(sys.argv[0])))  # Or the trainer would inherit it.
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
