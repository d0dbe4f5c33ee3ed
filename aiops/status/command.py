"""The command line of `aiops status`."""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Iterator, Sequence

from rich.live import Live

from aiops.arguments import Parser, seconds
from aiops.client.settings import Settings
from aiops.status import access
from aiops.status.display import display
from aiops.status.survey import Fields, survey


def main(argv: Sequence[str], prog: str) -> int:
    args = _parser(prog).parse_args(argv)
    surveys = _surveys(access.settings(args.servers, args), args.interval, args.watch)
    console = access.console()
    if args.watch and console.is_interactive and not args.json:  # Not so under TERM=dumb.
        with Live(console=console, auto_refresh=False) as live:
            for found in surveys:
                live.update(display(found), refresh=True)
    for found in surveys:
        if args.json:
            print(json.dumps(found), flush=True)
        else:
            console.print(display(found), *[""] * args.watch)
    return 0 if found["shards"] else 1


def _surveys(settings: Settings, interval: float, watch: bool) -> Iterator[Fields]:
    while True:
        due = time.monotonic() + interval
        yield survey(settings, interval)
        if not watch:
            return
        time.sleep(max(0.0, due - time.monotonic()))  # A refusal comes at once.


def _parser(prog: str) -> argparse.ArgumentParser:
    parser = Parser(
        prog=prog,
        description="Show the jobs on running servers: their trainers, step and largest "
        "parameters, whom they are waiting for, and each shard's memory and throughput. With "
        "replicas, it shows each shard's primary and backup, and whether the job would survive a "
        "loss. The exit status is 1 if no server answers.",
    )
    parser.add_argument("servers", nargs="*", metavar="SERVERS", help=access.SERVERS_HELP)
    parser.add_argument("--watch", action="store_true", help="go on until Ctrl-C")
    parser.add_argument("--json", action="store_true", help="print one line of JSON each time")
    parser.add_argument(
        "--interval",
        type=seconds,
        default=1,
        metavar="SECONDS",
        help="the time over which rates are measured (default: %(default)s)",
    )
    access.add_arguments(parser)
    return parser
