"""One connection's use of a segment: payloads lie there, and only headers cross the socket."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterable

import numpy as np

from wire.dtypes import Array
from wire.frames import LASTING, PASSING, SLOT, Message, Place
from wire.segment import OwnSegment, Segment
from wire.slots import Slots

RING_BYTES = 8 << 20  # Small enough to stay in the cache.
_FLAG_BYTES = 4096
AREA_BYTES = _FLAG_BYTES + 2 * RING_BYTES
_CACHE_LINE_BYTES = 64
_CLOSED, _IN_USE = 0, _CACHE_LINE_BYTES
_LEAVE_SECONDS = 1.0


class Sharing:
    """Places one connection's tensors in shared memory.

    The connection's area has two flags, and a ring buffer for each direction. A tensor that is not
    in the segment already, and gets no slot, is copied to the sending side's ring. It stays there
    until a receipt confirms its message.
    """

    def __init__(self, segment: Segment, area: int, *, owner: bool) -> None:
        self.segment = segment
        self.area = area
        self.active = True  # Whether to send through it. A restarted peer may not have it mapped.
        self.owner = owner
        self.slots = Slots(segment) if owner and isinstance(segment, OwnSegment) else None
        self._flags = segment.view(area, np.dtype(np.uint8), AREA_BYTES)[:_FLAG_BYTES].data
        if owner:
            self._flags[_CLOSED] = self._flags[_IN_USE] = 0
        self._start = area + _FLAG_BYTES + RING_BYTES * owner
        self._taken: deque[tuple[int, int, int]] = deque()  # Message number, start and stop.
        self._fence = threading.Lock()  # Taking it orders a store before the next load.

    @property
    def crowded(self) -> bool:
        """Says whether the ring is over half full or has wrapped, so that a receipt would help."""
        taken = self._taken
        return bool(taken) and not 0 < taken[-1][2] - taken[0][1] <= RING_BYTES // 2

    def take(self, sizes: list[int], number: int, confirmed: int) -> list[int] | None:
        """Returns offsets in the ring for the tensors of message `number`, or None if it is
        full."""
        taken, nbytes = self._taken, sum(map(_aligned, sizes))
        while taken and taken[0][0] <= confirmed:
            taken.popleft()
        oldest, start = (taken[0][1], taken[-1][2]) if taken else (RING_BYTES, 0)
        if start > oldest and start + nbytes > RING_BYTES:
            start = 0
        if start <= oldest < start + nbytes:
            return None
        taken.append((number, start, start + nbytes))
        offsets = []
        for size in sizes:
            offsets.append(self._start + start)
            start += _aligned(size)
        return offsets

    def lasting_place(
        self, message: Message, copies: list[tuple[Array, Array]]
    ) -> list[Place] | None:
        """Returns a place outside the ring for a message's only tensor, or None if it has none. If
        the tensor must be copied there, the target and source are added to `copies`."""
        if self.slots is None:
            return message.places  # Set if this is an answer that is in its slot already.
        (tensor,) = message.tensors
        if (offset := self.segment.offset_of(tensor)) is not None:
            if self.slots.is_lent(offset):  # The sender has filled a slot itself.
                return [(offset, SLOT)]
            return [(offset, LASTING if message.release is None else PASSING)]
        if message.wants_slot and (offset := self.slots.take(tensor.nbytes)) is not None:
            message.wants_slot, message.places = False, [(offset, SLOT)]
        if (places := message.places) is not None:  # One that was lost keeps its slot.
            copies.append((self.segment.view(places[0][0], tensor.dtype, tensor.size), tensor))
        return places

    def reset(self) -> None:
        """Empties the ring after the connection has broken, as nobody will read what is in it."""
        self._taken.clear()

    def enter(self) -> bool:
        """Says whether the owner's arrays may be used. If so, they may until `leave()`."""
        self._flags[_IN_USE] = 1
        with self._fence:
            if self._flags[_CLOSED]:
                self.leave()
                return False
        return True

    def leave(self) -> None:
        self._flags[_IN_USE] = 0

    def close(self) -> None:
        """Stops the peer from using the owner's arrays, and waits until it has finished with them.
        It gives up on a frozen peer after a second."""
        self._flags[_CLOSED], deadline = 1, time.monotonic() + _LEAVE_SECONDS
        with self._fence:
            while self._flags[_IN_USE] and time.monotonic() < deadline:
                time.sleep(0.0005)

    def free_slots(self, lent: Iterable[object]) -> None:
        """Frees the slots. Call it after `close()`, once no thread of this side copies any more.
        `lent` are the owners of other memory that the peer was asked to write to."""
        if self.slots is not None:
            self.slots.free(lent, reusable=not self._flags[_IN_USE])


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _CACHE_LINE_BYTES
