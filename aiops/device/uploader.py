"""Copies from a GPU to pinned buffers, on a thread of the client's own."""

from __future__ import annotations

import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aiops.device import cuda
from aiops.device.buffers import Allocate, Buffer
from aiops.device.libraries import DeviceSpan
from wire import Array
from wire.dtypes import address_of

UPLOAD_BUFFERS = 8

Deliver = Callable[[Array, Callable[[], None]], None]


@dataclass(slots=True)
class _Upload:
    span: DeviceSpan
    key: Any
    deliver: Deliver
    withdrawn: bool = False


class Uploader:
    """Copies spans to the host, several ahead, and hands over each as it completes.

    They go in the order of submission, since that is the order in which the GPU produces them.
    Autograd's hooks run far ahead of it, so a span that is queued may not exist for a long time.
    """

    def __init__(
        self, name: str, failed: Callable[[Exception], None], allocate: Allocate | None = None
    ) -> None:
        """With `allocate`, its buffers are in memory that the server can read."""
        self.queued_bytes = 0
        self._failed = failed
        self._changed = threading.Condition(threading.RLock())
        self._delivering = threading.RLock()  # Apart, so that `submit()` waits for no delivery.
        self._waiting: deque[_Upload] = deque()
        self._copying: deque[tuple[_Upload, Buffer]] = deque()
        self._copies: deque[Array] = deque()  # Where each of those is going.
        self._free = [Buffer(allocate) for _ in range(UPLOAD_BUFFERS)]
        self._closed = False
        threading.Thread(target=self._run, name=f"{name} uploader", daemon=True).start()

    def submit(self, span: DeviceSpan, key: object, deliver: Deliver) -> None:
        """Queues a copy. `deliver` gets the pinned one, and a function that frees it."""
        with self._changed:
            self._waiting.append(_Upload(span, key, deliver))
            self.queued_bytes += span.nbytes
            self._changed.notify()

    def queued(self) -> list[Any]:
        """Returns the keys of the spans that have yet to be delivered."""
        with self._changed:
            return [upload.key for upload in self._undelivered()]

    def reorder(self, priority: Callable[[Any], int]) -> None:
        """Sorts the queued spans by their keys' priority, lowest first, but only as far as the GPU
        has produced them."""
        with self._changed:
            ready = [*itertools.takewhile(lambda each: each.span.fence.reached, self._waiting)]
            ready.sort(key=lambda each: priority(each.key))
            self._waiting = deque([*ready, *itertools.islice(self._waiting, len(ready), None)])

    def withdraw(self, unwanted: Callable[[Any], bool]) -> None:
        """Drops the uploads with such a key. On return, each has been delivered or never will."""
        with self._delivering, self._changed:
            for upload in self._undelivered():
                if unwanted(upload.key):
                    upload.withdrawn = True
                    self.queued_bytes -= upload.span.nbytes
            self._waiting = deque(upload for upload in self._waiting if not upload.withdrawn)

    def close(self) -> None:
        with self._delivering, self._changed:
            self.withdraw(lambda _: True)
            self._closed = True
            self._changed.notify()

    def _undelivered(self) -> list[_Upload]:
        return [*(upload for upload, _ in self._copying if not upload.withdrawn), *self._waiting]

    def _run(self) -> None:
        try:
            while self._advance():
                pass
        except Exception as error:
            self._failed(error)

    def _advance(self) -> bool:
        """Starts a copy if it can, else ends one, else waits. Returns False once it is closed."""
        with self._changed:
            while not self._copying:  # Even when closed: no buffer is freed under a copy.
                if self._closed:
                    return False
                if self._waiting and self._free:
                    break
                self._changed.wait()
            span = self._waiting[0].span if self._waiting and self._free else None
            buffer = self._free.pop() if span is not None and span.fence.reached else None
            if buffer is not None:
                self._copying.append((self._waiting.popleft(), buffer))
        if span is not None and buffer is not None:
            self._start(span, buffer)
        elif self._copying:
            self._hand_over()
        elif span is not None:
            span.fence.wait()
        return True

    def _start(self, span: DeviceSpan, buffer: Buffer) -> None:
        device = span.array.device
        self._copies.append(copy := buffer.view(device, span.dtype, span.size))
        stream = cuda.to_host(device)
        stream.copy(address_of(copy), span.pointer, span.nbytes)
        buffer.copies = (stream.mark(),)

    def _hand_over(self) -> None:
        upload, buffer = self._copying[0]
        buffer.settle()
        copy = self._copies.popleft()
        with self._delivering:
            with self._changed:
                self._copying.popleft()
                if upload.withdrawn:
                    self._free.append(buffer)
                    return
                self.queued_bytes -= upload.span.nbytes
            upload.deliver(copy, functools.partial(self._give_back, buffer))

    def _give_back(self, buffer: Buffer) -> None:
        with self._changed:
            self._free.append(buffer)
            self._changed.notify()
