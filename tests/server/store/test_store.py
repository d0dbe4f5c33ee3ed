"""The one path for writes, and whose memory a buffer is."""

import numpy as np
import pytest

from aiops import SGD
from aiops.protocol.placement import Dispatcher
from aiops.protocol.spec import FLOAT32, Spec
from aiops.server.job.pending import PendingBlocks
from aiops.server.requests import dispatch
from aiops.server.store import contents
from aiops.server.store.memory import Buffer, Memory
from aiops.server.store.parameter import Parameter
from aiops.server.store.store import Store
from tests.fuzz.conversations import CONVERSATIONS
from tests.fuzz.handlers import serve_requests


def weights_in(store):
    """By parameter or table, and without those that are still as they were made."""
    found = {}
    for parameter in store.parameters.values():
        if parameter.values.any():
            piece = contents.piece_of(parameter, 0)
            found[parameter] = parameter.values.tobytes(), piece.meta
    for table in store.tables.values():
        if table.count() or table.step:
            found[table] = table.scan(0, 1000)[0]["values"].tobytes(), table.progress()
    return found


@pytest.mark.parametrize("number", range(len(CONVERSATIONS)))
def test_no_request_changes_weights_but_through_apply(monkeypatch, number):
    known, apply, handle = {}, Store.apply, dispatch.handle

    def require_unchanged(store):
        assert weights_in(store).items() <= known.get(store, {}).items()

    def watched_apply(store, change):
        require_unchanged(store)
        try:
            return apply(store, change)
        finally:
            known[store] = weights_in(store)

    def watched_handle(session, message, now):
        handle(session, message, now)
        if session.job is not None:
            require_unchanged(session.job.store)

    monkeypatch.setattr(Store, "apply", watched_apply)
    monkeypatch.setattr(dispatch, "handle", watched_handle)
    serve_requests(bytes([number]))
    assert any(known.values())


class Client:
    lends = True

    def may_touch(self):
        return self.lends


@pytest.fixture
def memory():
    return Memory(1 << 20)


@pytest.fixture
def pending(memory):
    placement = Dispatcher(1).place(0, Spec("w", (4,), FLOAT32, SGD()), "balanced")
    return PendingBlocks(Parameter(placement, 0), memory)


def test_a_slice_of_the_servers_own_array_is_not_taken_for_a_clients(pending, memory):
    pending.add_block(0, Buffer(np.arange(8, dtype=FLOAT32)[4:], memory))
    assert pending.take_block(0).values.tolist() == [4, 5, 6, 7]


def test_a_clients_block_is_never_written_and_counts_only_while_it_is_lent(pending):
    client, values = Client(), np.ones(4, FLOAT32)
    for _ in range(2):
        pending.add_block(0, Buffer(values, client))
    assert pending.take_block(0).values.tolist() == [2] * 4
    assert values.tolist() == [1] * 4
    pending.add_block(0, Buffer(values, client))
    client.lends = False
    assert pending.take_block(0) is None
