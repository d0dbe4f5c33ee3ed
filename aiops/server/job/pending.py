"""One trainer's sparse gradient of one parameter or table, from its arrival until it is applied."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple, TypeAlias

import numpy as np

from aiops.errors import LimitExceeded
from aiops.kernels import rules
from aiops.server.job.dense_gradients import DenseGradients
from aiops.server.store.memory import Memory
from aiops.server.store.parameter import Parameter
from aiops.server.store.row_sums import PushedRows
from aiops.server.store.slices import finish
from aiops.server.store.store import Target
from aiops.server.store.tables import IdSums, Table
from wire import Array

_KEPT_ROWS_MAX = 1 << 20  # Clearing more takes too long, and their room is worth having back.


class Counts(NamedTuple):
    """How many pushes a parameter or table has had."""

    dense_pushes: list[int]  # By index.
    row_pushes: int
    arrived: int  # All of those together.


class BlocksState(NamedTuple):
    """A trainer's dense and sparse gradient of a parameter, as plain values."""

    counts: Counts
    blocks: dict[int, Array]
    rows: list[Array] | None  # Local rows, and their sums.


class IdsState(NamedTuple):
    """A `PendingIds` as plain values."""

    counts: Counts
    sums: list[Array]  # Ids, their values, and how often each occurred.
    refusal: str | None


PendingState: TypeAlias = BlocksState | IdsState


class Pending(ABC):
    """The sum of a trainer's sparse pushes to one target in this step, and how many there were."""

    def __init__(self, target: Target, blocks: int) -> None:
        self.target = target
        self.blocks = blocks  # How many make a dense gradient here.
        self.row_pushes = 0  # Those that are whole.
        self.queued = False  # Without rounds: it is whole, and waits in the backlog.

    def clear(self) -> None:
        self.row_pushes = 0

    @abstractmethod
    def release(self) -> None:
        """Clears it, and gives its memory back."""

    @abstractmethod
    def export(self, dense: DenseGradients) -> PendingState: ...

    @abstractmethod
    def restore(self, state: PendingState, dense: DenseGradients) -> None: ...


class PendingRows(Pending):
    """A parameter's sparse gradient."""

    def __init__(self, parameter: Parameter) -> None:
        super().__init__(parameter, len(parameter.blocks))
        self.parameter = parameter
        self.row_sums: PushedRows | None = None

    def add_rows(self, local_rows: Array, values: Array, last: bool) -> None:
        """Adds a part of a sparse push, which is whole with the `last`."""
        parameter = self.parameter
        if self.row_sums is None:
            self.row_sums = PushedRows(parameter.height, parameter.width, parameter.sum_dtype)
        if values.dtype != parameter.sum_dtype:
            values = rules.widen(values, np.empty(values.size, parameter.sum_dtype))
        self.row_sums.push(local_rows, values)
        self.row_pushes += last

    def clear(self) -> None:
        if self.row_sums is not None:
            if len(self.row_sums) > _KEPT_ROWS_MAX:
                self.row_sums = None
            else:
                self.row_sums.clear()
        super().clear()

    def release(self) -> None:
        self.row_sums = None  # They stay whole for an update that has begun to use them.
        self.clear()

    def export(self, dense: DenseGradients) -> PendingState:
        pushes, blocks = dense.export(self.parameter.id)
        counts = Counts(pushes, self.row_pushes, sum(pushes) + self.row_pushes)
        if self.row_sums is None:
            return BlocksState(counts, blocks, None)
        finish(self.row_sums.catching_up())
        return BlocksState(counts, blocks, [self.row_sums.rows, self.row_sums.values])

    def restore(self, state: PendingState, dense: DenseGradients) -> None:
        assert isinstance(state, BlocksState)
        dense.restore(self.parameter.id, state.counts.dense_pushes, state.blocks)
        if state.rows is not None:
            rows, values = state.rows
            self.add_rows(rows, values, False)
        self.row_pushes = state.counts.row_pushes


class PendingIds(Pending):
    """A table's gradient. Its room is not known ahead, so a push may not fit: then `refusal`
    says why, and the step reports it."""

    def __init__(self, table: Table, memory: Memory) -> None:
        super().__init__(table, 0)
        self.table, self._memory = table, memory
        self.sums = IdSums(table.spec, memory)
        self.refusal: str | None = None

    def add(self, ids: Array, counts: Array, values: Array, last: bool) -> None:
        """Adds a part of a push, which is whole with the `last`."""
        try:
            if self.refusal is None:
                self.sums.add(ids, values, counts)
        except LimitExceeded as error:
            self.refusal = str(error)
            self.sums.clear(keep_room=False)
        self.row_pushes += last

    def clear(self) -> None:
        super().clear()
        self.sums.clear()
        self.refusal = None

    def release(self) -> None:
        self.sums.release()
        self.sums = IdSums(self.table.spec, self._memory)
        self.clear()

    def export(self, dense: DenseGradients) -> PendingState:
        sums = [self.sums.ids, self.sums.values, self.sums.counts]
        return IdsState(Counts([], self.row_pushes, self.row_pushes), sums, self.refusal)

    def restore(self, state: PendingState, dense: DenseGradients) -> None:
        assert isinstance(state, IdsState)
        ids, values, counts = state.sums
        self.sums.add(ids, values, counts)
        self.refusal, self.row_pushes = state.refusal, state.counts.row_pushes
