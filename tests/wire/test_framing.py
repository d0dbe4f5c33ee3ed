import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import PREFIX, frame
from wire import FrameDecoder, Message, Outbox, WireError, frames
from wire.dtypes import DTYPES


class Collector:
    def __init__(self):
        self.messages = []

    def destinations(self, message, wanted):
        return None if message.op == "skip" else [np.zeros(n, dtype) for dtype, n in wanted]

    def deliver(self, message):
        self.messages.append(message)


def drain(outbox):
    data = b""
    while (next_frame := outbox.next_frame()) is not None:
        data += b"".join(next_frame.views)
    return data


def encode(*messages):
    outbox = Outbox()
    for message in messages:
        outbox.put(message)
    return drain(outbox)


def feed(decoder, data, piece=1 << 30):
    data = memoryview(data)
    while data:
        space = decoder.free_space()
        count = min(len(space), len(data), piece)
        assert count
        space[:count], data = data[:count], data[count:]
        decoder.advance(count)


def decode(data, piece=1 << 30):
    collector = Collector()
    feed(FrameDecoder(collector), data, piece)
    return collector.messages


def contents(messages):
    return [
        (m.op, m.request, m.fields, [(t.dtype, t.tobytes()) for t in m.tensors]) for m in messages
    ]


tensors = st.builds(
    lambda dtype, count: np.frombuffer(
        np.random.default_rng(0).bytes(dtype.itemsize * count), dtype
    ),
    st.sampled_from(list(DTYPES.values())),
    st.sampled_from([0, 1, 7, 3000, 40_000]),
)
messages = st.builds(
    Message,
    st.sampled_from(["a", "b", "skip"]),
    st.integers(0, 2**64 - 1),
    st.dictionaries(st.text(max_size=5), st.integers(-5, 5) | st.binary(max_size=9), max_size=3),
    st.lists(tensors, max_size=3),
)


@given(st.lists(messages, max_size=12), st.sampled_from([13, 17, 4096, 1 << 30]))
def test_messages_survive_any_cut_of_the_stream(sent, piece):
    wanted = [message for message in sent if message.op != "skip" or not message.tensors]
    assert contents(decode(encode(*sent), piece)) == contents(wanted)


def test_byte_by_byte():
    sent = [Message("a", 1, {}, [np.zeros(1, "f4")]), Message("b", 2, {"x": [1]})]
    data = encode(sent[0]) + encode(sent[1]) + frame([["a", 1, {}, [["f32", 1]]]], bytes(4))
    assert contents(decode(data, 1)) == contents([*sent, sent[0]])


def test_a_large_tensor_is_copied_on_neither_side():
    tensor, outbox = np.arange(20_000.0), Outbox()
    outbox.put(Message("small", 1, {}))
    outbox.put(Message("large", 2, {}, [tensor]))
    small, (head, payload) = outbox.next_frame(), outbox.next_frame().views
    assert np.shares_memory(np.asarray(payload), tensor)

    collector = Collector()
    decoder = FrameDecoder(collector)
    # However much a socket offers, no read may run on into the tensor.
    offered, taken = bytes(small.views[0]) + bytes(head) + bytes(payload), 0
    while not decoder.in_tensor:
        space = decoder.free_space()
        space[:], taken = offered[taken : taken + len(space)], taken + len(space)
        decoder.advance(len(space))
    assert len(offered) - taken == tensor.nbytes
    space = np.asarray(decoder.free_space())
    feed(decoder, payload)
    assert np.shares_memory(space, collector.messages[1].tensors[0])


def test_a_message_given_up_half_way_is_written_no_further():
    data = encode(Message("a", 1, {}, [np.ones(9000), np.ones(9000)]), Message("b", 2, {}))
    collector = Collector()
    decoder = FrameDecoder(collector)
    feed(decoder, data[:1000])
    rest = np.asarray(decoder.free_space())
    decoder.skip_message()
    feed(decoder, data[1000:])
    assert not rest.any()
    assert [message.op for message in collector.messages] == ["b"]


