"""Runs the trainers of a race, each in a forked process, which saves it the import of torch."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import TypeVar

T = TypeVar("T")


def run(train: Callable[[int], T], count: int) -> T:
    """Calls `train` with each rank, and returns what rank 0's call does."""
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"))
    running = [pool.submit(train, rank) for rank in range(count)]
    try:
        for done in as_completed(running):
            done.result()
    except BaseException:
        for child in multiprocessing.active_children():  # They would wait for the one that failed.
            child.kill()
        raise
    pool.shutdown()
    return running[0].result()
