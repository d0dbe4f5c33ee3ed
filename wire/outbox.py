"""Queues messages and turns them into frames, without doing any I/O."""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import msgpack
import numpy as np

from wire import frames
from wire.dtypes import Array, byte_view
from wire.frames import LASTING, PASSING, Message, Place
from wire.ledger import Ledger
from wire.segment import Segment
from wire.sharing import RING_BYTES, Sharing

SMALL_BYTES = 32 << 10  # Copying this much is cheaper than a system call of its own.
QUEUED_BYTES_MAX = 8 << 20  # With more than this waiting to go out, a server's reading pauses.
_COPIED_BYTES_PER_FRAME = 2 << 20
_BOOKKEEPING_BYTES = 512  # Charged per entry, so that a queue of empty messages is bounded too.


@dataclass(slots=True)
class _Stream:
    """Messages that are made on demand, and the memory that their tensors point into."""

    messages: Iterator[Message]
    source: Array | None
    priority = frames.LAST


_Lane: TypeAlias = deque[tuple[Message | _Stream, int]]


class Frame:
    """The part of one frame that is not yet written. Its views may point into callers' arrays."""

    __slots__ = ("bare", "borrowed", "copies", "lendable", "shared_bytes", "spent", "views")

    def __init__(
        self, views: list[memoryview], borrowed: list[Array], spent: list[Message], bare: bool
    ) -> None:
        self.bare = bare  # It carries a receipt, and no message.
        self.spent = spent  # To be released once the frame is written, or given up.
        self.views = views
        self.borrowed = borrowed
        self.lendable = 0  # Its message's number if the last tensor may be lent, or else 0.
        self.shared_bytes = 0
        self.copies: Sequence[tuple[Array, Array]] = ()

    def copy_to_segment(self) -> None:
        """Copies the frame's tensors to shared memory, which must precede writing it. This is apart
        from building the frame, so that it can run without a lock."""
        for target, source in self.copies:
            target[:] = source
        self.copies = ()

    def advance(self, nbytes: int) -> bool:
        """Drops the bytes that were written, and says whether that was all of them."""
        views = self.views
        while views and nbytes >= len(views[0]):
            nbytes -= len(views.pop(0))
        if views:
            views[0] = views[0][nbytes:]
        return not views

    def detach(self, memory: Array) -> None:
        """Copies the rest of the frame if it points into `memory`, which is about to change."""
        if any(np.may_share_memory(tensor, memory) for tensor in self.borrowed):
            self.views = [memoryview(b"".join(self.views))]
            self.borrowed, self.lendable = [], 0


