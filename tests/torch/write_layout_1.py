"""Wrote the checkpoint `layout-1`, with the code of commit eb8a769. Never write it again."""

import sys

import torch
from torch import nn

import aiops.torch


class Model(nn.Sequential):
    """It has buffers that are not in alphabetical order, and tied and untrained parameters."""

    def __init__(self):
        super().__init__(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 2))
        self[2].weight = self[0].weight
        self.double()
        for index, param in enumerate(self.parameters()):
            param.data = (torch.arange(param.numel()).double() + index).sin().view(param.shape)


def optimizers(model, wrap):
    return [
        wrap(model, torch.optim.Adam(model[0].parameters(), lr=0.1, eps=1e-3)),
        wrap(model, torch.optim.SGD(model[3].parameters(), lr=0.01, momentum=0.9)),
    ]


def train(model, optimizers, steps):
    for step in steps:
        for optimizer in optimizers:
            model.zero_grad()
            model(
                (torch.arange(12).double() * (step + 1)).cos().view(4, 3)
            ).square().mean().backward()
            optimizer.step()


if __name__ == "__main__":
    model = Model()
    train(model, optimizers(model, aiops.torch.ServerOptimizer), range(2))
    aiops.torch.shared_client().save(sys.argv[1])
