"""What it costs the wrappers to follow a model: a step on ResNet-50's tensors, through each.

    python -m bench.following [--against CHECKOUT]

With `--against`, that checkout's aiops takes turns with this one. Forward and backward do next to
nothing, so a step is all overhead: hooks, checks, transfers and the update.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bench import models, turns

PLAN = turns.planned(turns.Plan(turns=10, warm_up=2, timed=5))
WRAPPERS = ("ServerOptimizer", "DataParallel")
ROOT = Path(__file__).parent.parent
_RATE = 2**-10


class _Ones(torch.autograd.Function):
    """Gives each parameter a gradient of ones."""

    @staticmethod
    def forward(ctx: Any, *params: Tensor) -> Tensor:
        ctx.params = params
        return params[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.ones_like(param) for param in ctx.params)


class _Tensors(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.resnet = models.resnet50()
        self._params = list(self.parameters())

    def forward(self) -> Tensor:
        next(self.buffers()).add_(1)  # So that the buffers have to travel, as in training.
        loss: Tensor = _Ones.apply(*self._params)  # type: ignore[no-untyped-call]
        return loss


def train(wrapper: str, device: str) -> None:
    """In the measured process, which has its own server."""
    import aiops.torch

    turns.announce(str(Path(aiops.__file__).parent.parent))
    model = _Tensors().to(device)
    start = [param.detach().clone() for param in model.parameters()]
    forward: nn.Module = model
    optimizer: torch.optim.Optimizer = torch.optim.SGD(model.parameters(), lr=_RATE)
    if wrapper == "DataParallel":
        forward = aiops.torch.DataParallel(model)
    else:
        optimizer = aiops.torch.ServerOptimizer(model, optimizer)
    for _ in turns.rounds(PLAN):
        optimizer.zero_grad()
        forward().backward()
        optimizer.step()
        if device != "cpu":
            torch.cuda.synchronize()
    for before, after in zip(start, model.parameters(), strict=True):
        torch.testing.assert_close(after, before - PLAN.rounds * _RATE)


def compare(wrapper: str, checkouts: list[Path], device: str) -> str:
    with contextlib.ExitStack() as stack:
        players = []
        for checkout in checkouts:
            # -P keeps this folder's aiops from coming first. Earlier commits have theirs in src/.
            path = os.pathsep.join(map(str, (checkout / "src", checkout, ROOT)))
            command = [sys.executable, "-P", __file__, "--train", wrapper, "--device", device]
            environment = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
            players.append(player := turns.Player(command, environment))
            stack.callback(player.stop)
            player.wait_until_ready()
            if not Path(player.version or "").is_relative_to(checkout):
                raise SystemExit(f"{checkout} has no aiops; name the root of a checkout")
            player.pause()
        ours, *others = turns.play(players, PLAN)
    line = f"{wrapper}: {statistics.median(ours):.1f} ms a step"
    for theirs in others:
        ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
        line += f", against {statistics.median(theirs):.1f} ms ({ratio:.2f} times as long)"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--train", choices=WRAPPERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        train(args.train, args.device)
        return
    checkouts = [each.resolve() for each in (ROOT, args.against) if each]
    for wrapper in WRAPPERS:
        print(compare(wrapper, checkouts, args.device), flush=True)


if __name__ == "__main__":
    main()
