"""Runs a job's trainer processes to their end. When one fails, the others are stopped."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from aiops.launch import output, reaper, signals
from aiops.launch.output import Sink
from aiops.spawn import STOP_SIGNALS, signals_blocked

_FAILURE_GRACE_SECONDS = 5.0
_SIGNAL_GRACE_SECONDS = 600.0  # Time to write a checkpoint. A scheduler has its own limit.
_KILL_SECONDS = 10.0
_LINE_SECONDS = 0.5  # An unfinished line is shown after this long.
_TICK_SECONDS = 0.1
_LINE_BYTES_MAX = 1 << 20


@dataclass(frozen=True)
class Trainer:
    """Describes how to start one trainer process."""

    arguments: Sequence[str]  # Those of the Python interpreter.
    environment: Mapping[str, str] = field(repr=False)
    descriptors: Sequence[int] = ()  # Open files that it inherits.


@dataclass(frozen=True)
class Failure:
    """Says which trainer failed, and with which exit status."""

    rank: int
    status: int

    def __str__(self) -> str:
        cause = ""
        with contextlib.suppress(ValueError):
            cause = f" ({signal.Signals(self.status - 128).name})"
        return f"the trainer of rank {self.rank} exited with status {self.status}{cause}"


def run(trainers: Sequence[Trainer], stdout: Sink | None = None) -> Failure | None:
    """Runs the trainers to their end, and returns the first failure, if any.

    Stop signals and notices are passed on to them. A stop signal acts on this process only once
    they have ended, except that a second Ctrl-C kills them.
    """
    prefixed_stdout, stderr = output.prefixed_streams()
    with contextlib.ExitStack() as stack:
        group = _Group(stack.enter_context(selectors.DefaultSelector()))
        for rank, trainer in enumerate(trainers):
            process = stack.enter_context(_started(rank, trainer))
            group.add(process, stdout or prefixed_stdout, stderr)
        with signals.deferred(group.pass_on):
            group.follow()
        return group.failure


@contextlib.contextmanager
def _started(rank: int, trainer: Trainer) -> Iterator[subprocess.Popen[bytes]]:
    # The reaper takes a signal to itself as proof that its trainer got one too. So its command line
    # leaves out its path: `pkill -f aiops` must not pick it without the trainer.
    with open(reaper.__file__, "rb") as script, signals_blocked(signal.valid_signals()):
        path = f"/proc/self/fd/{script.fileno()}"
        under_reaper = [sys.executable, "-I", "-S", path, str(os.getpid())]
        process = subprocess.Popen(
            [*under_reaper, sys.executable, *trainer.arguments],
            stdin=subprocess.DEVNULL if rank else None,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=trainer.environment,
            pass_fds=[script.fileno(), *trainer.descriptors],
            start_new_session=True,  # A signal to the launcher's group must not reach the reaper.
        )
    assert process.stdout is not None
    assert process.stderr is not None
    with process.stdout, process.stderr:
        try:
            yield process
        finally:
            process.send_signal(reaper.END_ALL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # Stuck in a driver, say.
                process.wait(_KILL_SECONDS)


class _Lines:
    """Cuts one pipe's bytes at line ends, so that ranks do not write into each other's lines."""

    def __init__(self, rank: int, sink: Sink) -> None:
        self.rank = rank
        self.due = math.inf
        self._sink = sink
        self._unfinished = b""

    def feed(self, data: bytes) -> None:
        for piece in data.splitlines(keepends=True):
            self._unfinished += piece
            if piece.endswith((b"\n", b"\r")) or len(self._unfinished) >= _LINE_BYTES_MAX:
                self.flush()
            else:
                self.due = min(self.due, time.monotonic() + _LINE_SECONDS)

    def flush(self) -> None:
        piece, self._unfinished, self.due = self._unfinished, b"", math.inf
        if piece:
            self._sink(self.rank, piece)


class _Group:
    """Watches the running trainers: shows their output, and stops them all when one fails."""

    def __init__(self, selector: selectors.BaseSelector) -> None:
        self.failure: Failure | None = None
        self._selector = selector
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._deadline = math.inf  # When the trainers are killed, once they were told to stop.
        self._spared_until = 0.0  # After a notice, one's failure must not end another's save.

    def add(self, process: subprocess.Popen[bytes], stdout: Sink, stderr: Sink) -> None:
        rank = len(self._running)
        self._running[rank] = process
        for pipe, sink in ((process.stdout, stdout), (process.stderr, stderr)):
            assert pipe is not None
            show = functools.partial(self._show, sink)
            self._selector.register(pipe, selectors.EVENT_READ, _Lines(rank, show))

    def pass_on(self, number: int) -> None:
        """Sends the trainers a signal that the launcher got."""
        if number in STOP_SIGNALS:
            self._stop(number, _SIGNAL_GRACE_SECONDS)
        else:
            self._spared_until = time.monotonic() + _SIGNAL_GRACE_SECONDS
            self._order(reaper.PASS_ON + number)

    def follow(self) -> None:
        """Shows the trainers' output until all have ended, or their time to stop is up."""
        while self._running and time.monotonic() < self._deadline:
            self._read(_TICK_SECONDS)
            self._reap()
            if (
                self.failure
                and self._deadline == math.inf
                and time.monotonic() > self._spared_until
            ):
                self._stop(signal.SIGTERM, _FAILURE_GRACE_SECONDS)
        self._order(reaper.END_ALL)
        while self._read(0):
            pass
        for key in self._selector.get_map().values():
            key.data.flush()

    def _stop(self, number: int, grace_seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + grace_seconds)
        self._order(reaper.PASS_ON + number)

    def _order(self, number: int) -> None:
        for process in self._running.values():
            process.send_signal(number)

    def _show(self, sink: Sink, rank: int, piece: bytes) -> None:
        try:
            sink(rank, piece)
        except OSError:
            # A signal ends `| tee` too, and a hang-up the terminal. Trainers keep their time.
            if self._deadline == math.inf and time.monotonic() > self._spared_until:
                raise

    def _read(self, seconds: float) -> bool:
        now = time.monotonic()
        events = self._selector.select(seconds)
        for key, _ in events:
            if data := os.read(key.fd, 1 << 16):
                key.data.feed(data)
                continue
            key.data.flush()
            self._selector.unregister(key.fd)
            # Its reaper is exiting, and the order of the exits says who failed first.
            if process := self._running.get(key.data.rank):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_TICK_SECONDS)
                self._reap([key.data.rank])
        for key in self._selector.get_map().values():
            if key.data.due <= now:
                key.data.flush()
        return bool(events)

    def _reap(self, ranks: Sequence[int] = ()) -> None:
        for rank in ranks or list(self._running):
            if (status := self._running[rank].poll()) is None:
                continue
            del self._running[rank]
            if status and self.failure is None:
                self.failure = Failure(rank, status if status > 0 else 128 - status)
