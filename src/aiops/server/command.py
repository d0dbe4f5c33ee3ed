"""The server's command line."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import errno
import ipaddress
import logging
import os
import re
import resource
import signal
import socket
import ssl
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

import uvloop

from aiops.access import TOKEN_VARIABLE, token_from_environment
from aiops.addresses import format_address
from aiops.errors import Error
from aiops.protocol import DEFAULT_PORT, READY_LINE
from aiops.server.memory import available_bytes
from aiops.server.policy import CONNECTIONS_MAX, GRACE_SECONDS, SNAPSHOT_SECONDS, Policy

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_MEMORY_SHARE = 0.9  # The rest is for the process itself, and for messages on their way.
_TOKEN_BYTES_MAX = 4096
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]+)?) ?(?:([KMGT])I?)?B?")


def main(argv: Sequence[str], prog: str) -> int:
    args = _parser(prog).parse_args(argv)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("aiops").setLevel(args.log_level.upper())
    for stop in _STOP_SIGNALS:
        # While the kernels compile there is nothing to save, and LLVM would swallow an exception.
        signal.signal(stop, lambda *_: os._exit(0))
    if args.stop_with_stdin:
        threading.Thread(target=_stop_at_end_of_input, daemon=True).start()
    try:
        policy = _policy(args)
        listener = _bind(args.host, args.port, args.insecure or policy.token is not None)
    except _CannotListen as error:
        print(f"{prog}: {error}", file=sys.stderr)
        return 1
    _raise_descriptor_limit()
    try:
        with listener:
            uvloop.run(_serve(listener, policy))
    except Error as error:
        print(f"{prog}: {error}", file=sys.stderr)
        return 1
    return 0


def _parser(prog: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=prog,
        description="Run one shard of the parameter server. It needs no model and no trainer "
        "count, and serves any number of jobs.",
    )
    parser.add_argument(
        "--host", default="127.0.0.1", help="address to listen on (default: %(default)s)"
    )
    parser.add_argument(
        "--port", type=_port, default=DEFAULT_PORT, help="0 picks a free one (default: %(default)s)"
    )
    parser.add_argument(
        "--token-file",
        type=Path,
        metavar="FILE",
        help=f"let in only clients that have the token in this file (default: ${TOKEN_VARIABLE})",
    )
    parser.add_argument(
        "--insecure",
        action="store_true",
        help="allow a --host other than loopback without a token: whoever reaches it can read and "
        "change every job",
    )
    parser.add_argument("--tls-cert", metavar="FILE", help="use TLS, with this PEM certificate")
    parser.add_argument("--tls-key", metavar="FILE", help="its key, unless --tls-cert holds it")
    parser.add_argument(
        "--tls-client-ca", metavar="FILE", help="ask clients for a certificate from this authority"
    )
    parser.add_argument(
        "--max-memory",
        type=_size,
        metavar="SIZE",
        help="refuse what would take the jobs beyond this, such as 512M or 8G (default: nine "
        "tenths of the memory of the machine, or of its cgroup)",
    )
    parser.add_argument(
        "--max-connections",
        type=_count,
        default=CONNECTIONS_MAX,
        metavar="N",
        help="refuse clients beyond this many (default: %(default)s)",
    )
    parser.add_argument(
        "--state-dir",
        type=Path,
        metavar="DIR",
        help="keep snapshots here and restore them at start, so that a restart loses nothing "
        "after SIGTERM, and says what it has lost after a crash",
    )
    parser.add_argument(
        "--snapshot-every",
        type=_seconds,
        metavar="SECONDS",
        help=f"how often a job that changes is written there (default: {SNAPSHOT_SECONDS:g})",
    )
    parser.add_argument(
        "--log-level",
        choices=["debug", "info", "warning", "error"],
        default="info",
        help="what to write to standard error (default: %(default)s)",
    )
    parser.add_argument("--stop-with-stdin", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--grace", type=float, default=GRACE_SECONDS, help=argparse.SUPPRESS)
    return parser


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"must be from 0 to 65535, got {text!r}")
    return int(text)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a positive number of seconds, got {text!r}")


def _size(text: str) -> int:
    if match := _SIZE.fullmatch(text.upper()):
        nbytes = int(float(match[1]) * (1 << 10 * " KMGT".index(match[2] or " ")))
        if nbytes:
            return nbytes
    raise argparse.ArgumentTypeError(f"must be a size such as 512M or 8G, got {text!r}")


class _CannotListen(Exception):
    pass


def _policy(args: argparse.Namespace) -> Policy:
    if args.snapshot_every is not None and args.state_dir is None:
        raise _CannotListen("--snapshot-every needs --state-dir")
    return Policy(
        memory_bytes=args.max_memory or int(_MEMORY_SHARE * available_bytes()),
        token=token_from_environment() if args.token_file is None else _token_in(args.token_file),
        tls=_tls(args.tls_cert, args.tls_key, args.tls_client_ca),
        connections_max=args.max_connections,
        grace_seconds=args.grace,
        state_dir=args.state_dir,
        snapshot_seconds=args.snapshot_every or SNAPSHOT_SECONDS,
    )


def _token_in(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_TOKEN_BYTES_MAX + 1)
    except OSError as error:
        raise _CannotListen(f"cannot read --token-file {str(path)!r}: {error.strerror}") from None
    with contextlib.suppress(UnicodeError):  # Its message would quote the token.
        token = content.decode("utf-8-sig").strip()
        if token and token.isprintable() and len(content) <= _TOKEN_BYTES_MAX:
            return token
    raise _CannotListen(
        f"--token-file {str(path)!r} must hold one line of UTF-8 text, of up to {_TOKEN_BYTES_MAX} "
        "bytes; make one with `openssl rand -hex 32`"
    )


def _tls(cert: str | None, key: str | None, client_ca: str | None) -> ssl.SSLContext | None:
    if cert is None:
        if key is not None or client_ca is not None:
            raise _CannotListen("--tls-key and --tls-client-ca need --tls-cert")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
    files = f"--tls-cert {cert!r} with the key in {key or cert!r}"
    try:
        context.load_cert_chain(cert, key, password="")  # Or OpenSSL would prompt for one.
        if client_ca is not None:
            files = f"--tls-client-ca {client_ca!r}"
            context.load_verify_locations(client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise _CannotListen(f"cannot use {files} ({error}); give unencrypted PEM files") from None
    return context


def _bind(host: str, port: int, anywhere: bool) -> socket.socket:
    try:
        # IPv4 first: it is what "localhost" means to most clients.
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not anywhere and not ipaddress.ip_address(address[0]).is_loopback:
            raise _CannotListen(
                f"{host!r} is not a loopback address, and whoever reaches it could read and "
                f"change every job; set {TOKEN_VARIABLE} or give --token-file, or on a network "
                "that you trust, add --insecure"
            )
        return socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise _CannotListen(
                f"port {port} on {host} is already in use; stop the program that has it, or "
                "choose another with --port (0 picks a free one)"
            ) from None
        raise _CannotListen(f"cannot listen on {host!r}, port {port}: {error}") from None


def _raise_descriptor_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _stop_at_end_of_input() -> None:
    """The pipe from a parent closes however the parent dies."""
    while os.read(0, 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


async def _serve(listener: socket.socket, policy: Policy) -> None:
    from aiops.server.service import Service  # Compiles the kernels, after the quick checks.

    stopped = asyncio.Event()
    for stop in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(stop, stopped.set)
    address = format_address(*listener.getsockname()[:2])
    async with Service(policy).serving(listener):
        print(READY_LINE + address, flush=True)
        await stopped.wait()
