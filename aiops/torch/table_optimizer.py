"""The torch optimizer through which schedulers reach tables."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch

import aiops


class TableOptimizer(torch.optim.Optimizer):
    """Has a param group for each table, whose settings the next commit sends. It updates nothing.

    A table's group is one dict, which all optimizers that have the table share.
    """

    # A GradScaler would otherwise demand gradients, and a commit leaves none.
    _step_supports_amp_scaling = True

    def __init__(self, groups: list[dict[str, Any]], settings: list[set[str]]) -> None:
        """`settings` has the names of each group's hyperparameters."""
        self.names: list[str] = [group["name"] for group in groups]
        self._settings = settings
        # OneCycleLR and CyclicLR look here for what they may set in every group.
        super().__init__(groups, {key: groups[0][key] for key in set.intersection(*settings)})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Is not needed. As after any local optimizer's step, `zero_grad()` then spares the
        gradients so far. They are committed with the settings of this moment."""
        with torch.enable_grad():
            return None if closure is None else closure()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if len(self.param_groups) == len(self.names):
            raise aiops.InvalidArgument(
                f"the torch_optimizer() of {self.names} trains nothing itself, so it takes no "
                "other parameters; give them an optimizer of their own"
            )
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the settings and a scheduler's marks. The rows' state is in the module's."""
        groups, saved = self.param_groups, self._matched(state_dict)
        indexed = [{**each, "params": []} for each in saved]
        self.param_groups = [{"params": []} for _ in groups]  # Modules may share a table anew.
        try:
            super().load_state_dict({**state_dict, "param_groups": indexed})
            for name, group, loaded in zip(self.names, groups, self.param_groups, strict=True):
                group.update(loaded, name=name, params=group["params"])
        finally:
            self.param_groups = groups

    def __getstate__(self) -> NoReturn:
        raise aiops.InvalidType(
            f"the torch_optimizer() of {self.names} cannot be copied or pickled, as a copy would "
            "reach no table; copy or save its state_dict(), and the scheduler's"
        )

    def _matched(self, state_dict: dict[str, Any]) -> list[dict[str, Any]]:
        """Returns a saved group for each table: by name, or in order if tables were renamed."""
        saved: list[dict[str, Any]] = state_dict["param_groups"]
        by_name = {group.get("name"): group for group in saved}
        if len(saved) != len(self.names):
            raise aiops.Mismatch(
                f"the state dict has {len(saved)} param groups, {[*by_name]}, and this optimizer "
                f"has {len(self.names)}, {self.names}; load it into that of the same tables"
            )
        if any(state_dict["state"].values()):
            raise aiops.Mismatch(
                f"the state dict has optimizer state, and that of {self.names} is on the servers; "
                "load it with the module's load_state_dict(), and here pass state={}"
            )
        if by_name.keys() == set(self.names):
            saved = [by_name[name] for name in self.names]
        for name, settings, group in zip(self.names, self._settings, saved, strict=True):
            if missing := sorted(settings - group.keys()):
                raise aiops.Mismatch(
                    f"the optimizer of table {name!r} has {missing[0]}, and the state dict has "
                    f"only {', '.join(group)}; load that of the same kind of optimizer"
                )
        return saved
