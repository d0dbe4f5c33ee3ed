"""Carries arrays that only a primary can compute through the log, ahead of the entry that needs
them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from wire import Array, DType, Message
from wire.frames import PAYLOAD_BYTES_MAX, TENSORS_MAX, items

SHARED = "shared"
_PIECE_BYTES = PAYLOAD_BYTES_MAX // TENSORS_MAX


class Diverged(Exception):
    """A backup has done something else with the log than its primary did."""


class LogRelay:
    """The `Relay` of one copy. It is a primary's while it has a `forward`."""

    def __init__(self) -> None:
        self.forward: Callable[[Message], None] | None = None
        self._whole: deque[list[Array]] = deque()
        self._pieces: list[list[Array]] = []

    @property
    def is_primary(self) -> bool:
        return self.forward is not None

    def may_touch(self) -> bool:
        return True

    def share(self, *arrays: Array) -> None:
        assert self.forward is not None
        begins, pieces = list[bool](), list[Array]()
        for array in arrays:
            size = _PIECE_BYTES // array.itemsize
            for start in range(0, array.size or 1, size):
                begins.append(not start)
                pieces.append(array[start : start + size])
        for at in range(0, len(pieces), TENSORS_MAX):
            part = slice(at, at + TENSORS_MAX)
            fields = {"begins": begins[part], "last": part.stop >= len(pieces)}
            self.forward(Message(SHARED, 0, fields, pieces[part]))

    def receive(self, message: Message) -> None:
        for begins, piece in zip(
            items(message.fields, "begins", bool), message.tensors, strict=True
        ):
            if begins:
                self._pieces.append([])
            self._pieces[-1].append(piece)
        if message.get("last", bool):
            pieces, self._pieces = self._pieces, []
            self._whole.append([np.concatenate(each) if each[1:] else each[0] for each in pieces])

    def take(self, *kinds: tuple[DType, int | None]) -> Sequence[Array]:
        """Without `kinds`, it takes any arrays."""
        if not self._whole:
            raise Diverged("it has summed gradients that the primary has not")
        arrays = self._whole.popleft()
        found = [
            (array.dtype, None if size is None else array.size)
            for array, (_, size) in zip(arrays, kinds, strict=False)
        ]
        if kinds and (len(arrays) != len(kinds) or found != [*kinds]):
            raise Diverged(f"it needs a sum of {kinds}, and the primary's has {found}")
        return arrays

    def require_spent(self) -> None:
        if self._whole:
            raise Diverged("the primary has summed gradients that it has not")

    def clear(self) -> None:
        """Drops what came for an entry that never followed."""
        self._whole.clear()
        self._pieces.clear()
