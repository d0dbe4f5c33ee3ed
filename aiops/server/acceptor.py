"""Accepts connections while there are file descriptors for them.

The event loop's own server would close them without a word when there are none.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
import time

from aiops.dialing import descriptors
from aiops.server.peer import Peer, Peers

log = logging.getLogger("aiops.server")

_RETRY_SECONDS = 0.01
_COMPLAINT_SECONDS = 60.0
_DESCRIPTORS_MIN = 3  # Enough for a connection that is only told why it is refused.
_DESCRIPTORS_KEPT = 12  # For the state folder, whatever peers without a session do.


class Acceptor:
    """Makes a `Peer` of each connection to the listener, until `close()`."""

    def __init__(self, listener: socket.socket, peers: Peers) -> None:
        self._listener, self._peers = listener, peers
        self._loop = asyncio.get_running_loop()
        self._starting: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None
        self._quiet_until = 0.0
        listener.setblocking(False)
        self._listen()

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        if self._retry is not None:
            self._retry.cancel()
        for task in self._starting:
            task.cancel()

    def _listen(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        kept = _DESCRIPTORS_KEPT if self._peers.greeting or self._starting else 0
        # A connection that is starting has yet to take its second descriptor.
        if not descriptors.can_open(_DESCRIPTORS_MIN + kept + len(self._starting)):
            self._back_off(descriptors.shortage("this server"))
            return
        try:
            sock, _ = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            self._back_off(f"this server cannot accept a connection: {error}")
            return
        self._starting.add(task := self._loop.create_task(self._start(sock)))
        task.add_done_callback(self._starting.discard)

    async def _start(self, sock: socket.socket) -> None:
        peer = Peer(self._peers, self._peers.policy.objection_to(sock))
        with contextlib.suppress(OSError):  # It has gone already.
            await self._loop.connect_accepted_socket(lambda: peer.connection, sock)

    def _back_off(self, why: str) -> None:
        """Leaves new connections in the backlog for a moment, and makes room if it can."""
        if (now := time.monotonic()) > self._quiet_until:
            self._quiet_until = now + _COMPLAINT_SECONDS
            log.warning("%s", why)
        self._peers.turn_away_oldest(why)
        self._loop.remove_reader(self._listener.fileno())
        self._retry = self._loop.call_later(_RETRY_SECONDS, self._listen)
