"""Numbers a client's mirrors, and ends the feeds of those that are gone."""

from __future__ import annotations

import itertools
import weakref

from aiops.client.cluster import Cluster


class Feeds:
    """A finalizer could run inside a connection's lock, so a mirror that was never closed keeps
    its feed until `close_unused()`."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._owners: dict[int, weakref.ref[object]] = {}

    def open(self, owner: object) -> int:
        self._owners[number := next(self._numbers)] = weakref.ref(owner)
        return number

    def close(self, number: int, cluster: Cluster) -> None:
        if self._owners.pop(number, None) is not None and not cluster.closed:
            for channel in cluster.channels:
                channel.send([channel.message("unfollow", {"feed": number})], urgent=True)

    def close_unused(self, cluster: Cluster) -> None:
        for number, owner in self._owners.copy().items():
            if owner() is None:
                self.close(number, cluster)
