"""The server's command line."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import errno
import ipaddress
import logging
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Sequence

import uvloop

from aiops.addresses import format_address
from aiops.protocol import DEFAULT_PORT, READY_LINE

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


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
        listener = _bind(args.host, args.port, args.insecure)
    except _CannotListen as error:
        print(f"{prog}: {error}", file=sys.stderr)
        return 1
    _raise_descriptor_limit()
    with listener:
        uvloop.run(_serve(listener))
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
        "--insecure",
        action="store_true",
        help="allow a --host other than loopback: whoever reaches it can read and change every job",
    )
    parser.add_argument(
        "--log-level",
        choices=["debug", "info", "warning", "error"],
        default="info",
        help="what to write to standard error (default: %(default)s)",
    )
    parser.add_argument("--stop-with-stdin", action="store_true", help=argparse.SUPPRESS)
    return parser


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"must be from 0 to 65535, got {text!r}")
    return int(text)


class _CannotListen(Exception):
    pass


def _bind(host: str, port: int, insecure: bool) -> socket.socket:
    try:
        # IPv4 first: it is what "localhost" means to most clients.
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not insecure and not ipaddress.ip_address(address[0]).is_loopback:
            raise _CannotListen(
                f"{host!r} is not a loopback address, and whoever reaches it could read and "
                "change every job; on a network that you trust, add --insecure"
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


async def _serve(listener: socket.socket) -> None:
    from aiops.server.service import Service  # Compiles the kernels, after the quick checks.

    stopped = asyncio.Event()
    for stop in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(stop, stopped.set)
    address = format_address(*listener.getsockname()[:2])
    async with Service().serving(listener):
        print(READY_LINE + address, flush=True)
        await stopped.wait()
