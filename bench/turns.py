"""Lets several running systems take short turns, so that a drifting machine slows them alike."""

from __future__ import annotations

import json
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

_ANSWER_SECONDS = 300.0
_MARK = "turn: "


class Plan(NamedTuple):
    turns: int
    warm_up: int  # Untimed rounds at the start of each turn, which refill the caches.
    timed: int

    @property
    def rounds(self) -> int:
        return self.turns * (self.warm_up + self.timed)


def rounds(plan: Plan) -> Iterator[int]:
    """In the measured process: numbers the rounds, and times the body of the loop."""
    _tell("ready")
    step = 0
    for _ in range(plan.turns):
        sys.stdin.readline()
        millis = []
        for _ in range(plan.warm_up + plan.timed):
            start = time.perf_counter()
            yield step
            millis.append((time.perf_counter() - start) * 1e3)
            step += 1
        _tell(statistics.median(millis[plan.warm_up :]))
    sys.stdin.readline()  # Checking the results must not disturb another system's turn.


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

    def wait_until_ready(self) -> None:
        self._hear()

    def take_turn(self) -> float:
        """The median time of a round in this turn, in ms."""
        self._go()
        return float(self._hear())

    def finish(self) -> None:
        """Raises unless its results were right."""
        self._go()
        if self._process.wait(_ANSWER_SECONDS):
            raise self._failure()

    def stop(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._errors.close()

    def _go(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.write(b"\n")

    def _hear(self) -> Any:
        output = self._process.stdout
        assert output is not None
        while select.select([output], [], [], _ANSWER_SECONDS)[0] and (line := output.readline()):
            if line.startswith(_MARK.encode()):
                return json.loads(line[len(_MARK) :])
        raise self._failure()

    def _failure(self) -> SystemExit:
        self._errors.seek(0)
        return SystemExit(f"{self._process.args!r} failed:\n{self._errors.read()}")


def play(players: Sequence[Player], plan: Plan) -> list[list[float]]:
    """Each player's time in each turn. The order is reversed every other turn."""
    times: dict[Player, list[float]] = {player: [] for player in players}
    for turn in range(plan.turns):
        for player in reversed(players) if turn % 2 else players:
            times[player].append(round(player.take_turn(), 4))
    for player in players:
        player.finish()
    return list(times.values())
