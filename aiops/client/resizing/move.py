"""The steps of one attempt at a resize, and their order. It does no I/O.

However it is broken off, the job is whole on one set of servers. The new job is freed with its
mover until `end_arrival`. From then on the old arbiter's `commit_move` alone decides, and the job
that goes on lists the other as a leftover, which any of its clients may free.
"""

from __future__ import annotations

from typing import Any, Protocol, TypeAlias

from aiops.errors import Error, JobExists
from aiops.protocol.routes import Leftover, Route, leftovers_in, own_name
from wire.frames import field, items

Fields: TypeAlias = dict[str, Any]

_POLLS_PER_NOTICE = 20  # A trainer that is still joining misses a notice.


class Disturbed(Error):
    """The attempt has come to nothing, and another may succeed."""


class Ends(Protocol):
    """The mover's ways to both sets of servers. It has paused the old job."""

    async def ask_old_arbiter(self, op: str, fields: Fields) -> Fields: ...

    async def ask_new_shards(self, op: str, fields: Fields) -> None: ...

    async def ask_new_servers(self, op: str, fields: Fields) -> list[Fields]:
        """Asks the processes, whichever shards those have. Each answer gets its `address`."""

    async def hold(self, afresh: bool) -> None:
        """Renews the pause on all old shards. Raises `Disturbed` if it has not held, since the
        last time that it was taken `afresh`."""

    async def copy(self) -> None:
        """Brings all parameters and tables to the new shards."""

    async def nap(self, awaited: str, since: int) -> None:
        """Waits a moment, after `since` naps in a row. Raises if those have taken too long."""


class Move:
    """Takes a job from `old` to `new`. `ids` are those of the new shards."""

    def __init__(
        self, ends: Ends, here: Route, old: Leftover, new: Leftover, ids: list[str]
    ) -> None:
        """`here` is the old job's route."""
        self.route = here.then(new.job, new.servers)
        self._ends, self._here, self._old, self._new = ends, here, old, new
        self._ids = ids

    async def run(self) -> None:
        """Returns once it is committed."""
        ends, route = self._ends, self.route.to_fields()
        begun = await ends.ask_old_arbiter(
            "begin_move", {"route": route, "new": self._new.to_fields()}
        )
        if field(begun, "busy", bool):
            raise Disturbed("another resize is under way")
        await self._require_free_name(ours := [*leftovers_in(begun), self._old])
        still = await self._gather(None)
        await ends.hold(afresh=True)
        arrival = {"servers": self._ids, "uid": self._new.uid, "route": route, "job": still["job"]}
        listed = [each.to_fields() for each in ours]
        await ends.ask_new_shards("begin_arrival", {**arrival, "leftovers": listed})
        await ends.copy()
        await self._gather(marks := field(still, "marks", list))
        await ends.ask_new_shards("end_arrival", {})
        pointer = {"job": self._new.job, "route": self._here.to_fields(), "attempt": self._new.job}
        await ends.ask_new_servers("forward", pointer)
        await self._secure()
        await ends.hold(afresh=False)
        if not field(
            await ends.ask_old_arbiter("commit_move", {"marks": marks}), "committed", bool
        ):
            raise Disturbed(_STIRRED)

    async def _require_free_name(self, ours: list[Leftover]) -> None:
        name = own_name(self._old.job)
        for holder in await self._ends.ask_new_servers("ask_for_name", {"job": name}):
            if holder["uid"] not in (None, *[each.uid for each in ours]):
                raise JobExists(
                    f"{holder['address']} has another job of that name; delete that one, or choose "
                    "other servers"
                )

    async def _gather(self, marks: list[Any] | None) -> Fields:
        """Waits until all followers are still, or with their `marks`, are on the new shards too."""
        polls = 0
        while True:
            asked = {"invite": marks is not None, "notify": not polls % _POLLS_PER_NOTICE}
            answer = await self._ends.ask_old_arbiter("poll_move", asked)
            if marks is not None and answer["marks"] != marks:
                raise Disturbed(_STIRRED)
            if answer.get("failure") is not None:
                raise Error(field(answer, "failure", str))
            if not (ranks := items(answer, "awaited", int)):
                return answer
            who = ", ".join("an admin" if rank < 0 else f"rank {rank}" for rank in ranks)
            deed = "end a call, a series or a scan" if marks is None else "reach the new servers"
            await self._ends.nap(f"{who} to {deed}", polls)
            polls += 1

    async def _secure(self) -> None:
        polls = 0
        while True:
            answers = await self._ends.ask_new_servers("is_safe", {"job": self._new.job})
            if not all(field(each, "held", bool) for each in answers):
                raise Error("one of the new servers has lost its part")
            if all(field(each, "safe", bool) for each in answers):
                return
            await self._ends.nap("the new servers' snapshots and backups", polls)
            polls += 1


_STIRRED = "a trainer or an admin has come, gone or given up a wait meanwhile"
