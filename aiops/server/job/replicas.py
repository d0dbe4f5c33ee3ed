"""Clients on this machine, which share memory with the server."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from aiops.server.store.parameter import Parameter
from wire import Array, WireError
from wire.frames import field
from wire.segment import Segment
from wire.sharing import Sharing


def accept(offer: object, peer: str) -> Sharing | str:
    """Or why not. A client behind a proxy or a tunnel is meant to use that."""
    if type(offer) is not dict:
        return "none was offered"
    if offer.get("port") is not None and not peer.endswith(f":{field(offer, 'port', int)}"):
        return "the connection is not a direct one"
    try:
        return Sharing(Segment.attach(offer), field(offer, "area", int), owner=False)
    except (OSError, AttributeError) as error:
        return f"the server cannot map it: {getattr(error, 'strerror', None) or error}"


class Replicas:
    """Those that a commit has named, in the shared memory. Blocks are written straight to them."""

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
        """Its bytes, which may be written for the rest of this turn."""
        if (replica := self._bytes.get(parameter)) is None or not self._may_touch():
            return None
        block, bounds, size = (
            parameter.blocks[index],
            parameter.placement.bounds,
            parameter.dtype.itemsize,
        )
        return replica[bounds[block] * size : bounds[block + 1] * size]
