"""Opens a socket to a server, waiting for it to come up."""

from __future__ import annotations

import logging
import socket
import threading
import time

from aiops.addresses import parse_address
from aiops.errors import ClientClosed, InvalidArgument, ServerUnavailable

log = logging.getLogger("aiops.client")

_ATTEMPT_SECONDS = 10.0
_PAUSE_SECONDS_MAX = 0.5
_QUIET_SECONDS = 3.0


def dial(address: str, timeout: float, given_up: threading.Event) -> socket.socket:
    start, pause, warned = time.monotonic(), 0.01, False
    while not given_up.is_set():
        left = start + timeout - time.monotonic()
        try:
            return _attempt(address, min(_ATTEMPT_SECONDS, max(left, 0.05)))
        except UnicodeError:
            raise InvalidArgument(f"{address!r} has no valid host name") from None
        except OSError as error:  # An unknown name too: a cluster's DNS may learn of it late.
            waited = time.monotonic() - start
            if waited >= timeout:
                raise ServerUnavailable(
                    f"no server at {address} after {timeout:g} s ({error}); start one with "
                    "`aiops server`, or correct the address"
                ) from None
            if waited > _QUIET_SECONDS and not warned:
                warned = True
                log.warning("waiting up to %g s for a server at %s (%s)", timeout, address, error)
        given_up.wait(min(pause, timeout - waited))
        pause = min(2 * pause, _PAUSE_SECONDS_MAX)
    raise ClientClosed(f"gave up connecting to {address}")


def _attempt(address: str, seconds: float) -> socket.socket:
    sock = socket.create_connection(parse_address(address), seconds)
    try:
        # On loopback the kernel may pick the very port that is being tried as our own.
        if sock.getsockname() == sock.getpeername():
            raise ConnectionRefusedError("nothing listens there")
    except OSError:
        sock.close()
        raise
    return sock
