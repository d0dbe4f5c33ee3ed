"""The trainers of a job, as one shard knows them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aiops.protocol.rows import RowSet
from aiops.server.job.dense_gradients import DenseGradients
from aiops.server.job.link import Link
from aiops.server.job.lookups import Lookups
from aiops.server.job.pending import Pending, PendingState
from aiops.server.job.replicas import Replicas
from aiops.server.store.parameter import Block, Parameter
from aiops.server.store.tables import Table
from wire import Array


class MemberState(NamedTuple):
    """A `Member` as plain values."""

    id: int
    rank: int
    first_step: int
    timeout: float
    newcomer: bool
    voted: bool
    leaving: bool
    guest: bool
    clock: int
    gradients: dict[int, PendingState | None]
    stale: dict[int, list[int]]
    stale_rows: dict[int, Array]
    faults: Faults
    seniority: int = 0
    process: str | None = None
    watches: bool = False
    max_norm: float | None = None
    tunes: bool = False


class Faults(NamedTuple):
    """What has been left out of a trainer's pushes since it last asked, without rounds."""

    rejected: list[int]  # Parameters and tables whose gradient had NaN or infinity.
    overflowed: list[int]
    refusal: str | None  # Why there was no room for one.

    def to_fields(self) -> dict[str, Any]:
        return {"rejected": self.rejected, "overflowed": self.overflowed, "refusal": self.refusal}


@dataclass(eq=False)
class Member:
    """A trainer's session in a job."""

    id: int  # Given by the arbiter, and rising: of two sessions of a rank, the later one wins.
    rank: int
    first_step: int
    timeout: float
    link: Link
    dense: DenseGradients
    lookups: Lookups
    present: bool = True
    last_push: float = 0.0
    reassured_at: float = 0.0
    newcomer: bool = False  # It joined a running job, and has been in no round or collective.
    voted: bool = False  # On the arbiter: it waits for a verdict.
    leaving: bool = False  # Its commit is its last, and is no reason to drop the others.
    max_norm: float | None = None  # What its commit asks to clip the round to.
    seniority: int = 0  # Its id if it joined once the others had trained, and else 0.
    tunes: bool = False  # It has changed hyperparameters.
    process: str | None = None  # Tells its process from any other.
    watches: bool = False  # It wants to hear of trainers that come and go.
    guest: bool = False  # It named no rank, and was given a free one.
    clock: int = 0  # On the arbiter: its steps, as far as the servers have them.
    replicas: Replicas | None = None  # As its last commit has named them.
    # By id: the parameters and tables that it has, with their sparse gradients, if they take any.
    gradients: dict[int, Pending | None] = field(default_factory=dict)
    # By parameter id: indices of blocks that changed without being sent to it.
    stale: dict[int, set[int]] = field(default_factory=dict)
    stale_rows: dict[int, RowSet] = field(default_factory=dict)  # Likewise, local rows.
    staged: dict[int, Table] = field(default_factory=dict)  # Tables that it is loading, by id.
    rejected: set[int] = field(default_factory=set)  # These three are its `Faults`.
    overflowed: set[int] = field(default_factory=set)
    refusal: str | None = None

    @property
    def precedence(self) -> tuple[int, int]:
        """Of two members, the one with the lower has the say."""
        return self.seniority, self.rank

    def unstage(self) -> None:
        while self.staged:
            self.staged.popitem()[1].release()

    def unbind(self, param: int) -> None:
        """Forgets a parameter or table, and frees the room for its gradient."""
        self.replicas = None
        self.dense.unbind(param)
        self.lookups.clear()
        self.stale.pop(param, None)
        self.stale_rows.pop(param, None)
        if (pending := self.gradients.pop(param, None)) is not None:
            pending.release()

    def mark_stale(self, blocks: Iterable[Block]) -> None:
        """Notes that these have changed, as far as it has bound them."""
        for block in blocks:
            if block.param in self.gradients:
                self.stale.setdefault(block.param, set()).add(block.index)

    def take_stale(self, params: list[int], parameters: Mapping[int, Parameter]) -> list[Block]:
        """Returns the stale blocks of these parameters, which the caller is about to send."""
        stale, blocks = self.stale, list[Block]()
        for param in params:
            if param in stale:
                blocks += map(parameters[param].blocks.__getitem__, sorted(stale.pop(param)))
        return blocks

    def take_faults(self) -> Faults:
        faults = Faults(sorted(self.rejected), sorted(self.overflowed), self.refusal)
        self.rejected, self.overflowed, self.refusal = set(), set(), None
        return faults

    def export(self) -> MemberState:
        return MemberState(
            self.id,
            self.rank,
            self.first_step,
            self.timeout,
            self.newcomer,
            self.voted,
            self.leaving,
            self.guest,
            self.clock,
            {id: each.export(self.dense) if each else None for id, each in self.gradients.items()},
            {id: list(blocks) for id, blocks in self.stale.items()},
            {id: rows.take() for id, rows in self.stale_rows.items()},
            self.take_faults(),
            self.seniority,
            self.process,
            self.watches,
            self.max_norm,
            self.tunes,
        )

    def restore(self, state: MemberState, heights: Mapping[int, int]) -> None:
        """Takes what the constructor was not given, once `gradients` has its entries. `heights`
        has each parameter's number of rows on this shard."""
        self.newcomer, self.voted, self.leaving = state.newcomer, state.voted, state.leaving
        self.guest, self.clock, self.max_norm = state.guest, state.clock, state.max_norm
        self.process, self.watches, self.tunes = state.process, state.watches, state.tunes
        for id, saved in state.gradients.items():
            if (pending := self.gradients[id]) is not None and saved is not None:
                pending.restore(saved, self.dense)
        self.stale = {id: set(blocks) for id, blocks in state.stale.items()}
        for id, rows in state.stale_rows.items():
            self.stale_rows[id] = RowSet(heights[id])
            self.stale_rows[id].add(rows)
        self.rejected, self.overflowed = set(state.faults.rejected), set(state.faults.overflowed)
        self.refusal = state.faults.refusal


