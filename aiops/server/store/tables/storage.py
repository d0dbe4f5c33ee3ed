"""A table's values and optimizer state on one shard, and the memory that they are charged."""

from __future__ import annotations

import dataclasses
from collections import Counter

import numpy as np

from aiops.errors import LimitExceeded
from aiops.kernels import rules, table_kernels, table_rows
from aiops.optim import SGD, RMSprop, RowwiseAdagrad
from aiops.protocol.tables import Normal, TableSpec, Uniform
from aiops.server.store import slices
from aiops.server.store.memory import Memory
from aiops.server.store.tables.column import Column, discard
from aiops.server.store.tables.header import Header
from aiops.server.store.tables.index import LINK_BYTES_PER_ROW, ROWS_MAX, Index
from aiops.server.store.tables.tracking import Tracker
from wire import Array

_SLAB_BYTES_MIN, _SLAB_BYTES_MAX = 64 << 10, 8 << 20
_FREE_SHARE_MAX = 32  # With a larger part of its rows free, a table is worth packing.
_EMPTY_BYTES = 64 << 10  # The map's first page, and each column's rounding to a page.


class Field:
    """The same `width` numbers, from `offset` on, of each row of a column."""

    def __init__(self, column: Column, offset: int, width: int) -> None:
        self.column, self._offset, self.width = column, offset, width

    @property
    def flat(self) -> Array:
        return self.column.flat[self._offset :]

    @property
    def rows(self) -> Array:
        """A strided view. Index it with brackets, as `take()` would first copy all of it."""
        return self.column.rows[:, self._offset : self._offset + self.width]


