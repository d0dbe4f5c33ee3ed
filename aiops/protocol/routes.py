"""Where a job is once it has been resized.

A resize makes the job anew. Old and new may share servers, so each has its own *stored name*
there: the job's own name, and after a resize a mark and an *epoch*, which rises with each.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from aiops import checks
from aiops.errors import Error, JobMoved
from aiops.protocol import SERVERS_MAX
from aiops.protocol.addresses import parse_address
from wire import WireError
from wire.frames import field, items

RESTART_SHIFT = 40  # Above them, an arbiter's numbers count its crashes.
ADDRESSES_CHARACTERS_MAX = 6000  # So that an error's message has room for a job's servers.

_MARK = "\x1f"
_STORED = re.compile(rf"(.+){_MARK}([0-9]{{1,19}})", re.DOTALL)
_MOVED = re.compile(r"has moved to (\S+) \(resize ([0-9]{1,19})\); connect again$")


def own_name(stored: str) -> str:
    return found[1] if (found := _STORED.fullmatch(stored)) else str(stored)


def epoch_of(stored: str) -> int:
    return int(found[2]) if (found := _STORED.fullmatch(stored)) else 0


def stored_name(job: str, epoch: int) -> str:
    return f"{own_name(job)}{_MARK}{epoch}" if epoch else own_name(job)


def without_crashes(number: int) -> int:
    """Returns the number of a round, member or generation as a new arbiter takes it over. That one
    counts its own crashes, and has to get above all earlier numbers with the first."""
    return number & ((1 << RESTART_SHIFT) - 1)


class StoredName(str):
    """A stored name, which messages quote as the name that the user knows."""

    __slots__ = ()

    def __repr__(self) -> str:
        return repr(own_name(self))


class Route(NamedTuple):
    """A job's stored name and its servers, and the `past` ones, which send clients on to those."""

    job: str
    servers: list[str]
    past: list[str]

    def to_fields(self) -> dict[str, Any]:
        return self._asdict()

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Route:
        if not (servers := _addresses(fields, "servers")):
            raise WireError("a route names at least one server")
        return cls(_name(fields), servers, _addresses(fields, "past"))

    def error(self) -> JobMoved:
        return JobMoved(
            f"job {own_name(self.job)!r} has moved to {','.join(self.servers)} "
            f"(resize {epoch_of(self.job)}); connect again"
        )

    @classmethod
    def in_error(cls, job: str, error: Error | None) -> Route | None:
        """Undoes `error()`."""
        if not isinstance(error, JobMoved) or (found := _MOVED.search(str(error))) is None:
            return None
        return cls(stored_name(job, int(found[2])), found[1].split(","), [])

    def then(self, job: str, servers: list[str]) -> Route:
        """Returns the route after a resize. Of too many past servers, it forgets the oldest."""
        past = [each for each in dict.fromkeys(self.servers + self.past) if each not in servers]
        return Route(job, servers, past[:SERVERS_MAX])


class Leftover(NamedTuple):
    """A job that a resize may have left behind: the old one, or a new one that was given up."""

    job: str
    uid: str  # With replicas, that of its map.
    servers: list[str]

    def to_fields(self) -> dict[str, Any]:
        return self._asdict()

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Leftover:
        return cls(
            _name(fields), checks.name("a uid", fields.get("uid")), _addresses(fields, "servers")
        )


def route_in(fields: dict[str, Any], key: str) -> Route | None:
    return None if fields.get(key) is None else Route.from_fields(field(fields, key, dict))


def leftovers_in(fields: dict[str, Any]) -> list[Leftover]:
    listed = items(fields, "leftovers", dict) if "leftovers" in fields else []
    return [*map(Leftover.from_fields, listed)]


def _name(fields: dict[str, Any]) -> str:
    return checks.name("the job's name", field(fields, "job", str))


def _addresses(fields: dict[str, Any], key: str) -> list[str]:
    addresses = items(fields, key, str)
    if len(addresses) > SERVERS_MAX:
        raise WireError(f"a job has at most {SERVERS_MAX} servers")
    for address in addresses:
        parse_address(checks.name("an address", address))
    return addresses
