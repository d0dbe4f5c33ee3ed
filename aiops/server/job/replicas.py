"""A trainer's arrays in shared memory, which the server updates in place."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from aiops.server.store.parameter import Block, Parameter
from wire import WireError
from wire.dtypes import address_of
from wire.segment import Segment


class Replicas:
    """The arrays that a commit has named, each by a parameter's id and an offset. It must be
    dropped when a parameter is, since another may then get that id."""

    def __init__(
        self,
        segment: Segment,
        parameters: Mapping[int, Parameter],
        places: list[Any],
        may_touch: Callable[[], bool],
    ) -> None:
        if any(type(each) is not list or list(map(type, each)) != [int, int] for each in places):
            raise WireError("'into' lists [parameter, offset]")
        self.places, self._may_touch = places, may_touch
        self._segment = segment  # It keeps the addresses mapped.
        self._starts: dict[int, int] = {}
        for id, offset in places:
            if (parameter := parameters.get(id)) is not None:
                replica = segment.view(offset, parameter.dtype, parameter.placement.size)
                self._starts[id] = address_of(replica)

    def addresses(self, blocks: list[Block]) -> list[int] | None:
        """Returns where each block lies in its replica, or 0 if that is not shared. Returns None if
        none may be written in this turn."""
        starts = self._starts
        found = [starts[b.param] + b.offset_bytes if b.param in starts else 0 for b in blocks]
        return found if any(found) and self._may_touch() else None
