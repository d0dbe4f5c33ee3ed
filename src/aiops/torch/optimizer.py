"""A torch optimizer whose update, and whose state, are on the servers."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import aiops
from aiops.torch import translate
from aiops.torch.training import Training


class ServerOptimizer(torch.optim.Optimizer):
    """Runs `optimizer` on the servers, on the mean of all trainers' gradients.

    Gradients leave during backward, yet what is applied is what `.grad` holds at `step()`.
    `name` is the prefix of its names on the servers: by default none for a client's first, and
    then "2", "3" and so on.
    """

    # GradScaler then calls step() even on overflow, so the other trainers learn of it.
    _step_supports_amp_scaling = True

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
        kind = translate.kind_of(optimizer)
        # The groups are shared, so a scheduler that was made for `optimizer` works too.
        super().__init__(optimizer.param_groups, optimizer.defaults)
        self._training = Training(model, kind, self.param_groups, self.defaults, client, name)
        optimizer.state.clear()

    @property
    def name(self) -> str:
        return self._training.name

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Every trainer must add the same group, at the same step."""
        super().add_param_group(param_group)
        if hasattr(self, "_training"):
            try:
                self._training.add(param_group)
            except BaseException:
                self.param_groups.pop()
                raise

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the hyperparameters. The state stays on the servers, and is never rolled back."""
        translate.require_no_state(state_dict["state"])
        groups = self.param_groups
        super().load_state_dict({**state_dict, "state": {}})
        for group, loaded in zip(groups, self.param_groups, strict=True):
            group.update(loaded)
        self.param_groups = groups

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Inside it, backward only accumulates in `.grad`."""
        return self._training.no_sync()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        found_inf, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        if found_inf is not None and self._training.client.mode.eager:
            raise aiops.InvalidArgument(
                "GradScaler cannot be used with eager=True, and the servers may have applied "
                "scaled gradients already; call delete_job(), and start again with eager=False"
            )
        overflowed = found_inf is not None and bool(found_inf)
        result = self._training.step(
            self.param_groups, overflowed, 1.0 if scale is None else float(scale)
        )
        if found_inf is not None and not result.applied:
            self._tell_scaler()
        return loss

    def _tell_scaler(self) -> None:
        """Another trainer may have been the one to overflow, and all must lower their scale.
        GradScaler offers no way to say so, nor to find it, other than as our caller."""
        frame = inspect.currentframe()
        while frame is not None:
            if isinstance(scaler := frame.f_locals.get("self"), torch.amp.GradScaler):
                for found in scaler._found_inf_per_device(self).values():
                    found.fill_(1)
                return
            frame = frame.f_back