class Storage:
    """The arrays of a table. Room is set aside a slab at a time, and kept until it is packed.

    An assignment in several messages first *claims* room, so that it cannot be refused half-way.

    A row's state lies right behind its values, so that an update waits for one page and not for
    several. That cannot be where state may be added later, or has another width.
    """

    def __init__(self, spec: TableSpec, memory: Memory, other_bytes: int) -> None:
        self._spec, self._memory, self._what = spec, memory, f"table {spec.name!r}"
        memory.require(_EMPTY_BYTES + other_bytes, self._what)
        self.header = Header()
        self.index = Index(self.header, spec.ttl_steps is not None or spec.max_rows is not None)
        self.tracker = Tracker(self.index)
        optimizer, dim, slots = spec.optimizer, spec.dim, []
        apart = hasattr(optimizer, "momentum") or isinstance(optimizer, RowwiseAdagrad)
        if optimizer is not None and not apart:
            slots = list(filter(None, rules.slots(optimizer)))
        column = Column(np.float32, (1 + len(slots)) * dim)
        self.values = Field(column, 0, dim)
        self.state = {slot: Field(column, i * dim, dim) for i, slot in enumerate(slots, 1)}
        self.claims: Counter[object] = Counter()  # Rows, by who has claimed them.
        self.nbytes = self.room = 0
        self._describe(stride=1 + len(slots))
        self._charge(_EMPTY_BYTES + other_bytes)

    @property
    def bytes_per_row(self) -> int:
        floats = self.values.width + sum(field.width for field in self.state.values())
        return 4 * floats + self.index.bytes_per_row

    @property
    def vacant(self) -> int:
        """How many more rows there is room for already."""
        return max(0, self.room - len(self.index) - self.claims.total())

    @property
    def affordable(self) -> int:
        """For how many more rows there could be room."""
        free_bytes = max(0, self._memory.free_bytes - self._memory.headroom_bytes)
        return self.vacant + min(free_bytes // self.bytes_per_row, ROWS_MAX - self.room)

    @property
    def is_worth_packing(self) -> bool:
        free = self.index.height - len(self.index)
        return free > max(self.room // _FREE_SHARE_MAX, _SLAB_BYTES_MIN // self.bytes_per_row)

    def reserve(self, new_rows: int, are_stored: bool = False) -> None:
        """Makes room for that many rows beyond those that are stored or claimed. Rows that
        `are_stored` in a checkpoint may take the server's headroom too."""
        needed = len(self.index) + new_rows + (self.claims.total() if self.claims else 0)
        if needed <= self.room:
            return
        if needed > ROWS_MAX:
            raise LimitExceeded(
                f"{self._what} needs {needed} rows on one server, and the limit is {ROWS_MAX}; "
                "add servers, or give it max_rows"
            )
        memory, each = self._memory, self.bytes_per_row
        headroom = memory.headroom_bytes
        memory.require((needed - self.room) * each, self._what, 0 if are_stored else headroom)
        slab = min(max(self.room * each // 64, _SLAB_BYTES_MIN), _SLAB_BYTES_MAX)
        room = max(needed, self.room + min(slab, memory.free_bytes - headroom) // each)
        self.index.grow(room)
        self.tracker.grow(room)
        try:
            for field in (self.values, *self.state.values()):
                field.column.grow(room)
        finally:  # Some may have moved before another was refused.
            self._point_to_fields()
        self._resize(room)

    def packing(self) -> slices.Work[None]:
        """Moves rows down into the free ones, and gives back the room above them."""
        index, moves = (
            self.index,
            np.empty((2, slices.rows_per_slice(self.bytes_per_row)), np.int64),
        )
        while index.height > len(index):
            count = table_rows.pack(self.header.address, *moves)
            self.tracker.move(*moves[:, :count])
            yield
        yield from index.merging()
        self._resize(self._rows_in_use())
        columns = {field.column for field in (self.values, *self.state.values())}
        tails = [column.shrink(self.room) for column in columns]
        discard([*tails, *index.shrink(self.room)], self._memory)

    def redeclare(self, spec: TableSpec, other_bytes: int) -> None:
        """Adds what a first optimizer or first limits need, and charges `other_bytes` more."""
        gains_order = not self.index.ordered and bool(spec.ttl_steps or spec.max_rows)
        optimizer = spec.optimizer if self._spec.optimizer is None else None
        slots = [*filter(None, rules.slots(optimizer))] if optimizer else []
        each = LINK_BYTES_PER_ROW * gains_order + 4 * _state_width(spec) * len(slots)
        if (nbytes := each * self.room + other_bytes) > 0:
            self._memory.require(nbytes, f"{self._what}, with these settings,")
        if gains_order:
            self.index.keep_order(self.room)
        self._charge(LINK_BYTES_PER_ROW * gains_order * self.room + other_bytes)
        self._spec = spec
        self._describe(self.header.get("stride"))
        for slot in slots:
            self.add_state(slot)
            if first := self.header.fields["initial_state"]:
                self.state[slot].rows[: self.index.height] = first

    def draw(self, owner: object, rows: int) -> None:
        """Takes rows off a claim, as they are about to be created."""
        if owner in self.claims:
            self.claims[owner] = max(0, self.claims[owner] - rows)

    def unclaim(self, owner: object) -> None:
        """Ends a claim, and gives back the room that no row has ever used."""
        if self.claims.pop(owner, None) is not None:
            self._resize(self._rows_in_use())

    def filling(self, slot: str) -> slices.Work[None]:
        """Adds a column of state, and makes its pages resident. An update of scattered rows would
        else wait for all of them at once."""
        self.add_state(slot)
        field = self.state[slot]
        for part in slices.cut_flat(self.index.height, 4 * field.width):
            field.rows[part] = 0
            yield

    def add_state(self, slot: str) -> None:
        """Adds a column of optimizer state. Rows that exist already get zeros in it."""
        if slot not in self.state:
            width = self.header.get("state_width")
            self._memory.require(4 * width * self.room, f"{slot} of {self._what}")
            column = Column(np.float32, width)
            column.grow(self.room)
            self.state[slot] = Field(column, 0, width)
            self._point_to_fields()
            self._charge(4 * width * self.room)

    def create(self, ids: Array) -> Array:
        """Gives new ids rows with fresh state, and returns those. Their values are not set."""
        rows, done = np.empty_like(ids), 0
        while True:
            count, tag = table_rows.create(self.header.address, ids[done:], rows[done:], False)
            if (done := done + count) == len(ids):
                return rows
            self.index.split(tag)

    def release(self) -> None:
        self._memory.refund(self.nbytes)
        self.nbytes = 0
        self.claims.clear()
        self.tracker.lose_all()
        columns = {field.column for field in (self.values, *self.state.values())}
        discard([*columns, *self.index.columns], self._memory)
        self.header, dim = Header(), self._spec.dim
        self.index = Index(self.header, self.index.ordered)
        self.tracker = Tracker(self.index)
        self.values = Field(Column(np.float32, dim), 0, dim)
        self.state, self.room = {}, 0
        self._describe(stride=1)

    def _describe(self, stride: int) -> None:
        """Tells the kernels how rows are laid out, and how they begin."""
        spec, optimizer = self._spec, self._spec.optimizer
        match spec.init:
            case Normal(std, mean):
                self.header.set(init=table_kernels.NORMAL, shift=mean, scale=std)
            case Uniform(low, high):
                self.header.set(init=table_kernels.UNIFORM, shift=low, scale=high - low)
            case _:
                self.header.set(init=table_kernels.CONSTANT)
        self.header.set(
            dim=spec.dim,
            stride=stride,
            state_width=_state_width(spec),
            seed=spec.seed,
            initial_state=0.0 if optimizer is None else rules.initial_state(optimizer),
            is_sgd=isinstance(optimizer, SGD),
        )
        if isinstance(optimizer, SGD | RMSprop):  # Momentum may be switched on later.
            optimizer = dataclasses.replace(optimizer, momentum=optimizer.momentum or 0.5)
        self._slots = (None,) * 3 if optimizer is None else rules.slots(optimizer)

    def _point_to_fields(self) -> None:
        first, second, third = (
            self.state[slot].flat if slot in self.state else None for slot in self._slots
        )
        self.header.point_to(values=self.values.flat, first=first, second=second, third=third)

    def _rows_in_use(self) -> int:
        return max(self.index.height, len(self.index) + self.claims.total())

    def _resize(self, room: int) -> None:
        self._charge((room - self.room) * self.bytes_per_row)
        self.room = room

    def _charge(self, nbytes: int) -> None:
        self.nbytes += nbytes
        self._memory.charge(nbytes)


def _state_width(spec: TableSpec) -> int:
    return 1 if isinstance(spec.optimizer, RowwiseAdagrad) else spec.dim
