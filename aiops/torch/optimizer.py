"""A torch optimizer whose update, and whose state, are on the servers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import aiops
from aiops.torch import scaling, translate
from aiops.torch.client import trainer
from aiops.torch.early import is_eager
from aiops.torch.local import LocalTraining
from aiops.torch.training import Training


class ServerOptimizer(torch.optim.Optimizer):
    """Runs `optimizer` on the servers, on the mean of all trainers' gradients. In Geo and
    DiLoCo it runs here, and the servers combine the trainers' progress.

    In Sync, gradients leave during backward, yet what is applied is what `.grad` holds at `step()`.
    `name` is the prefix of its names on the servers: by default none for a client's first, and
    then "2", "3" and so on.
    """

    # GradScaler then calls step() even on overflow, so the other trainers learn of it.
    _step_supports_amp_scaling = True
    _commits_tables = True

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        client: aiops.BlockingClient | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise aiops.InvalidType(f"model must be an nn.Module, got {type(model).__name__}")
        if not isinstance(optimizer, torch.optim.Optimizer):
            got = type(optimizer).__name__
            raise aiops.InvalidType(f"optimizer must be one of torch.optim, got {got}")
        client = trainer(client)
        is_local = isinstance(client.mode, aiops.Geo | aiops.DiLoCo)
        kind = None if is_local else translate.kind_of(optimizer)
        # The groups are shared, so a scheduler that was made for `optimizer` works too.
        super().__init__(optimizer.param_groups, optimizer.defaults)
        self._training: Training | LocalTraining
        if kind is None:
            self._training = LocalTraining(model, optimizer, client, name)
            self.param_groups, self.state = optimizer.param_groups, optimizer.state
        else:
            self._training = Training(model, kind, self.param_groups, self.defaults, client, name)
            optimizer.state.clear()

    @property
    def name(self) -> str:
        return self._training.name

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Every trainer must add the same group, at the same step."""
        if isinstance(training := getattr(self, "_training", None), LocalTraining):
            training.optimizer.add_param_group(param_group)
        else:
            super().add_param_group(param_group)
        if hasattr(self, "_training"):
            try:
                self._training.add(param_group)
            except BaseException:
                self.param_groups.pop()
                raise

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the hyperparameters. State that is on the servers is never rolled back."""
        if isinstance(self._training, LocalTraining):
            (local := self._training.optimizer).load_state_dict(state_dict)
            self.param_groups, self.state = local.param_groups, local.state
            return
        translate.require_no_state(state_dict["state"])
        groups = self.param_groups
        super().load_state_dict({**state_dict, "state": {}})
        for group, loaded in zip(groups, self.param_groups, strict=True):
            group.update(loaded)
        self.param_groups = groups

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self._training, LocalTraining):
            return self._training.optimizer.state_dict()
        return super().state_dict()

    def flush(self) -> None:
        """The client's `flush()`, with the model's buffers."""
        self._training.flush()

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Inside it, backward only accumulates in `.grad`."""
        return self._training.no_sync()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the tables' gradients too."""
        super().zero_grad(set_to_none)
        if isinstance(self._training, Training):
            self._training.drop_table_gradients()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        found_inf, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        if isinstance(self._training, LocalTraining):
            return self._training.step(
                closure, bool(found_inf), 1.0 if scale is None else float(scale)
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if found_inf is not None and is_eager(self._training.client):
            raise aiops.InvalidArgument(
                "GradScaler cannot be used with eager=True, and the servers may have applied "
                "scaled gradients already; call delete_job(), and start again with eager=False"
            )
        scaler = None if found_inf is None else scaling.calling_scaler()
        overflowed = found_inf is not None and (
            bool(found_inf) or self._training.tables_overflowed()
        )
        # `unscale_()` reaches the parameters' gradients, but not the tables'.
        table_scale = scaler.get_scale() if scaler is not None and scale is None else 1.0
        result = self._training.step(
            self.param_groups, overflowed, 1.0 if scale is None else float(scale), table_scale
        )
        if scaler is not None:  # Another trainer may have overflowed, and all lower their scale.
            scaling.record(scaler, id(self), not result.applied)
        return loss
