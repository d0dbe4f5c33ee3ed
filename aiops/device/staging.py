"""Moves GPU memory block by block through pinned buffers, on side streams.

Each of our threads has its own few buffers and streams, so a slow server holds up no other. Only
those threads ever wait for the GPU. The caller's stream is ordered against them by events.
"""

from __future__ import annotations

import bisect
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from aiops.device import cuda
from aiops.device.host import Destination, wire_dtype
from aiops.device.libraries import DeviceArray, DeviceSpan
from wire import Array, DType

BUFFER_BYTES = 2 << 20  # Most blocks fit. A buffer grows to the power of two that one needs.
UPLOAD_BUFFERS, RING_BUFFERS = 8, 4


Allocate = Callable[[int], Array]


class _Buffer:
    """Pinned memory, and the copy that used it last."""

    def __init__(self, allocate: Allocate | None = None) -> None:
        self._allocate = allocate
        self.last_copy: cuda.Event | None = None
        self._memory: Array = np.empty(0, np.uint8)

    def view(self, dtype: DType, count: int) -> Array:
        """Returns room for `count` values, once the last copy that used it is over."""
        self.settle()
        nbytes = count * dtype.itemsize
        if nbytes > len(self._memory):
            self._memory = cuda.pinned(
                max(BUFFER_BYTES, 1 << (nbytes - 1).bit_length()), self._allocate
            )
        return self._memory[:nbytes].view(dtype)

    def settle(self) -> None:
        if self.last_copy is not None:
            self.last_copy.wait()
            self.last_copy = None


class _Streams:
    def __init__(self) -> None:
        self._by_device: dict[int, cuda.SideStream] = {}

    def on(self, device: int) -> cuda.SideStream:
        cuda.use(device)
        if device not in self._by_device:
            self._by_device[device] = cuda.SideStream(device)
        return self._by_device[device]


class _Ring:
    """Buffers that one thread uses in turn."""

    def __init__(self) -> None:
        self.streams = _Streams()
        self.buffers = deque(_Buffer() for _ in range(RING_BUFFERS))

    @property
    def current(self) -> _Buffer:
        return self.buffers[0]

    def next(self, device: int, dtype: DType, count: int) -> Array:
        cuda.use(device)
        self.buffers.rotate()
        return self.current.view(dtype, count)


@dataclass(slots=True)
class _Upload:
    span: DeviceSpan
    key: object
    deliver: Callable[[Array, Callable[[], None]], None]
    priority: int
    withdrawn: bool = False


class Uploader:
    """Copies spans to the host in order, several ahead, and hands over each as it completes."""

    def __init__(
        self, name: str, failed: Callable[[Exception], None], allocate: Allocate | None = None
    ) -> None:
        """With `allocate`, its buffers are in memory that the server can read."""
        self.queued_bytes = 0
        self._failed = failed
        # Reentrant: handing over a small block may send it, and give its buffer back, at once.
        self._changed = threading.Condition(threading.RLock())
        self._waiting: deque[_Upload] = deque()
        self._copying: deque[tuple[_Upload, _Buffer]] = deque()
        self._free = deque(_Buffer(allocate) for _ in range(UPLOAD_BUFFERS))
        self._closed = False
        threading.Thread(target=self._run, name=f"{name} uploader", daemon=True).start()

    def submit(
        self,
        span: DeviceSpan,
        key: object,
        deliver: Callable[[Array, Callable[[], None]], None],
        priority: int = 0,
    ) -> None:
        """Queues a copy. `deliver` gets the pinned one, and a function that frees it."""
        with self._changed:
            bisect.insort(
                self._waiting, _Upload(span, key, deliver, priority), key=lambda each: each.priority
            )
            self.queued_bytes += span.nbytes
            self._changed.notify()

    def withdraw(self, unwanted: Callable[[object], bool]) -> None:
        """Drops the uploads with such a key. On return, each has been delivered or never will."""
        with self._changed:
            for upload in [*self._waiting, *(upload for upload, _ in self._copying)]:
                if not upload.withdrawn and unwanted(upload.key):
                    upload.withdrawn = True
                    self.queued_bytes -= upload.span.nbytes
            self._waiting = deque(upload for upload in self._waiting if not upload.withdrawn)

    def close(self) -> None:
        with self._changed:
            self.withdraw(lambda _: True)
            self._closed = True
            self._changed.notify()

    def _run(self) -> None:
        streams = _Streams()
        copies: deque[Array] = deque()
        try:
            while self._wait_for_work():
                self._start_copies(streams, copies)
                if copies:
                    self._hand_over(copies.popleft())
        except Exception as error:
            self._failed(error)

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(
                lambda: self._copying or (self._waiting and self._free) or self._closed
            )
            return bool(self._copying) or not self._closed  # No buffer is freed under a copy.

    def _start_copies(self, streams: _Streams, copies: deque[Array]) -> None:
        while True:
            with self._changed:
                if not (self._waiting and self._free):
                    return
                upload, buffer = self._waiting.popleft(), self._free.pop()
                self._copying.append((upload, buffer))
            span = upload.span
            stream = streams.on(span.array.device)
            copies.append(copy := buffer.view(span.dtype, span.size))
            buffer.last_copy = stream.copy_to_host(span.pointer, copy, span.fence)

    def _hand_over(self, copy: Array) -> None:
        upload, buffer = self._copying[0]
        buffer.settle()

        def give_back() -> None:
            with self._changed:
                self._free.append(buffer)
                self._changed.notify()

        with self._changed:
            self._copying.popleft()
            if upload.withdrawn:
                give_back()
            else:
                self.queued_bytes -= upload.span.nbytes
                upload.deliver(copy, give_back)


