"""A server for a group that no launcher has given any. It runs while any member has a lease."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Iterator, Mapping

from aiops.errors import InvalidArgument
from aiops.launch.leases import Lease, LeaseServer
from aiops.spawn import fresh_token

_held: dict[Lease, dict[str, str]] = {}  # This process's leases, each with its offer.


@contextlib.contextmanager
def offer(token: str | None) -> Iterator[dict[str, str]]:
    """Yields what the members need for `accept()`. The server is one that another group of this
    process has, or a new one."""
    with contextlib.ExitStack() as stack:
        if (terms := next(iter(_held.copy().values()), None)) is None:
            token = token or fresh_token()
            server = LeaseServer(["127.0.0.1", "1"], token=token, shielded=True)
            stack.callback(server.close_pipes)
            threading.Thread(target=server.process.wait, name="aiops reaper", daemon=True).start()
            address = server.wait_until_ready()
            terms = {"leases": address, "token": token, "host": socket.gethostname()}
        with accept(terms, 0):
            stack.close()  # A forked child's copy of the pipe would keep the server alive.
            yield terms


@contextlib.contextmanager
def accept(terms: Mapping[str, str], rank: int) -> Iterator[tuple[str, str]]:
    """Takes a lease, and yields the server's address and token."""
    way_out = "start servers with `aiops server` and name them in AIOPS_SERVERS, or use torchrun"
    if terms["host"] != (host := socket.gethostname()):
        raise InvalidArgument(
            f"a group on the hosts {terms['host']!r} and {host!r} needs servers; {way_out}"
        )
    try:
        lease = Lease(terms["leases"], terms["token"], rank)
    except OSError as error:
        raise InvalidArgument(
            f"rank {rank} cannot reach the server that rank 0 started ({error}); {way_out}"
        ) from None
    _held[lease] = {key: terms[key] for key in ("leases", "token", "host")}
    try:
        yield lease.server, terms["token"]
    finally:
        _held.pop(lease, None)
        lease.close()


def _close_leases_in_child() -> None:
    while _held:
        _held.popitem()[0].close()


os.register_at_fork(after_in_child=_close_leases_in_child)
