"""On a GPU: a ResNet-50 step through servers over TCP, and staging against a plain pinned copy."""

from __future__ import annotations

import argparse
import contextlib
import json
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from aiops import device
from aiops.placement import BLOCK_BYTES
from aiops.spawn import ServerProcess
from bench import machine, models, steps
from bench.turns import Plan
from wire import Array

STAGED_ELEMENTS = 64 << 20


def step_times(args: argparse.Namespace) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.backends.cudnn.deterministic = True  # So that the ways' weights can be compared.
    on_gpu = args.device == "cuda"
    model = models.resnet50().to(args.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    x = torch.randn(args.batch, 3, 224, 224).to(args.device, memory_format=torch.channels_last)
    y = torch.randint(1000, (args.batch,), device=args.device)

    def loss(model: nn.Module) -> Tensor:
        with torch.autocast(args.device, torch.bfloat16):
            return nn.functional.cross_entropy(model(x), y)

    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(ServerProcess()) for _ in range(args.servers)]
        field = steps.ways(model, ",".join(server.wait_until_ready() for server in servers), stack)
        # After one step only: under bfloat16, rounding soon sends equal runs apart.
        for way in field.values():
            way.step(loss)
        steps.check(model, field[steps.ALONE], list(field.values()), 1e-2)
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True
        plan = Plan(turns=5, warm_up=3, timed=10) if on_gpu else Plan(1, 0, 1)
        times = steps.race(field, loss, plan, torch.cuda.synchronize if on_gpu else lambda: None)
    return {
        "median_ms": {name: statistics.median(turns) for name, turns in times.items()},
        "over_compute_alone": {name: steps.ratio(times, name, steps.ALONE) for name in times},
    }


def staging_rates() -> dict[str, float]:
    """Block by block through the uploader, with no socket behind it."""
    source = torch.rand(STAGED_ELEMENTS, device="cuda")
    pinned, block = torch.empty(STAGED_ELEMENTS, pin_memory=True), BLOCK_BYTES // source.itemsize
    uploader, done = device.Uploader("bench", print), threading.Semaphore(0)
    firsts: list[float] = []

    def arrived(copy: Array, release: Callable[[], None]) -> None:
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
    parser.add_argument("--servers", type=int, default=4)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu: a dry run")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    result = {"machine": machine.describe(), "step": step_times(args)}
    if args.device == "cuda":
        result["machine"]["gpu"] = torch.cuda.get_device_name()
        result["staging"] = staging_rates()
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
