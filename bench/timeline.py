"""Trains an MLP for a few steps with AIOPS_TRACE, and draws one step of that trace.

The trainer has a network namespace of its own, behind a rate-limited link. Needs iproute2.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from aiops.spawn import ONE_THREAD, ServerProcess, fresh_token
from bench import isolation, network
from bench.record import IMAGES

LAYERS, WIDTH, BATCH, STEPS = 8, 768, 1024, 12
GIGABITS = 1.0
COLOURS = {"staging": "#222222", "sending": "#0072b2", "waiting": "#d9d9d9", "return": "#e69f00"}


def train() -> None:
    """Prints each step's loss, and when its forward and backward passes began and ended."""
    import torch

    import aiops

    torch.manual_seed(0)
    layers = [torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)]
    model = torch.nn.Sequential(*(part for each in layers for part in (each, torch.nn.Tanh())))
    x = torch.randn(BATCH, WIDTH)
    with aiops.connect_blocking(transport="tcp") as client:
        for number, layer in enumerate(layers, 1):
            client.register(name := f"layer {number}", layer.weight.detach(), aiops.Adam(lr=1e-3))
            layer.weight.register_post_accumulate_grad_hook(
                lambda weight, name=name: client.send_grad(name, weight.grad)
            )
        for _ in range(STEPS):
            model.zero_grad()
            start = time.time_ns() // 1000
            loss = (model(x) - x.tanh()).square().mean()
            turn = time.time_ns() // 1000
            loss.backward()
            end = time.time_ns() // 1000
            client.step()
            print(json.dumps({"loss": loss.item(), "start": start, "turn": turn, "end": end}))


def record(trace: Path) -> list[dict[str, Any]]:
    isolation.require_inside()
    network.build([0])
    network.slow_down([0], GIGABITS * 1e9)
    with ServerProcess(["--host", network.HUB], token=(token := fresh_token())) as server:
        place = {"AIOPS_SERVERS": server.wait_until_ready(), "AIOPS_TOKEN": token}
        output = subprocess.check_output(
            [*network.inside(0), sys.executable, "-m", "bench.timeline", "--role", "trainer"],
            env={**os.environ, **ONE_THREAD, **place, "AIOPS_TRACE": str(trace)},
            timeout=300,
        )
    passes = [json.loads(line) for line in output.splitlines()]
    if not passes[-1]["loss"] < passes[0]["loss"]:
        raise SystemExit("the loss did not fall")
    return passes


def draw(events: list[dict[str, Any]], passes: list[dict[str, Any]], output: Path) -> None:
    """Shows the step of median length."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    spans = [event for event in events if event["ph"] == "X"]
    ends = [span["ts"] + span["dur"] for span in spans if span["cat"] == "step"]
    steps = sorted(zip(passes, ends, strict=True), key=lambda step: step[1] - step[0]["start"])
    times, end = steps[len(steps) // 2]
    figure = Figure(figsize=(8, 3.3), layout="constrained")
    axes = figure.subplots()

    def bar(row: int, start: float, stop: float, colour: str, text: str = "") -> None:
        left, width = (start - times["start"]) / 1e3, (stop - start) / 1e3
        axes.barh(row, width, 0.72, left, color=colour, edgecolor=colour, linewidth=0.6)
        axes.text(left + width / 2, row, text, ha="center", va="center", color="white")

    bar(LAYERS + 1, times["start"], times["turn"], "#7f7f7f", "forward")
    bar(LAYERS + 1, times["turn"], times["end"], "#009e73", "backward")
    bar(LAYERS + 1, times["end"], end, "#7f7f7f", "step()")
    for phase in reversed(COLOURS):
        for span in spans:
            if span["cat"] == phase and times["start"] <= span["ts"] <= end:
                row = int(span["name"].split()[1])
                bar(row, span["ts"], span["ts"] + span["dur"], COLOURS[phase])
    backward = [(times[key] - times["start"]) / 1e3 for key in ("turn", "end")]
    axes.axvspan(backward[0], backward[1], color="#009e73", alpha=0.1, linewidth=0, zorder=0)
    names = [f"layer {number}" for number in range(1, LAYERS + 1)]
    axes.set_yticks(range(1, LAYERS + 2), [*names, "trainer"])
    axes.set_xlabel(f"milliseconds, in one Sync step over a {GIGABITS:g} Gbit/s link")
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.legend(
        handles=[Patch(color=colour, label=phase) for phase, colour in COLOURS.items()],
        loc="lower left",
        frameon=False,
    )
    figure.savefig(output, dpi=110, metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=IMAGES / "timeline.png", help="a PNG file")
    parser.add_argument("--trace", type=Path, help="keep the trace in this file")
    parser.add_argument("--role", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.role is None:
        command = isolation.command("bench.timeline", "--role", "hub", *sys.argv[1:])
        sys.exit(subprocess.run(command).returncode)
    if args.role == "trainer":
        train()
        return
    with tempfile.TemporaryDirectory() as folder:
        passes = record(trace := args.trace or Path(folder, "trace.json"))
        draw(json.loads(trace.read_text()), passes, args.output)


if __name__ == "__main__":
    main()
