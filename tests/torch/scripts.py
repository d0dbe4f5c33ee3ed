"""Runs one script on two trainers and in one plain process, so that they can be compared."""

import copy
import io

import torch
from torch import nn

import aiops
from aiops.torch import DataParallel, ServerOptimizer
from tests.torch import models

WRAPPERS = ["DataParallel", "ServerOptimizer"]
OVERLAP = "overlap_forward"


def adam(params):
    return torch.optim.AdamW(params, lr=0.01, eps=1e-3)


def momentum(params):
    return torch.optim.SGD(params, lr=0.05, momentum=0.9, dampening=0.1)


class Session:
    """A trainer with its half of each batch or, without a client, one process with all of it."""

    def __init__(self, client=None, wrapper=None, device="cpu"):
        self.model = nn.Module()
        self.client, self.wrapper, self.device, self.step = client, wrapper, device, 0
        self.rank = client.rank if client and client.world_size == 2 else None

    def seed(self, number):
        """Only rank 0 draws the values that the plain process does."""
        torch.manual_seed(number + 1000 * (self.rank or 0))

    def start(self, model=None, make=adam, kind="linear", optimizer=None):
        self.kind = kind
        self.model = self.forward = (model or models.build(kind, self.rank or 0)).to(self.device)
        self.optimizer = optimizer or make(self.model.parameters())
        if self.wrapper == "DataParallel":
            self.forward = DataParallel(self.model, client=self.client)
        elif self.wrapper in ("ServerOptimizer", OVERLAP):
            options = {"client": self.client, "overlap_forward": self.wrapper == OVERLAP}
            self.optimizer = ServerOptimizer(self.model, self.optimizer, **options)
        return self.model

    def backward(self, scale=lambda loss: loss):
        x, y = (each.to(self.device) for each in models.batch(self.kind, self.step, self.rank))
        self.step += 1
        scale(torch.nn.functional.cross_entropy(self.forward(x), y)).backward()

    def train(self, steps=2, before_step=lambda: None, after_step=lambda: None):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.backward()
            before_step()
            with torch.sparse.check_sparse_tensor_invariants():
                self.optimizer.step()
            after_step()
        return self.weights()

    def weights(self):
        return copy.deepcopy(dict(self.model.state_dict()))

    def dump(self):
        torch.save(
            [self.model.state_dict(), self.optimizer.state_dict(), self.step], file := io.BytesIO()
        )
        return file.getvalue()

    def restore(self, data):
        weights, state, self.step = torch.load(io.BytesIO(data), weights_only=True)
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(state)


def on_a_trainer(client, script, wrapper, *args):
    return script(Session(client, wrapper), *args)


def refusal_on_a_trainer(client, script, wrapper, *args):
    """The error's text, if there is one, and the weights afterwards."""
    session = Session(client, wrapper)
    try:
        script(session, *args)
    except aiops.InvalidArgument as error:
        return str(error), session.weights()
    return None, session.weights()


def assert_as_one_process(on_two_trainers, script, wrapper, *args, **options):
    expected = script(Session(), *args)
    for result in on_two_trainers(on_a_trainer, script, wrapper, *args, **options):
        models.assert_same(result, expected)
