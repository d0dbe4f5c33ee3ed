"""The step of a `ServerOptimizer` in Geo and DiLoCo, where the script's optimizer runs here."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import aiops
from aiops.torch.clipping import shrinkage
from aiops.torch.frameworks import plain_trainer
from aiops.torch.state import tensor_of
from aiops.torch.wrapped import WrappedOptimizer

_OUTER = "outer"  # The key, in `state_dict()`, of the state of DiLoCo's outer optimizer.


class LocalTraining(WrappedOptimizer):
    """To the client, the optimizer's work is an edit of the registered arrays."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        client: aiops.BlockingClient,
        name: str | None,
        store_frozen: bool,
    ) -> None:
        super().__init__(model, optimizer, client, name, lambda _: None, store_frozen)
        self._max_norm = math.inf

    def state_dict(self) -> dict[str, Any]:
        state = self.optimizer.state_dict()
        if isinstance(self.client.mode, aiops.DiLoCo):
            with contextlib.suppress(aiops.ClientClosed):  # The local state is still of use.
                state[_OUTER] = self._outer_state()
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        plain_trainer.adapt(self.client)
        self.optimizer.load_state_dict({k: v for k, v in state_dict.items() if k != _OUTER})
        self.zero_grad()
        client, outer = self.client, state_dict.get(_OUTER)
        if outer is not None and isinstance(client.mode, aiops.DiLoCo) and self._edits.count:
            names = self._names()
            for index, entry in self._outer_state().items():
                if index in outer and not _same(entry, outer[index]):
                    state = {f"{_OUTER}.{key}": value for key, value in outer[index].items()}
                    client.assign_state(names[index], state)

    def clip_grad_norm_(self, max_norm: float) -> None:
        self._max_norm = min(self._max_norm, max_norm)

    def step(self, closure: Callable[[], Any] | None, skip: bool, scale: float) -> Any:
        """A skipped step counts too, or the trainers of DiLoCo would meet at different steps."""
        if closure is not None:  # Its forward pass is still to come.
            self.follow()
        fault, loss = self.begin_step(), None
        self._edits.send()
        if not (skip := skip or bool(fault)):
            loss = self._step_locally(closure, scale)
        self._max_norm = math.inf
        self._edits.take_for_progress()
        self.commit(lambda: self.client.step(skip=skip))
        if fault:
            raise aiops.InvalidArgument(fault)
        return loss

    def _step_locally(self, closure: Callable[[], Any] | None, scale: float) -> Any:
        if closure is None:
            self._unscale_and_clip(scale)
            return self.optimizer.step()

        def closure_then_clip() -> Any:
            loss = closure()
            self.follow()  # It may have unfrozen weights.
            self._unscale_and_clip(scale)
            return loss

        return self.optimizer.step(closure_then_clip)

    def _unscale_and_clip(self, scale: float) -> None:
        if self._max_norm < math.inf:
            scale *= shrinkage(self.gradient_norm() / scale, self._max_norm)
        for slot in self.slots() if scale != 1 else ():
            if slot.param.grad is not None:
                slot.param.grad.detach().div_(scale)

    def _names(self) -> dict[int, str]:
        """By each parameter's index in `state_dict()`."""
        params = (param for group in self.optimizer.param_groups for param in group["params"])
        slots = enumerate(map(self._registry.slots.get, params))
        return {index: slot.name for index, slot in slots if slot and slot.owner == self.name}

    def _outer_state(self) -> dict[int, dict[str, Tensor]]:
        names, prefix = self._names(), f"{_OUTER}."
        stored = self.client.pull_state(list(names.values()), skip_frozen=True)
        return {
            index: {
                key.removeprefix(prefix): tensor_of(np.asarray(value))
                for key, value in stored.get(name, {}).items()
                if key.startswith(prefix)
            }
            for index, name in names.items()
        }


def _same(a: dict[str, Tensor], b: dict[str, Tensor]) -> bool:
    return a.keys() == b.keys() and all(a[key].equal(b[key].cpu()) for key in a)
