"""Trainers of one job as threads, for tests that need more than two or no process of their own."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

import aiops


class Progress:
    """A script's own step counter."""

    def __init__(self):
        self.step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def connector(servers, job, size, **options):
    def connect(rank):
        settings = {"job": job, "rank": rank, "world_size": size, "timeout": 30, **options}
        return aiops.connect_blocking(servers[:2], **settings)

    return connect


def in_threads(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result() for future in [pool.submit(each) for each in functions]]


def on_trainers(servers, job, size, script, **options):
    """Runs `script(client)` for each rank, and gives the results."""

    def run(client):
        with client:
            return script(client)

    clients = map(connector(servers, job, size, **options), range(size))
    return in_threads(*(lambda client=client: run(client) for client in clients))


def seeded(model, seed=0):
    """Sets the weights without torch's own generator, which threads share."""
    generator = torch.Generator().manual_seed(seed)
    for param in model.double().parameters():
        if param.numel():
            param.data.copy_(torch.randn(param.shape, generator=generator) / 2)
    return model


def network(norm=nn.Identity, seed=0):
    return seeded(nn.Sequential(nn.Linear(3, 4), norm(4), nn.Tanh(), nn.Linear(4, 1)), seed)


def inputs(step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(5, 3, generator=generator, dtype=torch.float64) + rank


class WithTable(nn.Module):
    """Without a client, it has torch's embedding in place of the table."""

    def __init__(self, client=None, seed=0):
        super().__init__()
        self.dense = network(seed=seed)
        if client is None:
            self.table = nn.Embedding.from_pretrained(torch.zeros(4, 3), freeze=False)
        else:
            options = {"init": aiops.Zeros(), "client": client}
            self.table = aiops.torch.Embedding("t", 3, aiops.SGD(lr=0.1), **options)

    def forward(self, x):
        return self.dense(x + self.table((x[:, 0] * 9).long() % 4))

    def rows(self):
        return self.table(torch.arange(4)).detach()
