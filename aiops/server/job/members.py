"""The trainers of a job, as one shard knows them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from aiops.protocol.rows import RowSet
from aiops.server.job.link import Link
from aiops.server.job.pending import Pending
from aiops.server.job.replicas import Replicas


@dataclass(eq=False)
class Member:
    id: int  # Given by the arbiter, and rising: of two sessions of a rank, the later one wins.
    rank: int
    first_step: int
    timeout: float
    link: Link
    present: bool = True
    last_push: float = 0.0
    reassured_at: float = 0.0
    newcomer: bool = False  # It joined a running job, and has been in no round or collective.
    voted: bool = False  # On the arbiter: it waits for a verdict.
    leaving: bool = False  # Its commit is its last, and is no reason to drop the others.
    guest: bool = False  # It named no rank, and was given a free one.
    clock: int = 0  # On the arbiter: its steps, as far as the servers have them.
    replicas: Replicas | None = None  # As its last commit has named them.
    # By id: the parameters and tables that it has. Plain state has no gradient.
    gradients: dict[int, Pending | None] = field(default_factory=dict)
    # By parameter id: indices of blocks that changed without being sent to it.
    stale: dict[int, set[int]] = field(default_factory=dict)
    stale_rows: dict[int, RowSet] = field(default_factory=dict)  # Likewise, local rows.


class Roster:
    """A *generation* lasts from a trainer joining an empty job until the job is empty again.
    Each waits for `world_size` trainers before its first round."""

    def __init__(self) -> None:
        self.generation = 0
        self.world_size = 0
        self.min_trainers = 1
        self.formed = False
        self.finished: set[int] = set()  # Ranks that have left of their own accord.
        self._by_rank: dict[int, Member] = {}
        self._ranks_seen: set[int] = set()

    def __iter__(self) -> Iterator[Member]:
        """In rank order, and safe against members leaving meanwhile."""
        return iter(self._by_rank.values())

    def __len__(self) -> int:
        return len(self._by_rank)

    @property
    def complete(self) -> bool:
        """Whether there are enough for a round."""
        return self.formed and len(self._by_rank) >= self.min_trainers

    def of_rank(self, rank: int) -> Member | None:
        return self._by_rank.get(rank)

    def free_rank(self, lowest: int) -> int:
        return next(rank for rank in itertools.count(lowest) if rank not in self._by_rank)

    def begin_generation(self, generation: int, world_size: int) -> None:
        self.generation, self.world_size = generation, world_size
        self.formed = False
        self._ranks_seen.clear()
        self.finished.clear()

    def add(self, member: Member) -> None:
        self._by_rank = dict(sorted({**self._by_rank, member.rank: member}.items()))
        member.newcomer = self.formed
        self.finished.discard(member.rank)
        if not self.formed:
            self._ranks_seen.add(member.rank)
            self.formed = len(self._ranks_seen) >= self.world_size

    def remove(self, member: Member) -> None:
        member.present = False
        self._by_rank = self._by_rank.copy()  # Somebody may be going through the old one.
        del self._by_rank[member.rank]

    def awaits(self, rank: int) -> bool:
        return not self.formed and rank not in self._ranks_seen

    def ranks_never_seen(self) -> list[int]:
        return [rank for rank in range(self.world_size) if self.awaits(rank)]
