"""Every way in which weights change. Only `Store` calls `write()` and `writing()`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from aiops.errors import BadCheckpoint
from aiops.kernels import arithmetic, blocks, rules
from aiops.optim import Optimizer, optimizers
from aiops.protocol import rows_per_chunk
from aiops.protocol.pieces import SLOTS, Piece
from aiops.protocol.spec import FLOAT16, FLOAT32, FLOAT64, INT64
from aiops.protocol.tables import TableSpec
from aiops.server.store import contents
from aiops.server.store.parameter import Parameter
from aiops.server.store.plan import Bucket, StepPlan
from aiops.server.store.slices import Work
from aiops.server.store.tables import Chunk, Sums, Table, stepping
from aiops.server.store.tables.stepping import Outcome
from wire import BFLOAT16, Array

T = TypeVar("T")

KINDS = {
    FLOAT32: blocks.WIDE,
    FLOAT64: blocks.WIDE,
    FLOAT16: blocks.FLOAT16,
    BFLOAT16: blocks.BFLOAT16,
}
_NO_TARGETS = np.empty((0, 0), INT64)


class Change(ABC, Generic[T]):
    """One write to a parameter or a table, whose result is a `T`."""

    __slots__ = ()

    # Whether replies that are queued keep the old values. Else they leave with the new ones.
    preserves_replies: ClassVar[bool] = False

    def overwrites(self) -> Array | None:
        """Returns the memory that it writes and that replies may point into."""
        return None

    @abstractmethod
    def write(self) -> T: ...


@dataclass(slots=True)
class UpdateBlocks(Change[list[int]]):
    """An optimizer's step on a bucket, with the sum of `sources`, each divided by its scale, over
    `divisor`. The new bytes also go to each of `copies`. Gives each block's outcome.
    `aiops.kernels.blocks` describes these, and `scratch`."""

    plan: StepPlan
    bucket: Bucket
    optimizer: Optimizer
    divisor: float
    sources: Array
    scales: Array
    copies: Sequence[list[int]]
    scratch: Array

    def overwrites(self) -> Array | None:
        return self.bucket.view  # A small parameter is copied when its frame is made.

    def write(self) -> list[int]:
        bucket, count = self.bucket, len(self.bucket.blocks)
        table, outcomes = self.plan.table(bucket, self.optimizer), np.zeros(count + 1, INT64)
        targets = np.array(self.copies, INT64) if self.copies else _NO_TARGETS
        arrays = table, self.sources, targets, self.scales, self.scratch, outcomes
        step = self.plan.next_step(bucket.blocks[0])
        while step:  # Once, unless some blocks have missed steps that the others have had.
            rule = rules.rule(self.optimizer, bucket.dtype, step, self.divisor, sparse=False)
            step = blocks.update_blocks(*rule, step, KINDS[bucket.dtype], *arrays)
        found: list[int] = outcomes.tolist()
        return found[:count]


@dataclass(slots=True)
class UpdateRows(Change[bool]):
    """An optimizer's step on distinct local rows of a parameter. The step count advances in the
    blocks marked in `sent`, rows or no rows. Gives False if some elements would have overflowed,
    and were left alone."""

    parameter: Parameter
    rows: Array
    optimizer: Optimizer
    grad: Array
    divisor: float
    sent: Array

    def overwrites(self) -> Array:
        return self.parameter.values

    def write(self) -> bool:
        parameter, width = self.parameter, self.parameter.width
        state = parameter.state.arrays(self.optimizer)
        parameter.state.steps += self.sent
        fine = True
        for step, rows, grad in self._by_step():
            rule = rules.rule(self.optimizer, parameter.dtype, step, self.divisor, sparse=True)
            fine &= arithmetic.update(*rule, grad, parameter.master, *state, rows * width, width)
        if parameter.master is not parameter.values:
            self._narrow()
        return fine

    def _by_step(self) -> Iterator[tuple[int, Array, Array]]:
        """Groups the rows and their gradients by the step count of their block."""
        parameter, rows, steps = self.parameter, self.rows, self.parameter.state.steps
        if not len(rows):
            return
        alike = steps if steps.min() == steps.max() else steps[self.sent]
        if alike is steps or alike.min() == alike.max():
            yield alike.item(0), rows, self.grad
            return
        steps = steps[parameter.indices_of_rows(rows)]
        for step in np.unique(steps).tolist():
            chosen = steps == step
            yield step, rows[chosen], self.grad.reshape(-1, parameter.width)[chosen].reshape(-1)

    def _narrow(self) -> None:
        """Rounds the rows' float32 values into the 16-bit weights."""
        parameter, width = self.parameter, self.parameter.width
        master, values = parameter.master.reshape(-1, width), parameter.values.reshape(-1, width)
        chunk = rows_per_chunk(width * parameter.sum_dtype.itemsize)
        for start in range(0, len(self.rows), chunk):
            rows = self.rows[start : start + chunk]
            wide = master.take(rows, axis=0).reshape(-1)
            narrow = rules.narrow(wide, np.empty(wide.size, parameter.dtype))
            values[rows] = narrow.reshape(-1, width)


@dataclass(slots=True)
class AssignBlock(Change[None]):
    """New values for one block. Its optimizer state stays."""

    # A slow trainer's last results may still be queued, and must match the other trainers'.
    preserves_replies = True

    parameter: Parameter
    index: int
    values: Array

    def overwrites(self) -> Array:
        return self.parameter.blocks[self.index].values

    def write(self) -> None:
        parameter, index = self.parameter, self.index
        if index in parameter.unfilled:
            parameter.unfilled.remove(index)
            if parameter.rule is not None and not parameter.is_frozen:
                parameter.state.start(parameter.rule, parameter.local_span(index))
        parameter.blocks[index].values[:] = self.values
        if parameter.master is not parameter.values:
            rules.widen(self.values, parameter.master[parameter.local_span(index)])


