"""Lets a launcher pass signals on to its trainers, and act on them itself only afterwards."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from aiops.spawn import NOTICE_SIGNALS, STOP_SIGNALS, not_ignored

_REPEAT_SECONDS = 0.1  # `timeout` sends its signal twice at once, which is no second Ctrl-C.


@contextlib.contextmanager
def deferred(on_signal: Callable[[int], None] = lambda _: None) -> Iterator[None]:
    """Calls `on_signal` for each stop signal and notice that arrives inside the block.

    The first stop signal takes its usual effect on this process when the block ends, and a second
    Ctrl-C at once. A notice goes to this process's own handler, if it has one, and else no further.
    """
    if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        yield
        return
    stops: dict[int, float] = {}  # When each first came.

    def handle(number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if number == signal.SIGINT and now > stops.get(number, now) + _REPEAT_SECONDS:
            raise KeyboardInterrupt
        if number in STOP_SIGNALS:
            stops.setdefault(number, now)
        on_signal(number)
        if number in NOTICE_SIGNALS and callable(handler := before[number]):
            handler(number, frame)

    before = {n: signal.getsignal(n) for n in not_ignored(STOP_SIGNALS + NOTICE_SIGNALS)}
    try:
        for number in before:
            signal.signal(number, handle)
        yield
    except KeyboardInterrupt:
        stops.clear()
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if stops:
            signal.raise_signal(next(iter(stops)))
