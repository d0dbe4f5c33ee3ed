"""Measures how long training pauses while a job goes from 2 servers to 4, and back.

Each server and trainer has a network namespace, with a link of its own. The pause is set against
the time that the moved bytes need on one such link. Needs unshare and iproute2.
"""

from __future__ import annotations

import argparse
import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import aiops
from aiops.spawn import ServerProcess
from bench import isolation, network, record
from wire import Array

HEAD = "Servers", "Moved, MiB", "Pause, s", "Times the moved bytes' time", "Times the whole job's"
MIB = 1 << 20
SERVERS, TRAINERS = range(4), range(4, 6)
_PARAMETER_BYTES = 32 * MIB
_WIDTH = 1024
_LR, _MOMENTUM = 0.5, 0.5  # With whole gradients, each result is exact.


def rows(sections: record.Sections) -> Iterator[list[object]]:
    if "resize" not in sections:
        return
    found = sections["resize"]["results"]
    mib_per_second = found["mbit"] * 1e6 / 8 / MIB
    for title, resizes in found["resizes"].items():
        pause, moved = (median(each[key] for each in resizes) for key in ("seconds", "moved_mib"))
        ratios = (f"{pause * mib_per_second / mib:.2f}" for mib in (moved, found["mib"]))
        yield [title, f"{moved:,.0f}", f"{pause:.1f}", *ratios]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.resize", description=__doc__)
    add = parser.add_argument
    add("--mib", type=int, default=2048, help="weights and momentum together; default: 2048")
    add("--mbit", type=int, default=1000, help="each host's link; default: 1000")
    add("--times", type=int, default=3, help="there and back; default: 3")
    add("--json", type=Path, help="merge the results into this file")
    add("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(args.mib, args.mbit, args.times) < 1:
        parser.error("--mib, --mbit and --times must be at least 1")
    if problem := args.json and record.unfit(args.json):
        parser.error(problem)
    return args


class Trainer:
    """Its thread stays on its host, and so do the threads that its client starts. Its gradients
    have a few rows of every block, so that a step takes no time beside a resize."""

    def __init__(self, rank: int, addresses: list[str], count: int, height: int) -> None:
        self.thread, self.rank = ThreadPoolExecutor(1), rank
        self.weights = {f"w{at}": _first_values(at, height) for at in range(count)}
        self._rows = _trained_rows(height)
        self.joined = self.thread.submit(self._join, addresses)

    def _join(self, addresses: list[str]) -> None:
        self._host = contextlib.ExitStack()
        self._host.enter_context(network.entered(TRAINERS[self.rank]))
        self.client = aiops.connect_blocking(addresses, rank=self.rank, world_size=len(TRAINERS))
        for name, array in self.weights.items():
            self.client.register(name, array, aiops.SGD(lr=_LR, momentum=_MOMENTUM))

    def step(self, resize_to: list[str] | None = None) -> float:
        """Returns how long the resize before the step took."""
        start = time.perf_counter()
        if resize_to is not None:
            self.client.resize(resize_to)
        seconds = time.perf_counter() - start
        values = np.full((len(self._rows), _WIDTH), 2 * self.rank + 1, np.float32)
        for name in self.weights:
            self.client.send_grad(name, aiops.SelectedRows(self._rows, values))
        self.client.step()
        return seconds

    def stored_bytes(self) -> dict[str, int]:
        return {at: each["stored_bytes"] for at, each in self.client.stats()["servers"].items()}

    def check(self, steps: int) -> None:
        """Compares this trainer's replicas, and the servers' whole state, with plain NumPy."""
        momentum = moved = np.float32(0)
        for _ in range(steps):
            momentum = np.float32(_MOMENTUM) * momentum + np.float32(len(TRAINERS))
            moved += np.float32(_LR) * momentum
        for at, (name, replica) in enumerate(self.weights.items()):
            expected, state = _first_values(at, len(replica)), np.zeros_like(replica)
            expected[self._rows] -= moved
            state[self._rows] = momentum
            stored = self.client.pull_state([name])[name]
            pairs = (
                (replica, expected),
                (stored["values"], expected),
                (stored["momentum_buffer"], state),
            )
            if not all(np.allclose(got, wanted, rtol=0, atol=1e-4) for got, wanted in pairs):
                raise SystemExit(f"{name} is not what an unresized job would have")


def _first_values(index: int, height: int) -> Array:
    return (
        np.random.default_rng(index).integers(0, 64, (height, _WIDTH), np.int8).astype(np.float32)
    )


def _trained_rows(height: int) -> Array:
    return np.arange(0, height, max(1, height // 64))


def measure(args: argparse.Namespace) -> dict[str, Any]:
    weight_bytes = args.mib * MIB // 2
    count = -(-weight_bytes // _PARAMETER_BYTES)
    network.build([*SERVERS, *TRAINERS])
    with contextlib.ExitStack() as stack:
        servers = []
        for host in SERVERS:
            with network.entered(host):
                options = ["--host", network.address(host), "--port", "0", "--insecure"]
                servers.append(stack.enter_context(ServerProcess(options)))
        addresses = [server.wait_until_ready() for server in servers]
        height = weight_bytes // count // (4 * _WIDTH)
        team = [Trainer(rank, addresses[:2], count, height) for rank in range(len(TRAINERS))]
        for trainer in team:
            trainer.joined.result()
            stack.callback(trainer.client.close)

        def step(resize_to: list[str] | None = None) -> float:
            steps = [t.thread.submit(t.step, None if t.rank else resize_to) for t in team]
            return max(each.result() for each in steps)

        step()
        network.slow_down([*SERVERS, *TRAINERS], args.mbit * 1e6)
        resizes: dict[str, list[dict[str, float]]] = {"2 to 4": [], "4 to 2": []}
        for _ in range(args.times):
            for title, wanted in zip(resizes, (addresses, addresses[:2]), strict=True):
                before, seconds, after = (
                    team[0].stored_bytes(),
                    step(wanted),
                    team[0].stored_bytes(),
                )
                moved = sum(max(0, after[at] - before.get(at, 0)) for at in after) / MIB
                resizes[title].append({"seconds": round(seconds, 3), "moved_mib": round(moved, 1)})
                print(f"{title}: {moved:.0f} MiB moved in {seconds:.2f} s", flush=True)
        team[1].check(1 + 2 * args.times)
    return {"mib": args.mib, "mbit": args.mbit, "resizes": resizes}


def main() -> None:
    args = arguments()
    isolation.enter("bench.resize", args.inside)
    section = record.section(measure(args))
    for row in HEAD, *rows({"resize": section}):
        print(*row, sep=" | ")
    if args.json:
        record.merge(args.json, {"resize": section})


if __name__ == "__main__":
    main()
