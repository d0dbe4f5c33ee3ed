"""How the trainers of a job keep in step. docs/reference/modes.md has the rules."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from aiops import checks
from aiops.errors import InvalidArgument, InvalidType
from aiops.optim import SGD, Optimizer, optimizers
from aiops.protocol import TIMEOUT_SECONDS_MAX
from aiops.protocol.spec import TRAINABLE_DTYPES, Spec
from wire.frames import field

_COUNT_MAX = 1 << 40


@dataclass(frozen=True)
class _Mode:
    def __new__(cls, *args: object, **named: object) -> Self:
        checks.settings(cls.__name__, named, cls.__dataclass_fields__)
        return super().__new__(cls)

    def _count(self, setting: str, lowest: int) -> None:
        what = f"{setting} of {type(self).__name__}"
        value = checks.integer(what, getattr(self, setting), lowest, _COUNT_MAX)
        object.__setattr__(self, setting, value)


@dataclass(frozen=True)
class Sync(_Mode):
    """Every step waits for all members, and applies the mean of their gradients once.

    `max_grad_norm` clips the norm of that mean, taken over all parameters. With `eager`, a
    parameter is applied and comes back as soon as all trainers have sent it, so its array must
    be left alone from `send_grad()` to `step()`.
    """

    max_grad_norm: float | None = None
    eager: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "eager", checks.flag("eager", self.eager))
        if self.max_grad_norm is None:
            return
        norm = checks.number("max_grad_norm", self.max_grad_norm, positive=True)
        object.__setattr__(self, "max_grad_norm", norm)
        if self.eager:
            raise InvalidArgument(
                "max_grad_norm needs every gradient before any is applied, and eager=True applies "
                "them one by one: choose one of the two"
            )


@dataclass(frozen=True)
class Async(_Mode):
    """A step queues its gradients, and installs the newest values that have arrived.

    Up to `max_merge` queued steps leave as one push: their "sum", their "mean", or with "auto"
    the sum for SGD without momentum and else the mean. A push may wait `merge_wait` seconds for
    more. A step waits while `queue_size` are queued, or while it is more than `staleness` steps
    ahead of the slowest trainer. Values are fetched after every `pull_every` steps sent.
    """

    max_merge: int = 20
    queue_size: int = 20
    merge: str = "auto"
    pull_every: int = 1
    staleness: int | None = None
    merge_wait: float = 0.0

    def __post_init__(self) -> None:
        for setting in ("max_merge", "queue_size", "pull_every"):
            self._count(setting, 1)
        if self.staleness is not None:
            self._count("staleness", 0)
        checks.choice("merge of Async", self.merge, ("auto", "sum", "mean"))
        wait = checks.number("merge_wait of Async", self.merge_wait, below=TIMEOUT_SECONDS_MAX)
        object.__setattr__(self, "merge_wait", wait)


@dataclass(frozen=True)
class Geo(_Mode):
    """Trains locally. Every `every` steps, in the background, one of N trainers adds 1/N of its
    progress to the servers' value, and takes over what the others have added."""

    every: int = 100

    def __post_init__(self) -> None:
        self._count("every", 1)


@dataclass(frozen=True)
class DiLoCo(_Mode):
    """Trains locally. Every `every` steps all trainers meet, and `outer` takes the mean of their
    progress for a gradient."""

    every: int = 500
    outer: Optimizer = dataclasses.field(default=SGD(lr=0.7, momentum=0.9, nesterov=True))

    def __post_init__(self) -> None:
        self._count("every", 1)
        if not isinstance(self.outer, Optimizer):
            raise InvalidType(
                "outer of DiLoCo must be an optimizer of aiops, such as aiops.SGD(lr=0.7); "
                f"got {self.outer!r}"
            )
        optimizers.refuse_if_for_tables("what DiLoCo's outer updates", self.outer)


Mode: TypeAlias = Sync | Async | Geo | DiLoCo

# How each is named on the wire and on disk, and its settings.
_FIELDS: dict[type[Mode], tuple[str, tuple[str, ...]]] = {
    Sync: ("sync", ("max_grad_norm", "eager")),
    Async: ("async", ("max_merge", "queue_size", "merge", "pull_every", "staleness", "merge_wait")),
    Geo: ("geo", ("every",)),
    DiLoCo: ("diloco", ("every", "outer")),
}
_KINDS = {name: kind for kind, (name, _) in _FIELDS.items()}
_SUBTRACT = SGD(lr=1.0)


def has_rounds(mode: Mode) -> bool:
    return isinstance(mode, Sync | DiLoCo)


def outer_optimizer(mode: Mode, spec: Spec) -> Optimizer | None:
    """Returns the optimizer that the servers run where trainers train locally, and send `base -
    weights`. Floats without an optimizer get it too, since the user trains them by editing."""
    if isinstance(mode, Sync | Async) or spec.dtype not in TRAINABLE_DTYPES:
        return None
    return mode.outer if isinstance(mode, DiLoCo) else _SUBTRACT


def to_fields(mode: Mode) -> dict[str, Any]:
    kind, keys = _FIELDS[type(mode)]
    fields = {"kind": kind, **{key: getattr(mode, key) for key in keys}}
    if isinstance(mode, DiLoCo):
        fields["outer"] = optimizers.to_fields(mode.outer)
    return fields


def from_fields(fields: dict[str, Any]) -> Mode:
    kind = _KINDS[checks.choice("the mode", fields.get("kind"), _KINDS)]
    settings = {key: fields[key] for key in _FIELDS[kind][1] if key in fields}
    if "outer" in settings:
        settings["outer"] = optimizers.from_fields(field(fields, "outer", dict))
    return kind(**settings)
