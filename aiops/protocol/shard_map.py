"""Which servers hold the primary and the backup of each shard of a replicated job."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from aiops.errors import InvalidArgument
from wire.frames import WireError, field

MIN_VOTERS = 3  # The fewest of which a majority outlives one.


class Server(NamedTuple):
    address: str  # As the founding client named it.
    id: str  # Of the process there, and so of the voter. It lasts only with a state folder.
    host: str  # Backups go to another host where there is one.
    group: str  # The processes of a group stop together, so they never hold both copies.
    votes: bool


class Copy(NamedTuple):
    server: int  # A place in `ShardMap.servers`.
    token: str  # Names the copy for its life, whatever its role.


def founding_token(uid: str, incarnation: str) -> str:
    """The token of a shard's first copy. A later start of its process cannot claim it."""
    return f"{uid}.{incarnation}"


def outlive_any_group(voters: int, groups: Iterable[str]) -> bool:
    """Whether the live voters, given by their groups, are a majority after any group's loss."""
    sizes = Counter(groups).values()
    return 2 * (sum(sizes) - max(sizes, default=0)) > voters


@dataclass(frozen=True)
class ShardMap:
    """One map is decided for each epoch, by a majority of the voters of the epoch before."""

    job: str
    uid: str  # Tells this job from an earlier one of the same name.
    epoch: int
    shards: tuple[str, ...]
    servers: tuple[Server, ...]  # An address never changes its place.
    primaries: tuple[Copy, ...]
    backups: tuple[Copy | None, ...]
    ended: bool = False

    @classmethod
    def founded(
        cls, job: str, uid: str, servers: Sequence[Server], incarnations: Sequence[str]
    ) -> ShardMap:
        """The first map: in the order of ids, shard i is on server i, and has no backup yet."""
        pairs = sorted(zip(servers, incarnations, strict=True), key=lambda pair: pair[0].id)
        ordered = tuple(server._replace(votes=True) for server, _ in pairs)
        _check_founders(ordered)
        return cls(
            job,
            uid,
            epoch=0,
            shards=tuple(server.id for server in ordered),
            servers=ordered,
            primaries=tuple(Copy(i, founding_token(uid, pair[1])) for i, pair in enumerate(pairs)),
            backups=(None,) * len(ordered),
        )

    @property
    def voters(self) -> dict[int, str]:
        """The id of each voter, by its place."""
        return {index: server.id for index, server in enumerate(self.servers) if server.votes}

    def to_fields(self) -> dict[str, Any]:
        return {
            "job": self.job,
            "uid": self.uid,
            "epoch": self.epoch,
            "shards": list(self.shards),
            "servers": [list(server) for server in self.servers],
            "primaries": [list(copy) for copy in self.primaries],
            "backups": [None if copy is None else list(copy) for copy in self.backups],
            "ended": self.ended,
        }

    @classmethod
    def from_fields(cls, fields: Any) -> ShardMap:
        if not isinstance(fields, dict):
            raise WireError("a shard map is not a map of fields")
        shards = tuple(field(fields, "shards", list))
        servers = tuple(
            Server(*_row(each, str, str, str, str, bool)) for each in field(fields, "servers", list)
        )
        primaries = tuple(Copy(*_row(each, int, str)) for each in field(fields, "primaries", list))
        backups = tuple(
            None if each is None else Copy(*_row(each, int, str))
            for each in field(fields, "backups", list)
        )
        epoch = field(fields, "epoch", int)
        if epoch < 0 or not all(isinstance(shard, str) for shard in shards):
            raise WireError("a shard map has a negative epoch, or a shard without an id")
        if not len(shards) == len(servers) == len(primaries) == len(backups):
            raise WireError("a shard map's lists differ in length")
        if sum(server.votes for server in servers) < MIN_VOTERS:
            raise WireError(f"a shard map has fewer than {MIN_VOTERS} voters")
        for primary, backup in zip(primaries, backups, strict=True):
            places = [copy.server for copy in (primary, backup) if copy is not None]
            if len(set(places)) < len(places) or not all(0 <= i < len(servers) for i in places):
                raise WireError("a shard map has a copy on no server, or two copies on one")
        job, uid = field(fields, "job", str), field(fields, "uid", str)
        ended = field(fields, "ended", bool)
        return cls(job, uid, epoch, shards, servers, primaries, backups, ended)


def _row(row: Any, *kinds: type) -> Sequence[Any]:
    if not isinstance(row, list | tuple) or tuple(map(type, row)) != kinds:
        names = ", ".join(kind.__name__ for kind in kinds)
        raise WireError(f"a shard map has a row that is not [{names}]")
    return row


def _check_founders(servers: Sequence[Server]) -> None:
    addresses = ", ".join(server.address for server in servers)
    if len({server.id for server in servers}) < len(servers):
        raise InvalidArgument(f"two of {addresses} are the same server. Name each server once")
    if len(servers) < MIN_VOTERS:
        raise InvalidArgument(
            f"replicas=2 needs at least {MIN_VOTERS} servers, so that a majority outlives the "
            f"loss of one, but there {'is' if len(servers) == 1 else 'are'} {len(servers)} "
            f"({addresses}). Start more servers, or use replicas=1"
        )
    groups = [server.group for server in servers]
    if not outlive_any_group(len(servers), groups):
        group, size = Counter(groups).most_common(1)[0]
        together = ", ".join(server.address for server in servers if server.group == group)
        raise InvalidArgument(
            f"replicas=2 needs a majority of the servers to outlive the loss of any one, but "
            f"{size} of the {len(servers)} processes ({together}) belong to one server with "
            f"--shards, and stop together. Start at least {MIN_VOTERS} separate servers, each "
            "with fewer than half of the processes, or use replicas=1"
        )
