"""Clips a round's mean gradient by its norm over all shards."""

from __future__ import annotations

import math

from aiops.server.job.updates import Unit

_NORM_EPSILON = 1e-6  # As in torch.nn.utils.clip_grad_norm_.


class Clipping:
    """Keeps a round's sums waiting until the trainers have brought the norm."""

    def __init__(self, max_norm: float) -> None:
        self.max_norm = max_norm
        self.waiting: list[Unit] = []
        self.squares: list[float] = []  # The squared norm of each block and sparse update.
        self.asked = False  # This shard's part of the norm has gone to the trainers.
        self.shrink: float | None = None  # What the gradient is divided by, once that is known.

    def add(self, unit: Unit, squared_norms: list[float]) -> None:
        self.squares += squared_norms
        self.waiting.append(unit)

    def own_part(self) -> float:
        """Returns this shard's part of the squared norm, whatever order the units came in."""
        return float(sum(sorted(self.squares)))

    def settle(self, squared_norm: float) -> list[Unit]:
        """Takes the squared norm over all shards, and returns the units to apply now."""
        self.shrink = max(1.0, (math.sqrt(squared_norm) + _NORM_EPSILON) / self.max_norm)
        if not math.isfinite(squared_norm):  # A sum overflowed, so no scale is right.
            self.abandon(overflowed=True)
        ready, self.waiting = self.waiting, []
        return ready

    def abandon(self, *, overflowed: bool) -> None:
        while self.waiting:
            self.waiting.pop().abandon(overflowed=overflowed)
