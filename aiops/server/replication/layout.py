"""Where a job's copies and votes should be. Pure functions.

A shard's home is the server of its own number. A primary is only ever moved towards home, and a
backup only to a better rank. No rank depends on another shard, so the moves come to an end.
"""

from __future__ import annotations

import enum
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

from aiops.protocol.shard_map import MIN_VOTERS, Copy, Server, ShardMap


class Fate(enum.Enum):
    """What one server knows of a copy."""

    LIVE = enum.auto()
    UNSURE = enum.auto()
    SILENT = enum.auto()  # It may return, and others may still hear it.
    GONE = enum.auto()


def repaired(
    primary: Copy, backup: Copy | None, me: int, fate: Callable[[Copy], Fate]
) -> tuple[Copy, Copy | None]:
    """A shard's primary and backup, without a failed copy if the other one is live.

    Only its partner judges a silent copy. A cut between others does the shard no harm.
    """
    if backup is not None:
        for kept, other in (primary, backup), (backup, primary):
            failed = (Fate.GONE, Fate.SILENT) if kept.server == me else (Fate.GONE,)
            if fate(other) in failed and fate(kept) is Fate.LIVE:
                return kept, None
    return primary, backup


def with_voters(
    servers: tuple[Server, ...], arrived: Mapping[int, str], absent: Iterable[int]
) -> tuple[Server, ...]:
    """Gives a vote to each process that has arrived, and takes it from the absent ones."""
    result = list(servers)
    for index, id in arrived.items():
        if all(server.id != id for other, server in enumerate(result) if other != index):
            result[index] = result[index]._replace(id=id, votes=True)
    for index in absent:
        if sum(server.votes for server in result) > MIN_VOTERS:
            result[index] = result[index]._replace(votes=False)
    return tuple(result)


@functools.lru_cache(maxsize=64)
def home_backups(servers: tuple[Server, ...]) -> tuple[int, ...]:
    """Where each shard's backup belongs while its primary is at home.

    It is on another host, or in another group if there is just one host. Each server gets one,
    unless most are on one host.
    """
    has_hosts = len({server.host for server in servers}) > 1
    units = [server.host if has_hosts else server.group for server in servers]
    largest, size = Counter(units).most_common(1)[0]
    order = sorted(range(len(units)), key=lambda i: (units[i] != largest, units[i]))
    if 2 * size <= len(order):
        places = order[size:] + order[:size]
    else:
        rest = order[size:]
        places = [rest[i % len(rest)] for i in range(size)] + order[: len(rest)]
    return tuple(place for _, place in sorted(zip(order, places, strict=True)))


def best_backup(
    map: ShardMap, shard: int, candidates: Iterable[int], current: int | None = None
) -> int | None:
    """The best of these servers for the shard's backup, if it is better than the current one."""
    servers, primary = map.servers, map.primaries[shard].server
    usual = home_backups(servers)[shard]

    def rank(index: int) -> tuple[bool, ...]:
        return index != shard, servers[index].host == servers[primary].host, index != usual

    allowed = (i for i in candidates if servers[i].group != servers[primary].group)
    best = min(allowed, key=lambda i: (rank(i), (i - usual) % len(servers)), default=None)
    return best if best is None or current is None or rank(best) < rank(current) else None


def should_swap(map: ShardMap, shard: int, steady: Collection[int]) -> bool:
    """Whether exchanging the roles brings the primary home, or out of its home's group, from
    where it could not put a backup at home."""
    primary, backup = map.primaries[shard], map.backups[shard]
    if backup is None or primary.server == shard:
        return False
    is_in_the_way = map.servers[primary.server].group == map.servers[shard].group
    return (backup.server == shard or is_in_the_way) and backup.server in steady and shard in steady
