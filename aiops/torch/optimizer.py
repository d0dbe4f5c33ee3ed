"""A torch optimizer whose update, and whose state, are on the servers."""

from __future__ import annotations

import contextlib
import math
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

import aiops
from aiops import checks
from aiops.torch import scaling
from aiops.torch.client import is_eager, is_local, trainer
from aiops.torch.local import LocalTraining
from aiops.torch.training import Scales, Training


def _shared(name: str) -> Any:
    """An attribute of the wrapped optimizer, so that a script may go through either of the two."""
    return property(
        lambda self: getattr(self._inner, name),
        lambda self, value: setattr(self._inner, name, value),
    )


class ServerOptimizer(torch.optim.Optimizer):
    """Runs `optimizer` on the servers, on the mean of all trainers' gradients. In Geo and
    DiLoCo it runs here, and the servers combine the trainers' progress.

    In Sync, gradients leave during backward, yet what is applied is what `.grad` holds at `step()`.
    `name` is the prefix of its names on the servers: by default none for a client's first, and
    then "2", "3" and so on. With `overlap_forward`, `step()` returns while the new weights are on
    their way, and whatever then reaches for one waits for it. With `store_frozen=False`, frozen
    weights stay off the servers, and every trainer must have the same ones when it calls this.
    """

    # GradScaler then calls step() even on overflow, so the other trainers learn of it.
    _step_supports_amp_scaling = True
    _commits_tables = True

    state = _shared("state")
    param_groups = _shared("param_groups")

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        client: aiops.BlockingClient | None = None,
        name: str | None = None,
        overlap_forward: bool = False,
        store_frozen: bool = True,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise aiops.InvalidType(f"model must be an nn.Module, got {type(model).__name__}")
        if not isinstance(optimizer, torch.optim.Optimizer):
            got = type(optimizer).__name__
            raise aiops.InvalidType(f"optimizer must be one of torch.optim, got {got}")
        if isinstance(optimizer, ServerOptimizer):
            optimizer = optimizer._training.optimizer
        client, overlap = trainer(client), checks.flag("overlap_forward", overlap_forward)
        store_frozen = checks.flag("store_frozen", store_frozen)
        self._inner: Any = types.SimpleNamespace()
        self._wrapped: Training | LocalTraining | None = None
        super().__init__(optimizer.param_groups, optimizer.defaults)
        kind = LocalTraining if is_local(client) else partial(Training, overlap_forward=overlap)
        self._inner, self._wrapped = optimizer, kind(model, optimizer, client, name, store_frozen)
        for hooks in [key for key in vars(optimizer) if key.endswith("_hooks") and "dict" in key]:
            setattr(self, hooks, getattr(optimizer, hooks))

    @property
    def name(self) -> str:
        return self._training.name

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Every trainer must add the same group, at the same step."""
        if self._wrapped is None:
            super().add_param_group(param_group)
            return
        self._inner.add_param_group(param_group)
        try:
            self._wrapped.follow()
        except BaseException:
            self.param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        """The hyperparameters and the state, as the wrapped optimizer would give them. State that
        is on the servers is fetched, to the CPU. One trainer may call it alone."""
        return super().state_dict() if self._wrapped is None else self._wrapped.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what `state_dict()` gave, of a `ServerOptimizer` or of a plain torch optimizer."""
        self._training.load_state_dict(state_dict)

    def clip_grad_norm_(self, max_norm: float) -> None:
        """Has the coming `step()` clip the L2 norm of the gradients, tables included. In Sync
        that is the mean over all trainers, and in the other modes this trainer's own."""
        if max_norm != math.inf:
            self._training.clip_grad_norm_(checks.number("max_norm", max_norm, positive=True))

    def flush(self) -> None:
        """The client's `flush()`, after sending what has changed in the model and the state."""
        self._training.flush()

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Inside it, backward only accumulates in `.grad`."""
        return self._training.no_sync()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the tables' gradients too, and has new parameters take the leader's values."""
        super().zero_grad(set_to_none)
        self._training.zero_grad()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        training = self._training
        found_inf, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        scale = None if scale is None else float(scale)
        if isinstance(training, LocalTraining):
            return training.step(closure, bool(found_inf), scale or 1.0)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if found_inf is not None and is_eager(training.client):
            raise aiops.InvalidArgument(
                "GradScaler cannot be used with eager=True, where a gradient is applied before "
                "its scale is known; use eager=False"
            )
        scaler = None if found_inf is None else scaling.calling_scaler()
        overflowed = found_inf is not None and (bool(found_inf) or training.tables_overflowed())
        unscaled = scaler.get_scale() if scaler is not None and scale is None else 1.0
        result = training.step(overflowed, Scales(scale or 1.0, unscaled))
        if scaler is not None:  # Another trainer may have overflowed, and all lower their scale.
            scaling.record(scaler, id(self), not result.applied)
        return loss

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps the hyperparameters and the state for `state_dict()`, and cannot train."""
        inner = types.SimpleNamespace(state=self.state, param_groups=self.param_groups)
        return {"defaults": self.defaults, "_inner": inner, "_wrapped": None}

    @property
    def _training(self) -> Training | LocalTraining:
        if self._wrapped is None:
            raise aiops.InvalidArgument(
                "this is a copy of a ServerOptimizer, which only keeps its state; make a new "
                "ServerOptimizer, and give it load_state_dict(copy.state_dict())"
            )
        return self._wrapped
