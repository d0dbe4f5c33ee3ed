"""Clients on this machine, which share memory with the server."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from aiops.optim import kernels
from aiops.server.job import Job
from wire import Array, Message, WireError
from wire.frames import field
from wire.segment import Segment
from wire.sharing import Sharing

_BYTE = np.dtype(np.uint8)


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
        self, sharing: Sharing, job: Job, places: list[Any], may_touch: Callable[[], bool]
    ) -> None:
        if any(type(each) is not list or list(map(type, each)) != [int, int] for each in places):
            raise WireError("'into' lists [parameter, offset]")
        self._sharing, self._may_touch = sharing, may_touch
        self._places = {id: (job.parameters[id], at) for id, at in places if id in job.parameters}
        for parameter, offset in self._places.values():  # Now, so that no round fails on it.
            sharing.segment.view(offset, parameter.dtype, parameter.placement.size)

    def write(self, message: Message) -> bool:
        """Says whether the message is thereby dealt with."""
        if (place := self._places.get(message.fields["param"])) is None:
            return False
        (parameter, offset), (values,) = place, message.tensors
        start = parameter.placement.bounds[message.fields["block"]]
        if self._may_touch():
            at = offset + start * values.itemsize
            target = self._sharing.segment.view(at, _BYTE, values.nbytes)
            kernels.stream(values.view(_BYTE), target)
        return True

    def leave_out(self, source: Array) -> None:
        """Rows of it are queued, and a block must not overtake them."""
        self._places = {
            id: each for id, each in self._places.items() if each[0].values is not source
        }
