"""On a GPU and 16 cores: steps against compute alone, staging, and 4 trainers with 4 shards."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from aiops import device
from aiops.device.buffers import BUFFER_BYTES
from bench import alone, models, record, steps, turns
from bench.turns import Plan
from wire import Array

STAGED_ELEMENTS = 64 << 20


class Trial(NamedTuple):
    model: Callable[[], nn.Module]
    batch: tuple[int, ...]
    shards: tuple[int, ...]
    autocast: bool = False


TRIALS = {
    "ResNet-50": Trial(models.resnet50, (128, 3, 224, 224), (4,), autocast=True),
    "8 x fc4096": Trial(lambda: models.wide(4096), (4096, 4096), (4, 8)),
}
DRY_TRIALS = {
    "ResNet-50": Trial(models.resnet50, (2, 3, 64, 64), (2,)),
    "8 x fc4096": Trial(lambda: models.wide(1024), (2, 1024), (8,)),
}


class NoUpdate(steps.Way):
    """Forward and backward alone."""

    def step(self, loss: Callable[[nn.Module], Tensor]) -> None:
        self.optimizer.zero_grad()
        loss(self.model).backward()


def step_times(trial: Trial, place: str, transport: str, shards: int, plan: Plan) -> dict[str, Any]:
    torch.manual_seed(0)
    # So that the ways' weights can be compared.
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    on_gpu = place == "cuda"
    model = trial.model().to(place)
    x = torch.randn(trial.batch, device=place)
    y = torch.randint(1000, (len(x),), device=place)

    def loss(model: nn.Module) -> Tensor:
        with torch.autocast(place, torch.bfloat16, enabled=on_gpu and trial.autocast):
            return nn.functional.cross_entropy(model(x), y)

    with alone.Rig() as rig:
        servers = ",".join(server.wait_until_ready() for server in rig.servers(shards))
        field = steps.ways(model, servers, rig, transport)
        # After one step only: under bfloat16, rounding soon sends equal runs apart.
        for way in field.values():
            way.step(loss)
        steps.check(model, field[steps.ALONE], list(field.values()), 1e-2)
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True
        local = field[steps.ALONE]
        field = {
            steps.ALONE: NoUpdate(local.model, local.optimizer),
            **{name: field[name] for name in (steps.EARLY, steps.EAGER)},
        }
        times = steps.race(field, loss, plan, torch.cuda.synchronize if on_gpu else lambda: None)
    result = {
        "default": steps.ratio(times, steps.EARLY, steps.ALONE),
        "eager": steps.ratio(times, steps.EAGER, steps.ALONE),
        "turns_ms": times,
    }
    print(f"{transport}, {shards} shards: {result}", file=sys.stderr)
    return result


def staging_rates() -> dict[str, float]:
    """Block by block through the uploader, with no socket behind it."""
    source = torch.rand(STAGED_ELEMENTS, device="cuda")
    pinned, block = torch.empty(STAGED_ELEMENTS, pin_memory=True), BUFFER_BYTES // source.itemsize
    uploader, done = device.Uploader("bench", print), threading.Semaphore(0)
    firsts: list[float] = []

    def arrived(copy: Array, release: Callable[[], None] | None) -> None:
        assert release is not None
        firsts.append(copy.item(0))
        release()
        done.release()

    def staged() -> None:
        array = device.readable("source", source)
        flat = device.flattened("source", array, array.dtype)
        assert isinstance(flat, device.DeviceSpan)
        firsts.clear()
        for start in range(0, STAGED_ELEMENTS, block):
            uploader.submit(flat[start : start + block], None, arrived)
        assert all(done.acquire(timeout=60) for _ in range(0, STAGED_ELEMENTS, block))

    ways: dict[str, Callable[[], object]] = {
        "plain": lambda: pinned.copy_(source),
        "staged": staged,
    }
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(15):
        for name, copy in ways.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            copy()
            seconds[name].append(time.perf_counter() - start)
    uploader.close()
    assert firsts == pinned[::block].tolist()
    rates = {
        f"{name}_gb_per_s": source.nbytes / 1e9 / statistics.median(seconds[name]) for name in ways
    }
    return {**rates, "share_of_plain": steps.ratio(seconds, "plain", "staged")}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu: a dry run")
    parser.add_argument("--json", type=Path, help="merge the results into this file")
    parser.add_argument("--turns", type=int, default=5, help="of each way (default: %(default)s)")
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    if not on_gpu:
        os.environ[turns.QUICK] = "1"
    if problem := args.json and record.unfit(args.json):
        parser.error(problem)
    plan = Plan(args.turns, warm_up=3, timed=10) if on_gpu else Plan(1, 0, 1)
    results: dict[str, Any] = {"steps": {}}
    if on_gpu:
        results["staging"] = staging_rates()
        print(results["staging"], file=sys.stderr)
    for name, trial in (TRIALS if on_gpu else DRY_TRIALS).items():
        print(name, file=sys.stderr)
        results["steps"][name] = {
            transport: {
                str(shards): step_times(trial, args.device, transport, shards, plan)
                for shards in trial.shards
            }
            for transport in alone.TRANSPORTS
        }
    results["shards"] = alone.shards()
    about = {"gpu": torch.cuda.get_device_name()} if on_gpu else {}
    sections = {"gpu": record.section(results, **about)}
    print(json.dumps(sections))
    if args.json:
        record.merge(args.json, sections)


if __name__ == "__main__":
    main()
