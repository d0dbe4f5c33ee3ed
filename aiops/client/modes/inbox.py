"""Values that have arrived in the background, and wait for a step to install them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence

import numpy as np

from aiops.client.replicas import landing_for_rows
from aiops.client.transfers import Piece
from aiops.protocol.placement import Placement
from wire import Array, Message, WireError
from wire.frames import Descriptor


class Inbox:
    """Keeps fetched blocks and rows once they are complete. A newer block replaces an older one."""

    def __init__(self) -> None:
        self.expected: dict[int, Placement] = {}
        self._pieces: dict[Placement, dict[int, Piece]] = {}
        self._missed: set[Placement] = set()
        self._row_keys = itertools.count(-1, -1)
        self._lock = threading.Lock()

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
        if (placement := self.expected.get(message.get("param", int))) is None:
            raise WireError("values of a parameter that was not asked for")
        if message.op != "values":
            return landing_for_rows(placement, wanted)
        span = placement.span(message.get("block", int))
        return (np.empty(span.stop - span.start, placement.spec.dtype),)

    def landed(self, message: Message) -> None:
        placement = self.expected[message.fields["param"]]
        with self._lock:
            pieces = self._pieces.setdefault(placement, {})
            if message.op == "values":
                pieces.pop(block := message.fields["block"], None)  # They stay in order of age.
                pieces[block] = placement.span(block), message.tensors[0]
            else:
                pieces[next(self._row_keys)] = message.tensors[0], message.tensors[1]

    def take(self) -> dict[Placement, list[Piece]]:
        with self._lock:
            taken, self._pieces = self._pieces, {}
        return {placement: list(pieces.values()) for placement, pieces in taken.items()}

    def drop(self, placement: Placement) -> None:
        with self._lock:
            if self._pieces.pop(placement, None):
                self._missed.add(placement)

    def take_missed(self) -> list[Placement]:
        """Returns the parameters whose values were dropped. The servers count those values as
        delivered, so the parameters have to be fetched whole."""
        with self._lock:
            missed, self._missed = self._missed, set()
        return [placement for placement in missed if placement.id in self.expected]
