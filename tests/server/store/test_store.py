"""The one path for writes."""

import pytest

from aiops.server.requests import dispatch
from aiops.server.store import contents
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
