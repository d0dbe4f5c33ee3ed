"""Four trainers and two servers, with a fault every few seconds: results and memory, not speed.

Each trainer keeps a journal. The steps are replayed from those and from the seeded gradients.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

import aiops
from aiops.spawn import ServerProcess, child_environment, free_port
from bench.machine import resident_bytes
from wire import Array

TRAINERS, ROWS, IDS = 4, 32, np.arange(16) * 2**50
# Every gradient is a column times this. So are the weights, and a journal needs only the column.
PATTERN = (np.arange(20_000) % 7 + 1).astype(np.float32)
DIM = 8
PAUSE_SECONDS, TICK_SECONDS = 0.15, 0.25
GROWTH_BYTES_MAX = 8 << 20


def gradient(rank: int, step: int) -> Array:
    """For the parameter's rows, then the table's. Means over 1 to 4 trainers are whole."""
    rng, count = np.random.default_rng([rank, step]), ROWS + len(IDS)
    return np.asarray(12 * rng.integers(1, 50, count) * rng.choice([-1, 1], count), np.float32)


def column_of(weights: Array, rows: Array) -> list[float]:
    for each in (weights, rows):
        if not np.array_equal(each, each[:, :1] * PATTERN[: each.shape[1]]):
            raise SystemExit("a row was updated in part")
    return [*weights[:, 0].tolist(), *rows[:, 0].tolist()]


def train(rank: int, servers: str, folder: Path) -> None:
    weights, sgd = np.zeros((ROWS, len(PATTERN)), np.float32), aiops.SGD(lr=1)
    with (
        aiops.connect_blocking(servers, rank=rank, world_size=TRAINERS, transport="tcp") as client,
        (folder / f"journal-{rank}").open("a", buffering=1) as journal,
    ):
        client.register("w", weights, sgd)
        client.create_table("t", DIM, sgd, init=aiops.Zeros())
        while not (folder / "over").exists():
            column = gradient(rank, step := client.step_count + 1)[:, None]
            journal.write(json.dumps({"step": step}) + "\n")
            client.send_grad("w", column[:ROWS] * PATTERN)
            client.send_grad("t", aiops.SelectedRows(IDS, column[ROWS:] * PATTERN[:DIM]))
            time.sleep(PAUSE_SECONDS * random.random())
            result = client.step()
            seen = [result.trainers, column_of(weights, client.pull_rows("t", IDS))]
            journal.write(json.dumps({"step": result.step, "seen": seen}) + "\n")


def replay(folder: Path) -> tuple[int, int, list[float]]:
    """Returns the steps, those in which a trainer was killed, and the last column.

    A gradient counts exactly once if its step returned, and else once or not at all in each row.
    """
    began: dict[int, set[int]] = defaultdict(set)
    seen: dict[int, dict[int, Any]] = defaultdict(dict)
    for rank in range(TRAINERS):
        for note in map(json.loads, (folder / f"journal-{rank}").read_text().splitlines()):
            began[note["step"]].add(rank)
            if "seen" in note:
                seen[note["step"]][rank] = note["seen"]
    column, in_doubt = np.zeros(ROWS + len(IDS)), 0
    for step in range(1, max(seen) + 1):
        trainers, theirs = first = next(iter(seen[step].values()))
        if any(each != first for each in seen[step].values()):
            raise SystemExit(f"the trainers disagree on step {step}")
        killed = began[step] - seen[step].keys()
        sure = sum(gradient(rank, step) for rank in seen[step])
        choices = itertools.product(*([0 * column, gradient(rank, step)] for rank in killed))
        fits = [column - (sure + sum(choice)) / trainers == theirs for choice in choices]
        if not (0 <= trainers - len(seen[step]) <= len(killed) and np.any(fits, axis=0).all()):
            raise SystemExit(f"step {step} is not the mean of its trainers' gradients")
        column, in_doubt = np.array(theirs), in_doubt + bool(killed)
    return max(seen), in_doubt, column.tolist()


class Soak:
    """Rank 0 is never killed, and each server is left running for one half: leaks need time."""

    def __init__(self, folder: Path, seed: int, stack: contextlib.ExitStack) -> None:
        self._folder, self._rng, self._stack = folder, random.Random(seed), stack
        self._log = stack.enter_context((folder / "log").open("ab"))
        self._ports = [free_port("127.0.0.1") for _ in range(2)]
        self._servers = [self._start_server(index) for index in range(2)]
        self.addresses = [server.wait_until_ready() for server in self._servers]
        proxy = importlib.import_module("tests.support").Proxy  # It has no types.
        self._proxies = [
            [stack.enter_context(proxy(address)) for address in self.addresses]
            for _ in range(TRAINERS)
        ]
        self._started_at: dict[int, int] = {}
        self._trainers = [self._start_trainer(rank) for rank in range(TRAINERS)]
        self.faults: Counter[str] = Counter()
        self.memory: dict[str, list[int]] = defaultdict(list)

    def run(self, seconds: float) -> None:
        self._await_trainers()
        ticks, calm = round(seconds / TICK_SECONDS), 0
        for tick in range(ticks):
            half = 2 * tick // ticks
            self._tick()
            self.memory["rank 0"].append(resident_bytes(self._trainers[0].pid))
            spared = self._servers[1 - half].process
            self.memory[f"server {1 - half}"].append(resident_bytes(spared.pid))
            if (calm := calm - 1) < 0:
                self.faults[self._strike(server=half)] += 1
                calm = round(self._rng.uniform(1, 6) / TICK_SECONDS)
        self._await_trainers()
        (self._folder / "over").touch()
        if any(trainer.wait(300) for trainer in self._trainers):
            raise self._failure()

    def _strike(self, server: int) -> str:
        rng = self._rng
        proxy = rng.choice(rng.choice(self._proxies))
        valve = rng.choice([proxy.up, proxy.down])
        match fault := rng.choice(["cuts", "cuts", "stalls", "kills", "restarts"]):
            case "cuts":
                valve.cut_after([int(2 ** rng.uniform(0, 21))])
            case "stalls":
                proxy.strand(valve)
            case "kills":
                self._trainers[rank := rng.randrange(1, TRAINERS)].kill()
                self._trainers[rank].wait()
                self._trainers[rank] = self._start_trainer(rank)
            case "restarts":
                self._await_trainers()  # To connect(), a proxy that only hangs up is no server.
                self._servers[server].process.terminate()
                if self._servers[server].process.wait(300):
                    raise self._failure()
                self._servers[server] = self._start_server(server)
                self._servers[server].wait_until_ready()
        return fault

    def _tick(self) -> None:
        time.sleep(TICK_SECONDS)
        processes = [*self._trainers, *(server.process for server in self._servers)]
        if any(process.poll() is not None for process in processes):
            raise self._failure()

    def _await_trainers(self) -> None:
        while any(self._journal_bytes(rank) == size for rank, size in self._started_at.items()):
            self._tick()

    def _journal_bytes(self, rank: int) -> int:
        return sum(each.stat().st_size for each in self._folder.glob(f"journal-{rank}"))

    def _start_server(self, index: int) -> ServerProcess:
        args = ["--port", str(self._ports[index]), "--log-level", "info", "--snapshot-every", "5"]
        args += ["--state-dir", str(self._folder / f"server-{index}")]
        return self._stack.enter_context(ServerProcess(args, stderr=self._log))

    def _start_trainer(self, rank: int) -> subprocess.Popen[bytes]:
        self._started_at[rank] = self._journal_bytes(rank)
        servers = ",".join(proxy.address for proxy in self._proxies[rank])
        command = [
            sys.executable,
            "-m",
            "bench.soak",
            "--as",
            str(rank),
            servers,
            str(self._folder),
        ]
        process = subprocess.Popen(command, env=child_environment(), stderr=self._log)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def _failure(self) -> SystemExit:
        lines = (self._folder / "log").read_text().splitlines()
        return SystemExit("\n".join(["a process failed:", *lines[-60:]]))


def growth_of(memory: dict[str, list[int]]) -> int:
    """Prints each process's memory. Returns the most that one gained after its second quarter."""
    growths = []
    for name, samples in memory.items():
        quarters = [np.median(each) for each in np.array_split(samples, 4)]
        print(f"{name}, MiB in each quarter:", *(f"{each / 2**20:.1f}" for each in quarters))
        growths.append(int(quarters[3] - quarters[1]))
    return max(growths)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--as", dest="trainer", nargs=3, help=argparse.SUPPRESS)
    if (args := parser.parse_args()).trainer:
        train(int(args.trainer[0]), args.trainer[1], Path(args.trainer[2]))
        return
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        soak = Soak(folder, args.seed, stack)
        soak.run(args.seconds)
        steps, in_doubt, column = replay(folder)
        with aiops.connect_blocking(soak.addresses, readonly=True) as client:
            if column_of(client.pull("w"), client.pull_rows("t", IDS)) != column:
                raise SystemExit("the servers do not hold the replayed sum")
        if "Traceback" in (log := (folder / "log").read_text()):
            raise SystemExit(log)
    print(f"{steps} steps equal the replay, {in_doubt} with a kill inside; {dict(soak.faults)}")
    if growth_of(soak.memory) > GROWTH_BYTES_MAX:
        raise SystemExit("memory has grown")


if __name__ == "__main__":
    main()
