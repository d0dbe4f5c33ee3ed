"""What the commands that ask running servers have in common."""

from __future__ import annotations

import argparse
import io
import logging
import os
import ssl
import sys
from collections.abc import Sequence

from rich.console import Console

from aiops.arguments import seconds, token_in
from aiops.client.settings import Settings, resolve
from aiops.errors import InvalidArgument
from aiops.protocol import DEFAULT_PORT
from aiops.protocol.access import TOKEN_VARIABLE
from aiops.protocol.modes import Sync

_LOCAL = f"127.0.0.1:{DEFAULT_PORT}"
SERVERS_HELP = f"HOST:PORT, with commas or spaces between (default: $AIOPS_SERVERS, or {_LOCAL})"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=3,
        metavar="SECONDS",
        help="how long to wait for a server (default: %(default)s)",
    )
    parser.add_argument(
        "--token-file", metavar="FILE", help=f"the servers' token (default: ${TOKEN_VARIABLE})"
    )
    parser.add_argument("--tls", action="store_true", help="use TLS, with the system's authorities")
    parser.add_argument("--tls-ca", metavar="FILE", help="use TLS, and trust this PEM certificate")
    parser.add_argument("--tls-cert", metavar="FILE", help="use TLS, with this client certificate")
    parser.add_argument("--tls-key", metavar="FILE", help="its key, unless --tls-cert contains it")


def console() -> Console:
    logging.getLogger("aiops").addHandler(logging.NullHandler())  # A survey says who is missing.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return Console()


def settings(servers: Sequence[str], args: argparse.Namespace) -> Settings:
    return resolve(
        ",".join(servers) or os.environ.get("AIOPS_SERVERS", "").strip() or _LOCAL,
        rank=None,
        world_size=None,
        mode=Sync(),
        job="default",
        exists=None,
        readonly=True,
        admin=False,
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
