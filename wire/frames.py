"""The frame format: a fixed prefix, a msgpack header that lists messages, then raw tensors."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import msgpack

from wire.dtypes import CODES, DTYPES, Array, DType

# The newline makes a line-based server (HTTP, Redis, SMTP) answer at once instead of waiting.
MAGIC = b"TWF\n"
VERSION = 1
PREFIX = struct.Struct("<4sHHII")  # magic, version, flags, header bytes, payload bytes
PACKED = 1  # Flag: the frame is small, so the receiver may read it whole and copy tensors out.
WANTS_RECEIPT = 2  # Flag: the sender would like to hear soon that this frame was handled.

HEADER_BYTES_MAX = 4 << 20
PAYLOAD_BYTES_MAX = 16 << 20
PACKED_BYTES_MAX = 256 << 10
MESSAGES_MAX = 1024
TENSORS_MAX = 8
LIST_LENGTH_MAX = 65536
MAP_LENGTH_MAX = 256
_UNCHECKED_HEADER_BYTES = 1024

Descriptor: TypeAlias = tuple[DType, int]
Place: TypeAlias = tuple[int, int]  # An offset in shared memory, and how long it stays valid:
PASSING = 0  # The tensor stays there until a receipt covers its message.
LASTING = 1  # It stays there for the step.
SLOT = 2  # Likewise, and the receiver may overwrite it with its answer.
LAST = 1 << 62  # The priority of a message that was given none.
T = TypeVar("T")


class WireError(Exception):
    """The peer sent bytes that break the protocol. The connection cannot be used again."""


class Message:
    """An operation with its fields and its flat, contiguous tensors."""

    __slots__ = (
        "fields",
        "lasting",
        "lendable",
        "op",
        "places",
        "priority",
        "release",
        "request",
        "shared",
        "tag",
        "tensors",
        "wants_slot",
        "written_bytes",
    )

    def __init__(
        self,
        op: str,
        request: int,
        fields: dict[str, Any],
        tensors: Sequence[Array] = (),
        tag: object = None,
    ) -> None:
        self.op = op
        self.request = request
        self.fields = fields
        self.tensors = tensors
        self.tag = tag  # Never sent: it lets the sender take the message back from its queue.
        self.release: Callable[[], None] | None = None  # Called once its tensors are not needed.
        self.priority = LAST  # Among queued messages that are not urgent, the lowest goes first.
        self.lendable = False  # Its last tensor is unlikely to change, so may be sent uncopied.
        self.lasting = False  # If its tensors are in a segment, the peer may read them there later.
        self.wants_slot = False
        self.written_bytes = 0  # What its sender has put into shared memory, in place of a tensor.
        self.places: list[Place] | None = None  # Where its tensors lie in a segment.
        self.shared: list[Array] | None = (
            None  # Views of those places, valid until it is delivered.
        )

    def get(self, key: str, kind: type[T]) -> T:
        value = self.fields.get(key)
        return value if type(value) is kind else field(self.fields, key, kind)


def field(fields: dict[str, Any], key: str, kind: type[T]) -> T:
    """Returns a field that the peer sent, after checking that it has exactly this type."""
    value = fields.get(key)
    if type(value) is not kind:
        raise WireError(f"field {key!r} must be {kind.__name__}, got {type(value).__name__}")
    return value


def items(fields: dict[str, Any], key: str, kind: type[T]) -> list[T]:
    """Returns a list that the peer sent, after checking that each item has exactly this type."""
    values: list[T] = field(fields, key, list)
    if not set(map(type, values)) <= {kind}:
        raise WireError(f"field {key!r} must be a list of {kind.__name__}")
    return values


def pack_entry(
    packer: msgpack.Packer, message: Message, places: list[Place] | None = None
) -> bytes:
    """Encodes one message for a frame's header: its fields, and a description of its tensors."""
    descriptors: list[tuple[object, ...]] = []
    for tensor in message.tensors:  # A comprehension would cost a call, and most have none.
        descriptors.append((CODES[tensor.dtype], tensor.size))
    if places is not None:
        for index, place in enumerate(places):
            descriptors[index] += place
    entry: bytes = packer.pack((message.op, message.request, message.fields, descriptors))
    return entry


def pack_head(entries: list[bytes], payload_bytes: int, flags: int) -> bytes:
    """Returns the prefix and header of a frame with these entries. The first may be a receipt."""
    header = b"".join([b"\xdc", len(entries).to_bytes(2), *entries])  # msgpack's array 16
    return PREFIX.pack(MAGIC, VERSION, flags, len(header), payload_bytes) + header


def check_magic(start: bytes) -> None:
    if not MAGIC.startswith(start[: len(MAGIC)]):
        raise WireError(f"expected a frame that starts with {MAGIC!r}, got {start!r}")


