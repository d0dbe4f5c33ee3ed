"""What a `ServerOptimizer` does in every mode: it follows its model, and steps the client."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import aiops
from aiops.torch import bindings
from aiops.torch.clipping import norm_of
from aiops.torch.owner import Owner
from aiops.torch.slots import Slot, named


class WrappedOptimizer:
    """Apart from `ServerOptimizer`, which frameworks subclass and whose attributes they copy."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        client: aiops.BlockingClient,
        name: str | None,
        translate: Callable[[dict[str, Any]], aiops.Optimizer | None],
        store_frozen: bool,
    ) -> None:
        self.client, self.optimizer, self.paused = client, optimizer, False
        self._bindings = bindings.of(client)
        self._owner = Owner(model, optimizer, translate, store_frozen)
        self._registry, self._edits = self._bindings.registry, self._bindings.registry.edits
        self._bindings.add(self._owner, name)
        self.name = self._owner.name

    def slots(self) -> list[Slot]:
        return self._registry.slots_of(self._owner.params)

    def follow(self) -> list[Slot]:
        return self._bindings.follow()

    def zero_grad(self) -> None:
        """A forward pass comes next, and should use the weights that the job has."""
        self.follow()
        if self.client.joined_late:
            self._edits.send()

    def begin_step(self) -> str | None:
        """Follows the model. If the gradients come from weights that the job lacks, says so."""
        overwritten = self.follow()
        self._bindings.require_own(self._owner)
        self._bindings.check_frozen()
        if not overwritten or self.client.joined_late:
            return None
        return (
            f"{named(overwritten)} is new, and this step's forward pass used other values for it "
            "than the leader's, so the step was skipped; after changing the model, call "
            "optimizer.zero_grad() before the next forward pass"
        )

    def flush(self) -> None:
        self.follow()
        self._bindings.check_frozen()
        self._bindings.describe_changes()
        self.client.flush()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before

    def gradient_norm(self) -> float:
        return norm_of(grad for slot in self.slots() if (grad := slot.param.grad) is not None)

    def commit(self, step: Callable[[], aiops.StepResult]) -> aiops.StepResult:
        self._edits.before_commit()
        self._bindings.before_step(self._owner.model)
        before, result = self.client.step_count, None
        try:
            result = step()
        finally:
            if result or self.client.step_count != before:  # NonFinite ends the step too.
                self.end_step(result)
        return result

    def end_step(self, result: aiops.StepResult | None) -> None:
        self._bindings.end_step(self._owner.model, result)
