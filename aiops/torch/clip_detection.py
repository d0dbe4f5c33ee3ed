"""Tells from samples of gradients whether a script has clipped them with code of its own."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from aiops.torch.fingerprints import sample

_TOLERANCE = 3e-7  # Of a factor that has passed through float32.


def sample_of(grad: Tensor) -> Tensor:
    return sample(grad.detach().reshape(-1))


def looks_clipped(pairs: list[tuple[Tensor, Tensor]], unscaled_by: float, trainers: int) -> bool:
    """Each pair has a sample from the end of backward, and one from now. Says whether they were
    cut off at a value, or shrunk by a factor that is no count and no short decimal. Such a factor
    comes from this trainer's own gradient, so the others have another."""
    if not pairs:
        return False
    device, sizes = pairs[0][0].device, [len(before) for before, _ in pairs]
    both = torch.stack([torch.cat([pair[side].to(device) for pair in pairs]) for side in (0, 1)])
    both = both.cpu().double()
    both[0] /= unscaled_by
    eps = max(torch.finfo(before.dtype).eps for before, _ in pairs)
    tolerance = max(_TOLERANCE, eps)
    parts = [part for part in both.split(sizes, 1) if not part[0].allclose(part[1], tolerance, 0)]
    if not parts or not both.isfinite().all():
        return False
    before, after = torch.cat(parts, 1)
    if not (limit := float(after.abs().max())) or not before.any():
        return False
    factor = float(before @ after / (before @ before))
    if torch.allclose(after, before * factor, rtol=4 * tolerance, atol=limit * eps):
        counts = (1 / factor, trainers / factor, 100 * factor) if 0 < factor < 1 else (1,)
        return not any(math.isclose(count, round(count), rel_tol=tolerance) for count in counts)
    return torch.allclose(after, before.clamp(-limit, limit), rtol=tolerance, atol=0)
