"""Collectives that all trainers start in one order, and that travel while the caller goes on."""

from __future__ import annotations

from typing import Any

from aiops import checks
from aiops.client import operations
from aiops.client.collectives import Collectives
from aiops.client.operations import Operation
from aiops.client.standby import Attendance
from aiops.client.waiting import run_blocking
from aiops.errors import InvalidArgument


class Series:
    """Collectives that are matched by their order, with one meeting of the trainers for them all.
    Get one from `Client.open_series()`. Only `wait()` and `attendance()` wait."""

    def __init__(self, collectives: Collectives, name: str, about: str) -> None:
        checks.name("a series' name", name)
        if about != "":
            checks.name("about", about)
        call = f"open_series({name!r}, {about!r})" if about else f"open_series({name!r})"
        self._collectives, self._name = collectives, name
        self._exchange = collectives.open_series(name, call)
        self._unawaited: dict[int, Operation] = {}
        self._started = 0
        self._has_ended = False

    def all_reduce(self, array: Any, op: str = "mean") -> int:
        """Starts to replace `array` with the "mean", "sum", "min" or "max" over all trainers.
        Returns a number for `wait()`, until which the array may be neither read nor written."""
        return self._start(operations.reduction(self._collectives.transfers, self._name, array, op))

    def broadcast(self, array: Any, root: int | None = 0) -> int:
        """Starts to replace `array` with that of rank `root`, or with None, of the leader. Returns
        a number for `wait()`."""
        transfers = self._collectives.transfers
        return self._start(operations.broadcast(transfers, self._name, array, root))

    def end(self) -> None:
        """Says that no more collectives follow. A trainer that starts more gets a `Mismatch`."""
        if not self._has_ended:
            self._start(operations.without_data(f"end() of {self._name!r}"), is_last=True)

    async def wait(self, number: int | None = None) -> None:
        """Waits for the collective with this number, or for all that have been started."""
        if number is None:
            numbers = list(self._unawaited)
        else:
            numbers = [checks.integer("the number to wait for", number, 0, self._started - 1)]
        wanted = [self._unawaited[each] for each in numbers if each in self._unawaited]
        if self._exchange is not None:
            async with self._collectives.gate:
                await self._collectives.wait(self._exchange, wanted)
        for each in numbers:
            self._unawaited.pop(each, None)
        if wanted and self._has_ended and not self._unawaited:
            self._collectives.count += 1

    async def attendance(self) -> Attendance:
        """Waits until the trainers have met, and says who takes part."""
        async with self._collectives.gate:
            return await self._collectives.attendance(self._exchange)

    def _start(self, operation: Operation, is_last: bool = False) -> int:
        if self._has_ended:
            raise InvalidArgument(f"the series {self._name!r} has ended; open another")
        if self._exchange is not None:
            self._collectives.start(self._exchange, operation, is_last)
        self._unawaited[number := self._started] = operation
        self._started, self._has_ended = number + 1, is_last
        return number


class BlockingSeries:
    """Has the methods of `aiops.Series`. Get one from `BlockingClient.open_series()`."""

    def __init__(self, series: Series) -> None:
        self.all_reduce, self.broadcast, self.end = series.all_reduce, series.broadcast, series.end
        self._series = series

    def wait(self, number: int | None = None) -> None:
        """Waits for the collective with this number, or for all that have been started."""
        run_blocking(self._series.wait(number))

    def attendance(self) -> Attendance:
        """Waits until the trainers have met, and says who takes part."""
        return run_blocking(self._series.attendance())
