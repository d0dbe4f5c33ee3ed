"""How a shard stands, for `aiops status` and the metrics. Its size is bounded."""

from __future__ import annotations

import heapq
import math
import time
from collections.abc import Iterable
from typing import Any

from aiops.protocol.shard_map import ShardMap
from aiops.server.job.job import Job
from aiops.server.job.members import Member
from aiops.server.job.shard import Shard
from aiops.version import __version__

JOBS_LISTED = 64
RANKS_LISTED = 256
LARGEST_LISTED = 10


def report(shard: Shard, stats: dict[str, Any], first: str | None = None) -> dict[str, Any]:
    """Describes a shard. Jobs with trainers come first, by name, so all shards list the same.
    With `first`, it lists them by name alone, from that one on, and `forward` says where a resize
    has taken the job of that name.

    `listed` has an entry for each plain job, and for each shard of a replicated job that this
    process serves as primary. So a name may be there twice, and `jobs` counts such entries.

    `replicated` has an entry for each replicated job that this process has a part in, as this
    process sees it. Of several reports, trust one that `has_majority`, with the highest `epoch`:

        name, uid, epoch   The uid is that of the map, not that in `listed`.
        survives           Whether the job would survive the loss of any one server now.
        has_majority       Whether this process hears from a majority of the job's servers.
        failovers          How often it has seen a shard's primary replaced after a loss.
        problem            Why a server cannot be reached or a backup cannot be made, or None.
        servers            [{address, alive}]
        shards             [{primary: address, backup: address or None, lost: bool}]
    """
    replicated = shard.replicated
    shares = [*shard.jobs.values(), *(replicated.primaries() if replicated else ())]
    busy = {job.name for job in shares if job.roster and first is None}

    def order(name: str) -> tuple[bool, str]:
        return name not in busy, name

    def page(names: Iterable[str]) -> list[str]:
        wanted = {name for name in names if name >= (first or "")}
        return heapq.nsmallest(JOBS_LISTED, wanted, key=order)

    names = set(page(job.name for job in shares))
    listed = sorted((job for job in shares if job.name in names), key=lambda job: order(job.name))
    standings = map(replicated.standing, page(replicated.names())) if replicated else ()
    return {
        **stats,
        "jobs": len(shares),
        "software": __version__,
        "now": time.monotonic(),
        "limit_bytes": shard.memory.limit_bytes,
        "forward": route.to_fields() if (route := shard.forwards.route_for(first or "")) else None,
        "listed": [_job(job) for job in listed],
        "replicated": [_replicated(standing) for standing in standings],
    }


def _replicated(standing: dict[str, Any]) -> dict[str, Any]:
    map = ShardMap.from_fields(standing["map"])
    addresses = [server.address for server in map.servers]
    return {
        "name": map.job,
        "uid": map.uid,
        "epoch": map.epoch,
        **{key: standing[key] for key in ("survives", "has_majority", "failovers", "problem")},
        "servers": [
            {"address": address, "alive": alive}
            for address, alive in zip(addresses, standing["alive"], strict=True)
        ],
        "shards": [
            {
                "primary": addresses[primary.server],
                "backup": None if backup is None else addresses[backup.server],
                "lost": shard in standing["lost"],
            }
            for shard, (primary, backup) in enumerate(zip(map.primaries, map.backups, strict=True))
        ],
    }


def _job(job: Job) -> dict[str, Any]:
    parameters, tables = job.store.parameters.values(), job.store.tables.values()
    event, awaited = _awaited(job)
    largest = heapq.nlargest(
        LARGEST_LISTED, parameters, key=lambda each: (each.placement.nbytes, each.name)
    )
    return {
        "name": job.name,
        "uid": job.uid,
        "in_transit": job.residence.arriving or job.residence.moved is not None,
        "shard": job.store.shard,
        "shards": len(job.servers),
        "mode": type(job.mode).__name__,
        "step": job.clock,
        "world_size": job.roster.world_size,
        "trainers": len(job.roster),
        "ranks": [member.rank for member in job.roster][:RANKS_LISTED],
        "waiting_to": event if awaited else "",
        "waiting_for": awaited[:RANKS_LISTED],
        "awaited": len(awaited),
        "stored_bytes": sum(each.nbytes for each in parameters) + sum(t.nbytes for t in tables),
        "parameters": [
            {"name": each.name, "shape": each.placement.spec.shape, "bytes": each.placement.nbytes}
            for each in largest
        ],
        "tables": [
            {"name": each.name, "dim": each.spec.dim, "rows": each.count(), "bytes": each.nbytes}
            for each in heapq.nlargest(LARGEST_LISTED, tables, key=lambda t: (t.nbytes, t.name))
        ],
    }


def _awaited(job: Job) -> tuple[str, list[int]]:
    """Returns what some ranks have yet to do for the others to go on, and those ranks."""
    roster, arbiter = job.roster, job.arbiter

    def ranks_but(members: set[Member]) -> list[int]:
        return [member.rank for member in roster if member not in members]

    if late := job.round.overdue(math.inf):
        return "send gradients", [member.rank for member in late]
    if arbiter is None or not roster:
        return "", []
    if not roster.complete and (job.has_rounds or len(roster) < roster.min_trainers):
        gone = roster.absent_ranks()
        return "join", gone if roster.formed else roster.ranks_never_seen()
    if met := {member for member, _ in arbiter.meetings.replies()}:
        return "reach a collective", ranks_but(met) + roster.ranks_never_seen()
    if arbiter.directory.replies() and job.has_rounds:
        return "register", [0]
    if voted := {member for member in roster if member.voted}:
        return "step", ranks_but(voted)
    if arbiter.clocks.replies():
        if not roster.formed:
            return "join", roster.ranks_never_seen()
        slowest = min(member.clock for member in roster)
        return "catch up", [member.rank for member in roster if member.clock == slowest]
    return "", []
