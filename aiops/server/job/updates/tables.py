"""One step's update of tables, many to a kernel call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from operator import add, attrgetter, itemgetter
from typing import TypeAlias, cast

import numpy as np

from aiops.optim import Optimizer
from aiops.protocol.spec import FLOAT32, INT64
from aiops.server.job.pending import NO_ROWS, PendingIds
from aiops.server.job.updates.base import ROWS, Contribution, Unit, Update, UpdateState, squaring
from aiops.server.store import slices
from aiops.server.store.changes import UpdateTableInSlices, UpdateTables
from aiops.server.store.memory import OUT_OF_MEMORY, Owner
from aiops.server.store.plan import Bucket
from aiops.server.store.relay import Relay
from aiops.server.store.slices import Work, finish
from aiops.server.store.tables import Segment, Sums, Table, stepping
from aiops.server.store.tables.stepping import Outcome

# Each unit runs through its Python with cold caches, so a usual step should be just one.
_SLICES_PER_TURN = 3
_SEGMENTS, _REFUSAL, _COUNT = attrgetter("segments"), attrgetter("refusal"), attrgetter("count")
_PUSH, _SCALE = itemgetter(0), attrgetter("scale")
_Sender: TypeAlias = tuple[Contribution, list[list[Segment]]]  # With its segments, by table.


@dataclass(eq=False)
class TableUpdate(Update):
    """Covers any number of tables that the same trainers have sent equally often. Each has its
    own optimizer, and takes a step even without rows, as all shards must."""

    optimizers: Mapping[int, Optimizer]

    def __post_init__(self) -> None:
        self._awaited = dict.fromkeys(self.params)
        self.pendings = [
            cast("dict[int, PendingIds]", {id: each.member.gradients[id] for id in self.params})
            for each in self.contributions
        ]

    @property
    def awaited(self) -> int:
        return len(self._awaited)

    def newly_complete(self, pushed: Bucket | None = None) -> list[Unit]:
        complete, counts = [*self._awaited], dict.fromkeys(self._awaited, 0)
        for each, pendings in zip(self.contributions, self.pendings, strict=True):
            if each.member.present:
                complete = [id for id in complete if pendings[id].row_pushes >= each.row_pushes]
                for id in complete:
                    counts[id] += pendings[id].count
        if not complete:
            return []
        for id in complete:
            del self._awaited[id]
        tables = [*map(self.store.tables.__getitem__, complete)]
        costs = stepping.costs(tables, counts, self.optimizers)
        parts = slices.fill(costs, _SLICES_PER_TURN * slices.SLICE_BYTES)
        return [TableSums(self, tables[part], sum(costs[part])) for part in parts]

    def summed_unit(self, index: int, state: UpdateState) -> Unit:
        assert state.table_sum is not None
        table, (ids, values, counts) = self.store.tables[self.params[0]], state.table_sum
        (cost,) = stepping.costs([table], {table.id: len(ids)}, self.optimizers)
        return TableSums(
            self, [table], cost, Sums.restored([table], [len(ids)], ids, values, counts)
        )

    def export(self, param: int) -> UpdateState:
        state = self._state(param, self.optimizers[param])
        return state._replace(awaited=[ROWS] * (param in self._awaited), table_sum=[*NO_ROWS])

    def restore(self, state: UpdateState) -> None:
        super().restore(state)
        self._awaited = dict.fromkeys(self.params if state.awaited else ())


class TableSums(Unit):
    """Tables that have all their gradients: as many as one turn can take, or one that is long."""

    __slots__ = ("_cost", "_sums", "tables", "update")

    def __init__(
        self, update: TableUpdate, tables: list[Table], cost: int, sums: Sums | None = None
    ) -> None:
        self.update, self.tables = update, tables
        self._cost, self._sums = cost, sums

    @property
    def count(self) -> int:
        return len(self.tables)

    @property
    def priority(self) -> int:
        return self.tables[0].id

    @property
    def nbytes(self) -> int:
        return self._cost

    def is_long(self) -> bool:
        return self._cost > _SLICES_PER_TURN * slices.SLICE_BYTES

    def add_up(self) -> bool:
        return finish(self.adding_up())

    def add_up_once(self, relay: Relay) -> bool:
        if not (tables := self._stored_tables()):
            return False
        senders = self.update.contributions
        if relay.is_primary:
            self.add_up()
            rejected = [(at, id) for at, each in enumerate(senders) for id in each.rejected]
            relay.share(np.array(rejected, INT64).reshape(-1), *self._summed().packed())
            return True
        integers = INT64, None
        pairs, sizes, *sums = relay.take(
            integers, (INT64, len(tables)), integers, (FLOAT32, None), integers
        )
        self._sums = Sums.restored(tables, sizes.tolist(), *sums)
        self._senders([table.id for table in tables])
        for at, id in pairs.reshape(-1, 2).tolist():
            senders[at].rejected.add(id)
        return True

    def adding_up(self) -> Work[bool]:
        tables = self._stored_tables()
        while tables and self._sums is None:
            try:
                self._sums = yield from self._summing(tables)
            except MemoryError:  # The tables still count the step.
                self._note(Outcome(refusal=OUT_OF_MEMORY))
                self._sums = Sums(tables, [0] * len(tables))
        return bool(tables)

    def squared_norms(self) -> list[float]:
        return [norm / self.update.divisor**2 for norm in self._summed().squared_norms()]

    def squaring(self) -> Work[list[float]]:
        return squaring(self._summed().of_table(0)[1], self.update.divisor)

    def apply(self, shrink: float) -> None:
        update, sums = self.update, self._summed()
        optimizers = [update.optimizers[table.id] for table in sums.batch.tables]
        self._note(update.store.apply(UpdateTables(sums, optimizers, update.divisor * shrink)))

    def applying(self, shrink: float) -> Work[None]:
        update, (table,) = self.update, self.tables
        if update.store.holds(table):
            optimizer, divisor = update.optimizers[table.id], update.divisor * shrink
            change = UpdateTableInSlices(self._summed(), optimizer, divisor)
            self._note((yield from update.store.apply(change)))

    def abandon(self, *, overflowed: bool) -> None:
        if overflowed:
            self.update.overflowed.update(table.id for table in self.tables)

    def export_sums(self, updates: dict[int, UpdateState]) -> list[tuple[int, int]]:
        for at, table in enumerate(self.tables):
            table_sum = [*self._summed().of_table(at)]
            updates[table.id] = updates[table.id]._replace(table_sum=table_sum)
        return [(table.id, ROWS) for table in self.tables]

    def _summed(self) -> Sums:
        assert self._sums is not None
        return self._sums

    def _stored_tables(self) -> list[Table]:
        stored = self.update.store.tables  # Without rounds, one may be dropped while it waits.
        return [table for table in self.tables if stored.get(table.id) is table]

    def _senders(self, ids: list[int]) -> tuple[list[_Sender], set[Owner], list[int]]:
        """Returns those whose gradients of these tables count, whose memory that is, and each
        table's number of ids. It notes who was refused room."""
        update, senders, owners, sizes = self.update, [], set[Owner](), [0] * len(ids)
        for each, pendings in zip(update.contributions, update.pendings, strict=True):
            own = [*map(pendings.__getitem__, ids)]
            pushes = {*map(_PUSH, chain.from_iterable(by_table := [*map(_SEGMENTS, own)]))}
            lenders = {push.values.owner for push in pushes}
            if each.member.present and all(owner.may_touch() for owner in lenders):
                each.refusal = next(filter(None, map(_REFUSAL, own)), each.refusal)
                senders.append((each, by_table))
                owners, sizes = owners | lenders, [*map(add, sizes, map(_COUNT, own))]
        return senders, owners, sizes

    def _summing(self, tables: list[Table]) -> Work[Sums | None]:
        """Gives None if a trainer has meanwhile taken back the memory that its gradient is in."""
        senders, owners, sizes = self._senders([table.id for table in tables])
        segments, origins = list[tuple[int, Segment]](), []
        for at in range(len(tables)):
            for each, by_table in senders:
                for segment in by_table[at]:
                    segments.append((at, segment))
                    origins.append(each)
        sums = Sums(tables, sizes)
        work = sums.adding(segments, [*map(_SCALE, origins)], self.is_long())
        spoiled = yield from slices.as_long_as(lambda: all(o.may_touch() for o in owners), work)
        for at in spoiled or ():
            origins[at].rejected.add(tables[segments[at][0]].id)
        return None if spoiled is None else sums

    def _note(self, outcome: Outcome) -> None:
        self.update.overflowed |= outcome.overflowed
        for contribution in self.update.contributions if outcome.refusal else ():
            contribution.refusal = outcome.refusal
