"""Work that is too long for one turn of the loop, as generators that yield after each slice."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

import numpy as np

from aiops.kernels import table_kernels
from wire import Array

T = TypeVar("T")
Work: TypeAlias = Generator[None, None, T]  # Anything may happen wherever it yields.

SLICE_BYTES = 8 << 20
LOOKUP_BYTES = 256  # Finding a row takes about as long as touching this much.


def rows_per_slice(row_bytes: int) -> int:
    return max(1, SLICE_BYTES // (row_bytes + LOOKUP_BYTES))


def cut(count: int, size: int) -> list[slice]:
    return [slice(at, min(at + size, count)) for at in range(0, count, size)]


def cut_flat(count: int, item_bytes: int) -> list[slice]:
    """Cuts an array that is gone through in order, with no lookups."""
    return cut(count, max(1, SLICE_BYTES // item_bytes))


def fill(costs: list[int], most: int) -> list[slice]:
    """Cuts a list into runs that cost at most that much. A dearer entry is a run of its own."""
    runs, start, total = [], 0, 0
    for at, cost in enumerate(costs):
        if at > start and total + cost > most:
            runs.append(slice(start, at))
            start, total = at, 0
        total += cost
    return [*runs, slice(start, len(costs))]


def finish(work: Work[T]) -> T:
    """Does all that is left at once, and returns the result."""
    try:
        while True:
            next(work)
    except StopIteration as done:
        result: T = done.value
        return result


def as_long_as(holds: Callable[[], bool], work: Work[T]) -> Work[T | None]:
    """Does the work, but abandons it and gives None once `holds()` is false before a slice."""
    try:
        while holds():
            next(work)
            yield
    except StopIteration as done:
        result: T = done.value
        return result
    finally:
        work.close()
    return None


def grouping(
    items: Array | int, group_of: Callable[[Array], Array], groups: int
) -> Work[tuple[Array, Array]]:
    """A stable counting sort of integers, or of all those below a number. Gives them in the order
    of their groups, and where each group ends."""
    count = items if isinstance(items, int) else len(items)
    parts = cut(count, 8 * rows_per_slice(0))

    def items_in(part: slice) -> Array:
        return np.arange(part.start, part.stop) if isinstance(items, int) else items[part]

    sizes = np.zeros(groups, np.int64)
    for part in parts:
        sizes += np.bincount(group_of(items_in(part)), minlength=groups)
        yield
    places, ordered = np.cumsum(sizes) - sizes, np.empty(count, np.int64)
    for part in parts:
        table_kernels.deal(some := items_in(part), group_of(some), places, ordered)
        yield
    return ordered, places
