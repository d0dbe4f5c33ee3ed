"""A `ServerOptimizer` in Geo and DiLoCo, where the user's own optimizer trains on this side."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import aiops
from aiops.torch.bound_model import BoundModel
from aiops.torch.early import Slot


class LocalTraining(BoundModel):
    """To the client, the optimizer's work is an edit of the registered arrays."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        client: aiops.BlockingClient,
        name: str | None,
    ) -> None:
        self.optimizer = optimizer
        self._memory: dict[Tensor, Tensor] = {}
        super().__init__(model, client, name, [(group, None) for group in optimizer.param_groups])

    def add(self, group: dict[str, Any]) -> None:
        self._require_in_model(group)
        self._register_group(group, None)

    def step(self, closure: Callable[[], Any] | None, skip: bool, scale: float) -> Any:
        """A skipped step counts too, or the trainers of DiLoCo would meet at different steps."""
        self._require_not_taken_over()
        loss = None
        if not skip:
            for param in self._trained if scale != 1 else ():
                if param.grad is not None:
                    param.grad.div_(scale)
            loss = self.optimizer.step() if closure is None else self.optimizer.step(closure)
        for slot in (*self._trained.values(), *self._untrained):
            if slot.moved and not slot.taken_over:
                self._follow(slot)
        self._offer_buffers()
        self.client.step(skip=skip)
        self._take_buffers()
        return loss

    def _bind(self, slot: Slot) -> None:
        super()._bind(slot)
        self._memory[slot.param] = slot.param.data

    def _follow(self, slot: Slot) -> None:
        """Some optimizers assign to `.data`. Registering again would lose their progress."""
        old, new = self._memory[slot.param], slot.param.data
        if (old.device, old.dtype, old.shape) == (new.device, new.dtype, new.shape):
            slot.param.data = old.copy_(new)
        else:
            self.client.register(slot.name, slot.param)
            self._memory[slot.param] = new
        slot.remember()
