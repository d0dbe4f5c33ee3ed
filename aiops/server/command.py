"""The server's command line."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import functools
import logging
import os
import re
import resource
import signal
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Iterator, Sequence

import uvloop

from aiops.arguments import Parser, printable, seconds, token_in
from aiops.checkpoint import disk
from aiops.errors import Error, InvalidArgument
from aiops.protocol import DEFAULT_PORT, READY_LINE
from aiops.protocol.access import TOKEN_VARIABLE, token_from_environment
from aiops.protocol.addresses import format_address
from aiops.server import first_start, listening, supervisor
from aiops.server.host_memory import available_bytes, default_limit
from aiops.server.persistence import privacy
from aiops.server.policy import (
    CONNECTIONS_MAX,
    GRACE_SECONDS,
    SHARDS_MAX,
    SNAPSHOT_SECONDS,
    Policy,
    shares,
)
from aiops.spawn import NOTICE_SIGNALS, STOP_SIGNALS, not_ignored

log = logging.getLogger("aiops.server")

_LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]+)?) ?(?:([KMGT])I?)?B?")


def main(argv: Sequence[str], prog: str) -> int:
    args = _parser(prog).parse_args(argv)
    logging.basicConfig(format=_LOG_FORMAT)
    logging.getLogger("aiops").setLevel(args.log_level.upper())
    if args.log_level == "warning":  # The level of a launcher's servers, whose start it waits for.
        logging.getLogger("aiops.kernels").setLevel(logging.INFO)
    for stop in not_ignored(STOP_SIGNALS):
        # While the kernels compile there is nothing to save, and LLVM would swallow an exception.
        signal.signal(stop, lambda *_: os._exit(0))
    for notice in NOTICE_SIGNALS:  # A scheduler's warning is for the trainers, who need the server.
        signal.signal(notice, signal.SIG_IGN)
    if args.stop_with_stdin:
        threading.Thread(target=_stop_at_end_of_input, daemon=True).start()
    _raise_descriptor_limit()
    try:
        with contextlib.ExitStack() as stack:
            _run(args, _policy(args), stack)
    except Error as error:
        print(f"{prog}: {printable(str(error))}", file=sys.stderr)
        return 1
    return 0


def _run(args: argparse.Namespace, policy: Policy, stack: contextlib.ExitStack) -> None:
    def bind(port: int, way_out: str) -> socket.socket:
        anywhere = args.insecure or policy.token is not None
        return stack.enter_context(listening.bind(args.host, port, anywhere, way_out))

    way_out = "--port (0 picks a free one)" if args.shards == 1 else "--port (each shard takes one)"
    ports = listening.ports_for(args.port, args.shards, policy.state_dir)
    listeners = [bind(port, way_out) for port in ports]
    if args.metrics_port is not None:
        _supervise(listeners, policy, bind(args.metrics_port, "--metrics-port"))
    elif args.shards > 1:
        _supervise(listeners, policy, None)
    else:
        uvloop.run(_serve(listeners[0], policy))


def _parser(prog: str) -> argparse.ArgumentParser:
    parser = Parser(
        prog=prog,
        description="Run a parameter server. It needs no model and no trainer "
        "count, and serves any number of jobs.",
    )
    parser.add_argument(
        "--host", default="127.0.0.1", help="address to listen on (default: %(default)s)"
    )
    parser.add_argument(
        "--port", type=_port, default=DEFAULT_PORT, help="0 picks a free one (default: %(default)s)"
    )
    parser.add_argument(
        "--shards",
        type=_shards,
        default=1,
        metavar="N",
        help="use N cores, and N ports from --port upwards; clients name only the first "
        "(default: %(default)s)",
    )
    parser.add_argument(
        "--metrics-port",
        type=_port,
        metavar="PORT",
        help="serve /metrics for Prometheus and /healthz on --host, over plain HTTP; neither asks "
        "for the token",
    )
    parser.add_argument(
        "--token-file",
        metavar="FILE",
        help=f"let in only clients that have the token in this file (default: ${TOKEN_VARIABLE})",
    )
    parser.add_argument(
        "--insecure",
        action="store_true",
        help="without a token, let in other users and allow a --host other than loopback: whoever "
        "reaches the port can read and change every job",
    )
    parser.add_argument("--tls-cert", metavar="FILE", help="use TLS, with this PEM certificate")
    parser.add_argument("--tls-key", metavar="FILE", help="its key, unless --tls-cert contains it")
    parser.add_argument(
        "--tls-client-ca", metavar="FILE", help="ask clients for a certificate from this authority"
    )
    parser.add_argument(
        "--tls-ca",
        metavar="FILE",
        help="for jobs with replicas, trust the other servers if this authority has certified them "
        "(default: those in --tls-cert and --tls-client-ca, and the system's)",
    )
    parser.add_argument(
        "--max-memory",
        type=_size,
        metavar="SIZE",
        help="refuse what would take the jobs beyond this, such as 512M or 8G; the shards share "
        "it equally (default: what fits in the machine or its cgroup beside the server itself, "
        "and half of that with --state-dir)",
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
        metavar="DIR",
        help="keep snapshots here and restore them at start, so that a restart loses nothing "
        "after SIGTERM, and says what it has lost after a crash",
    )
    parser.add_argument(
        "--snapshot-every",
        type=seconds,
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
    # How many servers a launcher has started on this machine, which share its memory.
    parser.add_argument("--servers-here", type=_count, default=1, help=argparse.SUPPRESS)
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


def _shards(text: str) -> int:
    if _count(text) > SHARDS_MAX:
        raise argparse.ArgumentTypeError(f"must be at most {SHARDS_MAX}, got {text!r}")
    return int(text)


def _size(text: str) -> int:
    if match := _SIZE.fullmatch(text.upper()):
        nbytes = int(float(match[1]) * (1 << 10 * " KMGT".index(match[2] or " ")))
        if nbytes:
            return nbytes
    raise argparse.ArgumentTypeError(f"must be a size such as 512M or 8G, got {text!r}")


def _policy(args: argparse.Namespace) -> Policy:
    if args.snapshot_every is not None and args.state_dir is None:
        raise InvalidArgument("--snapshot-every needs --state-dir")
    available = available_bytes() // args.servers_here
    return Policy(
        memory_bytes=args.max_memory
        or default_limit(available, args.shards, args.state_dir is not None),
        token=token_from_environment() if args.token_file is None else token_in(args.token_file),
        insecure=args.insecure,
        tls=_tls(args.tls_cert, args.tls_key, args.tls_client_ca),
        peer_tls=_peer_tls(args.tls_cert, args.tls_key, args.tls_client_ca, args.tls_ca),
        connections_max=args.max_connections,
        grace_seconds=args.grace,
        state_dir=None if args.state_dir is None else disk.absolute(args.state_dir),
        snapshot_seconds=args.snapshot_every or SNAPSHOT_SECONDS,
    )


def _tls(cert: str | None, key: str | None, client_ca: str | None) -> ssl.SSLContext | None:
    if cert is None:
        if key is not None or client_ca is not None:
            raise InvalidArgument("--tls-key and --tls-client-ca need --tls-cert")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
    _present(context, cert, key)
    if client_ca is not None:
        _trust(context, "--tls-client-ca", client_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def _peer_tls(
    cert: str | None, key: str | None, client_ca: str | None, ca: str | None
) -> Callable[[], ssl.SSLContext] | None:
    if cert is None:
        if ca is not None:
            raise InvalidArgument("--tls-ca needs --tls-cert")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # Servers may share one certificate.
    _present(context, cert, key)
    if ca is not None:
        _trust(context, "--tls-ca", ca)
        return lambda: context
    _trust(context, "--tls-cert", cert)
    if client_ca is not None:
        _trust(context, "--tls-client-ca", client_ca)

    @functools.cache
    def with_system_authorities() -> ssl.SSLContext:  # They are many, and seldom needed.
        context.load_default_certs()
        return context

    return with_system_authorities


def _present(context: ssl.SSLContext, cert: str, key: str | None) -> None:
    with _reading_pem(f"--tls-cert {cert!r} with the key in {key or cert!r}"):
        context.load_cert_chain(cert, key, password="")  # Or OpenSSL would prompt for one.


def _trust(context: ssl.SSLContext, option: str, file: str) -> None:
    with _reading_pem(f"{option} {file!r}"):
        context.load_verify_locations(file)


@contextlib.contextmanager
def _reading_pem(files: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidArgument(f"cannot use {files} ({error}); give unencrypted PEM files") from None


def _raise_descriptor_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _keep_new_files_private() -> None:
    """Sets the umask for the state folder. The kernels, whose cache may be shared, come first."""
    os.umask(0o077)


def _stop_at_end_of_input() -> None:
    """Stops the server when its input ends, which happens however its parent dies."""
    while os.read(0, 4096):
        pass
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # A shielded server blocks it.
    signal.raise_signal(signal.SIGTERM)


def _supervise(
    listeners: list[socket.socket], policy: Policy, scrapes: socket.socket | None
) -> None:
    """Runs each shard as a child process, and serves the metrics on `scrapes`, if given."""
    if scrapes is not None:
        from aiops.server import metrics
    first_start.load()  # The kernels load once, for all shards.
    address, ports = _address_of(listeners[0]), [each.getsockname()[1] for each in listeners]
    policies = shares(policy, ports) if len(ports) > 1 else [policy]
    state_dir = policy.state_dir if len(ports) > 1 else None

    def serve(index: int, link: socket.socket) -> None:
        if len(ports) > 1:
            shard_format = _LOG_FORMAT.replace(": ", f" shard {index}: ")
            logging.basicConfig(format=shard_format, force=True)
        uvloop.run(_serve(listeners[index], policies[index], link))

    def on_ready() -> None:
        if state_dir is not None:  # Only now is it certain that no other server has the folder.
            listening.record(state_dir, ports, replace=True)
        if len(ports) > 1:
            log.info("the shards listen on ports %s", ", ".join(map(str, ports)))
        if scrapes is not None:
            log.info("metrics at http://%s/metrics", _address_of(scrapes))
        print(READY_LINE + address, flush=True)

    async def run(children: list[supervisor.Child]) -> None:
        if scrapes is not None:
            await metrics.serve(scrapes, children, policy)
        await supervisor.supervise(children, on_ready)

    if state_dir is not None:
        _keep_new_files_private()
        listening.record(state_dir, ports, replace=False)
        privacy.make_private(state_dir)
    asyncio.run(run(supervisor.start(listeners, [scrapes] if scrapes else [], serve)))


async def _serve(
    listener: socket.socket, policy: Policy, link: socket.socket | None = None
) -> None:
    """Runs one shard until a signal. `link` leads to the supervisor, if there is one."""
    first_start.load()  # After the quick checks, as it may have to compile the kernels.
    from aiops.server.service import Service

    _keep_new_files_private()
    stopped = asyncio.Event()
    for stop in not_ignored(STOP_SIGNALS):
        asyncio.get_running_loop().add_signal_handler(stop, stopped.set)
    address, service = _address_of(listener), Service(policy)
    async with service.serving(listener):
        if link is None:
            print(READY_LINE + address, flush=True)
            await stopped.wait()
        else:
            answering = asyncio.create_task(supervisor.answer(link, service.report))
            await stopped.wait()
            answering.cancel()


def _address_of(listener: socket.socket) -> str:
    return format_address(*listener.getsockname()[:2])
