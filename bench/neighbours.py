"""Measures how much a virtual machine's neighbours slow its cores."""

from __future__ import annotations

import math
import multiprocessing
import os
import time
from pathlib import Path
from typing import NamedTuple


class Reading(NamedTuple):
    seconds: float
    stolen_seconds: float  # For which a core has waited for the host, on average.
    loops: float
    loop_seconds: float


class Gauge:
    """Gives each core a loop that yields to all other work, and that notes its own speed. It also
    keeps the core awake: a busy host takes long to wake one. Forked processes may read it."""

    def __init__(self) -> None:
        context, self._cores = multiprocessing.get_context("fork"), os.sched_getaffinity(0)
        # For each core: its loops, their processor time, and that of the fastest.
        self._totals = {core: context.RawArray("d", [0, 0, math.inf]) for core in self._cores}
        for core in self._cores:
            context.Process(target=self._spin, args=(core,), daemon=True).start()

    def read(self) -> Reading:
        ticks = int(Path("/proc/stat").read_text().split()[8])
        stolen = ticks / os.sysconf("SC_CLK_TCK") / (os.cpu_count() or 1)
        loops, seconds = (sum(each[at] for each in self._totals.values()) for at in (0, 1))
        return Reading(time.perf_counter(), stolen, loops, seconds)

    def slowdown(self, start: Reading, end: Reading) -> float:
        """Returns how many times slower the cores were between two readings than at their best."""
        if end.loops == start.loops:  # They were never idle.
            return 1.0
        fastest: float = min(each[2] for each in self._totals.values())
        loop = (end.loop_seconds - start.loop_seconds) / (end.loops - start.loops)
        stolen = (end.stolen_seconds - start.stolen_seconds) / (end.seconds - start.seconds)
        return loop / fastest / max(1 - stolen, 0.01)

    def _spin(self, core: int) -> None:
        os.sched_setaffinity(0, [core])
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        totals = self._totals[core]
        while True:
            start = time.thread_time()
            for number in range(10_000):
                str(number)
            seconds = time.thread_time() - start
            totals[:] = totals[0] + 1, totals[1] + seconds, min(totals[2], seconds or math.inf)
