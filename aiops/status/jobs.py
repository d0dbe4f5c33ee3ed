"""The command line of `aiops jobs`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from rich.console import RenderableType

from aiops.arguments import Parser, printable
from aiops.client.client import Client
from aiops.client.connecting import open_client
from aiops.client.settings import Settings, named_servers
from aiops.client.waiting import ThreadMonitor, run_blocking
from aiops.errors import Error, InvalidArgument, JobNotFound, ServerUnavailable
from aiops.protocol.routes import Route, epoch_of
from aiops.protocol.tables import TablePlacement
from aiops.status import access, display, replication
from aiops.status.survey import Fields, survey

T = TypeVar("T")

_HOPS_MAX = 8
_WORK_SECONDS_MIN = 60.0  # Once the servers have answered, counting or deleting may take a while.


def main(argv: Sequence[str], prog: str) -> int:
    args = _parser(prog).parse_args(argv)
    settings, console = access.settings([args.servers], args), access.console()

    def show(value: T, formatted: Callable[[T], RenderableType]) -> None:
        if args.json:
            print(json.dumps(value))
        else:
            console.print(formatted(value))

    found = survey(settings, 0.0, first=getattr(args, "job", ""), pages=args.action == "list")
    for _ in range(_HOPS_MAX):
        if (onward := _where_resized(settings, found)) is None:
            break
        found = survey(settings := onward, 0.0, first=args.job)
    failures = [f"{each['address']}: {each['error']}" for each in found["unreachable"]]
    jobs = [_summary(job) for job in found["jobs"]]
    replicated = {job["name"] for job in jobs if job["replicas"] > 1}
    if failures and not (found["shards"] and (args.action == "list" or args.job in replicated)):
        raise ServerUnavailable(failures[0])
    if args.action == "list":
        show(jobs, display.jobs)
        for failure in failures:
            print(f"{prog}: {printable(failure)}", file=sys.stderr)
        return int(bool(failures))
    if (job := next((each for each in jobs if each["name"] == args.job), None)) is None:
        raise JobNotFound(f"the servers have no job {args.job!r}; `{prog} list` names theirs")
    if args.action == "resize":
        return _resize(settings, args.job, named_servers(args.to))
    is_down = args.job in replicated and not replication.is_usable(job["replication"])
    if args.action == "show":
        job |= {"parameters": [], "tables": []}
        if not is_down:
            job |= run_blocking(_contents(_connect(settings, args.job, admin=False)))
        show(job, display.job_in_full)
        return int(is_down)
    client = None if is_down else _connect(settings, args.job, admin=True)
    try:
        if not args.yes:
            console.print(display.jobs([job]))
            _confirm(args.job)
        if client is None:
            stored = next(each for each in found["jobs"] if each["name"] == args.job)
            replication.dissolve(settings, stored["stored_name"])
        else:
            run_blocking(client.delete_job())
    finally:
        if client is not None:
            run_blocking(client.close())
    print(f"deleted job {printable(repr(args.job))}")
    return 0


def _resize(settings: Settings, job: str, addresses: list[str]) -> int:
    client, start = _connect(settings, job, admin=True), time.monotonic()
    try:
        run_blocking(client.resize(addresses))
        shards = len(client._state.cluster.channels)
    finally:
        run_blocking(client.close())
    print(
        f"job {printable(repr(job))} is on {shards} shard{'s' * (shards != 1)} at "
        f"{','.join(addresses)}, after {time.monotonic() - start:.1f} s"
    )
    return 0


def _where_resized(settings: Settings, found: Fields) -> Settings | None:
    """Returns the settings with the servers that a resize has taken the job to, if one has."""
    if not (routes := [Route.from_fields(each) for each in found["forwards"]]):
        return None
    latest = max(routes, key=lambda route: epoch_of(route.job))
    if latest.servers == settings.servers:
        return None
    return dataclasses.replace(settings, servers=latest.servers)


def _summary(job: Fields) -> Fields:
    keys = "name", "mode", "step", "world_size", "trainers", "ranks", "shards", "shards_seen"
    return {key: job[key] for key in (*keys, "stored_bytes", "replicas", "replication")}


def _connect(settings: Settings, job: str, admin: bool) -> Client:
    timeout = max(settings.timeout, _WORK_SECONDS_MIN)
    settings = dataclasses.replace(
        settings, job=job, admin=admin, timeout=timeout, allow_lost_steps=True
    )
    return run_blocking(open_client(settings, ThreadMonitor()))


async def _contents(client: Client) -> Fields:
    parameters, tables = [], []
    async with client:
        for each in await client._state.parameters.find_all(await client.names()):
            if isinstance(each, TablePlacement):
                rows = await client.count_rows(each.spec.name)
                tables.append({**each.table.to_fields(), "rows": rows})
            else:
                parameters.append({**each.spec.to_fields(), "bytes": each.nbytes})
    return {"parameters": parameters, "tables": tables}


def _confirm(job: str) -> None:
    if sys.stdin is None or not sys.stdin.isatty():
        raise InvalidArgument(f"deleting job {job!r} cannot be undone; add --yes to go ahead")
    print("Delete this job with its weights, and end its trainers? [y/N] ", end="", flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Error("nothing was deleted")


def _parser(prog: str) -> argparse.ArgumentParser:
    parser = Parser(
        prog=prog, description="List, show, resize or delete the jobs on running servers."
    )
    actions = parser.add_subparsers(dest="action", required=True)
    for name, summary in (
        ("list", "one line for each job"),
        ("show", "a job's parameters and tables, with their settings"),
        ("resize", "move a running job onto other servers, more or fewer"),
        ("delete", "remove a job with its weights, and end its trainers"),
    ):
        action = actions.add_parser(name, help=summary, description=summary)
        if name != "list":
            action.add_argument("job", metavar="JOB", help="the job's name")
        if name == "delete":
            action.add_argument("--yes", action="store_true", help="do not ask first")
        elif name == "resize":
            where = "all of its new servers: HOST:PORT, with commas between"
            action.add_argument("--to", required=True, metavar="SERVERS", help=where)
        else:
            action.add_argument("--json", action="store_true", help="print one line of JSON")
        action.add_argument("--servers", default="", help=access.SERVERS_HELP)
        access.add_arguments(action)
    return parser
