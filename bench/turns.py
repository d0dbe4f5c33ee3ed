"""Lets several running systems take short turns, so that a drifting machine slows them alike."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

QUICK = "BENCH_QUICK"
_ANSWER_SECONDS = 300.0
_MARK = "turn: "
_T = TypeVar("_T")
_about: dict[str, str] = {}


class Plan(NamedTuple):
    turns: int
    warm_up: int  # Untimed rounds at the start of each turn, which refill the caches.
    timed: int

    @property
    def rounds_per_turn(self) -> int:
        return self.warm_up + self.timed

    @property
    def rounds(self) -> int:
        return self.turns * self.rounds_per_turn


def is_quick() -> bool:
    return bool(os.environ.get(QUICK))


def planned(plan: Plan) -> Plan:
    """In a quick run, just enough to show that everything works."""
    return Plan(2, min(plan.warm_up, 1), min(plan.timed, 2)) if is_quick() else plan


def announce(version: str) -> None:
    """In the measured process: the version of the system, for the record."""
    _about["version"] = version


def rounds(
    plan: Plan,
    summary: Callable[[Sequence[float]], object] = statistics.median,
    untimed: Callable[[], object] | None = None,
) -> Iterator[int]:
    """In the measured process: numbers the rounds, and times the body of the loop."""
    _tell(_about)
    step = 0
    for _ in range(plan.turns):
        sys.stdin.readline()
        millis = []
        for _ in range(plan.rounds_per_turn):
            start = time.perf_counter()
            yield step
            millis.append((time.perf_counter() - start) * 1e3)
            step += 1
            if untimed:
                untimed()
        _tell(summary(millis[plan.warm_up :]))
    sys.stdin.readline()  # Checking the results must not disturb another system's turn.


def rounds_until_told() -> Iterator[int]:
    """One turn, which reports when it is under way, and at its end how many rounds it had."""
    _tell(_about)
    sys.stdin.readline()
    yield (step := 0)
    _tell("under way")
    while not select.select([sys.stdin], [], [], 0)[0]:
        yield (step := step + 1)
    sys.stdin.readline()
    _tell(step + 1)
    sys.stdin.readline()


def _tell(news: object) -> None:
    print(_MARK + json.dumps(news), flush=True)


class Player:
    """In the driver: a measured process."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed by `stop`)
        self._process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            bufsize=0,
        )
        self._paused: list[int] = []
        self.version: str | None = None

    def wait_until_ready(self) -> None:
        self.version = self.hear().get("version")

    def pause(self) -> None:
        """Stops all its processes until `go()`, as some systems poll while they are idle."""
        self._paused = _family(self._process.pid)
        _signal(self._paused, signal.SIGSTOP)

    def go(self) -> None:
        self._resume()
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # The next wait says why it has died.
            self._process.stdin.write(b"\n")

    def hear(self) -> Any:
        output = self._process.stdout
        assert output is not None
        while select.select([output], [], [], _ANSWER_SECONDS)[0] and (line := output.readline()):
            if line.startswith(_MARK.encode()):
                return json.loads(line[len(_MARK) :])
        raise self._failure()

    def wait_for_verdict(self) -> None:
        """Raises unless its results were right."""
        if self._process.wait(_ANSWER_SECONDS):
            raise self._failure()

    def stop(self) -> None:
        self._resume()
        self._process.kill()
        self._process.communicate()
        self._errors.close()

    def _resume(self) -> None:
        _signal(self._paused, signal.SIGCONT)
        self._paused = []

    def _failure(self) -> SystemExit:
        self._errors.seek(0)
        return SystemExit(f"{self._process.args!r} failed:\n{self._errors.read()}")


def _family(pid: int) -> list[int]:
    """A process and its descendants, some of which may have sessions of their own."""
    children: dict[int, list[int]] = {}
    for child in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            parent = int(Path(f"/proc/{child}/stat").read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(child))
    family = [pid]
    for member in family:
        family.extend(children.get(member, ()))
    return family


def _signal(pids: Sequence[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def order(field: Sequence[_T], turns: int) -> Iterator[_T]:
    """Reversed every other turn."""
    for turn in range(turns):
        yield from reversed(field) if turn % 2 else field


def together(team: Sequence[Player]) -> list[Any]:
    """One turn of all at once, and what each reports of it."""
    for player in team:
        player.go()
    return [player.hear() for player in team]


def finish(players: Sequence[Player]) -> None:
    for player in players:
        player.go()
    for player in players:
        player.wait_for_verdict()


def play(players: Sequence[Player], plan: Plan) -> list[list[float]]:
    """Each player's median ms per round in each turn."""
    times: dict[Player, list[float]] = {player: [] for player in players}
    for player in order(players, plan.turns):
        times[player].append(round(together([player])[0], 4))
        player.pause()
    for first in range(0, len(players), 2):  # A check takes much memory.
        finish(players[first : first + 2])
    return list(times.values())
