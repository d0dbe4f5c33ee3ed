"""One round's update of one parameter: which gradients it awaits, and how they are combined."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from aiops.kernels import arithmetic
from aiops.kernels.sums import RowSums
from aiops.optim import Optimizer
from aiops.server.store.memory import Memory
from aiops.server.store.parameter import Parameter
from wire import Array

if TYPE_CHECKING:
    from aiops.server.job.members import Member
    from aiops.server.job.pending import Pending, PendingBlocks

ROWS = -1  # In the place of a block's index: the whole of a sparse update.


@dataclass(slots=True)
class Contribution:
    member: Member
    held: Pending
    dense_pushes: int
    row_pushes: int
    scale: float
    rows_screened: bool = False
    spoiled_by_rows: frozenset[int] = frozenset()
    rejected: bool = False
    refusal: str | None = None  # Why there was no room for it.


class Update(ABC):
    """Its *units* are blocks, or `ROWS` if nobody sent a dense gradient. Senders are in rank
    order, so each element is summed in the same order however the parameter is spread."""

    def __init__(
        self,
        optimizer: Optimizer,
        senders: list[Contribution],
        trainers: list[Member],
        divisor: float,
        blocks: int,
    ) -> None:
        self.senders = senders
        self.trainers = trainers
        self.overflowed = False
        self._optimizer = optimizer
        self._divisor = divisor
        self._awaited = {ROWS}
        for sender in senders:
            if sender.dense_pushes:
                self._awaited = set(range(blocks))
                break

    def newly_complete(self, index: int | None = None) -> list[int]:
        """Units that now have all their gradients, each reported once. `index` narrows the look."""
        awaited, complete = self._awaited, []
        for unit in sorted(awaited) if index is None else (index,):
            if unit in awaited and self._has_arrived(unit):
                awaited.remove(unit)
                complete.append(unit)
        return complete

    @property
    def awaited_units(self) -> int:
        return len(self._awaited)

    @property
    @abstractmethod
    def unit_bytes(self) -> int:
        """About how much memory one unit's work touches."""

    @abstractmethod
    def add_up(self, unit: int) -> bool:
        """Sums the unit's gradients, and says whether there is anything to apply."""

    @abstractmethod
    def squared_norm(self, unit: int) -> float: ...

    @abstractmethod
    def apply(self, unit: int, shrink: float) -> None: ...

    @abstractmethod
    def abandon(self, unit: int) -> None: ...

    def _has_arrived(self, unit: int) -> bool:
        for sender in self.senders:
            if sender.member.present and (
                sender.held.row_pushes < sender.row_pushes
                or (unit != ROWS and sender.held.dense_pushes[unit] < sender.dense_pushes)
            ):
                return False
        return True


class BlockUpdate(Update):
    def __init__(
        self,
        parameter: Parameter,
        optimizer: Optimizer,
        senders: list[Contribution],
        trainers: list[Member],
        divisor: float,
        memory: Memory,
    ) -> None:
        super().__init__(optimizer, senders, trainers, divisor, len(parameter.blocks))
        self.parameter = parameter
        self._memory = memory
        self._sums: dict[int, Array] = {}
        self._rows: Array  # Both are set by summing the unit ROWS.
        self._blocks_sent: Array

    @property
    def unit_bytes(self) -> int:
        return self.parameter.block_values[0].nbytes * len(self.senders)

    def add_up(self, unit: int) -> bool:
        total = self._add_up_rows() if unit == ROWS else self._add_up_block(unit)
        if total is not None:
            self._sums[unit] = total
        return total is not None

    def squared_norm(self, unit: int) -> float:
        if unit != ROWS:  # It now waits for the norm.
            self._sums[unit] = self._memory.own(self._sums[unit])
        return arithmetic.sum_of_squares(self._sums[unit]) / self._divisor**2

    def apply(self, unit: int, shrink: float, copies: Sequence[Array] = ()) -> None:
        total, divisor = self._sums.pop(unit), self._divisor * shrink
        parameter, optimizer = self.parameter, self._optimizer
        if unit == ROWS:
            fine = parameter.update_rows(optimizer, self._rows, total, divisor, self._blocks_sent)
        else:
            fine = parameter.update_block(optimizer, unit, total, divisor, copies)
            self._memory.give(total)
        self.overflowed |= not fine

    def abandon(self, unit: int) -> None:
        total = self._sums.pop(unit)
        if unit != ROWS:
            self._memory.give(total)

    @property
    def changed_rows(self) -> Array:
        return self._rows

    def _add_up_block(self, index: int) -> Array | None:
        parameter = self.parameter
        total = None
        for sender in self.senders:
            if not sender.member.present:
                continue
            block = _held(sender).take_block(index)
            rows = self._finite_rows(sender) if sender.row_pushes else None
            if index in sender.spoiled_by_rows or not (
                block is None or arithmetic.all_finite(block)
            ):
                sender.rejected = True
                if block is not None:
                    self._memory.give(block)
                continue
            if block is None:
                if sender.dense_pushes:  # Its client has taken it back, so it counts as not sent.
                    continue
                if total is None:
                    size = parameter.block_values[index].size
                    total = self._memory.take(parameter.sum_dtype, size)
                    total.fill(0)
            elif total is None:
                if len(self.senders) == 1 and sender.scale == 1 and rows is None:
                    return block  # It is only read.
                total = _divided(self._memory.own(block), sender.scale)
            else:
                arithmetic.add_divided(total, block, sender.scale)
                self._memory.give(block)
            if rows is not None:
                first_row = parameter.first_rows.item(index)
                arithmetic.add_rows_within(
                    total, first_row, rows.rows, rows.values, parameter.width, sender.scale
                )
        return total

    def _add_up_rows(self) -> Array | None:
        total = None
        self._blocks_sent = np.zeros(len(self.parameter.blocks), bool)
        for sender in self.senders:
            rows = self._finite_rows(sender) if sender.member.present else None
            if rows is None:
                continue
            sent = np.ones(len(self._blocks_sent), bool)
            sent[list(sender.spoiled_by_rows)] = False
            self._blocks_sent |= sent
            if total is None:
                total = rows
                _divided(total.values, sender.scale)
            else:
                total.add(rows.rows, rows.values, sender.scale)
        if total is None:
            return None
        self._rows = total.rows.copy()  # Replies read it after the gradient is cleared.
        return total.values

    def _finite_rows(self, sender: Contribution) -> RowSums | None:
        """The sender's rows, less those that share a block with NaN or infinity."""
        rows = _held(sender).row_sums if sender.row_pushes else None
        if rows is not None and not sender.rows_screened:
            sender.rows_screened = True
            if len(bad := rows.non_finite_rows()):
                spoiled = np.unique(self.parameter.indices_of_rows(bad))
                rows.keep(~np.isin(self.parameter.indices_of_rows(rows.rows), spoiled))
                sender.spoiled_by_rows, sender.rejected = frozenset(spoiled.tolist()), True
        return rows


def _held(sender: Contribution) -> PendingBlocks:
    held: PendingBlocks = sender.held  # type: ignore[assignment]  # cast() would cost a call.
    return held


def _divided(values: Array, scale: float) -> Array:
    if scale != 1.0:
        with np.errstate(all="ignore"):  # The update refuses what overflows.
            values /= scale
    return values
