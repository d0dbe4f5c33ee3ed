"""What a client keeps for a refill, seen through the outbox that fills it."""

import numpy as np

from aiops.dialing.journal import Journal
from wire import Message, Outbox


def sent(journal, *messages):
    outbox = Outbox(journal)
    for message in messages:
        outbox.put(message)
    while outbox.next_frame():
        pass
    return outbox


def numbered(*ops):
    return [Message(op, number, {}) for number, op in enumerate(ops)]


def kept(journal, received=99):
    return [message.request for message in journal.refill(received)]


def test_gradients_stay_until_the_commit_is_answered_and_a_reduce_until_it_is():
    sent(journal := Journal(True), *numbered("push", "stats", "reduce", "commit", "push_ids"))
    journal.confirm(5)
    journal.answered(1)
    assert (kept(journal), kept(journal, received=3)) == ([0, 2, 4], [0, 2])
    journal.answered(3)
    assert kept(journal) == [2]
    journal.answered(2)
    assert kept(journal) == []


def test_without_rounds_only_a_reduce_stays():
    sent(journal := Journal(False), *numbered("push", "reduce", "push_ids"))
    assert kept(journal) == [1]


def test_a_message_that_is_sent_again_is_there_once():
    outbox = sent(journal := Journal(True), *numbered("push", "discard", "push"))
    outbox.rewind(1)
    assert kept(journal) == [0]
    outbox.next_frame()
    assert kept(journal) == [0, 1, 2]


def test_it_copies_only_what_its_owner_may_change():
    arrays = [np.ones(1 << 16, "f4") for _ in range(3)]
    messages = [Message("push", at, {}, [each], tag=at) for at, each in enumerate(arrays)]
    messages[0].release = lambda: None
    sent(journal := Journal(True), *messages)
    journal.detach(lambda message: message.tag == 1)
    for array in arrays:
        array.fill(2)
    assert [message.tensors[0][0] for message in journal.refill(3)] == [1, 1, 2]


def test_any_amount_without_a_receipt_can_be_sent_again():
    block = np.zeros(1 << 21, "f4")
    outbox = sent(Journal(False), *(Message("push", at, {}, [block]) for at in range(20)))
    outbox.rewind(0)
    assert [message.request for message in outbox.take_all()] == [*range(20)]
