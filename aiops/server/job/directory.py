"""The arbiter's record of a job's parameters and tables, and where their blocks are."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from typing import Any

from aiops.errors import InvalidArgument, LimitExceeded, Mismatch, Timeout, UnknownName
from aiops.protocol import PARAMETERS_MAX
from aiops.protocol.placement import Dispatcher, Placement
from aiops.protocol.spec import Spec
from aiops.protocol.tables import TABLE_IDS, TableSpec
from aiops.server.job.link import Reply
from aiops.server.job.members import Member
from wire import WireError


class Directory:
    """Gives names their ids and placements.

    One trainer declares a parameter, uploads it, then publishes it. Until then it is a draft that
    nobody else sees, so a trainer that dies half-way leaves no half-made parameter.
    """

    def __init__(self, job: str, shards: int) -> None:
        self._job = job
        self._dispatcher = Dispatcher(shards)
        self._placements: list[Placement] = []
        self.tables: dict[str, tuple[int, TableSpec]] = {}
        self._ids: dict[str, int] = {}
        self.anyone_drafts = False  # Else only rank 0 does.
        self.drafts: dict[int, Member | None] = {}  # Each with its author, while that is at it.
        self._series, self._drafts_begun = secrets.randbits(62), 0  # Anew at each start.
        self._waiting: dict[Member, dict[str, tuple[Spec, str, Reply]]] = {}

    def names(self) -> list[str]:
        return [name for name, id in self._ids.items() if id not in self.drafts] + [*self.tables]

    def listing(self) -> list[tuple[Placement, bool]]:
        """Returns the placements in the order of their ids, each with whether it is a draft."""
        return [(placement, placement.id in self.drafts) for placement in self._placements]

    def reinstate(self, placement: Placement, is_draft: bool) -> None:
        self._placements.append(placement)
        self._dispatcher.reinstate(placement)
        self._ids[placement.spec.name] = placement.id
        if is_draft:
            self.drafts[placement.id] = None

    def by_id(self, id: int) -> Placement | None:
        return self._placements[id] if 0 <= id < len(self._placements) else None

    def find(self, name: str) -> Placement:
        id = self._ids.get(name)
        if id is None or id in self.drafts:
            raise unknown_name(self._job, name)
        return self._placements[id]

    def describe(self, name: str) -> dict[str, Any]:
        if name in self.tables:
            return {"table": self.tables[name][0], **self.tables[name][1].to_fields()}
        return self.find(name).to_fields()

    def declare_table(self, spec: TableSpec, create: Callable[[int], object]) -> int:
        if spec.name in self._ids:
            raise _taken(spec.name, "parameter")
        if spec.name not in self.tables:
            if len(self.tables) >= len(TABLE_IDS):
                raise LimitExceeded(
                    f"cannot create {spec.name!r}: a job holds at most {len(TABLE_IDS)} tables; "
                    "give several features one table, with distinct ids"
                )
            create(id := TABLE_IDS[len(self.tables)])
            self.tables[spec.name] = id, spec
        id, first = self.tables[spec.name]
        first.require_same(spec)
        return id

    def declare(self, member: Member, spec: Spec, policy: str, reply: Reply) -> None:
        if spec.name in self.tables:
            raise _taken(spec.name, "table")
        id = self._ids.get(spec.name)
        if id is not None and id not in self.drafts:
            self._answer(self._placements[id], spec, reply)
        elif self._may_draft(member, id):
            placement = self._draft(id, spec, policy)
            self.drafts[placement.id] = member
            self._drafts_begun += 1
            order = {"series": self._series, "number": self._drafts_begun}
            reply.send({**placement.to_fields(), "draft": True, **order})
        else:
            waiting = self._waiting.setdefault(member, {})
            if len(waiting) >= PARAMETERS_MAX:
                raise LimitExceeded(f"a job holds at most {PARAMETERS_MAX} parameters")
            if (earlier := waiting.get(spec.name)) is not None:
                earlier[2].fail(InvalidArgument(f"this trainer registered {spec.name!r} again"))
            waiting[spec.name] = spec, policy, reply

    def publish(self, member: Member, id: int) -> None:
        if self.drafts.get(id) is not member:
            raise WireError(f"parameter {id} is not a draft of this trainer")
        del self.drafts[id]
        self._wake(id)

    def retract(self, member: Member, id: int) -> None:
        if self.drafts.get(id) is member:
            self.drafts[id] = None
            if self.anyone_drafts:
                self._wake(id)

    def forget(self, member: Member) -> None:
        self._waiting.pop(member, None)
        for id in list(self.drafts):
            self.retract(member, id)

    def replies(self) -> list[tuple[Member, Reply]]:
        waiting = self._waiting.items()
        return [(member, reply) for member, names in waiting for *_, reply in names.values()]

    def expire(self, now: float) -> None:
        for member, waiting in self._waiting.items():
            for name in [name for name, (*_, reply) in waiting.items() if now > reply.deadline]:
                within = f"register {name!r} within {member.timeout:g} s"
                fault = (
                    f"the trainer that came first did not {within}; check that it runs"
                    if self.anyone_drafts
                    else f"rank 0 did not {within}, and its value starts the parameter; register "
                    "every name on rank 0 too"
                )
                waiting.pop(name)[2].fail(Timeout(fault))

    def _may_draft(self, member: Member, id: int | None) -> bool:
        if not self.anyone_drafts:
            return member.rank == 0
        return id is None or self.drafts[id] in (None, member)

    def _wake(self, id: int) -> None:
        name = self._placements[id].spec.name
        for member, waiting in list(self._waiting.items()):
            if name in waiting:
                self.declare(member, *waiting.pop(name))

    def _draft(self, id: int | None, spec: Spec, policy: str) -> Placement:
        if id is not None:
            self._dispatcher.forget(self._placements[id])
            self._placements[id] = self._dispatcher.place(id, spec, policy)
        elif (id := len(self._placements)) < PARAMETERS_MAX:
            self._placements.append(self._dispatcher.place(id, spec, policy))
        else:
            raise LimitExceeded(
                f"cannot register {spec.name!r}: a job holds at most {PARAMETERS_MAX} parameters; "
                "join small ones into one array"
            )
        self._ids[spec.name] = id
        return self._placements[id]

    @staticmethod
    def _answer(placement: Placement, spec: Spec, reply: Reply) -> None:
        try:
            placement.spec.require_same(spec)
        except Mismatch as error:
            reply.fail(error)
        else:
            reply.send({**placement.to_fields(), "draft": False})


def _taken(name: str, kind: str) -> Mismatch:
    return Mismatch(f"{name!r} is a {kind} of this job already; choose another name")


def unknown_name(job: str, name: str) -> UnknownName:
    return UnknownName(
        f"job {job!r} has no parameter or table {name!r}; names() lists those that it has"
    )
