"""Tells the forward pass that begins a step from one in the middle of it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from aiops.torch.fingerprints import Fingerprints
from aiops.torch.hooks import weakly


class StepEnds:
    """A step ends with the update of its last optimizer: the one that was the last to take its
    first step. In a script without any of torch's optimizers, it ends when the weights change."""

    def __init__(self, names: Callable[[], list[Mapping[Tensor, str]]]) -> None:
        """`names()` gives the parameters that are averaged, for each wrapper."""
        self.optimizers: list[str] = []  # Each by the name of its first parameter.
        self._names = names
        self._has_ended = False
        self._weights: Fingerprints | None = None
        weakref.finalize(self, register_optimizer_step_post_hook(weakly(self._stepped)).remove)

    def note_backward(self, is_asked: bool) -> None:
        """`is_asked` says that somebody waits for the end of this step."""
        self._has_ended, self._weights = False, None
        if is_asked and not self.optimizers:
            params = [param.detach() for names in self._names() for param in names]
            self._weights = Fingerprints(params, exact=True)
            self._weights.take()

    def begins_step(self) -> bool:
        """Is called once for each forward pass that may lead to a backward pass."""
        has_ended, weights = self._has_ended, self._weights
        self._has_ended, self._weights = False, None
        if self.optimizers or weights is None:
            return has_ended
        return bool(weights.changes())

    def _stepped(self, optimizer: Optimizer, *_: object) -> None:
        params = (param for group in optimizer.param_groups for param in group["params"])
        wrappers = self._names()
        first = next((names[p] for p in params for names in wrappers if p in names), None)
        if first is not None:
            if first not in self.optimizers:
                self.optimizers.append(first)
            self._has_ended |= first == self.optimizers[-1]
