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

from aiops.launch import output, reaper
from aiops.launch.output import Sink

_FAILURE_GRACE_SECONDS = 5.0
_INTERRUPT_GRACE_SECONDS = 30.0  # Time to write a checkpoint.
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


class Signalled(KeyboardInterrupt):
    """A signal handler raises this to have `run()` stop the trainers with that signal."""

    def __init__(self, number: int) -> None:
        self.number = number


def run(trainers: Sequence[Trainer], stdout: Sink | None = None) -> Failure | None:
    """Runs the trainers to their end, and returns the first failure, if any.

    Ctrl-C is passed on to them, and a second one kills them.
    """
    prefixed_stdout, stderr = output.prefixed_streams()
    with contextlib.ExitStack() as stack:
        group = _Group(stack.enter_context(selectors.DefaultSelector()))
        for rank, trainer in enumerate(trainers):
            group.add(
                stack.enter_context(_started(rank, trainer)), stdout or prefixed_stdout, stderr
            )
        try:
            group.follow()
        except KeyboardInterrupt as interrupt:
            number = interrupt.number if isinstance(interrupt, Signalled) else signal.SIGINT
            group.stop(number, _INTERRUPT_GRACE_SECONDS)
            group.follow()
            raise
        return group.failure


@contextlib.contextmanager
def _started(rank: int, trainer: Trainer) -> Iterator[subprocess.Popen[bytes]]:
    under_reaper = [sys.executable, "-I", "-S", reaper.__file__, str(os.getpid())]
    process = subprocess.Popen(
        [*under_reaper, sys.executable, *trainer.arguments],
        stdin=subprocess.DEVNULL if rank else None,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=trainer.environment,
        pass_fds=trainer.descriptors,
        start_new_session=True,  # A signal to the launcher's group must not reach it twice.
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
        self._deadline = math.inf

    def add(self, process: subprocess.Popen[bytes], stdout: Sink, stderr: Sink) -> None:
        rank = len(self._running)
        self._running[rank] = process
        for pipe, sink in ((process.stdout, stdout), (process.stderr, stderr)):
            assert pipe is not None
            show = functools.partial(self._show, sink)
            self._selector.register(pipe, selectors.EVENT_READ, _Lines(rank, show))

    def stop(self, number: int, grace_seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + grace_seconds)
        for process in self._running.values():
            process.send_signal(number)

    def follow(self) -> None:
        """Shows the trainers' output until all have ended, or their time to stop is up."""
        while self._running and time.monotonic() < self._deadline:
            self._read(_TICK_SECONDS)
            self._reap()
        self.stop(reaper.END_ALL, 0)
        while self._read(0):
            pass
        for key in self._selector.get_map().values():
            key.data.flush()

    def _show(self, sink: Sink, rank: int, piece: bytes) -> None:
        try:
            sink(rank, piece)
        except OSError:
            # Ctrl-C ends `| tee` too, and a hang-up the terminal. Trainers keep their time to stop.
            if self._deadline == math.inf:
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
            if status and self._deadline == math.inf:
                self.failure = Failure(rank, status if status > 0 else 128 - status)
                self.stop(signal.SIGTERM, _FAILURE_GRACE_SECONDS)
