"""Which of a model's parameters an optimizer trains, and with which settings."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

import aiops
from aiops.torch.anchors import is_anchor
from aiops.torch.structure import Structure


@dataclass(eq=False)
class Owner:
    """An optimizer, as far as it matters for the names of its parameters."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    translate: Callable[[dict[str, Any]], aiops.Optimizer | None]  # A group, for the servers.
    store_frozen: bool = True
    name: str = ""
    params: dict[Tensor, None] = field(default_factory=dict)  # As last seen in the groups.

    def regroup(self) -> bool:
        """Reads the groups again, and says whether they hold other parameters now."""
        before = self.params
        self.params = {p: None for group in self.optimizer.param_groups for p in group["params"]}
        return [*map(id, before)] != [*map(id, self.params)]

    def wishes(
        self, structure: Structure, known: Container[Tensor]
    ) -> dict[Tensor, aiops.Optimizer | None]:
        """The servers' optimizer for each parameter that can train. Those that are `known` may
        have left the model."""
        wishes = {}
        for group in self.optimizer.param_groups:
            optimizer = self.translate(group)
            for param in group["params"]:
                can_train = param.is_floating_point() or param.is_complex()
                if is_anchor(param) or is_lazy(param) or not can_train:
                    continue
                if param not in structure.names and param not in known:
                    raise aiops.InvalidArgument(
                        f"the optimizer has a parameter of shape {tuple(param.shape)} that is not "
                        "in the model; pass a module that holds them all, such as an nn.ModuleDict"
                    )
                if optimizer is not None and param.is_complex():
                    raise aiops.InvalidType(
                        f"{structure.names.get(param)!r} has dtype {param.dtype}, and the servers "
                        "train only real floats; leave it out of the optimizer, or use DataParallel"
                    )
                wishes[param] = optimizer
        return wishes
