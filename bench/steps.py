"""Ways to take a training step, and a race between them inside one trainer process."""

from __future__ import annotations

import contextlib
import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import aiops
import aiops.torch
from bench.turns import Plan

ALONE, AFTER = "compute alone", "sent after backward"
EARLY, EAGER, AVERAGED = "ServerOptimizer", "ServerOptimizer, eager", "DataParallel"


@dataclass
class Way:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    around_backward: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext

    def step(self, loss: Callable[[nn.Module], Tensor]) -> None:
        self.optimizer.zero_grad()
        value = loss(self.model)
        with self.around_backward():
            value.backward()
        self.optimizer.step()


def local(model: nn.Module) -> Way:
    return Way(model, torch.optim.SGD(model.parameters(), lr=0.01))


def ways(
    model: nn.Module, servers: str, stack: contextlib.ExitStack, transport: str = "auto"
) -> dict[str, Way]:
    """Each with its own copy of the model and its own job."""
    result = {ALONE: local(copy.deepcopy(model))}
    for name in (AFTER, EARLY, EAGER, AVERAGED):
        mode = aiops.Sync(eager=name == EAGER)
        client = stack.enter_context(
            aiops.connect_blocking(servers, job=name, mode=mode, transport=transport)
        )
        way = result[name] = local(copy.deepcopy(model))
        if name == AVERAGED:
            way.model = aiops.torch.DataParallel(way.model, client=client)
            continue
        way.optimizer = remote = aiops.torch.ServerOptimizer(
            way.model, way.optimizer, client=client
        )
        if name == AFTER:
            way.around_backward = remote.no_sync
    return result


def race(
    field: dict[str, Way],
    loss: Callable[[nn.Module], Tensor],
    plan: Plan,
    synchronize: Callable[[], object],
) -> dict[str, list[float]]:
    """The mean ms per step of each way in each turn."""
    times: dict[str, list[float]] = {name: [] for name in field}
    for turn in range(plan.turns):
        for name in reversed(field) if turn % 2 else field:
            for steps in (plan.warm_up, plan.timed):
                synchronize()
                start = time.perf_counter()
                for _ in range(steps):
                    field[name].step(loss)
            synchronize()
            times[name].append(round((time.perf_counter() - start) * 1e3 / plan.timed, 2))
    return times


def check(start: nn.Module, expected: Way, others: list[Way], tolerance: float) -> None:
    """Compares how far the weights have moved, so that a way that learns nothing fails."""

    def flat(model: nn.Module) -> Tensor:
        return torch.cat([param.detach().flatten() for param in model.parameters()])

    moved = flat(expected.model) - flat(start)
    for way in others:
        error = float((flat(way.model) - flat(expected.model)).norm() / moved.norm())
        assert error < tolerance, f"the weights differ by {error:.2g} of their movement"


def ratio(times: dict[str, list[float]], slow: str, fast: str) -> float:
    return round(statistics.median(a / b for a, b in zip(times[slow], times[fast], strict=True)), 2)
