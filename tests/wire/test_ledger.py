"""Resumption without sockets: an outbox, a decoder, and a stream that is cut anywhere."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.wire.test_framing import Collector, contents, drain, feed, messages
from wire import FrameDecoder, Ledger, Message, Outbox, WireError
from wire.ledger import KEPT_BYTES_MAX, RECEIPT_BYTES
from wire.outbox import release

BLOCK = np.zeros(1 << 20, "u1")


def decoder_for(collector, ledger):
    decoder = FrameDecoder(collector)
    decoder.count_in(ledger, lambda count: None)
    return decoder


@given(st.lists(messages, max_size=10), st.lists(st.floats(0, 1), max_size=6))
def test_each_message_is_handled_once_wherever_the_stream_is_cut(sent, cuts):
    outbox, theirs, collector = Outbox(Ledger()), Ledger(), Collector()
    for message in sent:
        outbox.put(message)
    for share in [*cuts, 1]:
        data = drain(outbox)
        feed(decoder_for(collector, theirs), data[: int(share * len(data))])
        outbox.rewind(theirs.received)
    wanted = [message for message in sent if message.op != "skip" or not message.tensors]
    assert contents(collector.messages) == contents(wanted)
    assert (theirs.received, bool(outbox), outbox.queued_bytes) == (len(sent), False, 0)


def test_a_peer_that_confirms_nothing_is_asked_to_and_costs_a_bounded_amount():
    outbox, theirs = Outbox(ledger := Ledger()), Ledger()
    decoder, asked = decoder_for(Collector(), theirs), 0
    for _ in range(96):
        outbox.put(Message("skip", 1, {}, [BLOCK]))
        feed(decoder, drain(outbox))
        asked, theirs.owes_receipt = asked + theirs.owes_receipt, False
    assert asked == 96 * BLOCK.nbytes // RECEIPT_BYTES
    assert len(ledger.kept) * BLOCK.nbytes <= KEPT_BYTES_MAX
    assert all(message.tensors[0] is BLOCK for message, _ in ledger.kept)
    for count, words in ((3, "are gone"), (97, "96 were sent")):
        with pytest.raises(WireError, match=words):
            outbox.rewind(count)


def test_a_lent_buffer_is_kept_until_its_receipt_unless_it_is_small():
    outbox, theirs, released = Outbox(ledger := Ledger()), Ledger(), []
    buffers = {"small": np.ones(10), "large": np.ones(10_000)}
    for op, buffer in buffers.items():
        outbox.put(message := Message(op, 1, {}, [buffer]))
        message.release = lambda op=op: (released.append(op), buffers[op].fill(9))
        release(outbox.next_frame().spent)
    assert released == ["small"]
    outbox.rewind(0)
    feed(decoder_for(collector := Collector(), theirs), drain(outbox))
    assert [message.tensors[0].max() for message in collector.messages] == [1, 1]
    assert theirs.owes_receipt
    release(ledger.confirm(theirs.received))
    assert released == ["small", "large"]
