"""Checks the arguments of `set_hyperparameters()`."""

from __future__ import annotations

from typing import Any

from aiops.client.modes.stepper import Changes
from aiops.errors import InvalidArgument
from aiops.optim import Optimizer, optimizers
from aiops.protocol.placement import Placement


def checked_changes(placements: list[Placement], values: dict[str, Any], name: object) -> Changes:
    """Returns the checked values for each group of parameters that share an optimizer."""
    identical: dict[int, list[Placement]] = {}  # Hashing an optimizer costs a call.
    for placement in placements:
        identical.setdefault(id(placement.optimizer), []).append(placement)
    groups: dict[Optimizer, list[Placement]] = {}
    for group in identical.values():
        if (shared := group[0].optimizer) is not None:
            groups.setdefault(shared, []).extend(group)
    known = dict.fromkeys(key for optimizer in groups for key in optimizers.settings(optimizer))
    for key in values.keys() - known.keys():
        whose = "the registered parameters" if name is None else repr(name)
        raise InvalidArgument(
            f"no optimizer of {whose} has a hyperparameter {key!r}; "
            f"there are: {', '.join(known) or 'none'}"
        )
    changes = []
    for optimizer, group in groups.items():
        own = {key: values[key] for key in values.keys() & optimizers.settings(optimizer)}
        if own:
            settings = optimizers.settings(optimizers.tuned(optimizer, own))
            changes.append((group, {key: settings[key] for key in sorted(own)}))
    return changes
