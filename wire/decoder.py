"""Turns bytes into messages, without doing any I/O."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Protocol, TypeAlias

from wire import frames
from wire.dtypes import Array, byte_view
from wire.frames import PREFIX, Descriptor, Message, Place, WireError
from wire.ledger import Ledger
from wire.segment import Segment

_SKIP_BYTES = 256 << 10
_Sections: TypeAlias = Generator[None, None, None]


class Receiver(Protocol):
    """Tells a `FrameDecoder` where tensors go, and takes the decoded messages."""

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array] | None:
        """Returns flat arrays to receive the message's tensors in, or None to skip the message."""

    def deliver(self, message: Message) -> None:
        """Takes a complete message."""


class FrameDecoder:
    """Lends out the memory that the next bytes belong in, so tensors are received in place.

    Write into `free_space()`, then call `advance()`. After an error it accepts nothing more.
    """

    def __init__(self, receiver: Receiver) -> None:
        self.frame_bytes_max: int | None = None  # A tighter limit, for a peer not yet known.
        self.in_tensor = False
        self.receiver = receiver
        self._shared_bytes = 0
        self.segment: Segment | None = None
        self._ledger = Ledger()
        self._take_receipt: Callable[[int], None] = _refuse_receipt
        self._prefix = memoryview(bytearray(PREFIX.size))
        self._scratch = memoryview(bytearray())
        self._section = self._prefix
        self._filled = 0
        self._needed = PREFIX.size
        self._skipping = False
        self._sections = self._read_frames()

    def count_in(self, ledger: Ledger, take_receipt: Callable[[int], None]) -> None:
        """Counts further messages in `ledger`, and passes receipts to `take_receipt`. A message
        counts once it has arrived whole, whether it is delivered or skipped."""
        self._ledger, self._take_receipt = ledger, take_receipt

    def take_shared_bytes(self) -> int:
        """Returns how many bytes have arrived through shared memory since the last call."""
        nbytes, self._shared_bytes = self._shared_bytes, 0
        return nbytes

    def free_space(self) -> memoryview:
        return self._section[self._filled :] if self._filled else self._section

    def advance(self, nbytes: int) -> None:
        self._filled += nbytes
        while self._filled >= self._needed:
            try:
                next(self._sections)
            except StopIteration:
                raise WireError("the stream has already failed") from None
        if self._filled and self._section is self._prefix:
            frames.check_magic(bytes(self._prefix[: self._filled]))

    def skip_message(self) -> None:
        """Stops writing to the destinations of the message in progress, and never delivers it."""
        if self.in_tensor and not self._skipping:
            self._skipping = True
            self._section = memoryview(bytearray(self._needed))

    def close(self) -> None:
        """Frees the last message's tensors now, without waiting for the garbage collector."""
        self._sections.close()
        self._scratch = memoryview(bytearray())
        self._expect(self._prefix, PREFIX.size)

    def _expect(self, section: memoryview, needed: int, filled: int = 0) -> None:
        self._section, self._needed, self._filled = section, needed, filled

    def _scratch_of(self, nbytes: int) -> memoryview:
        if nbytes > len(self._scratch):
            fresh = memoryview(bytearray(nbytes))
            if nbytes > 2 * frames.PACKED_BYTES_MAX:  # Rare, so not worth keeping.
                return fresh
            self._scratch = fresh
        return self._scratch[:nbytes]

    def _read_frames(self) -> _Sections:
        """Parses frames for ever. It is resumed each time the section that it asked for is full."""
        while True:
            flags, header_bytes, payload_bytes = frames.unpack_prefix(self._prefix)
            size = header_bytes + payload_bytes
            if self.frame_bytes_max is not None and size > self.frame_bytes_max:
                raise WireError(f"a frame of {size} bytes: the limit is {self.frame_bytes_max}")
            if flags & frames.PACKED:
                # Reading ahead saves a system call, and a prefix is never part of a tensor.
                self._expect(body := self._scratch_of(size + PREFIX.size), size)
                yield
                ahead = self._filled - size
                if ahead:
                    self._prefix[:ahead] = body[size : size + ahead]
                self._unpack_whole(body[:header_bytes], body[header_bytes:size])
            else:
                self._expect(header := self._scratch_of(header_bytes), header_bytes)
                yield
                for message, wanted in self._messages_in(header, payload_bytes):
                    yield from self._read_in_place(message, wanted)
                ahead = 0
            if flags & frames.WANTS_RECEIPT:
                self._ledger.owes_receipt = True
            self._expect(self._prefix, PREFIX.size, ahead)
            yield

    def _messages_in(
        self, header: memoryview, payload_bytes: int
    ) -> list[tuple[Message, list[Descriptor]]]:
        receipt, messages = frames.unpack_header(header, payload_bytes)
        if receipt is not None:
            self._take_receipt(receipt)
        return messages

    def _unpack_whole(self, header: memoryview, payload: memoryview) -> None:
        offset = 0
        for message, wanted in self._messages_in(header, len(payload)):
            if message.places is not None:
                self._take_shared(message, message.places, wanted)
                continue
            self._ledger.received += 1
            if wanted and not self._find_destinations(message, wanted):
                offset += _bytes_of(wanted)
                continue
            for tensor in message.tensors:
                start, offset = offset, offset + tensor.nbytes
                byte_view(tensor)[:] = payload[start:offset]
            self.receiver.deliver(message)

    def _take_shared(self, message: Message, places: list[Place], wanted: list[Descriptor]) -> None:
        """Delivers a message whose tensors are in shared memory. They are copied out, unless the
        receiver chooses `message.shared` as the destinations."""
        if (segment := self.segment) is None:
            raise WireError("a tensor in shared memory, on a connection that has none")
        message.shared = shared = []
        for index, (dtype, count) in enumerate(wanted):
            shared.append(segment.view(places[index][0], dtype, count))
            self._shared_bytes += dtype.itemsize * count
        if self._find_destinations(message, wanted):
            for index, tensor in enumerate(message.tensors):
                if tensor is not shared[index]:
                    tensor[:] = shared[index]
            self.receiver.deliver(message)
        self._ledger.received += 1  # Only now: a receipt lets the sender reuse the memory.

    def _read_in_place(self, message: Message, wanted: list[Descriptor]) -> _Sections:
        if message.places is not None:
            self._take_shared(message, message.places, wanted)
            return
        if wanted and not self._find_destinations(message, wanted):
            yield from self._skip(_bytes_of(wanted))
            self._ledger.received += 1
            return
        self.in_tensor = True
        for tensor in message.tensors:
            if self._skipping:
                yield from self._skip(tensor.nbytes)
            else:
                self._expect(byte_view(tensor), tensor.nbytes)
                yield
        skipped, self._skipping, self.in_tensor = self._skipping, False, False
        self._ledger.received += 1
        if not skipped:
            self.receiver.deliver(message)

    def _skip(self, nbytes: int) -> _Sections:
        for start in range(0, nbytes, _SKIP_BYTES):
            piece = min(nbytes - start, _SKIP_BYTES)
            self._expect(self._scratch_of(piece), piece)
            yield

    def _find_destinations(self, message: Message, wanted: list[Descriptor]) -> bool:
        tensors = self.receiver.destinations(message, wanted)
        if tensors is None:
            return False
        found = []
        for tensor in tensors:
            found.append((tensor.dtype, tensor.size))
        if found != wanted:
            raise WireError(f"{message.op!r} takes tensors {found}, got {wanted}")
        message.tensors = tensors
        return True


def _refuse_receipt(count: int) -> None:
    raise WireError("a receipt, on a connection that has not agreed on them")


def _bytes_of(descriptors: list[Descriptor]) -> int:
    return sum(dtype.itemsize * count for dtype, count in descriptors)
