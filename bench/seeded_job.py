"""A replicated Sync job that runs beside a driver, and that can be replayed to the same bits.

Two trainers train a dense parameter with Adam, and a table with admission and eviction. Each
gradient depends on what its trainer has read, and a checksum covers all that they read.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import sys
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import aiops
from bench import network
from bench.fleet import Fleet

NAME, TRAINERS, DIM = "seeded", 2, 8
_STEPS_MAX = 1 << 20
_STEP_SECONDS_MAX = 120.0
_FORK = multiprocessing.get_context("fork")


class SeededJob:
    """Its trainers are forked processes, which train until `finish()`."""

    def __init__(
        self, servers: list[str], values: int, pause_seconds: float, steps: int | None = None
    ) -> None:
        """With `steps` it is the replay: that many steps, without replicas."""
        self._servers, self._values, self._pause_seconds = servers, values, pause_seconds
        self._is_replay = steps is not None
        self._last_step = _FORK.RawValue("q", _STEPS_MAX if steps is None else steps)
        self._is_ending = _FORK.RawValue("b")
        self._steps = _FORK.RawValue("q")
        self._checksums = _FORK.RawArray("q", TRAINERS)
        self.step_seconds = _FORK.RawArray("f", _STEPS_MAX)  # By the clock of rank 0.
        self.trainers = [
            _FORK.Process(target=self._train, args=(rank,), daemon=True) for rank in range(TRAINERS)
        ]
        for trainer in self.trainers:
            trainer.start()

    @property
    def steps(self) -> int:
        return int(self._steps.value)

    def check(self) -> None:
        if any(trainer.exitcode for trainer in self.trainers):
            raise RuntimeError(f"a trainer has failed, after {self.steps} steps")

    def wait_for_steps(self, count: int) -> None:
        """Waits for so many more."""
        for step in range(self.steps, self.steps + count):
            deadline = time.monotonic() + _STEP_SECONDS_MAX
            while self.steps <= step:
                self.check()
                if time.monotonic() > deadline:
                    raise TimeoutError(f"step {step + 1} does not end")
                time.sleep(0.01)

    def finish(self) -> None:
        """Ends training, and raises unless an unbroken run without replicas has the same bits."""
        self._is_ending.value = True
        checksums = self._outcome()
        if SeededJob(self._servers, self._values, 0, self.steps)._outcome() != checksums:
            raise RuntimeError(f"the {self.steps} steps differ from their replay")

    def _outcome(self) -> list[int]:
        while any(trainer.is_alive() for trainer in self.trainers):
            self.check()
            time.sleep(0.05)
        self.check()
        return list(self._checksums)

    def _train(self, rank: int) -> None:
        name, replicas = ("replay", 1) if self._is_replay else (NAME, 2)
        with aiops.connect_blocking(
            self._servers,
            job=name,
            rank=rank,
            world_size=TRAINERS,
            replicas=replicas,
            timeout=_STEP_SECONDS_MAX,
        ) as client:
            self._checksums[rank] = self._take_steps(client, rank)

    def _take_steps(self, client: aiops.BlockingClient, rank: int) -> int:
        rng, checksum = np.random.default_rng(rank), 0
        weights = np.zeros(self._values, np.float32)
        noise = rng.standard_normal(2 * self._values, np.float32)
        client.register("dense", weights, aiops.Adam(lr=0.01))
        client.create_table(
            "table", DIM, aiops.Adagrad(lr=0.1), min_count=2, ttl_steps=50, max_rows=2000
        )
        while client.step_count < self._last_step.value:
            start = time.perf_counter()
            if rank == 0 and self._is_ending.value:  # The other may be in this step already.
                self._last_step.value = min(self._last_step.value, client.step_count + 2)
            ids = rng.zipf(1.1, 512) % 100_000
            rows, shift = client.pull_rows("table", ids), rng.integers(self._values)
            client.send_grad("dense", weights - noise[shift : shift + self._values])
            targets = rng.standard_normal(rows.shape, np.float32)
            client.send_grad("table", aiops.SelectedRows(ids, rows - targets))
            time.sleep(self._pause_seconds)  # In mid-round, where a fault has most to break.
            client.step()
            checksum = zlib.crc32(weights.data, zlib.crc32(rows.data, checksum))
            if rank == 0:
                self.step_seconds[self.steps] = time.perf_counter() - start
                self._steps.value += 1
        return zlib.crc32(client.pull_rows("table", np.arange(100_000)).data, checksum)


@dataclass
class Stage:
    fleet: Fleet
    job: SeededJob


@contextlib.contextmanager
def staged(servers: int, values: int, pause_seconds: float) -> Iterator[Stage]:
    """Runs the job on servers with hosts of their own. At the end it checks the result."""
    network.build(range(servers))
    path = Path("/run/servers.log")  # The network has mounted a /run of its own.
    with path.open("ab") as log, Fleet(servers, log, hosts=True) as fleet:
        try:
            job = SeededJob(fleet.addresses, values, pause_seconds)
            job.wait_for_steps(10)
            yield Stage(fleet, job)
            for index in list(fleet.struck):
                fleet.heal(index)
            job.finish()
            if fleet.have_crashed() or "Traceback" in path.read_text():
                raise RuntimeError("a server has failed")
        except Exception:
            lines = path.read_text().splitlines()
            first = next((at for at, line in enumerate(lines) if "Traceback" in line), len(lines))
            print(*lines[max(0, first - 60) : first + 40], sep="\n", file=sys.stderr)
            raise
