"""Models with real tensor sizes whose layers sleep, as a CPU does while its GPU computes.

So two cores can stand for many trainers. A weight's gradient is the value that the forward pass
saw plus an offset, so a forward pass on stale weights changes the result.
"""

from __future__ import annotations

import math
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bench import workloads


class Outline(NamedTuple):
    """The number of values in each of a layer's tensors, and its relative compute time."""

    sizes: list[int]
    work: float
    statistics: int = 0  # Values in a buffer that each forward pass changes, as BatchNorm's.


def _even() -> list[Outline]:
    return [Outline([1 << 18], 1)] * 16


def _resnet50() -> list[Outline]:
    """Time goes by multiplications, so the early layers are slow and have few weights."""
    *convolutions, weight, bias = workloads.shapes("resnet50")
    layers, side = [], 112
    for shape in convolutions[::3]:
        if shape[2] == 3:
            side = 56 * 64 // shape[0]
        size = math.prod(shape)
        layers.append(Outline([size, shape[0], shape[0]], size * side**2, 2 * shape[0]))
        side = min(side, 56)
    return [*layers, Outline([math.prod(weight), *bias], math.prod(weight))]


def _gpt2() -> list[Outline]:
    """The head shares the embedding, whose gradient is therefore complete last of all."""
    width, words, positions = 768, 50257, 1024

    def linear(inputs: int, outputs: int) -> Outline:
        return Outline([inputs * outputs, outputs], inputs * outputs)

    norm = Outline([width, width], 0)
    block = [norm, linear(width, 3 * width), linear(width, width)]
    block += [norm, linear(width, 4 * width), linear(4 * width, width)]
    embedding = Outline([words * width, positions * width], 0)
    return [embedding, *block * 12, norm, Outline([], words * width)]


MODELS = {"even": _even, "resnet50": _resnet50, "gpt2": _gpt2}


def outline(name: str, shrink: int) -> list[Outline]:
    """Returns a model's layers, with each tensor `shrink` times smaller."""
    return [
        Outline([-(-size // shrink) for size in sizes], work, -(-statistics // shrink))
        for sizes, work, statistics in MODELS[name]()
    ]


def nbytes(layers: list[Outline]) -> int:
    return 4 * sum(sum(layer.sizes) for layer in layers)


def build(layers: list[Outline], seconds: float, offset: float) -> nn.Module:
    """Returns a model that sleeps for `seconds` in a step, two thirds of that in backward."""
    unit = seconds / 3 / sum(layer.work for layer in layers)
    return nn.Sequential(*(_Layer(layer, layer.work * unit, offset) for layer in layers))


class _Layer(nn.Module):
    def __init__(self, outline: Outline, seconds: float, offset: float) -> None:
        super().__init__()
        sizes = outline.sizes
        self.statistics: Tensor | None
        self.register_buffer("statistics", torch.zeros(n) if (n := outline.statistics) else None)
        self._names = [f"weight{index}" for index in range(len(sizes))]
        for name, size in zip(self._names, sizes, strict=True):
            self.register_parameter(name, nn.Parameter(torch.linspace(-1, 1, size)))
        self._seconds, self._offset = seconds, offset

    def forward(self, x: Tensor) -> Any:
        if self.statistics is not None:
            self.statistics.add_(1)
        weights = [getattr(self, name) for name in self._names]
        return _Sleep.apply(x, self._seconds, self._offset, *weights)  # type: ignore[no-untyped-call]


class _Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, seconds: float, offset: float, *weights: Tensor) -> Tensor:
        ctx.seconds, ctx.grads = seconds, [weight + offset for weight in weights]
        time.sleep(seconds)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        time.sleep(2 * ctx.seconds)
        grads, ctx.grads = ctx.grads, None  # Autograd copies a gradient that has another owner.
        return upstream, None, None, *grads