def test_small_messages_share_a_frame_and_urgent_ones_overtake():
    outbox = Outbox()
    for op in "abc":
        outbox.put(Message(op, 1, {}, [np.ones(10)], tag=op))
    outbox.put(Message("urgent", 1, {}), urgent=True)
    outbox.withdraw(lambda message: message.tag == "b")
    assert [m.op for m in decode(outbox.next_frame().views[0])] == ["urgent", "a", "c"]
    assert outbox.queued_bytes == 0


def test_detaching_and_freezing_keep_the_old_values():
    weights, outbox = np.ones(30_000), Outbox()
    outbox.put(Message("begun", 1, {}, [weights[:10_000]]))
    later = (Message("later", 1, {}, [weights[at:][:10_000]]) for at in (10_000, 20_000))
    outbox.put_stream(later, source=weights)
    outbox.put_stream(Message("live", 1, {}, [weights[:9].copy()]) for _ in "a")
    begun = outbox.next_frame()
    sent = b"".join(begun.views)[:500]
    begun.advance(500)
    begun.detach(weights)
    outbox.freeze(weights)
    weights[:] = 2
    received = decode(sent + b"".join(begun.views) + drain(outbox))
    assert [message.tensors[0].sum() for message in received] == [10_000] * 3 + [18]
    assert outbox.queued_bytes == 0


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"GET ", "starts with"),
        (PREFIX.pack(b"TWF\n", 2, 0, 1, 0), "version 2"),
        (PREFIX.pack(b"TWF\n", 1, 4, 1, 0), "flags"),
        (PREFIX.pack(b"TWF\n", 1, 0, 0, 0), "header of 0"),
        (PREFIX.pack(b"TWF\n", 1, 0, frames.HEADER_BYTES_MAX + 1, 0), "header of"),
        (PREFIX.pack(b"TWF\n", 1, 0, 1, frames.PAYLOAD_BYTES_MAX + 1), "payload of"),
        (PREFIX.pack(b"TWF\n", 1, 1, 1, frames.PACKED_BYTES_MAX), "packed frame"),
        (frame(b"\xc1"), "msgpack"),
        (frame(b"\x91" * 2000), "msgpack"),
        (frame(msgpack.packb([["a", 1, {1: 2}, []]])), "msgpack"),
        (frame([]), "list of 1"),
        (frame([0]), "not agreed"),
        (frame([["a", 1, {}, []]] * 1025), "list of 1"),
        (frame([["a", "1", {}, []]]), "integer"),
        (frame([["a", 1, {}, [["f32", 0]] * 9]]), "at most 8"),
        (frame([["a", 1, {}, [["object", 1]]]]), "dtype code"),
        (frame([["a", 1, {}, [["f32", -1], ["f32", 1]]]]), "element count"),
        (frame([["a", 1, {}, [["f32", 2**60]]]], bytes(4)), "in a payload of 4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_frame_is_refused_and_nothing_is_accepted_after_it(data, complaint):
    collector = Collector()
    decoder = FrameDecoder(collector)
    with pytest.raises(WireError, match=complaint):
        feed(decoder, data)
    with pytest.raises(WireError):
        decoder.advance(PREFIX.size)
    assert not collector.messages


@given(st.integers(0, 80), st.binary(min_size=1, max_size=6))
def test_damage_raises_nothing_but_wire_errors(at, noise):
    data = encode(Message("push", 7, {"param": 1, "list": [1, 2]}, [np.ones(4)]))
    try:
        received = decode(data[:at] + noise + data[at + len(noise) :])
    except WireError:
        return
    assert sum(tensor.nbytes for m in received for tensor in m.tensors) in (0, 32)


def test_reordering_moves_only_messages_that_have_a_priority_and_are_not_urgent():
    outbox = Outbox()
    for number, priority in enumerate([frames.LAST, 1, 1, 2, 3, 4, 5]):
        message = Message("push", number, {})
        message.priority = priority
        outbox.put(message, urgent=number >= 5)
    outbox.reorder(lambda message: {1: 9, 2: 9, 3: 10, 4: 0}[message.request])
    assert [message.request for message in outbox.take_all()] == [5, 6, 4, 1, 2, 3, 0]
