"""Calls `aiops.torch.step()` for a framework whose loop knows only of its optimizers."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

import aiops
from aiops.torch import scaling, stepping
from aiops.torch.anchors import is_anchor
from aiops.torch.table_module import TableModule


def clients_in(model: nn.Module) -> dict[str, aiops.BlockingClient]:
    """The client of each of the model's tables, but for those that are only read."""
    modules = (module for module in model.modules() if isinstance(module, TableModule))
    return {module.name: module.client for module in modules if module._is_trainer}


def is_stepped_by(optimizer: Optimizer, model: nn.Module) -> bool:
    """Says whether the model has tables, and the optimizer any of the model's parameters."""
    params = {param for group in optimizer.param_groups for param in group["params"]}
    return any(map(is_anchor, model.parameters())) and not params.isdisjoint(model.parameters())


def commit_with(
    optimizer: Optimizer, scaler: GradScaler | None, client: aiops.BlockingClient
) -> None:
    """From now on, each step of this local optimizer commits the tables' gradients too."""
    if getattr(optimizer, "_steps_tables", False):
        return
    vars(optimizer)["_steps_tables"] = True
    if scaler is None or not scaler.is_enabled():

        def commit(*_: object) -> None:
            stepping.step(client=client)

        optimizer.register_step_post_hook(commit)
        return
    scaled_step = scaler.step

    # No hook of the optimizer will do: after an overflow the scaler does not call it.
    def step(stepped: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if stepped is optimizer:
            if id(stepped) not in scaling.owners(scaler):
                scaler.unscale_(stepped)
            stepping.step(scaler, client=client)
        return scaled_step(stepped, *args, **kwargs)

    vars(scaler)["step"] = step
