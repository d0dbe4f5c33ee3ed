"""What a process's plain sessions may ask about the replicated jobs that it has a part in."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol

from aiops.protocol.shard_map import Server, ShardMap
from aiops.server.job.job import Job


class ReplicatedJobs(Protocol):
    """The replicated jobs of one process, by name."""

    def names(self) -> list[str]: ...

    def map_of(self, name: str) -> ShardMap | None: ...

    def found(self, name: str, servers: list[Server], incarnations: list[str]) -> ShardMap:
        """Starts a job with replicas on those servers, of which this one has the lowest id."""

    def standing(self, name: str) -> dict[str, Any]:
        """Returns `map`, `alive` for each server, the `lost` shards, whether the job `survives` a
        loss now, `has_majority`, the `failovers` seen here, and a `problem` or None."""

    def save_soon(self, name: str) -> bool:
        """Does `Shard.save_soon` for each of this process's copies."""

    def dissolve(self, name: str) -> None:
        """Drops this process's part of the job, without a vote."""

    def primaries(self) -> Iterator[Job]:
        """Yields the jobs' shares that this process serves as their primary."""
