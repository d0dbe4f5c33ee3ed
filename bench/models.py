"""The models of the step benchmarks, each with a batch of made-up data."""

from __future__ import annotations

import torch
from torch import Tensor, nn


def wide(width: int) -> nn.Module:
    """8 layers, of 64 MiB each at a width of 4,096."""
    return nn.Sequential(*(part for _ in range(8) for part in (nn.Linear(width, width), nn.Tanh())))


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(_convolution(inputs, width, 1), nn.ReLU(inplace=True)),
            *(_convolution(width, width, 3, stride), nn.ReLU(inplace=True)),
            _convolution(width, 4 * width, 1),
        )
        same = inputs == 4 * width
        self.shortcut = nn.Identity() if same else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu_(self.body(x) + self.shortcut(x))


def resnet50() -> nn.Module:
    layers, inputs = [_convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(_Bottleneck(inputs, width, 2 if block == 0 and width > 64 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))
