"""The backend's errors. Each is one of aiops, and one that callers of torch expect."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence

from torch.distributed import DistBackendError

import aiops


class Error(aiops.Error, DistBackendError):
    pass


class InvalidArgument(aiops.InvalidArgument, Error):
    pass


class InvalidType(aiops.InvalidType, Error):
    pass


class Mismatch(aiops.Mismatch, Error):
    pass


class Timeout(aiops.Timeout, Error):
    pass


class ConnectionLost(aiops.ConnectionLost, Error):
    pass


class MemberLost(aiops.MemberLost, Error):
    pass


_KINDS: list[type[Error]] = [Error, *Error.__subclasses__()]
_BY_BASE = {kind.__bases__[0]: kind for kind in _KINDS}


@contextlib.contextmanager
def translated(ranks: Sequence[int]) -> Iterator[None]:
    """Raises these in place of the client's. The client knows a subgroup's ranks only by their
    places in `ranks`, and the user by their global numbers."""

    def renamed(found: re.Match[str]) -> str:
        return f"rank {ranks[int(found[1])]}" if int(found[1]) < len(ranks) else found[0]

    try:
        yield
    except Error:
        raise
    except aiops.Error as error:
        kind = next(_BY_BASE[base] for base in type(error).__mro__ if base in _BY_BASE)
        raise kind(re.sub(r"\brank (\d+)", renamed, str(error))) from None
