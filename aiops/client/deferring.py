"""Which gradients to keep until the commit, when the link cannot carry them all during backward.

The next forward pass waits for those that are left at the commit. In backward's order they would
be the first layers', which it needs at once. So some later layers give way. A block waits for its
last trainer, so all must defer the same ones: each proposes, and the arbiter picks.
"""

from __future__ import annotations

import math
from typing import NamedTuple

_SUSTAINED_SHARE = 0.9  # Of a connection's measured rate, which is the best of its recent ones.


class Push(NamedTuple):
    seconds: float  # When its gradient was there.
    param: int
    nbytes: int


def to_defer(pushes: list[Push], commit_seconds: float, bytes_per_second: float) -> list[int]:
    """Returns the parameters that a link would not have begun by the commit, had it always taken
    the newest gradient next. Without them it is as busy as with them."""
    waiting, free_at = list[Push](), -math.inf
    for push in [*pushes, Push(commit_seconds, -1, 0)]:
        while waiting and free_at < push.seconds:
            seconds, _, nbytes = waiting.pop()
            free_at = max(free_at, seconds) + nbytes / (bytes_per_second * _SUSTAINED_SHARE)
        waiting.append(push)
    return sorted(push.param for push in waiting[:-1])
