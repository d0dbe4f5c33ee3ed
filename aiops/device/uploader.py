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
from wire.outbox import SMALL_BYTES
from wire.slots import Slots

UPLOAD_BUFFERS = 8

Deliver = Callable[[Array, Callable[[], None] | None], None]


@dataclass(slots=True)
class _Upload:
    span: DeviceSpan
    key: Any
    deliver: Deliver
    slots: Slots | None  # If it may go to a slot in shared memory.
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
        # Where each of those is going, and the slot if that is not its buffer.
        self._copies: deque[tuple[Array, Array | None]] = deque()
        self._pins_slots = True
        self._free = [Buffer(allocate) for _ in range(UPLOAD_BUFFERS)]
        self._closed = False
        threading.Thread(target=self._run, name=f"{name} uploader", daemon=True).start()

    def submit(
        self, span: DeviceSpan, key: object, deliver: Deliver, slots: Slots | None = None
    ) -> None:
        """Queues a copy. `deliver` gets the pinned one, and a function that frees it. If it is in
        one of `slots`, there is no such function: that slot is lent."""
        with self._changed:
            self._waiting.append(_Upload(span, key, deliver, slots))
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

    def withdraw(self, unwanted: Callable[[Any], bool]) -> list[Any]:
        """Drops the uploads with such a key, and returns their keys. Any others with such a key
        have been delivered."""
        with self._delivering, self._changed:
            dropped = [upload for upload in self._undelivered() if unwanted(upload.key)]
            for upload in dropped:
                upload.withdrawn = True
                self.queued_bytes -= upload.span.nbytes
            self._waiting = deque(upload for upload in self._waiting if not upload.withdrawn)
        return [upload.key for upload in dropped]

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
            upload = self._waiting[0] if self._waiting and self._free else None
            buffer = self._free.pop() if upload is not None and upload.span.fence.reached else None
            if buffer is not None:
                self._copying.append((self._waiting.popleft(), buffer))
        if upload is not None and buffer is not None:
            self._start(upload, buffer)
        elif self._copying:
            self._hand_over()
        elif upload is not None:
            upload.span.fence.wait()
        return True

    def _start(self, upload: _Upload, buffer: Buffer) -> None:
        span, slot = upload.span, self._pinned_slot(upload)
        if slot is None:
            copy = buffer.view(span.array.device, span.dtype, span.size)
        else:
            copy = slot[: span.nbytes].view(span.dtype)
        self._copies.append((copy, slot))
        stream = cuda.to_host(span.array.device)
        stream.copy(address_of(copy), span.pointer, span.nbytes)
        buffer.copies = (stream.mark(),)

    def _pinned_slot(self, upload: _Upload) -> Array | None:
        if upload.slots is None or not self._pins_slots or upload.span.nbytes <= SMALL_BYTES:
            return None
        slot = upload.slots.take_out(upload.span.nbytes)
        if slot is None or cuda.pin(upload.span.array.device, slot):
            return slot
        upload.slots.put_in(slot)
        self._pins_slots = False
        return None

    def _hand_over(self) -> None:
        upload, buffer = self._copying[0]
        buffer.settle()
        copy, slot = self._copies.popleft()
        with self._delivering:
            with self._changed:
                self._copying.popleft()
                if upload.withdrawn or slot is not None:
                    self._free.append(buffer)
                if not upload.withdrawn:
                    self.queued_bytes -= upload.span.nbytes
            if slot is None or upload.slots is None:
                if not upload.withdrawn:
                    upload.deliver(copy, functools.partial(self._give_back, buffer))
            elif upload.withdrawn:
                upload.slots.put_in(slot)
            else:
                # Only now: a round's end takes back all that is lent, even under a copy.
                upload.slots.lend(slot)
                upload.deliver(copy, None)

    def _give_back(self, buffer: Buffer) -> None:
        with self._changed:
            self._free.append(buffer)
            self._changed.notify()
