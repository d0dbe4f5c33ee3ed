"""Which gradients to send last, when the link cannot carry them all during backward.

The next forward pass waits for those that are left at the commit. In backward's order they would
be the first layers', which it needs at once. So some later layers give way. A block waits for its
last trainer, so all must defer the same ones: each proposes, and the arbiter picks.
"""

from __future__ import annotations

from typing import NamedTuple

# A link that runs dry takes a deferred gradient, on each trainer at another time. So defer too few.
_RATE_MARGIN = 1.1


class Push(NamedTuple):
    seconds: float  # When it was queued.
    param: int
    nbytes: int


def to_defer(pushes: list[Push], commit_seconds: float, bytes_per_second: float) -> list[int]:
    """Returns the parameters that a link would not have begun by the commit, had it always sent the
    newest gradient first."""
    deferred, kept_bytes = dict[int, None](), 0
    for seconds, param, nbytes in reversed(pushes):
        if kept_bytes < (commit_seconds - seconds) * bytes_per_second * _RATE_MARGIN:
            kept_bytes += nbytes
        else:
            deferred[param] = None
    return list(deferred)
