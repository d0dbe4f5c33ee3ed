"""A local copy of a running job, for serving."""

from __future__ import annotations

from typing import TYPE_CHECKING

from aiops.client.waiting import run_blocking
from aiops.serving.changes import Changes
from aiops.serving.weights import Weights

if TYPE_CHECKING:
    from aiops.client.following import Follower  # It loads the kernels.


class Mirror(Weights):
    """Weights that `refresh()` brings up to date. Get one from `Client.mirror()`."""

    def __init__(self, follower: Follower) -> None:
        super().__init__(follower.contents)
        self._follower = follower

    async def refresh(self) -> Changes:
        """Fetches what has changed, and goes to the job's latest step. Lookups go on meanwhile.

        If it fails, the mirror stays at its step. If it is cancelled, the next call also reports
        the changes that this one has made.
        """
        return await self._follower.refresh()

    def close(self) -> None:
        """Has the servers stop noting changes for it. Lookups go on, and `refresh()` raises."""
        self._follower.close()


class BlockingMirror(Weights):
    """Has the methods of `aiops.Mirror`. Get one from `BlockingClient.mirror()`."""

    def __init__(self, mirror: Mirror) -> None:
        super().__init__(mirror._contents)
        self._mirror = mirror

    def refresh(self) -> Changes:
        return run_blocking(self._mirror.refresh())

    def close(self) -> None:
        self._mirror.close()
