"""Values that have arrived in the background, and wait for a step to install them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence

import numpy as np

from aiops.client.packs import landing_for_pack, parts_of, require_whole
from aiops.client.replicas import landing_for_rows
from aiops.client.transfers import Piece
from aiops.protocol.placement import Placement
from wire import Array, Message, WireError
from wire.frames import Descriptor, items


class Inbox:
    """Keeps fetched runs and rows once they are complete. A newer run replaces those it covers."""

    def __init__(self) -> None:
        self.expected: dict[int, Placement] = {}
        self._pieces: dict[Placement, dict[object, Piece]] = {}
        self._missed: set[Placement] = set()
        self._row_keys = itertools.count(-1, -1)
        self._lock = threading.Lock()

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
        if "params" in message.fields:
            if not self.expected.keys() >= set(items(message.fields, "params", int)):
                raise _not_asked_for()
            return landing_for_pack(message, wanted)
        if (placement := self.expected.get(message.get("param", int))) is None:
            raise _not_asked_for()
        if message.op != "values":
            return landing_for_rows(placement, wanted)
        span = placement.span_in(message)
        return (np.empty(span.stop - span.start, placement.spec.dtype),)

    def landed(self, message: Message) -> None:
        if "params" in message.fields:
            for id, values in parts_of(message):
                require_whole(self.expected[id], values)
                self._keep(self.expected[id], 0, 1, values)
            return
        placement = self.expected[message.fields["param"]]
        if message.op == "values":
            fields = message.fields
            self._keep(placement, fields["block"], fields.get("count", 1), message.tensors[0])
            return
        with self._lock:
            rows = message.tensors[0], message.tensors[1]
            self._pieces.setdefault(placement, {})[next(self._row_keys)] = rows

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

    def _keep(self, placement: Placement, first: int, count: int, values: Array) -> None:
        with self._lock:
            pieces = self._pieces.setdefault(placement, {})
            for start in range(first, first + count) if pieces else ():
                for stop in range(start + 1, first + count + 1):
                    pieces.pop((start, stop), None)  # The rest stay in order of age.
            pieces[first, first + count] = placement.span(first, count), values


def _not_asked_for() -> WireError:
    return WireError("values of a parameter that was not asked for")
