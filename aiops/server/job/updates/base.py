"""What all updates share: whose gradients they combine, and the units that they are done in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aiops.kernels import arithmetic
from aiops.optim import Optimizer, optimizers
from aiops.server.job.members import Member
from aiops.server.job.pending import Pending
from aiops.server.store.plan import Bucket
from aiops.server.store.relay import Relay
from aiops.server.store.slices import Work, cut_flat
from aiops.server.store.store import Store
from wire import Array

ROWS = -1  # In a stored round, in the place of a block's index: the whole of a sparse update.


class ContributionState(NamedTuple):
    """A `Contribution` to one parameter or table, as plain values."""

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
    pending: Pending  # Its sparse pushes, if it has any.
    dense_pushes: int
    row_pushes: int
    scale: float
    rows_screened: bool = False  # Whether its rows have been checked for NaN and infinity.
    spoiled_by_rows: frozenset[int] = frozenset()  # Indices of the blocks where they had some.
    rejected: set[int] = field(default_factory=set)  # The parameters that had some.
    refusal: str | None = None  # Why there was no room for it.

    def export(self, param: int) -> ContributionState:
        return ContributionState(
            self.member.id,
            self.dense_pushes,
            self.row_pushes,
            self.scale,
            self.rows_screened,
            list(self.spoiled_by_rows),
            param in self.rejected,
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
            {param} if state.rejected else set(),
            state.refusal,
        )


class UpdateState(NamedTuple):
    """An `Update` of one parameter or table, as plain values. The sums are there only while they
    wait for a norm."""

    optimizer: dict[str, Any]
    divisor: float
    awaited: list[int]  # Indices of blocks, or `ROWS`.
    trainers: list[int]
    contributions: list[ContributionState]
    overflowed: bool
    sums: dict[int, Array] | None = None  # A parameter's, by index.
    rows: Array | None = None
    blocks_sent: Array | None = None
    table_sum: list[Array] | None = None  # Ids, values and counts.


@dataclass(eq=False)
class Update(ABC):
    """Combines the trainers' gradients of `params`, and applies them.

    Contributions are in rank order, so each element is summed in the same order however the
    parameters are spread. Where a trainer's gradient of a block has NaN or infinity, it counts as
    not sent.
    """

    store: Store
    params: list[int]
    contributions: list[Contribution]
    trainers: list[Member]
    divisor: float
    overflowed: set[int] = field(default_factory=set, init=False)

    @property
    @abstractmethod
    def awaited(self) -> int:
        """How many blocks lack gradients. A table, or a sparse update, counts as one."""

    @abstractmethod
    def newly_complete(self, pushed: Bucket | None = None) -> list[Unit]:
        """Returns the units that now have all their gradients, each only once. With `pushed`, it
        looks at those blocks alone."""

    @abstractmethod
    def summed_unit(self, index: int, state: UpdateState) -> Unit:
        """Returns a unit that was waiting for a norm when the update was stored."""

    @abstractmethod
    def export(self, param: int) -> UpdateState: ...

    def restore(self, state: UpdateState) -> None:
        """Takes what the constructor was not given."""
        if state.overflowed:
            self.overflowed.update(self.params)

    def _state(self, param: int, optimizer: Optimizer) -> UpdateState:
        return UpdateState(
            optimizers.to_fields(optimizer),
            self.divisor,
            [],
            [member.id for member in self.trainers if member.present],
            [each.export(param) for each in self.contributions if each.member.present],
            param in self.overflowed,
        )

    def _has_all_rows(self) -> bool:
        for each in self.contributions:
            if each.pending.row_pushes < each.row_pushes and each.member.present:
                return False
        return True


class Unit(ABC):
    """What a round applies at once: a bucket, the rows of one parameter, or some tables.

    Where sparse gradients make it `is_long()`, the methods that give `Work` take the place of
    their namesakes. A trainer that leaves meanwhile counts wholly or not at all.
    """

    __slots__ = ()

    @property
    @abstractmethod
    def count(self) -> int:
        """Its share of its update's `awaited`."""

    @property
    @abstractmethod
    def priority(self) -> int: ...

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """About how much memory its work touches."""

    @abstractmethod
    def add_up(self) -> bool:
        """Gets the gradients ready to be applied, and says whether there may be any."""

    @abstractmethod
    def add_up_once(self, relay: Relay) -> bool:
        """Does `add_up()` for all copies of a replicated shard. It takes one turn however long it
        is, as a backup that took over could not go on with half a sum."""

    @abstractmethod
    def squared_norms(self) -> list[float]:
        """Returns the mean gradient's squared norm, in parts that do not depend on the unit's
        bounds. The sum is then kept until it is applied or abandoned."""

    @abstractmethod
    def apply(self, shrink: float) -> object:
        """Updates the weights with the mean gradient, divided by `shrink`."""

    @abstractmethod
    def is_long(self) -> bool:
        """Says whether it would take more than one turn."""

    @abstractmethod
    def adding_up(self) -> Work[bool]: ...

    @abstractmethod
    def squaring(self) -> Work[list[float]]: ...

    @abstractmethod
    def abandon(self, *, overflowed: bool) -> None:
        """Drops a sum that will not be applied."""

    @abstractmethod
    def export_sums(self, updates: dict[int, UpdateState]) -> list[tuple[int, int]]:
        """Adds its sums to its update's states, and returns the id and the index of each."""


def squaring(values: Array, divisor: float) -> Work[list[float]]:
    """Gives the squared norm of `values / divisor`, as `Unit.squaring()` does."""
    total = 0.0
    for part in cut_flat(values.size, values.itemsize):
        total += arithmetic.sum_of_squares(values[part])
        yield
    return [total / divisor**2]
