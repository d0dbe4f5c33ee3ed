"""The optimizers' settings, with the names and defaults of torch.optim."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from aiops import checks
from aiops.errors import InvalidArgument, InvalidType
from wire import WireError
from wire.frames import field


@dataclass(frozen=True)
class Optimizer:
    """The base of the optimizers. It cannot be extended: the update runs on the servers."""

    def __new__(cls, *args: object, **named: object) -> Self:
        checks.settings(cls.__name__, named, cls.__dataclass_fields__)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if type(self) not in _KINDS.values():
            raise InvalidType(f"the servers know only these optimizers: {', '.join(_KINDS)}")
        for setting in dataclasses.fields(self):
            what, value = f"{setting.name} of {type(self).__name__}", getattr(self, setting.name)
            object.__setattr__(self, setting.name, _CHECKS[str(setting.type)](what, value))


@dataclass(frozen=True)
class SGD(Optimizer):
    """b = momentum * b + (1 - dampening) * g, starting from b = g; w -= lr * b."""

    lr: float = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    _: KW_ONLY
    maximize: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (self.momentum == 0 or self.dampening != 0):
            raise InvalidArgument(
                "nesterov=True needs a momentum above 0 and no dampening, got "
                f"momentum={self.momentum} and dampening={self.dampening}"
            )


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """s += g * g; w -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)."""

    lr: float = 1e-2
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    _: KW_ONLY
    maximize: bool = False


@dataclass(frozen=True)
class RMSprop(Optimizer):
    """v = alpha * v + (1 - alpha) * g * g; w -= lr * g / (sqrt(v) + eps)."""

    lr: float = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False
    _: KW_ONLY
    maximize: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha > 1:
            raise InvalidArgument(f"alpha of RMSprop must be at most 1, got {self.alpha}")


@dataclass(frozen=True)
class Adam(Optimizer):
    """w -= lr * m / (sqrt(v) + eps), for bias-corrected running means m of g and v of g * g."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False
    _: KW_ONLY
    maximize: bool = False
    decoupled_weight_decay: bool = False


@dataclass(frozen=True)
class AdamW(Optimizer):
    """w *= 1 - lr * weight_decay, then Adam's update."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 1e-2
    amsgrad: bool = False
    _: KW_ONLY
    maximize: bool = False


@dataclass(frozen=True)
class RowwiseAdagrad(Optimizer):
    """Adagrad with one sum for each row: s += mean(g * g). For tables only."""

    lr: float = 1e-2
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    _: KW_ONLY
    maximize: bool = False


@dataclass(frozen=True)
class FTRL(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013), whose `l1` makes weights exactly zero. For tables only.

    z += g - (sqrt(n + g * g) - sqrt(n)) / lr * w; n += g * g;
    w = 0 if |z| <= l1, else (sign(z) * l1 - z) / ((beta + sqrt(n)) / lr + l2).

    z starts at -w * beta / lr, which centres the search on the row's first value and not on zero.
    After `assign()` or a change of settings, it goes on from the weights as they are.
    """

    lr: float = 0.1
    l1: float = 0.0
    l2: float = 0.0
    beta: float = 1.0
    _: KW_ONLY
    maximize: bool = False


def refuse_if_for_tables(name: str, optimizer: Optimizer | None) -> None:
    if isinstance(optimizer, RowwiseAdagrad | FTRL):
        raise InvalidType(
            f"{type(optimizer).__name__} is for tables, and {name!r} is a parameter; "
            "use create_table(), or another optimizer such as Adagrad"
        )


def _check_betas(what: str, value: object) -> tuple[float, ...]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise InvalidType(f"{what} must be a pair of numbers, got {type(value).__name__}")
    return tuple(checks.number(what, beta, below=1) for beta in value)


_CHECKS: dict[str, Any] = {
    "float": checks.number,
    "bool": checks.flag,
    "tuple[float, float]": _check_betas,
}
_KINDS: dict[str, type[Optimizer]] = {
    kind.__name__: kind for kind in (SGD, Adagrad, RMSprop, Adam, AdamW, RowwiseAdagrad, FTRL)
}


def settings(optimizer: Optimizer) -> dict[str, Any]:
    """Returns the constructor's arguments, whose names are public, and are stored and sent."""
    return {key: getattr(optimizer, key) for key in optimizer.__dataclass_fields__}


def tuned(optimizer: Optimizer, changes: Mapping[str, Any]) -> Optimizer:
    """Returns a copy with other hyperparameters. Those that shape the state cannot change."""
    kind, current = type(optimizer), settings(optimizer)
    for key in changes:
        if key not in current:
            raise InvalidArgument(
                f"{kind.__name__} has no hyperparameter {key!r}; it has {', '.join(current)}"
            )
    result = kind(**{**current, **changes})
    for key in changes:
        old, new = current[key], getattr(result, key)
        if old != new and _is_fixed(key, old):
            raise InvalidArgument(
                f"{key} of {kind.__name__} is fixed at registration: it is {old}, got {new}"
            )
    return _interned(result)


def can_tune(optimizer: Optimizer | None, into: Optimizer | None) -> bool:
    """Says whether the two differ at most in hyperparameters that `tuned()` may change."""
    if optimizer is None or into is None or type(optimizer) is not type(into):
        return optimizer is into
    fixed = {key: value for key, value in settings(optimizer).items() if _is_fixed(key, value)}
    return fixed.items() <= settings(into).items()


def _is_fixed(key: str, value: object) -> bool:
    return isinstance(value, bool) or key == "initial_accumulator_value"


def to_fields(optimizer: Optimizer) -> dict[str, Any]:
    return {"kind": type(optimizer).__name__, "settings": settings(optimizer)}


@functools.lru_cache(maxsize=64)
def _interned(optimizer: Optimizer) -> Optimizer:
    """Returns one object for equal optimizers, so that comparing a model's costs nothing."""
    return optimizer


def from_fields(fields: dict[str, Any]) -> Optimizer:
    kind = _KINDS[checks.choice("the optimizer", fields.get("kind"), _KINDS)]
    try:
        return _interned(kind(**field(fields, "settings", dict)))
    except TypeError as error:
        raise WireError(f"bad settings for {kind.__name__}: {error}") from None
