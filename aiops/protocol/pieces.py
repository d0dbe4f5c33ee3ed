"""Parts of a job's state as messages carry them, for `save()` and `load()`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from aiops import checks
from aiops.errors import BadCheckpoint
from aiops.optim import Optimizer, optimizers
from aiops.protocol.spec import Spec, sum_dtype
from wire import Array, Message, WireError
from wire.frames import Descriptor, field, items

OUTER = "outer."  # Before the names that belong to DiLoCo's outer optimizer.
SLOTS = (
    "momentum_buffer",
    "sum",
    "square_avg",
    "grad_avg",
    "exp_avg",
    "exp_avg_sq",
    "max_exp_avg_sq",
)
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
        """Returns a run of this piece. The positions count from its own first."""
        rows = {name: tensor[start:stop] for name, tensor in self.rows.items()}
        return Piece(rows, self.start + start, self.meta)

    def step(self, prefix: str) -> int:
        """Returns the step count of a parameter's own optimizer, or with `OUTER` the outer one."""
        return checks.integer("a saved step", self.meta.get(prefix + "step", 0), 0, 1 << 62)

    def optimizer(self, first: Optimizer) -> Optimizer:
        """Returns `first` with the hyperparameters that were saved with this piece."""
        if not self.meta.get("optimizer"):
            return first
        saved = optimizers.from_fields(field(self.meta, "optimizer", dict))
        return optimizers.tuned(first, optimizers.settings(saved))

    def require_state_of(self, spec: Spec) -> None:
        """Raises unless a parameter can take these arrays and step counts."""
        for prefix in ("", OUTER):
            self.step(prefix)
        for name, array in self.rows.items():
            known = name in ("values", "master") or name.removeprefix(OUTER) in SLOTS
            dtype = spec.dtype if name == "values" else sum_dtype(spec.dtype)
            if not known or array.dtype != dtype or array.ndim != 1:
                raise BadCheckpoint(f"{spec.name!r} can have no {array.dtype} array {name[:64]!r}")
            if spec.optimizer is not None and not np.isfinite(array).all():
                raise BadCheckpoint(f"the saved {name} of {spec.name!r} holds NaN or infinity")

    def messages(self) -> Iterator[tuple[dict[str, Any], list[Array]]]:
        """Yields the fields and tensors of the messages that carry it."""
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
