"""The one path for writes."""

import numpy as np
import pytest

from aiops.protocol.tables import TableSpec
from aiops.server.requests import dispatch
from aiops.server.store import contents
from aiops.server.store.changes import AssignIds, DeleteIds
from aiops.server.store.memory import Memory
from aiops.server.store.store import Store
from aiops.server.store.tables import RowBatch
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


@pytest.mark.parametrize(
    "change",
    [
        lambda store, table, ids: store.apply(AssignIds(table, ids, np.zeros(6, "f4"))),
        lambda store, table, ids: store.apply(DeleteIds(table, ids)),
        lambda store, table, _: store.remove(table.id),
        lambda store, *_: store.release(),
    ],
    ids=["assign", "delete", "drop", "release"],
)
def test_rows_that_are_read_later_are_as_they_were_when_asked_for(change):
    store, ids, rows = Store(0, 1, Memory(1 << 30), ()), np.arange(3), np.arange(6, dtype="f4")
    table = store.open_table(0, TableSpec("t", 2))
    store.apply(AssignIds(table, ids, rows))
    wanted, dropped = RowBatch([table], [3], ids), RowBatch([table], [3], ids)
    dropped.found[:] = -7
    targets = [store.read_later(wanted, np.full(6, -1, "f4")) for _ in range(2)]
    store.read_later(dropped, np.empty(6, "f4"))
    change(store, table, ids)
    assert np.array_equal(targets, [rows, rows])
    assert dropped.found.tolist() == [-7] * 3
