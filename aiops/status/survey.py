"""Asks servers for their status, and puts their shards' answers together."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from aiops.client import reaching
from aiops.client.channel import Channel
from aiops.client.cluster import Cluster
from aiops.client.settings import Settings
from aiops.client.waiting import ThreadMonitor, run_blocking
from aiops.errors import ClientClosed, Error
from aiops.protocol.routes import own_name
from aiops.status import replication
from wire import WireError

LARGEST_SHOWN = 10

Fields: TypeAlias = dict[str, Any]
_Names = dict[str, dict[str, str]]  # A shard's id, then a server that led to it: its address there.


@dataclass
class _Sample:
    """Two reports of one shard, from which its rates are computed."""

    address: str
    before: Fields
    after: Fields

    def rate(self, growth: float) -> float:
        return growth / max(float(self.after["now"] - self.before["now"]), 1e-9)

    def rate_of(self, key: str) -> float:
        return self.rate(self.after[key] - self.before[key])


def survey(
    settings: Settings, seconds: float, first: str | None = None, pages: bool = False
) -> Fields:
    """Asks all servers at once, and returns their shards and jobs, with rates over `seconds`. With
    `first` it has the jobs from that name on, and with `pages` too all of those."""
    monitor, names = ThreadMonitor(), _Names()
    ask = functools.partial(_reports, first=first, pages=pages)
    asked = {
        address: monitor.start(functools.partial(_sample, settings, address, seconds, names, ask))
        for address in settings.servers
    }
    samples: dict[str, _Sample] = {}  # By the shard's id.
    unreachable = []
    for address, future in asked.items():
        try:
            samples = future.result() | samples
        except (Error, WireError) as error:
            unreachable.append({"address": address, "error": str(error)})
    for id, sample in samples.items():  # Whichever asked, the name is that given first.
        sample.address = next(names[id][each] for each in settings.servers if each in names[id])
    shards = sorted(samples.values(), key=lambda sample: sample.address)
    found = {"shards": list(map(_shard, shards)), "unreachable": unreachable, "jobs": _jobs(shards)}
    if first is not None:
        found["forwards"] = [each.after["forward"] for each in shards if each.after["forward"]]
    return found


def _sample(
    settings: Settings,
    address: str,
    seconds: float,
    names: _Names,
    ask: Callable[[Cluster], dict[Channel, Fields]],
) -> dict[str, _Sample]:
    cluster = Cluster(dataclasses.replace(settings, servers=[address]), ThreadMonitor())
    try:
        run_blocking(reaching.reach_servers(cluster, [address]))
        for channel in list(cluster.channels):
            known = names.setdefault(channel.dialer.greeting.get("server", str), {})
            known[address] = channel.address
            if next(iter(known.copy())) != address:  # A second asker would count as a client.
                channel.close(ClientClosed("two addresses of one server count once"))
                cluster.channels.remove(channel)
        before = after = ask(cluster)
        if seconds:
            time.sleep(seconds)
            after = ask(cluster)
    finally:
        cluster.abort("it has its answer")
    return {
        channel.dialer.greeting.get("server", str): _Sample(
            channel.address, before[channel], report
        )
        for channel, report in after.items()
    }


def _reports(cluster: Cluster, first: str | None, pages: bool) -> dict[Channel, Fields]:
    answers = run_blocking(cluster.ask_each(cluster.channels, "status", {"from": first}, "asking"))
    for channel, answer in answers.items() if pages else ():
        listed = page = answer.get("listed", list)
        while page and len(listed) < answer.get("jobs", int):
            after = {"from": page[-1]["name"] + "\0"}
            more = run_blocking(cluster.ask(channel, "status", after, "asking"))
            listed += (page := more.get("listed", list))
            answer.get("replicated", list).extend(more.get("replicated", list))
    return {channel: answer.fields for channel, answer in answers.items()}


def _shard(sample: _Sample) -> Fields:
    report = sample.after
    return {
        "address": sample.address,
        **{key: report[key] for key in ("software", "jobs", "reserved_bytes", "limit_bytes")},
        "unlisted_jobs": report["jobs"] - len(report["listed"]),
        "connections": report["connections"] - 1,  # Without the one that asks.
        "received_bytes_per_second": sample.rate_of("bytes_received"),
        "sent_bytes_per_second": sample.rate_of("bytes_sent"),
        "cpu_share": sample.rate_of("cpu_seconds"),
    }


def _jobs(samples: list[_Sample]) -> list[Fields]:
    parts: dict[
        tuple[str, str], dict[int, Fields]
    ] = {}  # Other servers may have a job of that name.
    passing: set[str] = set()
    for sample in samples:
        steps = {job["uid"]: job["step"] for job in sample.before["listed"]}
        for job in sample.after["listed"]:
            if job["in_transit"]:  # The other end of a resize stands for it.
                passing.add(job["name"])
                continue
            pace = sample.rate(max(0, job["step"] - steps.get(job["uid"], job["step"])))
            shards = parts.setdefault((job["name"], job["uid"]), {})
            # A primary that is cut off may not know yet that it has been replaced.
            if job["step"] >= shards.get(job["shard"], job)["step"]:
                shards[job["shard"]] = {**job, "pace": pace}
    keys = sorted(key for key in parts if key[0] not in passing)
    jobs = [_job([part for _, part in sorted(parts[key].items())]) for key in keys]
    standings = replication.trusted(each for s in samples for each in s.after["replicated"])
    for name in standings.keys() - passing - {name for name, _ in parts}:
        if not replication.is_usable(standings[name]):  # Else it is just beginning, or ending.
            jobs.append(_unserved(name, len(standings[name]["shards"])))
    for job in jobs:
        job["replication"] = standing = standings.get(job["name"])
        job["stored_name"], job["name"] = job["name"], own_name(job["name"])
        job["replicas"] = 1 if standing is None else 2
    return sorted(jobs, key=lambda job: job["name"])


def _unserved(name: str, shards: int) -> Fields:
    """Describes a replicated job of which no shard has answered."""
    return {
        "name": name,
        "mode": "unknown",
        "shards": shards,
        "waiting_to": "",
        **dict.fromkeys(("step", "world_size", "trainers", "awaited", "shards_seen"), 0),
        **dict.fromkeys(("steps_per_second", "stored_bytes"), 0),
        **{key: [] for key in ("ranks", "waiting_for", "parameters", "tables")},
    }


def _job(parts: list[Fields]) -> Fields:
    """Merges the shards' reports of one job. Shard 0's comes first, if it has answered."""
    first = parts[0]
    waiting = next((part for part in parts if part["awaited"]), first)
    parameters = {each["name"]: each for part in parts for each in part["parameters"]}
    tables: dict[str, Fields] = {}
    for share in (each for part in parts for each in part["tables"]):
        table = tables.setdefault(share["name"], {**share, "rows": 0, "bytes": 0})
        table["rows"] += share["rows"]
        table["bytes"] += share["bytes"]
    return {
        **{key: first[key] for key in ("name", "mode", "step", "world_size", "trainers", "ranks")},
        **{key: waiting[key] for key in ("waiting_for", "waiting_to", "awaited")},
        "steps_per_second": first["pace"],
        "shards": first["shards"],
        "shards_seen": len(parts),
        "stored_bytes": sum(part["stored_bytes"] for part in parts),
        "parameters": _largest(parameters),
        "tables": _largest(tables),
    }


def _largest(named: dict[str, Fields]) -> list[Fields]:
    ranked = sorted(named.values(), key=lambda each: (each["bytes"], each["name"]), reverse=True)
    return ranked[:LARGEST_SHOWN]