class DeviceDestination:
    """An array on a GPU that is filled between `Staging.begin()` and `Staging.end()`. One that is
    not contiguous, such as a channels-last weight, gets a contiguous twin."""

    direct = False

    def __init__(self, what: str, array: DeviceArray, staging: Staging) -> None:
        self.array = array
        self.shape = array.shape
        self.dtype = wire_dtype(what, array.dtype)
        self.target = array if array.contiguous else array.copied(self.dtype)
        self.fence: cuda.Event  # Until here, the caller's stream may use the old values.
        self.begun = False
        self.last_copies: dict[_Ring, cuda.Event] = {}
        self._staging = staging
        self._rows: list[tuple[Array, Array]] = []
        self._rows_lock = threading.Lock()
        self._changed = False

    def landing(self, span: slice) -> Array:
        start, stop, _ = span.indices(self.target.size)
        return self._staging.ring().next(self.target.device, self.dtype, stop - start)

    def landed(self, span: slice, values: Array) -> None:
        ring, target = self._staging.ring(), self.target
        stream, pointer = ring.streams.on(target.device), target.pointer
        event = stream.copy_to_device(values, pointer + span.start * values.itemsize, self.fence)
        self.last_copies[ring] = ring.current.last_copy = event
        self._changed = True
        with self._rows_lock:  # Each shard's blocks land on a thread of their own.
            for index, (rows, old) in enumerate(self._rows):  # This block is newer than they are.
                starts = rows * (target.size // self.shape[0])
                outside = (starts < span.start) | (starts >= span.stop)
                self._rows[index] = rows[outside], old[outside]

    def put_rows(self, rows: Array, values: Array) -> None:
        self._rows.append((rows, values.reshape(len(rows), *self.shape[1:])))

    def take_rows(self) -> tuple[Array, Array] | None:
        """Returns the rows that have come since the last call, for `scatter()`."""
        parts, self._rows = self._rows, []
        if not any(len(rows) for rows, _ in parts):
            return None
        rows, values = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        if len(parts) > 1:  # Of two values of one row, a scatter would keep either.
            newest = len(rows) - 1 - np.unique(rows[::-1], return_index=True)[1]
            if len(newest) < len(rows):
                return rows[newest], values[newest]
        return rows, values

    def scatter(self, rows: DeviceArray, values: DeviceArray) -> None:
        """Writes rows to the array and to its twin. Copying the whole twin instead would undo the
        caller's edits of other rows."""
        self.target.put_rows(rows, values)
        if self.target is not self.array:
            self.array.put_rows(rows, values)

    def finish(self) -> None:
        if self._changed and self.target is not self.array:
            self.array.copy_from(self.target)
        self._changed = False

    def bounds(self) -> tuple[int, int]:
        return self.target.pointer, self.target.pointer + self.target.size * self.dtype.itemsize

    def shares_memory(self, other: Destination) -> bool:
        (start, stop), (other_start, other_stop) = self.bounds(), other.bounds()
        return max(start, other_start) < min(stop, other_stop)


class Gate:
    """Once `close()` has returned, a helper thread starts no more copies."""

    def __init__(self) -> None:
        self.lock, self.closed = threading.Lock(), False

    def close(self) -> None:
        with self.lock:
            self.closed = True


class Staging:
    """The way to the GPU for one client, and whole copies in either direction."""

    def __init__(self) -> None:
        self.in_use = False
        self._begun: weakref.WeakSet[DeviceDestination] = weakref.WeakSet()
        self._rings: list[_Ring] = []
        self._local = threading.local()
        self._shared_ring = self._new_ring()  # For helper threads, which come and go.
        self._shared_lock = threading.Lock()

    def ring(self) -> _Ring:
        if not hasattr(self._local, "ring"):
            self._local.ring = self._new_ring()
        ring: _Ring = self._local.ring
        return ring

    def begin(self, destinations: Iterable[DeviceDestination]) -> None:
        """Lets values arrive behind the work that this thread has queued so far."""
        self.in_use = True
        fences: dict[tuple[type, int], cuda.Event] = {}
        for destination in destinations:
            if destination.begun:  # By an eager push: a later fence would hold up its way back.
                continue
            destination.begun = True
            self._begun.add(destination)
            array = destination.array
            if (key := (type(array), array.device)) not in fences:
                fences[key] = array.fence()
            destination.fence = fences[key]

    def end(self, destinations: Iterable[DeviceDestination]) -> None:
        """Makes the work that this thread queues from now on wait for the new values."""
        streams: dict[tuple[type, int], int] = {}
        for destination in destinations:
            array, destination.begun = destination.array, False
            if (key := (type(array), array.device)) not in streams:
                streams[key] = array.stream()
            while destination.last_copies:
                destination.last_copies.popitem()[1].make_wait(streams[key])

    def copy_to_host(self, span: DeviceSpan) -> Array:
        """Returns a copy on the host. It blocks, so it is for a helper thread."""
        result, device = np.empty(span.size, span.dtype), span.array.device
        copies: deque[tuple[slice, Array, _Buffer]] = deque()
        with self._shared_lock:
            ring = self._shared_ring
            pieces = deque(_pieces(span.size, span.dtype))
            while pieces or copies:
                if pieces and len(copies) < RING_BUFFERS:
                    part = span[piece := pieces.popleft()]
                    copy, stream = ring.next(device, span.dtype, part.size), ring.streams.on(device)
                    ring.current.last_copy = stream.copy_to_host(part.pointer, copy, span.fence)
                    copies.append((piece, copy, ring.current))
                else:
                    piece, copy, buffer = copies.popleft()
                    buffer.settle()
                    result[piece] = copy
        return result

    def copy_to_device(
        self, flat: Array, destination: DeviceDestination, start: int, gate: Gate
    ) -> None:
        """Writes `flat` from element `start` on. It blocks, so it is for a helper thread."""
        with self._shared_lock:
            self._local.ring = self._shared_ring
            for piece in _pieces(flat.size, flat.dtype):
                span = slice(start + piece.start, start + piece.stop)
                copy = destination.landing(span)
                copy[:] = flat[piece]
                with gate.lock:
                    if gate.closed:
                        return
                    destination.landed(span, copy)

    def close(self) -> None:
        """Puts the last copies ahead of what the caller queues next, and keeps their buffers until
        they are over. It does not wait, and nothing may land after it."""
        self.end([destination for destination in self._begun if destination.last_copies])

        def settle() -> None:
            for buffer in buffers:
                if (event := buffer.last_copy) is not None:
                    event.wait()

        buffers = [buffer for ring in self._rings for buffer in tuple(ring.buffers)]
        self._rings = []
        if any(buffer.last_copy for buffer in buffers):
            threading.Thread(target=settle, name="aiops staging", daemon=True).start()

    def _new_ring(self) -> _Ring:
        self._rings.append(ring := _Ring())
        return ring


def _pieces(size: int, dtype: DType) -> list[slice]:
    step = BUFFER_BYTES // dtype.itemsize
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]
