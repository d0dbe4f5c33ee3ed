"""The arbiter's record of a job's parameters and tables, and where their blocks are."""

from __future__ import annotations

import copy
import itertools
import secrets
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from aiops.errors import InvalidArgument, LimitExceeded, Mismatch, Timeout, UnknownName
from aiops.protocol import PARAMETERS_MAX
from aiops.protocol.placement import Dispatcher, Placement
from aiops.protocol.spec import Spec
from aiops.protocol.tables import TABLE_IDS, TableSpec
from aiops.server.job.link import Reply
from aiops.server.job.members import Member
from aiops.server.store.changes import RedeclareTable
from aiops.server.store.store import Store
from aiops.server.store.tables import Table
from wire import WireError


class Declaration(NamedTuple):
    """A trainer's request for a parameter."""

    spec: Spec
    dispatcher: str
    alone: bool  # The other trainers make no such request, so this one's value starts it.
    reply: Reply


class Directory:
    """Gives names their ids and placements.

    One trainer declares a parameter, uploads it, then publishes it. Until then it is a draft that
    nobody else sees, so a trainer that dies half-way leaves no half-made parameter.
    """

    def __init__(self, job: str, store: Store, may_start: Callable[[Member], bool]) -> None:
        self.tables: dict[str, Table] = {}
        self.unloaded: set[int] = set()  # Ids of the tables that a load has yet to fill.
        self.drafts: dict[int, Member | None] = {}  # Each with its author, while that is at it.
        self._job, self._store, self._may_start = job, store, may_start
        self._dispatcher = Dispatcher(store.shards)
        self.placements: dict[int, Placement] = {}
        self._ids: dict[str, int] = {}
        # Who first declared each name in this run. Other hyperparameters than theirs are a mistake.
        self._declarers: dict[str, Member] = {}
        self.series, self._drafts_begun = secrets.randbits(62), 0  # Anew at each start.
        self._waiting: dict[Member, dict[str, Declaration]] = {}

    def names(self) -> list[str]:
        tables = [name for name, table in self.tables.items() if table.id not in self.unloaded]
        return [name for name, id in self._ids.items() if id not in self.drafts] + tables

    def count_names(self) -> int:
        return len(self._ids) - len(self.drafts) + len(self.tables) - len(self.unloaded)

    def listing(self) -> list[tuple[Placement, bool]]:
        """Returns the placements, each with whether it is a draft."""
        return [(placement, id in self.drafts) for id, placement in self.placements.items()]

    def reinstate(self, placement: Placement, is_draft: bool) -> None:
        self.placements[placement.id] = placement
        self._dispatcher.reinstate(placement)
        self._ids[placement.spec.name] = placement.id
        if is_draft:
            self.drafts[placement.id] = None

    def find(self, name: str) -> Placement:
        id = self._ids.get(name)
        if id is None or id in self.drafts:
            raise unknown_name(self._job, name)
        return self.placements[id]

    def describe(self, name: str) -> dict[str, Any]:
        if (table := self.tables.get(name)) is not None and table.id not in self.unloaded:
            return {"table": table.id, **table.spec.to_fields()}
        return self.find(name).to_fields()

    def declare_table(self, member: Member, spec: TableSpec, alone: bool) -> Table:
        """Makes a table on this shard, or checks that the one of that name fits. One that is made
        `alone`, as by a load, stays hidden until it has its rows."""
        if (id := self._ids.get(spec.name)) is not None:
            if self.drafts.get(id, member) is not None:
                raise _taken(spec.name, "parameter")
            del self.drafts[id]  # Its author gave it up.
            self.drop(id)
            self._store.dropped[id] = None
        if (table := self.tables.get(spec.name)) is not None:
            table.spec.require_same(spec, later_run=self._may_differ(member, spec.name))
            if not alone:
                self.unloaded.discard(table.id)
            has_say = spec.optimizer is not None or table.spec.optimizer is None
            decides = has_say and self._decides(member, spec.name, alone)
            if decides and table.spec.with_settings_of(spec) != table.spec:
                self._store.apply(RedeclareTable(table, spec))
            return table
        if (id := self._free_id(TABLE_IDS, self._store.tables)) is None:
            raise LimitExceeded(
                f"cannot create {spec.name!r}: a job holds at most {len(TABLE_IDS)} tables; "
                "give several features one table, with distinct ids"
            )
        table = self.tables[spec.name] = self._store.open_table(id, spec)
        if alone:
            self.unloaded.add(id)
        else:
            self._declarers[spec.name] = member
        return table

    def declare(self, member: Member, asked: Declaration) -> None:
        """Answers with the parameter or with a new draft of it, or waits for its author."""
        name = asked.spec.name
        if name in self.tables:
            raise _taken(name, "table")
        id = self._ids.get(name)
        if id is not None and id not in self.drafts:
            self._answer(member, self.placements[id], asked)
        elif self._may_draft(member, id, asked.alone):
            placement = self._draft(id, asked)
            self.drafts[placement.id] = member
            self._declarers.pop(name, None)
            if not asked.alone:
                self._declarers[name] = member
            self._drafts_begun += 1
            order = {"series": self.series, "number": self._drafts_begun}
            asked.reply.send({**placement.to_fields(), "draft": True, **order})
        else:
            waiting = self._waiting.setdefault(member, {})
            if len(waiting) >= PARAMETERS_MAX:
                raise LimitExceeded(f"a job holds at most {PARAMETERS_MAX} parameters")
            if (earlier := waiting.get(name)) is not None:
                earlier.reply.fail(InvalidArgument(f"this trainer registered {name!r} again"))
            waiting[name] = asked

    def publish(self, member: Member, id: int) -> None:
        if self.drafts.get(id) is not member:
            raise WireError(f"parameter {id} is not a draft of this trainer")
        del self.drafts[id]
        self._wake([self.placements[id].spec.name])

    def retract(self, member: Member, id: int) -> None:
        if self.drafts.get(id) is member:
            self.drafts[id] = None
            self._wake([self.placements[id].spec.name])

    def drop(self, id: int) -> None:
        """Frees the name of a published parameter or of a table."""
        if (placement := self.placements.get(id)) is not None and id not in self.drafts:
            del self.placements[id], self._ids[name := placement.spec.name]
            self._dispatcher.forget(placement)
        elif id in self._store.tables:
            del self.tables[name := self._store.tables[id].name]
            self.unloaded.discard(id)
        else:
            raise UnknownName(f"job {self._job!r} has dropped that name already")
        self._declarers.pop(name, None)

    def forget(self, member: Member) -> None:
        """Hands a member's drafts, and its right to make them, to whoever is next."""
        self._waiting.pop(member, None)
        self._declarers = {
            name: each for name, each in self._declarers.items() if each is not member
        }
        self.drafts |= {id: None for id, author in self.drafts.items() if author is member}
        self._wake([name for waiting in self._waiting.values() for name in waiting])

    def replies(self) -> list[tuple[Member, Reply]]:
        waiting = self._waiting.items()
        return [(member, each.reply) for member, names in waiting for each in names.values()]

    def expire(self, now: float) -> None:
        for member, waiting in self._waiting.items():
            for name in [name for name, each in waiting.items() if now > each.reply.deadline]:
                within = f"register {name!r} within {member.timeout:g} s"
                fault = (
                    f"the trainer that came first did not {within}; check that it runs"
                    if self._may_start(member)
                    else f"rank 0 did not {within}, and its value starts the parameter (or once "
                    "training has begun, that of client.leader); register every name there too"
                )
                waiting.pop(name).reply.fail(Timeout(fault))

    def _may_draft(self, member: Member, id: int | None, alone: bool) -> bool:
        is_free = id is None or self.drafts[id] in (None, member)
        return is_free and (alone or self._may_start(member))

    def _wake(self, names: list[str]) -> None:
        for name in dict.fromkeys(names):
            for member, waiting in list(self._waiting.items()):
                if (asked := waiting.pop(name, None)) is not None:
                    try:
                        self.declare(member, asked)
                    except InvalidArgument as error:
                        asked.reply.fail(error)

    def _draft(self, id: int | None, asked: Declaration) -> Placement:
        if id is not None:
            self._dispatcher.forget(self.placements[id])
        elif (id := self._free_id(range(PARAMETERS_MAX), self.placements)) is None:
            raise LimitExceeded(
                f"cannot register {asked.spec.name!r}: a job holds at most {PARAMETERS_MAX} "
                "parameters; join small ones into one array"
            )
        self._store.dropped.pop(id, None)
        self.placements[id] = self._dispatcher.place(id, asked.spec, asked.dispatcher)
        self._ids[asked.spec.name] = id
        return self.placements[id]

    def _free_id(self, ids: range, used: Collection[int]) -> int | None:
        """Returns an id that was never used, or else the one that was dropped longest ago: a
        client may still know a dropped id by its old name."""
        dropped = [id for id in self._store.dropped if id in ids]
        fresh = ids[len(used) + len(dropped) :]
        return next(itertools.chain(fresh, dropped), None)

    def _may_differ(self, member: Member, name: str) -> bool:
        """Says whether a member may name other hyperparameters than the stored ones: it is the
        first of its run, or it has joined late and follows the job anyway."""
        return name not in self._declarers or bool(member.seniority)

    def _decides(self, member: Member, name: str, alone: bool) -> bool:
        """Says whether a member's hyperparameters are those of this run, and notes that."""
        return (
            not (alone or member.seniority) and self._declarers.setdefault(name, member) is member
        )

    def _answer(self, member: Member, placement: Placement, asked: Declaration) -> None:
        spec = asked.spec
        try:
            placement.spec.require_same(spec, retuned=self._may_differ(member, spec.name))
        except Mismatch as error:
            asked.reply.fail(error)
            return
        if self._decides(member, spec.name, asked.alone):
            # A copy, since this shard's blocks may share the old one, and learn of it by `bind`.
            placement = self.placements[placement.id] = copy.copy(placement)
            placement.redeclare(spec.optimizer)
        asked.reply.send({**placement.to_fields(), "draft": False})


def _taken(name: str, kind: str) -> Mismatch:
    return Mismatch(f"{name!r} is a {kind} of this job already; choose another name")


def unknown_name(job: str, name: str) -> UnknownName:
    return UnknownName(
        f"job {job!r} has no parameter or table {name!r}; names() lists those that it has"
    )
