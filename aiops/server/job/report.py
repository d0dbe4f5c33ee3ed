"""How a shard stands, for `aiops status` and the metrics. Its size is bounded."""

from __future__ import annotations

import heapq
import math
import time
from typing import Any

from aiops.server.job.job import Job
from aiops.server.job.members import Member
from aiops.server.job.shard import Shard
from aiops.version import __version__

JOBS_LISTED = 64
RANKS_LISTED = 256
LARGEST_LISTED = 10


def report(shard: Shard, stats: dict[str, Any], first: str | None = None) -> dict[str, Any]:
    """Describes a shard. Jobs with trainers come first, by name, so all shards list the same.
    With `first`, it lists them by name alone, from that one on."""
    jobs = heapq.nsmallest(
        JOBS_LISTED,
        (job for job in shard.jobs.values() if job.name >= (first or "")),
        key=lambda job: (first is None and not job.roster, job.name),
    )
    return {
        **stats,
        "software": __version__,
        "now": time.monotonic(),
        "limit_bytes": shard.memory.limit_bytes,
        "listed": [_job(job) for job in jobs],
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
