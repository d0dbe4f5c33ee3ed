"""Brings received values to a GPU through pinned buffers.

Each of our threads has its own few buffers, so a slow server holds up no other. Only those threads
ever wait for the GPU. The caller's stream is ordered against their copies by events.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np

from aiops.device import cuda
from aiops.device.buffers import Buffer, pieces
from aiops.device.fetching import Fetcher
from aiops.device.host import Destination, wire_dtype
from aiops.device.libraries import DeviceArray
from wire import Array
from wire.dtypes import address_of

RING_BUFFERS = 4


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
        self.copying = False  # Whether the caller's stream has yet to wait for a copy to it.
        self.staging = staging
        self._rows: list[tuple[Array, Array]] = []
        self._rows_lock = threading.Lock()
        self._changed = False

    def landing(self, span: slice, shared: Sequence[Array] | None = None) -> Array:
        start, stop, _ = span.indices(self.target.size)
        return self.staging.pack_landing(self, stop - start, shared)

    def landed(self, span: slice, values: Array) -> None:
        self.staging.queue_copies([(self, span, values)])

    def note_copy(self, span: slice) -> None:
        """Records that a copy to these elements has been queued."""
        self.copying = self._changed = True
        with self._rows_lock:  # Each shard's blocks land on a thread of their own.
            for index, (rows, old) in enumerate(self._rows):  # This block is newer than they are.
                starts = rows * (self.target.size // self.shape[0])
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
    """Once `close()` has returned, no thread starts another copy through it."""

    def __init__(self) -> None:
        self.lock, self.closed = threading.Lock(), False

    def close(self) -> None:
        with self.lock:
            self.closed = True


class Staging:
    """One client's way to the GPU. Its `fetcher` is the way back for whole arrays."""

    def __init__(self) -> None:
        self.in_use = False
        self.fetcher = Fetcher()
        self._begun: weakref.WeakSet[DeviceDestination] = weakref.WeakSet()
        self._buffers: list[Buffer] = []
        self._gate = Gate()
        self._local = threading.local()
        self._shared_ring = self._new_ring()  # For helper threads, which come and go.
        self._shared_lock = threading.Lock()

    def begin(self, destinations: Iterable[DeviceDestination]) -> list[cuda.Event]:
        """Lets values arrive behind the work that this thread has queued so far, and returns the
        new fences that mark its end."""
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
        return list(fences.values())

    def end(self, destinations: Iterable[DeviceDestination]) -> None:
        """Makes the work that this thread queues from now on wait for the new values."""
        arrays: dict[tuple[type, int], DeviceArray] = {}
        for destination in destinations:
            destination.begun = False
            if destination.copying:
                array, destination.copying = destination.array, False
                arrays[type(array), array.device] = array
        for array in arrays.values():
            cuda.to_device(array.device).mark().make_wait(array.stream())

    def pack_landing(
        self, destination: DeviceDestination, count: int, shared: Sequence[Array] | None = None
    ) -> Array:
        """Returns pinned memory for `count` values for such a destination: this thread's next
        buffer, or the message's own place in `shared` memory if that is a pinned slot."""
        for place in shared or ():
            if (place.dtype, place.size) == (destination.dtype, count) and cuda.is_pinned(place):
                self._local.buffer = None
                return place
        if not hasattr(self._local, "ring"):
            self._local.ring = self._new_ring()
        ring: deque[Buffer] = self._local.ring
        ring.rotate()
        self._local.buffer = ring[0]
        return ring[0].view(destination.target.device, destination.dtype, count)

    def pack_landed(
        self, values: Array, parts: Iterable[tuple[DeviceDestination, int, int]]
    ) -> None:
        """Copies each `values[start:stop]` to the whole of its destination, with one event."""
        self.queue_copies(
            [(each, slice(0, stop - start), values[start:stop]) for each, start, stop in parts]
        )

    def queue_copies(self, copies: Sequence[tuple[DeviceDestination, slice, Array]]) -> None:
        """Copies parts of this thread's latest landing to spans of destinations. It first waits
        until the caller's stream is done with their old values."""
        for destination, _, _ in copies:
            destination.fence.wait()
        streams: set[cuda.CopyStream] = set()
        with self._gate.lock:
            if self._gate.closed:
                return
            for destination, span, values in copies:
                target = destination.target
                streams.add(stream := cuda.to_device(target.device))
                start = target.pointer + span.start * values.itemsize
                stream.copy(start, address_of(values), values.nbytes)
                destination.note_copy(span)
            buffer = self._local.buffer or Buffer()
            buffer.copies = tuple(stream.mark() for stream in streams)
        if self._local.buffer is None:  # A slot, which may be filled again once this returns.
            buffer.settle()

    def copy_to_device(
        self, flat: Array, destination: DeviceDestination, start: int, gate: Gate
    ) -> None:
        """Writes `flat` from element `start` on. It blocks, so it is for a helper thread."""
        destination.fence.wait()  # Not with the gate's lock, which the caller may need.
        with self._shared_lock:
            self._local.ring = self._shared_ring
            for piece in pieces(flat.size, flat.dtype):
                span = slice(start + piece.start, start + piece.stop)
                copy = destination.landing(span)
                copy[:] = flat[piece]
                with gate.lock:
                    if gate.closed:
                        return
                    destination.landed(span, copy)

    def close(self) -> None:
        """Puts the last copies ahead of what the caller queues next, and keeps their buffers until
        they are over. It does not wait, and nothing lands after it."""
        self.fetcher.close()
        self._gate.close()
        self.end([destination for destination in self._begun if destination.copying])
        buffers, self._buffers = self._buffers, []

        def settle() -> None:
            for buffer in buffers:
                buffer.settle()

        if any(buffer.copies for buffer in buffers):
            threading.Thread(target=settle, name="aiops staging", daemon=True).start()

    def _new_ring(self) -> deque[Buffer]:
        """Returns buffers that one thread uses in turn."""
        ring = deque(Buffer() for _ in range(RING_BUFFERS))
        self._buffers.extend(ring)
        return ring
