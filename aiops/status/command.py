"""The command line of `aiops status`."""

from __future__ import annotations

import argparse
import io
import json
import logging
import os
import ssl
import sys
import time
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.live import Live

from aiops.arguments import Parser, seconds, token_in
from aiops.client.settings import Settings, resolve
from aiops.errors import InvalidArgument
from aiops.protocol import DEFAULT_PORT
from aiops.protocol.access import TOKEN_VARIABLE
from aiops.protocol.modes import Sync
from aiops.status.display import display
from aiops.status.survey import Fields, survey

_LOCAL = f"127.0.0.1:{DEFAULT_PORT}"


def main(argv: Sequence[str], prog: str) -> int:
    args = _parser(prog).parse_args(argv)
    surveys = _surveys(_settings(args), args.interval, args.watch)
    logging.getLogger("aiops").addHandler(logging.NullHandler())  # The survey says who is missing.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console()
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
        "parameters, whom they are waiting for, and each shard's memory and throughput. The exit "
        "status is 1 if no server answers.",
    )
    parser.add_argument(
        "servers",
        nargs="*",
        metavar="SERVERS",
        help=f"HOST:PORT, with commas or spaces between (default: $AIOPS_SERVERS, or {_LOCAL})",
    )
    parser.add_argument("--watch", action="store_true", help="go on until Ctrl-C")
    parser.add_argument("--json", action="store_true", help="print one line of JSON each time")
    for flag, default, meaning in (
        ("--interval", 1, "the time over which rates are measured"),
        ("--timeout", 3, "how long to wait for a server"),
    ):
        explained = f"{meaning} (default: %(default)s)"
        parser.add_argument(flag, type=seconds, default=default, metavar="SECONDS", help=explained)
    parser.add_argument(
        "--token-file", metavar="FILE", help=f"the servers' token (default: ${TOKEN_VARIABLE})"
    )
    parser.add_argument("--tls", action="store_true", help="use TLS, with the system's authorities")
    parser.add_argument("--tls-ca", metavar="FILE", help="use TLS, and trust this PEM certificate")
    parser.add_argument("--tls-cert", metavar="FILE", help="use TLS, with this client certificate")
    parser.add_argument("--tls-key", metavar="FILE", help="its key, unless --tls-cert contains it")
    return parser


def _settings(args: argparse.Namespace) -> Settings:
    return resolve(
        ",".join(args.servers) or os.environ.get("AIOPS_SERVERS", "").strip() or _LOCAL,
        rank=None,
        world_size=None,
        mode=Sync(),
        job="default",
        exists=None,
        readonly=True,
        timeout=args.timeout,
        token=None if args.token_file is None else token_in(args.token_file),
        transport="tcp",
        compression=None,
        dispatcher="balanced",
        tls=_tls(args),
        min_trainers=1,
        allow_lost_steps=False,
    )


def _tls(args: argparse.Namespace) -> ssl.SSLContext | None:
    if args.tls_key is not None and args.tls_cert is None:
        raise InvalidArgument("--tls-key needs --tls-cert")
    if not args.tls and args.tls_ca is None and args.tls_cert is None:
        return None
    files = f"--tls-ca {args.tls_ca!r}"
    try:
        context = ssl.create_default_context(cafile=args.tls_ca)
        if args.tls_cert is not None:
            files = (
                f"--tls-cert {args.tls_cert!r} with the key in {args.tls_key or args.tls_cert!r}"
            )
            context.load_cert_chain(args.tls_cert, args.tls_key, password="")
    except OSError as error:
        raise InvalidArgument(f"cannot use {files} ({error}); give unencrypted PEM files") from None
    return context
