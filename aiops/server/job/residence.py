"""What a job and a server process remember of resizes."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aiops.protocol.routes import Leftover, Route, epoch_of, leftovers_in, own_name, route_in

_LEFTOVERS_MAX = 8
_FORWARDS_MAX = 4096


@dataclass
class Residence:
    """One job's standing on its servers."""

    route: Route | None = None  # How a resize has brought it here.
    arriving: bool = False  # It is being filled, and is deleted once nobody is at that.
    moved: Route | None = None  # On the arbiter: a resize was committed, and only this is left.
    leftovers: list[Leftover] = field(default_factory=list)  # On the arbiter.

    def note_leftover(self, leftover: Leftover) -> None:
        self.leftovers = [*self.leftovers, leftover][-_LEFTOVERS_MAX:]

    def to_fields(self) -> dict[str, Any] | None:
        if self == Residence():
            return None
        return {
            "route": self.route and self.route.to_fields(),
            "arriving": self.arriving,
            "moved": self.moved and self.moved.to_fields(),
            "leftovers": [each.to_fields() for each in self.leftovers],
        }

    @classmethod
    def from_fields(cls, fields: dict[str, Any] | None) -> Residence:
        fields = fields or {}
        route, moved = route_in(fields, "route"), route_in(fields, "moved")
        return cls(route, fields.get("arriving") is True, moved, leftovers_in(fields))


class Forward(NamedTuple):
    """Where a process sends those who ask for a job."""

    route: Route
    # The new job of a resize that is about to be committed. Only the old arbiter will know whether
    # it was, so the route leads there.
    attempt: str | None = None


class Forwards:
    """A process's forwards, by the jobs' own names. They outlast the jobs' shards here."""

    def __init__(self) -> None:
        self.by_name: dict[str, Forward] = {}
        self.store: Callable[[dict[str, Forward]], None] = lambda _: None  # Durable on return.

    def route_for(self, asked: str) -> Route | None:
        """Returns where a client must go on to that has asked for this stored name."""
        if not self.by_name or (forward := self.by_name.get(own_name(asked))) is None:
            return None
        epoch = epoch_of(asked)
        return forward.route if not epoch or epoch < epoch_of(forward.route.job) else None

    def keep(self, forward: Forward) -> None:
        """Takes it unless a later one is known."""
        name, epoch = own_name(forward.route.job), epoch_of(forward.route.job)
        if (known := self.by_name.get(name)) is not None:
            passes = epoch_of(known.route.job) - (known.attempt is not None) < epoch
            if not passes or known == forward:
                return
        others = [pair for pair in self.by_name.items() if pair[0] != name]
        self._replace(dict([*others[1 - _FORWARDS_MAX :], (name, forward)]))

    def end(self, job: str) -> None:
        """Stops forwarding to a job that is gone, and to what it was before."""
        known = self.by_name.get(own_name(job))
        if known is not None and epoch_of(known.route.job) <= epoch_of(job):
            self._forget(own_name(job))

    def withdraw(self, name: str, attempts: Collection[str]) -> None:
        """Forgets a forward that was made for one of these resizes, which have failed."""
        if name in self.by_name and self.by_name[name].attempt in attempts:
            self._forget(name)

    def _forget(self, name: str) -> None:
        self._replace({key: each for key, each in self.by_name.items() if key != name})

    def _replace(self, by_name: dict[str, Forward]) -> None:
        self.store(by_name)  # First, so that nothing has changed if it fails.
        self.by_name = by_name
