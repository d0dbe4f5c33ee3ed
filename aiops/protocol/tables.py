"""What a table is: its name, width, optimizer, first values and limits."""

from __future__ import annotations

import dataclasses
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiops import checks
from aiops.errors import InvalidArgument, InvalidType, Mismatch
from aiops.optim import Optimizer, optimizers
from aiops.protocol import PARAMETERS_MAX
from aiops.protocol.placement import Placement, stable_hash
from aiops.protocol.spec import FLOAT32, Spec
from wire import Array, WireError
from wire.frames import field

DIM_MAX = 1 << 16
TABLE_IDS = range(PARAMETERS_MAX, PARAMETERS_MAX + 4096)  # Those of parameters come before.
_MAGNITUDE_MAX = 1e30  # Leaves room below float32's limit for any draw.


@dataclass(frozen=True)
class Normal:
    """First values from a normal distribution."""

    std: float = 0.01
    mean: float = 0.0

    def __post_init__(self) -> None:
        std = checks.number("std of Normal", self.std, below=_MAGNITUDE_MAX)
        object.__setattr__(self, "std", std)
        object.__setattr__(self, "mean", _signed("mean of Normal", self.mean))


@dataclass(frozen=True)
class Uniform:
    """First values spread evenly from `low` to `high`."""

    low: float
    high: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "low", _signed("low of Uniform", self.low))
        object.__setattr__(self, "high", _signed("high of Uniform", self.high))
        if self.low > self.high:
            raise InvalidArgument(
                f"low of Uniform must be at most high, got {self.low} and {self.high}; swap them"
            )


@dataclass(frozen=True)
class Zeros:
    """First values of zero."""


Init = Normal | Uniform | Zeros
# How each is named on the wire and on disk, and its settings.
_INIT_FIELDS: dict[type[Init], tuple[str, tuple[str, ...]]] = {
    Normal: ("Normal", ("std", "mean")),
    Uniform: ("Uniform", ("low", "high")),
    Zeros: ("Zeros", ()),
}
_INITS = {name: kind for kind, (name, _) in _INIT_FIELDS.items()}
_RANGES = {
    "dim": (1, DIM_MAX),
    "seed": (0, 2**64 - 1),
    "min_count": (1, 2**31 - 1),
    "ttl_steps": (1, 2**32),
    "max_rows": (1, 2**63 - 1),
    "max_candidates": (1, 2**32),
}
_LIMITS = "min_count", "ttl_steps", "max_rows", "max_candidates"


