"""What waits for the moment between two steps, without keeping the job there."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple


class _Wait(NamedTuple):
    action: Callable[[], None]
    round: int
    deadline: float


class Boundaries:
    """The waits of one job, at most one for each owner."""

    def __init__(self) -> None:
        self.waiting: dict[Hashable, _Wait] = {}

    def wait(
        self,
        owner: Hashable,
        action: Callable[[], None],
        round: int = 0,
        deadline: float = math.inf,
    ) -> None:
        """Has `action()` called before that round or a later one begins, or else at `deadline`."""
        self.waiting[owner] = _Wait(action, round, deadline)

    def reach(self, round: int | None) -> None:
        """Notes that the job stands before this round. None says that no later one is to come."""
        self._end(lambda wait: round is None or wait.round <= round)

    def expire(self, now: float) -> None:
        self._end(lambda wait: now > wait.deadline)

    def _end(self, is_due: Callable[[_Wait], bool]) -> None:
        for owner in [owner for owner, wait in self.waiting.items() if is_due(wait)]:
            self.waiting.pop(owner).action()
