"""One trainer's sparse gradient of one parameter or table, from its arrival until it is applied."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from aiops.errors import LimitExceeded
from aiops.kernels import rules
from aiops.kernels.table_rows import VERSION
from aiops.protocol import rows_per_chunk
from aiops.server.job.dense_gradients import DenseGradients
from aiops.server.store.memory import Buffer, Memory
from aiops.server.store.parameter import Parameter
from aiops.server.store.row_sums import PushedRows
from aiops.server.store.slices import cut, finish
from aiops.server.store.store import Target
from aiops.server.store.tables import Push, RowBatch, Segment, Table
from wire import Array

_KEPT_ROWS_MAX = 1 << 20  # Clearing more takes too long, and their room is worth having back.
_KEPT_BYTES_MAX, _KEPT_SHARE = 64 << 20, 16  # Room stays up to this, and this part of the limit.
_BYTES_PER_ID = 64  # Beside its values: in a push and in the sum, its id, count, row and slots.
_BYTES_PER_PUSH, _BYTES_PER_TABLE = 2048, 128  # What a push takes, however few ids it has.
NO_ROWS = np.empty(0, np.int64), np.empty(0, np.float32), np.empty(0, np.int64)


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
    sums: list[Array]  # Ids, which may repeat, their values, and how often each occurred.
    refusal: str | None


PendingState: TypeAlias = BlocksState | IdsState


class Pending(ABC):
    """A trainer's sparse pushes to one target in this step, and how many there were."""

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

    @property
    def has_rows(self) -> bool:
        return self.row_sums is not None and bool(len(self.row_sums) or self.row_sums.waiting)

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
    """A table's gradient, which stays in the pushes that it came in. Its room, and that of its sum,
    is not known ahead, so a push may not fit: then `refusal` says why, and the step reports it."""

    def __init__(self, table: Table, memory: Memory) -> None:
        super().__init__(table, 0)
        self.table, self._memory = table, memory
        self.segments: list[Segment] = []
        self.count = self.room = 0  # In ids, with some for the pushes themselves.
        self.refusal: str | None = None
        self.bytes_per_id = 2 * 4 * table.dim + _BYTES_PER_ID
        kept_bytes = min(_KEPT_BYTES_MAX, memory.limit_bytes // _KEPT_SHARE)
        self.kept_room_max = kept_bytes // self.bytes_per_id

    def grow(self, ids: int) -> bool:
        """Makes room for so many ids in all, or else refuses the gradient. Says whether it fits."""
        memory, room, each = self._memory, self.room, self.bytes_per_id
        try:
            memory.require((ids - room) * each, f"a gradient of {self.table.name!r}")
        except LimitExceeded as error:
            self.segments, self.count, self.refusal = [], 0, str(error)
            self._resize(0)
        else:
            spare = min(ids // 4, (memory.free_bytes // each - (ids - room)) // 2)
            self._resize(max(ids, min(ids + spare, self.kept_room_max)))
        return self.refusal is None

    def clear(self) -> None:
        """It keeps the room for the next step, unless that is large."""
        super().clear()
        self.segments, self.count, self.refusal = [], 0, None
        if self.room > self.kept_room_max:
            self._resize(0)

    def release(self) -> None:
        self.clear()
        self._resize(0)

    def export(self, dense: DenseGradients) -> PendingState:
        parts, dim = [[each] for each in NO_ROWS], self.table.dim
        for push, size, first, first_value, _ in self.segments:
            if push.values.owner.may_touch():
                own = slice(first, first + size)
                parts[0].append(push.batch.ids[own])
                parts[1].append(push.values.values[first_value : first_value + size * dim])
                parts[2].append(
                    np.ones(size, np.int64) if push.counts is None else push.counts[own]
                )
        counts = Counts([], self.row_pushes, self.row_pushes)
        return IdsState(counts, [*map(np.concatenate, parts)], self.refusal)

    def restore(self, state: PendingState, dense: DenseGradients) -> None:
        assert isinstance(state, IdsState)
        (ids, values, counts), dim = state.sums, self.table.dim
        for part in cut(len(ids), rows_per_chunk(4 * dim)):
            batch = RowBatch([self.table], [part.stop - part.start], ids[part])
            rows = Buffer(values[part.start * dim : part.stop * dim], self._memory)
            add_push([self], Push(batch, counts[part], rows))
        self.refusal, self.row_pushes = state.refusal or self.refusal, state.counts.row_pushes

    def _resize(self, room: int) -> None:
        self._memory.refund(self.room * self.bytes_per_id)
        self._memory.charge(room * self.bytes_per_id)
        self.room = room


def add_push(pendings: Sequence[PendingIds], push: Push) -> None:
    """Gives each table of a push its rows. One that has the room costs no call."""
    batch, overhead = push.batch, _BYTES_PER_PUSH + _BYTES_PER_TABLE * len(pendings)
    columns = batch.sizes, batch.starts, batch.first_values, batch.pieces[:, VERSION].tolist()
    for pending, size, first, first_value, version in zip(pendings, *columns, strict=False):
        if not size or pending.refusal is not None:
            continue
        count = pending.count + size + overhead // pending.bytes_per_id
        if count > pending.room and not pending.grow(count):
            continue
        pending.segments.append((push, size, first, first_value, version))
        pending.count, overhead = count, 0


def clear_all(pendings: Iterable[Pending]) -> None:
    """Does `clear()` for each, and for a table without a call."""
    for each in pendings:
        if type(each) is PendingIds and each.room <= each.kept_room_max:
            each.segments, each.count, each.row_pushes, each.refusal = [], 0, 0, None
        else:
            each.clear()