def unpack_prefix(prefix: memoryview) -> tuple[int, int, int]:
    """Checks a frame's prefix, and returns its flags and the sizes of its header and payload."""
    magic, version, flags, header_bytes, payload_bytes = PREFIX.unpack(prefix)
    if magic != MAGIC:
        check_magic(bytes(prefix))
    if version != VERSION:
        raise WireError(f"the peer uses frame version {version}, this side version {VERSION}")
    if flags > PACKED | WANTS_RECEIPT:
        raise WireError(f"unknown frame flags {flags:#x}")
    if not 0 < header_bytes <= HEADER_BYTES_MAX:
        raise WireError(f"a header of {header_bytes} bytes: the limit is 1 to {HEADER_BYTES_MAX}")
    if payload_bytes > PAYLOAD_BYTES_MAX:
        raise WireError(f"a payload of {payload_bytes} bytes: the limit is {PAYLOAD_BYTES_MAX}")
    if flags & PACKED and header_bytes + payload_bytes > PACKED_BYTES_MAX:
        size = header_bytes + payload_bytes
        raise WireError(f"a packed frame of {size} bytes: the limit is {PACKED_BYTES_MAX}")
    return flags, header_bytes, payload_bytes


def unpack_header(
    header: memoryview, payload_bytes: int
) -> tuple[int | None, list[tuple[Message, list[Descriptor]]]]:
    """Returns a frame's receipt, if it has one, and its messages with their tensors' types and
    sizes."""
    entries, receipt = _unpack(header), None
    if type(entries) is list and entries and type(entries[0]) is int:
        receipt = entries.pop(0)
    if type(entries) is not list or not (receipt is None) <= len(entries) <= MESSAGES_MAX:
        raise WireError(f"a header must be a list of 1 to {MESSAGES_MAX} messages")
    messages = []
    described_bytes = 0
    for entry in entries:
        if type(entry) is not list or len(entry) != 4:
            raise WireError("a message must be [operation, request, fields, tensors]")
        op, request, fields, tensors = entry
        if type(op) is not str or type(request) is not int or type(fields) is not dict:
            raise WireError("a message needs a string, an integer and a map, in this order")
        if type(tensors) is not list or len(tensors) > TENSORS_MAX:
            raise WireError(f"a message may list at most {TENSORS_MAX} tensors")
        message = Message(op, request, fields)
        if tensors and type(tensors[0]) is list and len(tensors[0]) == 4:
            messages.append((message, _unpack_places(message, tensors)))
            continue
        descriptors = []
        for tensor in tensors:
            dtype, count = descriptor = _unpack_descriptor(tensor)
            described_bytes += dtype.itemsize * count
            descriptors.append(descriptor)
        messages.append((message, descriptors))
    if described_bytes != payload_bytes:
        raise WireError(f"tensors of {described_bytes} bytes in a payload of {payload_bytes}")
    return receipt, messages


def _unpack_places(message: Message, tensors: list[Any]) -> list[Descriptor]:
    message.places, descriptors, nbytes = [], [], 0
    for tensor in tensors:
        if type(tensor) is not list or len(tensor) != 4:
            raise WireError("all tensors of a message lie in shared memory, or none does")
        offset, stay = tensor[2:]
        if type(offset) is not int or type(stay) is not int or not PASSING <= stay <= SLOT:
            raise WireError("a place in shared memory is an offset, and then 0, 1 or 2")
        dtype, count = descriptor = _unpack_descriptor(tensor[:2])
        message.places.append((offset, stay))
        descriptors.append(descriptor)
        nbytes += dtype.itemsize * count
    if nbytes > PAYLOAD_BYTES_MAX:
        raise WireError(f"tensors of {nbytes} bytes: the limit is {PAYLOAD_BYTES_MAX}")
    return descriptors


def _unpack_descriptor(tensor: object) -> Descriptor:
    if type(tensor) is list and len(tensor) == 2:
        code, count = tensor
        if type(code) is str and code in DTYPES and type(count) is int and count >= 0:
            return DTYPES[code], count
    raise WireError("a tensor must be described as [known dtype code, element count]")


def _unpack(header: memoryview) -> object:
    try:
        if (nbytes := len(header)) > _UNCHECKED_HEADER_BYTES:
            # Nested lists reserve the lengths that they claim. Skipping allocates nothing,
            # and proves that the items are really there.
            skipper = msgpack.Unpacker(max_buffer_size=nbytes)
            skipper.feed(header)
            skipper.skip()
        longest = nbytes if nbytes < LIST_LENGTH_MAX else LIST_LENGTH_MAX
        return msgpack.unpackb(header, max_array_len=longest, max_map_len=MAP_LENGTH_MAX)
    except (ValueError, OverflowError, msgpack.OutOfData) as error:
        reason = str(error) or type(error).__name__
        raise WireError(f"the header is not valid msgpack: {reason}") from None
