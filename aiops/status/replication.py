"""How a replicated job stands, and removing one that is beyond use."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from aiops.client import reaching
from aiops.client.cluster import Cluster
from aiops.client.settings import Settings
from aiops.client.waiting import ThreadMonitor, run_blocking
from aiops.errors import Error


def trusted(reports: Iterable[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Merges what the servers say of their replicated jobs, by name. A server that is cut off from
    the majority may be out of date."""
    found: dict[str, dict[str, Any]] = {}
    for report in sorted(reports, key=lambda each: (each["has_majority"], each["epoch"])):
        earlier = found.get(report["name"], {})
        found[report["name"]] = {
            **{key: value for key, value in report.items() if key not in ("name", "uid")},
            "problem": _joined(earlier.get("problem"), report["problem"]),
        }
    return found


def is_usable(standing: dict[str, Any]) -> bool:
    """Says whether each shard is served, or soon will be."""
    alive = {server["address"] for server in standing["servers"] if server["alive"]}
    return bool(standing["has_majority"]) and all(
        not shard["lost"] and {shard["primary"], shard["backup"]} & alive
        for shard in standing["shards"]
    )


def dissolve(settings: Settings, job: str) -> None:
    """Has each named server that answers drop its part of a job. They tell the others."""
    settings, monitor = dataclasses.replace(settings, job=job), ThreadMonitor()
    asked = [
        monitor.start(functools.partial(_dissolve_at, settings, address))
        for address in settings.servers
    ]
    failures = [attempt.exception() for attempt in asked]
    if all(failures):
        asked[0].result()


def _dissolve_at(settings: Settings, address: str) -> None:
    cluster = Cluster(settings, ThreadMonitor())
    try:
        try:
            run_blocking(reaching.reach_servers(cluster, [address]))
        except Error:
            if not cluster.channels:  # Else only one of its several processes is missing.
                raise
        run_blocking(cluster.ask_each(cluster.channels, "dissolve", {}, "deleting"))
    finally:
        cluster.abort("it has its answer")


def _joined(*problems: str | None) -> str | None:
    """Each server knows only why its own shards lack backups, and all miss the same server."""
    parts = (part for problem in problems if problem for part in problem.split("; "))
    return "; ".join(dict.fromkeys(parts)) or None
