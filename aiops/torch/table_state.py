"""A table's entries in a module's `state_dict()`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_left_out = ContextVar("tables are left out of state dicts", default=False)


@contextlib.contextmanager
def without_tables() -> Iterator[None]:
    """Inside it, `state_dict()` has no entries for tables, and asks the servers for nothing."""
    token = _left_out.set(True)
    try:
        yield
    finally:
        _left_out.reset(token)