@dataclass(slots=True)
class LoadBlock(Change[None]):
    """New optimizer state for a piece of one block, and new values if the piece has any. Slots
    that it lacks start anew. A piece without arrays stands for the whole block."""

    preserves_replies = True

    parameter: Parameter
    index: int
    piece: Piece

    def overwrites(self) -> Array:
        return self.parameter.blocks[self.index].values

    def write(self) -> None:
        parameter, index, piece = self.parameter, self.index, self.piece
        spec, span = parameter.placement.spec, self._span()
        piece.require_state_of(spec)
        if spec.optimizer is not None and piece.meta.get("optimizer"):
            parameter.optimizer = piece.optimizer(spec.optimizer)
        if (values := piece.rows.get("values")) is not None:
            parameter.values[span] = values
            parameter.unfilled.discard(index)
            if "master" in piece.rows:
                parameter.keep_master()
            if parameter.master is not parameter.values:
                parameter.master[span] = piece.rows.get("master", values)
        rules_in_use = parameter.optimizer, parameter.outer
        for (prefix, state), rule in zip(contents.states(parameter), rules_in_use, strict=True):
            for slot in SLOTS:
                is_needed = slot in state.slots or not parameter.is_frozen
                if prefix + slot in piece.rows:
                    state.slot(slot)[span] = piece.rows[prefix + slot]
                elif is_needed and rule is not None and slot in rules.slots(rule):
                    state.slot(slot)[span] = rules.initial_state(rule)
                else:
                    state.forget(slot)
            state.steps[index] = piece.step(prefix)

    def _span(self) -> slice:
        """Returns where the piece lies in this shard's arrays."""
        parameter, piece, local = self.parameter, self.piece, self.parameter.local_span(self.index)
        if not piece.rows:
            return local
        block = parameter.placement.span(parameter.numbers[self.index])
        if not block.start <= piece.start <= block.stop - piece.length:
            raise BadCheckpoint(f"a part of {parameter.name!r} does not lie within its block")
        start = local.start + piece.start - block.start
        return slice(start, start + piece.length)


@dataclass(slots=True)
class UpdateTables(Change[Outcome]):
    """A step of each table that `sums` has, with its own optimizer."""

    sums: Sums
    optimizers: list[Optimizer]
    divisor: float

    def write(self) -> Outcome:
        return stepping.step(self.sums, self.optimizers, self.divisor)


@dataclass(slots=True)
class UpdateTableInSlices(Change[Work[Outcome]]):
    """A step of one table, as work that is done over several turns of the loop."""

    sums: Sums
    optimizer: Optimizer
    divisor: float

    def write(self) -> Work[Outcome]:
        return stepping.stepping(self.sums, self.optimizer, self.divisor)


@dataclass(slots=True)
class AssignIds(Change[None]):
    """New values for rows of a table, in any room that `owner` has claimed. Their optimizer state
    stays."""

    table: Table
    ids: Array
    values: Array
    owner: object = None

    def write(self) -> None:
        self.table.assign(self.ids, self.values, self.owner)


@dataclass(slots=True)
class DeleteIds(Change[int]):
    """Removes rows of a table, and gives the number that there were."""

    table: Table
    ids: Array

    def write(self) -> int:
        return self.table.delete(self.ids)


@dataclass(slots=True)
class SwapTable(Change[None]):
    """Gives a table the whole content of another, which was loaded beside it."""

    table: Table
    staged: Table

    def write(self) -> None:
        self.table.take_over(self.staged)


@dataclass(slots=True)
class LoadRows(Change[None]):
    """Saved rows of a table, with their state."""

    table: Table
    chunk: Chunk

    def write(self) -> None:
        self.table.restore(self.chunk)


@dataclass(slots=True)
class FinishTable(Change[Work[None]]):
    """A table's saved step counts and hyperparameters, which follow its last rows. Gives work
    that is done over several turns."""

    table: Table
    progress: dict[str, Any]

    def write(self) -> Work[None]:
        return self.table.finishing_restore(self.progress)


@dataclass(slots=True)
class Retune(Change[None]):
    """New values of some hyperparameters, for each of these that has an optimizer."""

    targets: list[Parameter | Table]
    values: dict[str, Any]

    def write(self) -> None:
        before = [target.optimizer for target in self.targets]
        # By identity, since hashing an optimizer costs a call.
        distinct = {id(each): each for each in before if each is not None}
        tuned = {key: optimizers.tuned(each, self.values) for key, each in distinct.items()}
        for target, optimizer in zip(self.targets, before, strict=True):
            target.optimizer = tuned.get(id(optimizer))


@dataclass(slots=True)
class Redeclare(Change[None]):
    """Other hyperparameters for a parameter, as if it had been registered with them."""

    parameter: Parameter
    optimizer: Optimizer

    def write(self) -> None:
        self.parameter.optimizer = self.optimizer
        self.parameter.placement.redeclare(self.optimizer)


@dataclass(slots=True)
class RedeclareTable(Change[None]):
    """Other limits and hyperparameters for a table, or its first optimizer."""

    table: Table
    spec: TableSpec

    def write(self) -> None:
        self.table.redeclare(self.table.spec.with_settings_of(self.spec))


@dataclass(slots=True)
class TidyTable(Change[Work[None]]):
    """Gives work that brings a table within its limits, and frees the room of deleted rows."""

    table: Table

    def write(self) -> Work[None]:
        return self.table.tidying()
