"""Runs servers as child processes, which never outlive the process that started them."""

from __future__ import annotations

import contextlib
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, ClassVar, Self

from aiops.errors import ServerUnavailable
from aiops.protocol import READY_LINE

START_SECONDS = 180.0  # The first start on a machine compiles the kernels.
_STOP_SECONDS = 10.0
ONE_THREAD = dict.fromkeys(["OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"], "1")
# The signals by which schedulers and terminals end a job, and those by which they only warn it.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
NOTICE_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGURG)

_children: weakref.WeakSet[ServerProcess] = weakref.WeakSet()


def child_environment() -> dict[str, str]:
    """Returns the environment of a child that has this process's import path and uses one core."""
    return {**os.environ, **ONE_THREAD, **import_path()}


def import_path() -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def not_ignored(numbers: Iterable[int]) -> list[int]:
    """Leaves out the signals that this process was told to ignore, as under nohup.

    SIGINT and SIGTERM stay: a shell has every background job ignore the first, and processes here
    stop each other with the second.
    """
    kept = (signal.SIGINT, signal.SIGTERM)
    unwanted = (signal.SIG_IGN, None)  # None is a handler that Python could not put back.
    return [each for each in numbers if each in kept or signal.getsignal(each) not in unwanted]


@contextlib.contextmanager
def signals_blocked(numbers: Iterable[int]) -> Iterator[None]:
    """Blocks signals in this thread. A process started inside the block inherits that."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def fresh_token() -> str:
    return secrets.token_hex(32)


def address_family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def free_port(ip: str) -> int:
    with socket.socket(address_family(ip)) as sock:
        sock.bind((ip, 0))
        return int(sock.getsockname()[1])


class ServerProcess:
    """Starts a server on a free loopback port. `wait_until_ready()` returns its address.

    A `shielded` server takes no notice of stop signals and warnings, which a scheduler may send to
    every process of a job. So it is still there for the trainers' last checkpoint.
    """

    COMMAND: ClassVar[Sequence[str]] = (
        *("-m", "aiops.server", "--stop-with-stdin"),
        *("--port", "0", "--log-level", "warning"),
    )

    def __init__(
        self,
        args: Sequence[str] = (),
        *,
        stderr: IO[bytes] | None = None,
        token: str | None = None,
        shielded: bool = False,
    ) -> None:
        with signals_blocked(STOP_SIGNALS + NOTICE_SIGNALS if shielded else ()):
            self.process = subprocess.Popen(
                [sys.executable, "-P", *self.COMMAND, *args],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                bufsize=0,
                env=child_environment() | ({} if token is None else {"AIOPS_TOKEN": token}),
                start_new_session=True,  # Ctrl-C is for the parent to handle.
            )
        self._address: str | None = None
        _children.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def wait_until_ready(self) -> str:
        assert self.process.stdout is not None
        output, deadline = b"", time.monotonic() + START_SECONDS
        poller = select.poll()
        poller.register(self.process.stdout, select.POLLIN)
        while self._address is None:
            if not poller.poll(1000 * max(0.0, deadline - time.monotonic())):
                raise ServerUnavailable(f"a server did not start within {START_SECONDS:g} s")
            if not (piece := self.process.stdout.read(4096)):
                raise ServerUnavailable(
                    f"a server exited with status {self.process.wait()} before it was ready; "
                    "its standard error says why"
                )
            output += piece
            address, newline, _ = output.partition(READY_LINE.encode())[2].partition(b"\n")
            if newline:
                self._address = address.decode()
        return self._address

    def stop(self) -> None:
        self.process.kill()  # It has no state to write, so it need not stop gracefully.
        self.process.wait(_STOP_SECONDS)
        self.close_pipes()

    def close_pipes(self) -> None:
        for pipe in (self.process.stdin, self.process.stdout):
            if pipe is not None:
                pipe.close()


def _close_pipes_in_child() -> None:
    """Closes a forked child's copies of the servers' input, which would keep the servers alive."""
    for child in list(_children):
        child.close_pipes()


os.register_at_fork(after_in_child=_close_pipes_in_child)
