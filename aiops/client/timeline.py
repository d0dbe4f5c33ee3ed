"""Writes a file in Chrome's trace format, which is valid JSON after every event."""

from __future__ import annotations

import fcntl
import itertools
import json
import logging
import os
import threading
import time
from pathlib import Path
from typing import Any

from aiops.errors import StorageError

log = logging.getLogger("aiops.client")

PHASES = ("step", "staging", "sending", "waiting", "return")
FILE_BYTES_MAX = 256 << 20
_ROWS_MAX = 1000  # For each phase.
_END = b"\n]\n"
_EPOCH_NANOSECONDS = time.time_ns() - time.monotonic_ns()

_timelines: dict[tuple[int, Path, int | None], Timeline] = {}


def now() -> int:
    """Returns the wall clock in microseconds, so that ranks can be compared. It never goes back."""
    return (_EPOCH_NANOSECONDS + time.monotonic_ns()) // 1000


def timeline_for(path: Path, rank: int | None) -> Timeline:
    """Returns the one timeline that this process's clients of a rank share."""
    if (key := (os.getpid(), path, rank)) not in _timelines:
        _timelines.setdefault(key, Timeline(path, rank))
    return _timelines[key]


class Timeline:
    """Each event is written at once, over the closing bracket. Any thread may add one."""

    def __init__(self, path: Path, rank: int | None) -> None:
        who = "reader" if rank is None else f"rank {rank}"
        stem = path.stem if rank == 0 else f"{path.stem}.{who.replace(' ', '')}"
        self._file = _claim(path, stem)
        self._process = os.getpid() if rank is None else rank + 1
        self._lock = threading.Lock()
        self._size = 0
        self._stopped = False
        self._rows: dict[str, list[int]] = {phase: [] for phase in PHASES}  # When each is free.
        self._write({"ph": "M", "name": "process_name", "args": {"name": who}})

    def add(self, phase: str, name: str, start: int, **details: Any) -> None:
        """Writes a span that ends now. Spans of one phase that overlap go to separate rows."""
        with self._lock:
            rows, end = self._rows[phase], now()
            row = next((at for at, free in enumerate(rows) if free <= start), len(rows))
            row = min(row, _ROWS_MAX - 1)
            thread = _ROWS_MAX * (1 + PHASES.index(phase)) + row
            if row == len(rows):
                rows.append(end)
                label = {"name": phase}
                self._write({"ph": "M", "name": "thread_name", "tid": thread, "args": label})
            rows[row] = end
            span = {"ph": "X", "cat": phase, "name": name, "ts": start, "dur": end - start}
            self._write({**span, "tid": thread, "args": details})

    def _write(self, event: dict[str, Any]) -> None:
        """Appends an event. A failure ends the trace with a warning, and training goes on."""
        if self._stopped:
            return
        text = json.dumps({**event, "pid": self._process}, separators=(",", ":")).encode()
        data = (b",\n" if self._size else b"[\n") + text
        try:
            if self._size + len(data) > FILE_BYTES_MAX:
                raise OSError(f"it has reached {FILE_BYTES_MAX} bytes")
            if os.pwrite(self._file, data + _END, self._size) < len(data + _END):
                os.pwrite(self._file, _END, self._size)
                os.ftruncate(self._file, self._size + len(_END))
                raise OSError("the disk is full")
        except OSError as error:
            self._stopped = True
            log.warning("the trace ends here: %s", error)
        self._size += len(data)


def _claim(path: Path, stem: str) -> int:
    """Opens and empties the trace file, or a numbered one if another process is writing that."""
    for number in itertools.count(1):
        file = path.with_name(stem + f".{number}" * (number > 1) + path.suffix)
        descriptor = None
        try:
            descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666)
            if _lock(descriptor):
                os.ftruncate(descriptor, 0)
                break
            os.close(descriptor)
        except OSError as error:
            if descriptor is not None:
                os.close(descriptor)
            raise StorageError(
                f"cannot write the trace {str(file)!r} ({error.strerror}); correct AIOPS_TRACE"
            ) from None
    assert descriptor is not None
    return descriptor


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # Some file systems have no locks.
    return True
