"""Held-out loss against time for each mode, on the demo's model. Needs iproute2 and matplotlib.

It runs the named scenarios, enters them in the results, and draws the plot from those.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import aiops
from aiops.demo import corpus, model, text
from aiops.spawn import ONE_THREAD, ServerProcess
from bench import isolation, machine, network, record
from bench.modes_trainer import BATCH, BATCHES, SCENARIOS, TRAINERS

SNAPSHOT_SECONDS = 1.5
RANKS = range(TRAINERS)


def hear(trainer: subprocess.Popen[str]) -> Any:
    assert trainer.stdout is not None
    if not (line := trainer.stdout.readline()):
        raise SystemExit("a trainer failed")
    return json.loads(line)


def run(
    name: str, server: str, trainers: list[subprocess.Popen[str]], data: corpus.Corpus
) -> dict[str, Any]:
    """The servers' weights are copied as it goes, and evaluated once the trainers are idle."""
    for trainer in trainers:
        print(name, file=trainer.stdin, flush=True)
    start = min(hear(trainer) for trainer in trainers)
    snapshots = [(0.0, model.initial_weights(data.unigram()))]
    with (
        aiops.connect_blocking(server, job=name, readonly=True) as reader,
        ThreadPoolExecutor(1) as pool,
    ):
        ending: Future[list[Any]] = pool.submit(lambda: [hear(each) for each in trainers])
        while not wait([ending], SNAPSHOT_SECONDS).done:
            weights = {key: reader.pull(key) for key in reader.names()}
            snapshots.append((time.monotonic() - start, weights))
        reports, weights = ending.result(), {key: reader.pull(key) for key in reader.names()}

    def total(key: str) -> float:
        return float(sum(report[key] for report in reports))

    seconds, steps = max(report["end"] for report in reports) - start, total("steps")
    snapshots = [*(each for each in snapshots if each[0] < seconds), (seconds, weights)]
    curve = [(at, math.log(model.perplexity(each, data.held_out))) for at, each in snapshots]
    return {
        "finished": steps == BATCHES,
        "seconds": round(seconds, 2),
        "samples_per_s": round(steps * BATCH / seconds),
        "perplexity": round(math.exp(curve[-1][1]), 2),
        "bytes_up_per_step": round(total("bytes_sent") / steps),
        "bytes_down_per_step": round(total("bytes_received") / steps),
        "ms_in_step": round(1e3 * total("step_seconds") / steps, 2),
        "merged_per_push": round(total("merged_per_push") / TRAINERS, 2),
        "share_of_steps_overrun": round(total("overruns") / steps, 3),
        "curve": {f"{at:.2f}": round(loss, 4) for at, loss in curve},
    }


def measure(key: str, names: list[str] | None) -> dict[str, Any]:
    scenario, data, results = SCENARIOS[key], corpus.build(text.manual()), {}
    network.build(RANKS)
    if scenario.bits_per_second is not None:
        network.slow_down(RANKS, scenario.bits_per_second, burst="32k")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        server = stack.enter_context(ServerProcess(["--host", network.HUB, "--insecure"]))
        address = server.wait_until_ready()
        place = {**os.environ, "AIOPS_SERVERS": address, "WORLD_SIZE": str(TRAINERS)}
        trainers = [
            subprocess.Popen(
                [*network.inside(rank), sys.executable, "-m", "bench.modes_trainer", key, folder],
                env={**place, **ONE_THREAD, "RANK": str(rank)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank in RANKS
        ]
        for trainer in trainers:
            stack.enter_context(trainer)
        for name in names or scenario.ways:
            settings = {"settings": repr(scenario.ways[name])}
            results[name] = settings | run(name, address, trainers, data)
    return results


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels = figure.subplots(1, len(SCENARIOS), sharey=True)
    for axes, (key, scenario) in zip(panels, SCENARIOS.items(), strict=True):
        for number, name in enumerate(scenario.ways):
            if (result := results.get(key, {}).get(name)) is not None:
                curve, dashed = result["curve"], scenario.ways[name].compression is not None
                axes.plot(
                    [float(at) for at in curve],
                    list(curve.values()),
                    f"C{number}{'--' if dashed else '-'}{'o' if result['finished'] else ''}",
                    markevery=[-1],
                    label=name,
                )
        axes.set(title=scenario.title, xlabel="Seconds")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("Held-out loss (nats per token)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.modes", description=__doc__)
    parser.add_argument("--scenarios", nargs="*", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--only", nargs="+", choices=SCENARIOS["link"].ways, metavar="MODE")
    parser.add_argument("--results", type=Path, default=record.RESULTS / "modes.json")
    parser.add_argument("--hub", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.hub:
        isolation.require_inside()
        print(json.dumps(measure(args.hub, args.only)))
        return
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    for key in args.scenarios:
        command = isolation.command("bench.modes", "--hub", key, *sys.argv[1:])
        # Idle BLAS threads of the evaluation would spin into the next run.
        output = subprocess.check_output(command, env={**os.environ, **ONE_THREAD})
        results["machine"] = machine.describe()
        results.setdefault(key, {}).update(measured := json.loads(output))
        args.results.write_text(json.dumps(results, indent=1) + "\n")
        for name, result in measured.items():
            print(key, name, json.dumps({k: v for k, v in result.items() if k != "curve"}))
    is_published = args.results == parser.get_default("results")
    plot(results, record.IMAGES / "modes.png" if is_published else args.results.with_suffix(".png"))


if __name__ == "__main__":
    main()