class Roster:
    """The members of a job, by rank.

    A *generation* lasts from a trainer joining an empty job until the job is empty again. It is
    *formed* once `world_size` ranks have joined, and its first round waits for that.
    """

    def __init__(self) -> None:
        self.generation = 0
        self.world_size = 0
        self.min_trainers = 1
        self.formed = False
        self.leader = 0  # The rank that has the say: the lowest of those that came first.
        self.finished: set[int] = set()  # Ranks that have left of their own accord.
        self._by_rank: dict[int, Member] = {}
        self.ranks_seen: set[int] = set()  # Until it is formed.

    def __iter__(self) -> Iterator[Member]:
        """Goes through the members in rank order. They may leave meanwhile."""
        return iter(self._by_rank.values())

    def __len__(self) -> int:
        return len(self._by_rank)

    @property
    def complete(self) -> bool:
        """Whether there are enough members for a round."""
        return self.formed and len(self._by_rank) >= self.min_trainers

    def of_rank(self, rank: int) -> Member | None:
        return self._by_rank.get(rank)

    def free_rank(self, lowest: int) -> int:
        return next(rank for rank in itertools.count(lowest) if rank not in self._by_rank)

    def begin_generation(self, generation: int, world_size: int) -> None:
        self.generation, self.world_size = generation, world_size
        self.formed = False
        self.ranks_seen.clear()
        self.finished.clear()

    def add(self, member: Member) -> None:
        self._by_rank = dict(sorted({**self._by_rank, member.rank: member}.items()))
        self._elect()
        member.newcomer = self.formed
        self.finished.discard(member.rank)
        self.expect_no_more([member.rank])

    def expect_no_more(self, ranks: Iterable[int]) -> None:
        """Stops waiting for these ranks to form the generation."""
        if not self.formed:
            self.ranks_seen.update(ranks)
            self.formed = len(self.ranks_seen) >= self.world_size

    def remove(self, member: Member) -> None:
        member.present = False
        self._by_rank = self._by_rank.copy()  # Somebody may be going through the old one.
        del self._by_rank[member.rank]
        self._elect()

    def awaits(self, rank: int) -> bool:
        return not self.formed and rank not in self.ranks_seen

    def ranks_never_seen(self) -> list[int]:
        return [rank for rank in range(self.world_size) if self.awaits(rank)]

    def absent_ranks(self) -> list[int]:
        return [rank for rank in range(self.world_size) if rank not in self._by_rank]

    def _elect(self) -> None:
        self.leader = min((member.precedence for member in self), default=(0, 0))[1]
