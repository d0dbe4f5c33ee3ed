"""What a parameter is: its name, shape, dtype and optimizer."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiops import checks
from aiops.errors import InvalidType, LimitExceeded, Mismatch
from aiops.optim import Optimizer, optimizers
from aiops.protocol import DIMENSIONS_MAX
from wire import BFLOAT16, DType, WireError
from wire.dtypes import CODES, DTYPES
from wire.frames import field, items

FLOAT16, FLOAT32, FLOAT64, INT64 = (np.dtype(code) for code in ("f2", "f4", "f8", "i8"))
TRAINABLE_DTYPES = (FLOAT32, FLOAT64, FLOAT16, BFLOAT16)
PARAMETER_BYTES_MAX = 256 << 30


def sum_dtype(dtype: DType) -> DType:
    """Returns the dtype that sums and master weights of this dtype are kept in."""
    return FLOAT32 if dtype in (FLOAT16, BFLOAT16) else dtype


@dataclass(frozen=True)
class Spec:
    """What all trainers must agree on about a parameter."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    optimizer: Optimizer | None

    def __post_init__(self) -> None:
        checks.name("a parameter's name", self.name)
        if self.optimizer is not None and not isinstance(self.optimizer, Optimizer):
            raise InvalidType(
                f"the optimizer of {self.name!r} must be one of aiops, such as aiops.SGD(lr=0.1), "
                f"or None; got {self.optimizer!r}"
            )
        optimizers.refuse_if_for_tables(self.name, self.optimizer)
        if self.optimizer is not None and self.dtype not in TRAINABLE_DTYPES:
            raise InvalidType(
                f"{self.name!r} has dtype {self.dtype}, and an optimizer needs float32, float64, "
                "float16 or bfloat16; convert it, or register it without an optimizer"
            )
        if len(self.shape) > DIMENSIONS_MAX or self.nbytes > PARAMETER_BYTES_MAX:
            raise LimitExceeded(
                f"{self.name!r} has {len(self.shape)} dimensions and {self.nbytes} bytes, and the "
                f"limits are {DIMENSIONS_MAX} and {PARAMETER_BYTES_MAX}; split it"
            )

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def require_same(self, other: Spec, *, retuned: bool = False) -> None:
        """Raises unless `other` matches this, the first registration. With `retuned`, its
        hyperparameters may differ."""
        tunable = retuned and optimizers.can_tune(self.optimizer, other.optimizer)
        for aspect in ("shape", "dtype") if tunable else ("shape", "dtype", "optimizer"):
            first, second = getattr(self, aspect), getattr(other, aspect)
            if first != second:
                raise Mismatch(
                    f"{self.name!r} is registered with {aspect} {first}, got {second}; register "
                    "it the same way everywhere, or use another name or job"
                )

    def to_fields(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "shape": self.shape,
            "dtype": CODES[self.dtype],
            "optimizer": self.optimizer and optimizers.to_fields(self.optimizer),
        }

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Spec:
        shape, code = tuple(items(fields, "shape", int)), field(fields, "dtype", str)
        if code not in DTYPES or len(shape) > 64 or not all(0 <= n < 1 << 48 for n in shape):
            raise WireError("a parameter needs a known dtype code and a possible shape")
        optimizer = None
        if fields.get("optimizer") is not None:
            optimizer = optimizers.from_fields(field(fields, "optimizer", dict))
        return cls(field(fields, "name", str), shape, DTYPES[code], optimizer)
