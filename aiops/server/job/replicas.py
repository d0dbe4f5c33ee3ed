"""A trainer's arrays in shared memory, which the server updates in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from aiops.server.store.parameter import Parameter
from wire import Array, WireError
from wire.segment import Segment


class Replicas:
    """The arrays that a commit has named, each by a parameter's id and an offset."""

    def __init__(
        self,
        segment: Segment,
        parameters: dict[int, Parameter],
        places: list[Any],
        may_touch: Callable[[], bool],
    ) -> None:
        if any(type(each) is not list or list(map(type, each)) != [int, int] for each in places):
            raise WireError("'into' lists [parameter, offset]")
        self.places, self._may_touch = places, may_touch
        self._bytes: WeakKeyDictionary[Parameter, Array] = WeakKeyDictionary()
        for id, offset in places:
            if (parameter := parameters.get(id)) is not None:
                replica = segment.view(offset, parameter.dtype, parameter.placement.size)
                self._bytes[parameter] = replica.view(np.uint8)

    def block(self, parameter: Parameter, index: int) -> Array | None:
        """Returns a block's bytes in the replica, if they may be written in this turn."""
        if (replica := self._bytes.get(parameter)) is None or not self._may_touch():
            return None
        block, bounds, size = (
            parameter.blocks[index],
            parameter.placement.bounds,
            parameter.dtype.itemsize,
        )
        return replica[bounds[block] * size : bounds[block + 1] * size]
