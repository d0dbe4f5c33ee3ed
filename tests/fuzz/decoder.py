"""The frame decoder's fuzz target: valid frames with a few edits, or any bytes at all."""

import msgpack
import numpy as np

from wire import FrameDecoder, Ledger, Message, Outbox, WireError, frames
from wire.segment import OwnSegment

SEGMENT = OwnSegment()


def _valid_stream():
    outbox, stream = Outbox(ledger := Ledger()), b""
    ledger.received = 3
    for messages in (
        [Message("a", 1, {"x": [1, {"y": b"z"}], "f": 0.5}), Message("b", 2, {}, [np.arange(3)])],
        [Message("skip", 3, {}, [np.ones(2, "f2")]), Message("c", 4, {}, [np.ones(0, "?")])],
    ):
        for message in messages:
            outbox.put(message)
        frame = b"".join(outbox.next_frame().views)
        stream += frame + frame[:6] + b"\0" + frame[7:]  # Packed, and to be read in place.
    shared = frames.pack_entry(
        msgpack.Packer(), Message("d", 5, {}, [np.ones(2)]), [(8, frames.LASTING)]
    )
    return stream + frames.pack_head([shared], 0, frames.PACKED)


VALID = _valid_stream()


def feed(decoder, stream, at_most=None):
    stream = memoryview(stream)
    while stream:
        space = decoder.free_space()
        assert len(space), "the decoder has no room, so a connection would spin"
        count = min(len(space), len(stream), at_most or len(stream))
        space[:count], stream = stream[:count], stream[count:]
        decoder.advance(count)


def decode_frames(data: bytes) -> list:
    """However the bytes are cut up, they give the same messages, and then the same failure."""
    choice, rest = sum(data[:1]), data[1:]
    if choice % 4 == 0:
        stream = rest
    elif choice % 4 == 1:
        stream = frames.PREFIX.pack(frames.MAGIC, frames.VERSION, choice // 4 % 2, len(rest), 0)
        stream += rest
    else:
        stream = bytearray(VALID)
        for at in range(0, min(len(rest), 24) - 2, 3):
            where, what = int.from_bytes(rest[at : at + 2]), rest[at + 2]
            kind, where = where >> 13, where % len(stream)
            stream[where : where + (kind != 0)] = b"" if kind == 1 else bytes([what])
    whole = _decode(stream, None)
    assert _decode(stream, 1 + choice // 8) == whole
    return whole


def _decode(stream, at_most):
    receiver = _Receiver()
    decoder = FrameDecoder(receiver)
    decoder.segment = SEGMENT
    decoder.count_in(Ledger(), receiver.seen.append)
    try:
        feed(decoder, stream, at_most)
    except WireError:
        receiver.seen.append("refused")
    return receiver.seen


class _Receiver:
    def __init__(self):
        self.seen = []

    def destinations(self, message, wanted):
        assert sum(dtype.itemsize * count for dtype, count in wanted) <= frames.PAYLOAD_BYTES_MAX
        return None if message.op == "skip" else [np.empty(count, dtype) for dtype, count in wanted]

    def deliver(self, message):
        tensors = [tensor.tobytes() for tensor in message.tensors]
        self.seen.append((message.op, message.request, repr(message.fields), tensors))
