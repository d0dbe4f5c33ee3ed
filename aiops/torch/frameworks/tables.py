"""Steps and saves tables for a framework, which knows only of optimizers and state dicts."""

from __future__ import annotations

import os
from typing import Any

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

import aiops
from aiops.torch import scaling, stepping
from aiops.torch.anchors import is_anchor
from aiops.torch.table_module import TableModule

FOLDER = "aiops_tables"  # In a checkpoint that is a folder.


def clients_in(model: nn.Module) -> dict[str, aiops.BlockingClient]:
    """The client of each of the model's tables, but for those that are only read."""
    return {module.name: module.client for module in _trained(model)}


def save_if_large(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Rank 0 writes a checkpoint of aiops, if a table is too large for a state dict."""
    for module in _trained(model):
        if module.client.rank == 0 and not module._state.fits():
            module.client.save(folder)
            return


def load_if_saved(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Every trainer calls it before it loads the state dict, which checks that the rows match."""
    if (clients := clients_in(model)) and os.path.isdir(folder):
        next(iter(clients.values())).load(folder, only=sorted(clients))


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


def _trained(model: nn.Module) -> list[TableModule]:
    return [each for each in model.modules() if isinstance(each, TableModule) and each._is_trainer]
