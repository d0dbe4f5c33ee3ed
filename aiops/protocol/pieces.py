"""Parts of a job's state as messages carry them, for `save()` and `load()`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from wire import Array, Message, WireError
from wire.frames import Descriptor, items

_ELEMENTS_MAX = 1 << 18  # Of each tensor, so that all of a parameter's fit into one frame.


class Piece(NamedTuple):
    """Equally long tensors, from position `start` of a parameter or anywhere in a table."""

    rows: Mapping[str, Array]
    start: int
    meta: dict[str, Any]

    @property
    def length(self) -> int:
        return next(map(len, self.rows.values()), 0)

    def cut(self, start: int, stop: int) -> Piece:
        """The positions count from its own first."""
        rows = {name: tensor[start:stop] for name, tensor in self.rows.items()}
        return Piece(rows, self.start + start, self.meta)

    def messages(self) -> Iterator[tuple[dict[str, Any], list[Array]]]:
        """The fields and tensors of each."""
        width = max((math.prod(each.shape[1:]) for each in self.rows.values()), default=1)
        size = max(1, _ELEMENTS_MAX // max(width, 1))
        for start in range(0, self.length, size):
            rows, at, meta = self.cut(start, start + size)
            widths = [each.shape[1] if each.ndim > 1 else 0 for each in rows.values()]
            fields = {"names": list(rows), "widths": widths, "start": at, "meta": meta}
            yield fields, [each.ravel() for each in rows.values()]

    @classmethod
    def read(cls, message: Message) -> Piece:
        names, widths = items(message.fields, "names", str), items(message.fields, "widths", int)
        try:
            described = zip(names, widths, message.tensors, strict=True)
            rows = {name: each.reshape(-1, n) if n else each for name, n, each in described}
        except ValueError:
            raise WireError("a piece's names, widths and tensors do not fit together") from None
        if len({len(each) for each in rows.values()}) != 1:
            raise WireError("a piece's tensors must be equally long")
        return cls(rows, message.get("start", int), message.get("meta", dict))


def landing(wanted: list[Descriptor]) -> Sequence[Array]:
    return [np.empty(count, dtype) for dtype, count in wanted]
