"""Formats a survey for a terminal. What a server has sent is shown as text, never as markup."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from aiops.arguments import printable
from aiops.status.replication import is_usable
from aiops.status.survey import LARGEST_SHOWN, Fields


def display(survey: Fields) -> Group:
    return Group(*_sections(survey))


def jobs(summaries: list[Fields]) -> RenderableType:
    headers = ["Job", "Mode", "Step", "Trainers", "Size", "Shards", "Replicas"]
    return _table(headers, map(_summary, summaries)) if summaries else Text("No jobs.")


def job_in_full(job: Fields) -> Group:
    sections = [jobs([job])]
    if job["replication"] is not None:
        sections += [Text(), *_copies(job["replication"])]
    if job["tables"]:
        headers = ["Table", "Rows", "Dim", "Optimizer", "Limits"]
        sections += [Text(), _table(headers, map(_table_in_full, job["tables"]))]
    if job["parameters"]:
        rows = [
            [p["name"], _shape(p), p["dtype"], decimal(p["bytes"]), _optimizer(p["optimizer"])]
            for p in job["parameters"]
        ]
        sections += [Text(), _table(["Parameter", "Shape", "Dtype", "Size", "Optimizer"], rows)]
    return Group(*sections)


def _summary(job: Fields) -> list[object]:
    seen, shards = job["shards_seen"], job["shards"]
    counted = shards if seen == shards else f"{seen} of {shards}"
    size = decimal(job["stored_bytes"])
    replicas = job["replicas"]
    if (standing := job["replication"]) is not None and not standing["survives"]:
        replicas = f"{replicas}, {'at risk' if is_usable(standing) else 'down'}"
    return [job["name"], job["mode"], f"{job['step']:,}", job["trainers"], size, counted, replicas]


def _copies(standing: Fields) -> Iterator[RenderableType]:
    if standing["survives"]:
        yield _text("It would survive the loss of any one server", "green")
    elif is_usable(standing):
        yield _text("It would not survive the loss of another server now", "yellow")
    elif standing["has_majority"]:
        yield _text("It cannot go on: both copies of a shard are down", "red")
    else:
        yield _text("It cannot go on: most of its servers are down, or cut off", "red")
    if standing["problem"] and not standing["survives"]:
        yield _text(standing["problem"], "yellow")
    down = {server["address"] for server in standing["servers"] if not server["alive"]}

    def place(address: str | None) -> str:
        return "none" if address is None else address + " (down)" * (address in down)

    rows = (
        [f"{number}{' (lost)' * shard['lost']}", place(shard["primary"]), place(shard["backup"])]
        for number, shard in enumerate(standing["shards"])
    )
    yield _table(["Shard", "Primary", "Backup"], rows)


def _table_in_full(table: Fields) -> list[object]:
    limits = [f"{key}={table[key]:,}" for key in ("ttl_steps", "max_rows") if table[key]]
    limits += [f"min_count={table['min_count']:,}"] * (table["min_count"] > 1)
    optimizer = _optimizer(table["optimizer"])
    return [table["name"], f"{table['rows']:,}", table["dim"], optimizer, " ".join(limits)]


def _optimizer(optimizer: Fields | None) -> str:
    return "none" if optimizer is None else str(optimizer["kind"])


def _shape(parameter: Fields) -> str:
    return " x ".join(map(str, parameter["shape"])) or "scalar"


def _sections(survey: Fields) -> Iterator[RenderableType]:
    shards, running = survey["shards"], survey["jobs"]
    if shards:
        yield _table(["Shard", "Memory", "In", "Out", "CPU", "Clients"], map(_shard, shards))
    for server in survey["unreachable"]:
        yield _text(f"{server['address']} is unreachable: {server['error']}", "red")
    for job in running:
        yield Text()
        yield from _job(job)
    if any(shard["unlisted_jobs"] for shard in shards):
        yield Text("\nThe servers have more jobs than they list.")
    elif shards and not running:
        yield Text("\nNo jobs.")


def _shard(shard: Fields) -> list[object]:
    return [
        shard["address"],
        f"{decimal(shard['reserved_bytes'])} of {decimal(shard['limit_bytes'])}",
        *(f"{shard[f'{way}_bytes_per_second'] / 1e6:,.1f} MB/s" for way in ("received", "sent")),
        f"{shard['cpu_share']:.0%}",
        shard["connections"],
    ]


def _job(job: Fields) -> Iterator[RenderableType]:
    pace = f"step {job['step']:,}, {job['steps_per_second']:,.1f} steps/s"
    yield _text(f"Job {job['name']}: {job['mode']}, {pace}, {decimal(job['stored_bytes'])}", "bold")
    if job["trainers"]:
        expected = f" of {job['world_size']}" if job["world_size"] else ""
        yield _text(
            f"Trainers: {job['trainers']}{expected} ({_ranks(job['ranks'], job['trainers'])})"
        )
    else:
        yield Text("Trainers: none")
    if job["awaited"]:
        awaited = _ranks(job["waiting_for"], job["awaited"])
        yield _text(f"Waiting for {awaited} to {job['waiting_to']}", "yellow")
    if job["shards_seen"] < job["shards"]:
        yield _text(f"Only {job['shards_seen']} of its {job['shards']} shards are counted", "red")
    if job["replication"] is not None:
        yield from _copies(job["replication"])
    largest = [
        *((each, _shape(each)) for each in job["parameters"]),
        *((each, f"table, {each['rows']:,} rows of {each['dim']}") for each in job["tables"]),
    ]
    largest.sort(key=lambda entry: -entry[0]["bytes"])
    if rows := [[each["name"], shape, decimal(each["bytes"])] for each, shape in largest]:
        yield _table(["Largest", "Shape", "Size"], rows[:LARGEST_SHOWN])


def _ranks(ranks: list[int], count: int) -> str:
    """Formats a list of ranks briefly, as in "ranks 0-5, 7"."""
    runs = []
    for _, run in itertools.groupby(enumerate(ranks), lambda each: each[1] - each[0]):
        first, *rest = (rank for _, rank in run)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    more = f" and {count - len(ranks)} more" * (count > len(ranks))
    return f"rank{'s' * (count > 1)} {', '.join(runs)}{more}"


def _table(headers: list[str], rows: Iterable[Iterable[object]]) -> Table:
    table = Table(*(Column(each, overflow="fold") for each in headers), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _text(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style)