class Outbox:
    """Queues messages in two lanes, each in order. Urgent ones overtake the rest between frames.

    Tensors are not copied, so they are sent as they are when their turn comes. With a ledger, a
    message that was lost with its connection is queued again, and the same applies to it.
    """

    def __init__(self, ledger: Ledger | None = None) -> None:
        self.queued_bytes = 0
        self.ledger = ledger
        self.sharing: Sharing | None = None  # It needs a ledger.
        self.awaits_receipt = False  # Sending waits for room in the shared ring buffer.
        self._asked_at = 0
        self._lost: _Lane = deque()  # To be sent again, before all others.
        self._urgent: _Lane = deque()
        self._bulk: _Lane = deque()
        self._packer = msgpack.Packer(buf_size=256)

    def __bool__(self) -> bool:
        if self._urgent or self._bulk or self._lost:
            return True
        return self.ledger is not None and self.ledger.owes_receipt

    @property
    def segment(self) -> Segment | None:
        return None if self.sharing is None else self.sharing.segment

    def put(self, message: Message, *, urgent: bool = False, counted: bool = True) -> None:
        """Queues a message. With `counted=False` its tensors add nothing to `queued_bytes`, which
        suits memory that exists anyway."""
        cost = _BOOKKEEPING_BYTES + (payload_bytes(message) if counted else 0)
        lane = self._urgent if urgent else self._bulk
        if not urgent and lane and message.priority < lane[-1][0].priority:
            bisect.insort(lane, (message, cost), key=lambda queued: queued[0].priority)
        else:
            lane.append((message, cost))
        self.queued_bytes += cost

    def put_stream(
        self, messages: Iterator[Message], held_bytes: int = 0, source: Array | None = None
    ) -> None:
        """Queues messages that are made one at a time, as the link has room for them."""
        cost = _BOOKKEEPING_BYTES + held_bytes
        self._bulk.append((_Stream(messages, source), cost))
        self.queued_bytes += cost

    def withdraw(self, unwanted: Callable[[Message], bool]) -> list[Message]:
        """Takes back and returns the queued messages that are `unwanted`. A frame that has begun is
        always finished, and sent messages that may have to go again get copies of their tensors."""
        for message in self._unconfirmed():
            if message.release is None and unwanted(message):
                message.tensors = [tensor.copy() for tensor in message.tensors]
        withdrawn = []
        for lane in (self._urgent, self._bulk):
            for _ in range(len(lane)):
                entry, cost = lane.popleft()
                if isinstance(entry, Message) and unwanted(entry):
                    withdrawn.append(entry)
                    self.queued_bytes -= cost
                else:
                    lane.append((entry, cost))
        return withdrawn

    def reorder(self, priority: Callable[[Message], int]) -> None:
        """Gives a new priority to each queued message that has one and is not urgent, and sorts
        them by it. Equal ones keep their order."""
        for entry, _ in self._bulk:
            if isinstance(entry, Message) and entry.priority != frames.LAST:
                entry.priority = priority(entry)
        self._bulk = deque(sorted(self._bulk, key=lambda queued: queued[0].priority))

    def rewind(self, count: int) -> list[Message]:
        """Queues again, for a new connection, all but the `count` messages that the peer has
        handled. Returns those that this confirms."""
        assert self.ledger is not None
        confirmed, lost = self.ledger.rewind(count)
        if self.sharing is not None:
            self.sharing.reset()
            self._asked_at = 0
        self._lost.extendleft((message, 0) for message in reversed(lost))
        return confirmed

    def take_all(self) -> Iterator[Message]:
        """Removes and yields the queued messages, in the order that they would be sent."""
        for lane in (self._lost, self._urgent, self._bulk):
            while (message := self._peek(lane)) is not None:
                self.queued_bytes -= lane.popleft()[1]
                yield message

    def put_first(self, messages: Iterable[Message]) -> None:
        """Queues messages ahead of both lanes, so that nothing overtakes them."""
        self._lost.extend((message, 0) for message in messages)

    def clear(self) -> list[Message]:
        """Empties the queue, and returns the messages that were in it."""
        dropped = []
        for lane in (self._lost, self._urgent, self._bulk):
            dropped += [entry for entry, _ in lane if isinstance(entry, Message)]
            lane.clear()
        self.queued_bytes = 0
        return dropped

    def freeze(self, memory: Array) -> None:
        """Gives the queued messages and streams that point into `memory` copies of their tensors,
        so that later changes to it do not reach them."""
        for message in self._unconfirmed():
            _unshare(message, memory)
        for _ in range(len(self._bulk)):
            entry, cost = self._bulk.popleft()
            if isinstance(entry, Message):
                messages = [entry]
            elif entry.source is not None and np.may_share_memory(entry.source, memory):
                messages = list(entry.messages)
            else:
                self._bulk.append((entry, cost))
                continue
            for message in messages:
                _unshare(message, memory)
                self._bulk.append((message, cost))
                cost = 0
            self.queued_bytes -= cost

    def next_frame(self) -> Frame | None:
        """Builds the next frame: a run of small messages packed together, or one large message that
        is not copied. Returns None if there is nothing to send."""
        ledger = self.ledger
        entries: list[bytes] = []
        spent: list[Message] = []
        views: list[memoryview] = []
        copies: list[tuple[Array, Array]] = []
        header_bytes = tensor_bytes = copied_bytes = shared_bytes = flags = 0
        self.awaits_receipt = False
        while len(entries) < frames.MESSAGES_MAX:
            lane = self._lost or self._urgent or self._bulk
            if not lane:
                break
            message = first if isinstance(first := lane[0][0], Message) else self._peek(lane)
            if message is None:
                break
            nbytes = payload_bytes(message)
            if nbytes > SMALL_BYTES and (sharing := self.sharing) is not None and sharing.active:
                assert ledger is not None
                if (places := self._share(sharing, ledger, message, nbytes, copies)) is not None:
                    self.queued_bytes -= lane.popleft()[1]
                    entries.append(entry := frames.pack_entry(self._packer, message, places))
                    ledger.keep(message, _BOOKKEEPING_BYTES + len(entry))
                    answered = self._asked_at <= ledger.confirmed
                    if message.release is not None or (answered and sharing.crowded):
                        flags = frames.WANTS_RECEIPT
                    header_bytes += len(entry)
                    shared_bytes += nbytes
                    copied_bytes += 0 if places[0][1] == LASTING else nbytes
                    full = copied_bytes >= _COPIED_BYTES_PER_FRAME or header_bytes > SMALL_BYTES
                    full |= shared_bytes >= RING_BYTES  # The peer handles a frame in one turn.
                    if full or len(places) > 1:  # Rows go singly, so both sides work at once.
                        break
                    continue
                if self.awaits_receipt:
                    if self._asked_at != ledger.sent:
                        flags = frames.WANTS_RECEIPT
                    break
            entry = frames.pack_entry(self._packer, message)
            large = len(entry) + nbytes > 2 * SMALL_BYTES or nbytes > SMALL_BYTES
            if large and entries:
                break
            self.queued_bytes -= lane.popleft()[1]
            entries.append(entry)
            for tensor in message.tensors:
                if tensor.size:
                    views.append(byte_view(tensor))
            if ledger is None:
                spent.append(message)
            else:
                if message.release is not None and not large:  # Not worth a wait for a receipt.
                    spent.append(message)
                    tensors = [tensor.copy() for tensor in message.tensors]
                    message = Message(message.op, message.request, message.fields, tensors)
                ledger.keep(message, _BOOKKEEPING_BYTES + len(entry) + nbytes)
            if large:
                scarce = ledger is not None and message.release is not None
                head = self._head(entries, nbytes, frames.WANTS_RECEIPT * scarce, spent)
                frame = Frame([memoryview(head), *views], list(message.tensors), spent, False)
                if message.lendable and ledger is not None and message.tensors[-1].size:
                    frame.lendable = ledger.sent
                return frame
            header_bytes += len(entry)
            tensor_bytes += nbytes
            shared_bytes += message.written_bytes
            if header_bytes + tensor_bytes > frames.PACKED_BYTES_MAX // 2 or message.written_bytes:
                break
        if not entries and not flags and (ledger is None or not ledger.owes_receipt):
            return None
        head = self._head(entries, tensor_bytes, frames.PACKED | flags, spent)
        frame = Frame([memoryview(b"".join([head, *views]))], [], spent, not entries)
        if flags and ledger is not None:
            self._asked_at = ledger.sent
        frame.copies, frame.shared_bytes = copies, shared_bytes
        return frame

    def _share(
        self,
        sharing: Sharing,
        ledger: Ledger,
        message: Message,
        nbytes: int,
        copies: list[tuple[Array, Array]],
    ) -> list[Place] | None:
        """Finds places in shared memory for a message's tensors. Returns None if the message has to
        wait for room, or to go through the socket."""
        tensors, segment = message.tensors, sharing.segment
        if len(tensors) == 1 and (places := sharing.lasting_place(message, copies)) is not None:
            return places
        kept = [*map(segment.offset_of, tensors)] if message.lasting else [None]
        if None not in kept:
            return [(offset or 0, LASTING) for offset in kept]
        if nbytes > RING_BYTES // 2:
            return None
        sizes = [tensor.nbytes for tensor in tensors]
        if (offsets := sharing.take(sizes, ledger.sent + 1, ledger.confirmed)) is None:
            # A server whose reading has paused would never see the receipt.
            self.awaits_receipt = sharing.owner or self.queued_bytes <= QUEUED_BYTES_MAX
            return None
        for offset, tensor in zip(offsets, tensors, strict=True):
            copies.append((segment.view(offset, tensor.dtype, tensor.size), tensor))
        return [(offset, PASSING) for offset in offsets]

    def _head(self, entries: list[bytes], nbytes: int, flags: int, spent: list[Message]) -> bytes:
        if (ledger := self.ledger) is not None:
            if ledger.owes_receipt or ledger.told != ledger.received or not entries:
                ledger.owes_receipt = False  # Before the count is read: another thread sets both.
                ledger.told = ledger.received
                entries = [self._packer.pack(ledger.told), *entries]
            if ledger.wants_receipt():
                flags |= frames.WANTS_RECEIPT
                spent += ledger.trim()
        return frames.pack_head(entries, nbytes, flags)

    def _unconfirmed(self) -> Iterator[Message]:
        if self.ledger is not None:
            for entry, _ in (*self.ledger.kept, *self._lost):
                if isinstance(entry, Message) and entry.tensors:
                    yield entry

    def _peek(self, lane: _Lane) -> Message | None:
        while lane:
            entry, cost = lane[0]
            if isinstance(entry, Message):
                return entry
            message = next(entry.messages, None)
            if message is None:
                lane.popleft()
                self.queued_bytes -= cost
            else:
                lane.appendleft((message, 0))
        return None


def release(messages: Iterable[Message]) -> None:
    """Tells the owner of each message that its tensors are no longer needed."""
    for message in messages:
        if message.release is not None:
            message.release()


def _unshare(message: Message, memory: Array) -> None:
    if any(np.may_share_memory(tensor, memory) for tensor in message.tensors):
        message.tensors = [tensor.copy() for tensor in message.tensors]


def payload_bytes(message: Message) -> int:
    total = 0
    for tensor in message.tensors:
        total += tensor.nbytes
    return total
