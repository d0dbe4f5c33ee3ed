"""The ring in shared memory, without sockets."""

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from tests.wire.test_framing import Collector, feed
from wire import FrameDecoder, Ledger, Message, Outbox
from wire.segment import OwnSegment
from wire.sharing import AREA_BYTES, RING_BYTES, Sharing

SEGMENT = OwnSegment()
AREA = SEGMENT.reserve(AREA_BYTES)


@given(st.lists(st.integers(40, RING_BYTES >> 11), max_size=12), st.integers(1, 4))
@example([3000, 3000, 1000, 4000, 4000], 1)
def test_a_reader_that_lags_and_confirms_only_when_asked_gets_every_tensor(kibibytes, lag):
    outbox, theirs, collector = Outbox(ours := Ledger()), Ledger(), Collector()
    outbox.sharing, decoder = Sharing(SEGMENT, AREA, owner=True), FrameDecoder(collector)
    decoder.count_in(theirs, lambda count: None)
    decoder.segment, unread = SEGMENT, []
    for number, size in enumerate(kibibytes):
        outbox.put(Message("push", number, {}, [np.full(size << 10, number, np.uint8)]))
    while outbox or unread:
        while (frame := outbox.next_frame()) is not None:
            frame.copy_to_segment()
            unread.append(b"".join(frame.views))
        assert unread, "it waits for a receipt that it has not asked for"
        for data in unread[:lag]:
            feed(decoder, data)
        del unread[:lag]
        if theirs.owes_receipt:
            theirs.owes_receipt = False
            ours.confirm(theirs.received)
    got = [(each.tensors[0].size >> 10, *{*each.tensors[0][::4096]}) for each in collector.messages]
    assert got == [(size, number) for number, size in enumerate(kibibytes)]
