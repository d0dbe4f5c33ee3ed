"""What the updates of parameters and of tables share: which gradients they still wait for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

from aiops.kernels import arithmetic
from aiops.optim import Optimizer, optimizers
from aiops.server.job.members import Member
from aiops.server.job.pending import Pending
from aiops.server.store.slices import Work, cut_flat
from aiops.server.store.store import Store
from wire import Array

ROWS = -1  # In the place of a block's index: the whole of a sparse update.


class ContributionState(NamedTuple):
    """A `Contribution` as plain values."""

    member: int
    dense_pushes: int
    row_pushes: int
    scale: float
    rows_screened: bool
    spoiled_by_rows: list[int]
    rejected: bool
    refusal: str | None


@dataclass(slots=True)
class Contribution:
    """One trainer's part in an update: the pushes that it has committed, and their fate."""

    member: Member
    pending: Pending
    dense_pushes: int
    row_pushes: int
    scale: float
    rows_screened: bool = False  # Whether its rows have been checked for NaN and infinity.
    spoiled_by_rows: frozenset[int] = frozenset()  # Indices of the blocks where they had some.
    rejected: bool = False
    refusal: str | None = None  # Why there was no room for it.

    def export(self) -> ContributionState:
        return ContributionState(
            self.member.id,
            self.dense_pushes,
            self.row_pushes,
            self.scale,
            self.rows_screened,
            list(self.spoiled_by_rows),
            self.rejected,
            self.refusal,
        )

    @classmethod
    def restored(cls, state: ContributionState, member: Member, param: int) -> Contribution:
        pending = member.gradients[param]
        assert pending is not None
        return cls(
            member,
            pending,
            state.dense_pushes,
            state.row_pushes,
            state.scale,
            state.rows_screened,
            frozenset(state.spoiled_by_rows),
            state.rejected,
            state.refusal,
        )


class UpdateState(NamedTuple):
    """An `Update` as plain values. The sums are there only while they wait for a norm."""

    optimizer: dict[str, Any]
    divisor: float
    awaited: list[int]
    trainers: list[int]
    contributions: list[ContributionState]
    overflowed: bool
    sums: dict[int, Array] | None = None  # A parameter's, by unit.
    rows: Array | None = None
    blocks_sent: Array | None = None
    table_sum: list[Array] | None = None  # Ids, values and counts.


class Update(ABC):
    """Combines the trainers' gradients of one parameter or table, and applies them.

    Its *units* are blocks, or `ROWS` if nobody sent a dense gradient. Contributions are in rank
    order, so each element is summed in the same order however the parameter is spread.

    Where sparse gradients make it `is_long()`, the methods that give `Work` take the place of
    their namesakes. A trainer that leaves meanwhile counts wholly or not at all.
    """

    def __init__(
        self,
        store: Store,
        optimizer: Optimizer,
        contributions: list[Contribution],
        trainers: list[Member],
        divisor: float,
        blocks: int,
    ) -> None:
        self.contributions = contributions
        self.trainers = trainers
        self.overflowed = False
        self.sparse = False  # Whether any contribution has rows.
        self._store = store
        self._optimizer = optimizer
        self._divisor = divisor
        self._awaited = {ROWS}
        for contribution in contributions:
            if contribution.row_pushes:
                self.sparse = True
            if contribution.dense_pushes and ROWS in self._awaited:
                self._awaited = set(range(blocks))

    def newly_complete(self, index: int | None = None) -> list[int]:
        """Returns the units that now have all their gradients, each only once. With `index`, it
        looks at that block alone."""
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
    def apply(self, unit: int, shrink: float) -> None:
        """Updates the weights with the unit's mean gradient, divided by `shrink`."""

    @abstractmethod
    def is_long(self) -> bool:
        """Says whether a complete unit would take more than one turn."""

    @abstractmethod
    def adding_up(self, unit: int) -> Work[bool]: ...

    @abstractmethod
    def squaring(self, unit: int) -> Work[float]: ...

    @abstractmethod
    def applying_rows(self, shrink: float) -> Work[None]: ...

    @abstractmethod
    def abandon(self, unit: int) -> None:
        """Drops a sum that will not be applied."""

    def export(self) -> UpdateState:
        return UpdateState(
            optimizers.to_fields(self._optimizer),
            self._divisor,
            list(self._awaited),
            [member.id for member in self.trainers if member.present],
            [each.export() for each in self.contributions if each.member.present],
            self.overflowed,
        )

    def restore(self, state: UpdateState) -> None:
        """Takes what the constructor was not given."""
        self._awaited, self.overflowed = set(state.awaited), state.overflowed

    def _squaring(self, values: Array) -> Work[float]:
        total = 0.0
        for part in cut_flat(values.size, values.itemsize):
            total += arithmetic.sum_of_squares(values[part])
            yield
        return total / self._divisor**2

    def _has_arrived(self, unit: int) -> bool:
        for contribution in self.contributions:
            if contribution.member.present and (
                contribution.pending.row_pushes < contribution.row_pushes
                or (
                    unit != ROWS
                    and contribution.pending.dense_pushes[unit] < contribution.dense_pushes
                )
            ):
                return False
        return True
