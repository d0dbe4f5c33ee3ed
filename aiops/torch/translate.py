"""Finds the servers' counterpart of a torch optimizer, or says what they lack."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

import aiops

_KINDS: dict[type, type[aiops.Optimizer]] = {
    torch.optim.SGD: aiops.SGD,
    torch.optim.Adagrad: aiops.Adagrad,
    torch.optim.RMSprop: aiops.RMSprop,
    torch.optim.Adam: aiops.Adam,
    torch.optim.AdamW: aiops.AdamW,
    torch.optim.SparseAdam: aiops.Adam,
}
_SAME_RESULT = {"foreach", "fused", "capturable"}  # They choose among torch's own kernels.
_LOCAL = "use aiops.torch.DataParallel, which runs any optimizer locally"


def kind_of(optimizer: torch.optim.Optimizer) -> type[aiops.Optimizer]:
    """The servers' optimizer that does the same. A subclass is refused: it may do anything."""
    kind = type(optimizer)
    if kind not in _KINDS:
        known = ", ".join(each.__name__ for each in _KINDS)
        raise aiops.InvalidType(
            f"the servers cannot run {kind.__module__}.{kind.__name__}, only torch.optim's "
            f"{known}; {_LOCAL}"
        )
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise aiops.InvalidArgument(
            f"the {kind.__name__} has step hooks, which would never run; register them on the "
            "ServerOptimizer instead"
        )
    return _KINDS[kind]


def registered(
    kind: type[aiops.Optimizer], defaults: dict[str, Any], group: dict[str, Any]
) -> aiops.Optimizer:
    """A group's optimizer as it is registered: without its learning rate, which each step sends."""
    values = settings(kind, group, defaults)
    kind(**values)
    del values["lr"]
    return kind(**values)


def settings(
    kind: type[aiops.Optimizer], group: dict[str, Any], defaults: dict[str, Any]
) -> dict[str, Any]:
    """A group's hyperparameters, without labels such as a scheduler's `initial_lr`."""
    known = {field.name for field in dataclasses.fields(kind)}
    implied = {"decoupled_weight_decay": kind is aiops.AdamW}
    for key in defaults.keys() - known - _SAME_RESULT:
        if group.get(key, defaults[key]) != implied.get(key, False):
            raise aiops.InvalidArgument(
                f"the servers' {kind.__name__} has no option {key}={group[key]!r}; "
                f"leave it out, or {_LOCAL}"
            )
    return {key: _plain(group[key]) for key in known & group.keys()}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, torch.Tensor) else value