@dataclass(frozen=True)
class TableSpec:
    """Rows of `dim` float32 values. Without an optimizer they can only be assigned.

    An id gets a row once it has occurred `min_count` times in gradients. About `max_candidates`
    ids are counted at a time, at 12 bytes each; beyond that, those seen longest ago start over.
    A row goes after `ttl_steps` of the table's steps without an update, and those updated longest
    ago go when a server has more than its share of `max_rows`.
    """

    name: str
    dim: int
    optimizer: Optimizer | None = None
    init: Init = dataclasses.field(default_factory=Normal)
    seed: int = 0
    min_count: int = 1
    ttl_steps: int | None = None
    max_rows: int | None = None
    max_candidates: int = 1 << 20

    def __post_init__(self) -> None:
        checks.name("a table's name", self.name)
        if self.optimizer is not None and not isinstance(self.optimizer, Optimizer):
            raise InvalidType(
                f"the optimizer of table {self.name!r} must be one of aiops, such as "
                f"aiops.Adagrad(lr=0.05), or None; got {self.optimizer!r}"
            )
        if type(self.init) not in _INITS.values():
            raise InvalidType(
                f"init of table {self.name!r} must be aiops.Normal(std), aiops.Uniform(low, high) "
                f"or aiops.Zeros(), got {type(self.init).__name__}; assign rows to give them "
                "values of your own"
            )
        for key, (lowest, highest) in _RANGES.items():
            value = getattr(self, key)
            if value is not None or key not in ("ttl_steps", "max_rows"):
                value = checks.integer(f"{key} of table {self.name!r}", value, lowest, highest)
                object.__setattr__(self, key, value)

    def difference(self, other: TableSpec, *, later_run: bool) -> str | None:
        """Names a setting in which `other` does not match this, the stored table. It may leave out
        the seed, and the optimizer along with the limits. A `later_run` may have other limits and
        hyperparameters, or a first optimizer."""
        aspects = ["dim", "init"]
        if other.seed != default_seed(other.name):
            aspects.append("seed")
        only_reads = other.optimizer is None and self.optimizer is not None
        if not (later_run or only_reads):
            aspects += ["optimizer", *_LIMITS]
        elif self.optimizer and not (
            only_reads or optimizers.can_tune(self.optimizer, other.optimizer)
        ):
            aspects.append("optimizer")
        return next((key for key in aspects if getattr(self, key) != getattr(other, key)), None)

    def require_same(self, other: TableSpec, *, later_run: bool = False) -> None:
        if (aspect := self.difference(other, later_run=later_run)) is not None:
            raise Mismatch(
                f"table {self.name!r} was created with {aspect} {getattr(self, aspect)}, got "
                f"{getattr(other, aspect)}; create it the same way everywhere, or use another name "
                "or job"
            )

    def with_settings_of(self, later: TableSpec) -> TableSpec:
        """Returns this table as a later run has it. One that only reads it changes nothing."""
        if later.optimizer is None and self.optimizer is not None:
            return self
        return dataclasses.replace(self, **{k: getattr(later, k) for k in ("optimizer", *_LIMITS)})

    def to_fields(self) -> dict[str, Any]:
        kind, keys = _INIT_FIELDS[type(self.init)]
        return {
            "name": self.name,
            **{key: getattr(self, key) for key in _RANGES},
            "optimizer": self.optimizer and optimizers.to_fields(self.optimizer),
            "init": {"kind": kind, "settings": {key: getattr(self.init, key) for key in keys}},
        }

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> TableSpec:
        optimizer = None
        if fields.get("optimizer") is not None:
            optimizer = optimizers.from_fields(field(fields, "optimizer", dict))
        described = field(fields, "init", dict)
        kind = _INITS[checks.choice("a table's init", described.get("kind"), _INITS)]
        try:
            init = kind(**field(described, "settings", dict))
        except TypeError as error:
            raise WireError(f"bad settings for {kind.__name__}: {error}") from None
        sizes: dict[str, Any] = {key: fields.get(key) for key in _RANGES}
        return cls(field(fields, "name", str), optimizer=optimizer, init=init, **sizes)


def default_seed(name: str) -> int:
    """Returns the seed of a table that is given none, so that two tables start differently."""
    name = checks.name("a table's name", name)
    return stable_hash(name)


class TablePlacement(Placement):
    """A table has one block on every shard, whose rows come and go."""

    def __init__(self, id: int, table: TableSpec, shards: int) -> None:
        super().__init__(
            id, Spec(table.name, (shards, table.dim), FLOAT32, None), np.arange(shards)
        )
        self.table, self.optimizer = table, table.optimizer

    def follow(self, moved: Placement) -> None:
        """Takes another number of shards, and so of blocks."""
        optimizer = self.optimizer
        super().__init__(self.id, moved.spec, moved.owners)
        self.optimizer = optimizer


def flat_rows(values: Array, count: int, dim: int) -> Array:
    """Returns `count` float32 rows as the kernels take them, copied only if need be."""
    if values.dtype != np.float32:
        raise InvalidType(f"a table's rows must be float32, got {values.dtype}; convert them")
    if values.size != count * dim or (values.ndim > 1 and values.shape[-1] != dim):
        raise Mismatch(f"{count} ids need {count} rows of {dim} values, got shape {values.shape}")
    return _plain(values)


def flat_integers(values: Array, count: int | None = None) -> Array:
    """Returns int64 ids, or the `count` numbers that go with them, as the kernels take them."""
    if values.dtype != np.int64:
        raise InvalidType(f"a table's ids and counts must be int64, got {values.dtype}")
    if count is not None and values.size != count:
        raise Mismatch(f"{count} ids need one number each, got {values.size}")
    return _plain(values)


def _plain(array: Array) -> Array:
    return (array if array.flags.carray else array.copy()).reshape(-1)


def _signed(what: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InvalidType(f"{what} must be a number, got {type(value).__name__}")
    number: Any = value
    if not abs(number) < _MAGNITUDE_MAX:
        raise InvalidArgument(f"{what} must be within {_MAGNITUDE_MAX:g} of zero, got {value!r}")
    return float(value)
