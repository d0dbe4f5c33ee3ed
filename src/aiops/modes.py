"""How the trainers of a job keep in step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from aiops import checks
from aiops.errors import InvalidArgument
from wire.frames import field


@dataclass(frozen=True)
class Sync:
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


def to_fields(mode: Sync) -> dict[str, Any]:
    return {"kind": "sync", "max_grad_norm": mode.max_grad_norm, "eager": mode.eager}


def from_fields(fields: dict[str, Any]) -> Sync:
    checks.choice("the mode", fields.get("kind"), ["sync"])
    return Sync(fields.get("max_grad_norm"), field(fields, "eager", bool))
