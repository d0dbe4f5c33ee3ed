"""Sends a snapshot into a pipe. A forked child makes it, so the job goes on meanwhile."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import numpy as np

from aiops.server.persistence import forking
from aiops.server.replication.socket_pipe import OWN, SocketPipe
from wire import Array, FrameDecoder, Message, Outbox
from wire.frames import Descriptor

log = logging.getLogger("aiops.server")

_QUEUED_BYTES_MAX = 2 << 20
_TURN_BYTES = 1 << 20
_REAP_SECONDS = 0.05


class Relay:
    """Reads the child's messages while the pipe has room. Raises `OSError` if it cannot fork."""

    def __init__(
        self,
        messages: Callable[[], Iterator[Message]],
        pipe: SocketPipe,
        done: Callable[[], None],
        subject: str,
    ) -> None:
        self._pipe, self._done, self._subject = pipe, done, subject
        self._loop = asyncio.get_running_loop()
        self._decoder = FrameDecoder(self)
        self._reading = self._complete = self._over = False
        self._socket, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(self._socket)
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _TURN_BYTES)
            self._pid = forking.fork(lambda: _write(messages(), theirs), subject, theirs.fileno())
            on_failure.pop_all()
        self._socket.setblocking(False)
        pipe.on_change = self._follow_pipe
        self._follow_pipe()

    def destinations(self, message: Message, wanted: list[Descriptor]) -> Sequence[Array]:
        return [np.empty(count, dtype) for dtype, count in wanted]

    def deliver(self, message: Message) -> None:
        if message.request == OWN:
            self._complete = True
        else:
            self._pipe.send(message)

    def _follow_pipe(self) -> None:
        if self._pipe.is_open:
            self._read_if(self._pipe.queued_bytes < _QUEUED_BYTES_MAX)
        else:
            self._end()

    def _read_if(self, wanted: bool) -> None:
        if wanted != self._reading:
            self._reading = wanted
            if wanted:
                self._loop.add_reader(self._socket.fileno(), self._read)
            else:
                self._loop.remove_reader(self._socket.fileno())

    def _read(self) -> None:
        try:
            self._take_turn()
        except Exception as error:
            log.error("%s: its snapshot could not be sent: %s", self._subject, error)
            self._pipe.close()
            return
        if self._complete:
            self._end()
            self._done()
        self._pipe.flush()
        if not self._over:
            self._follow_pipe()

    def _take_turn(self) -> None:
        moved = 0
        with contextlib.suppress(BlockingIOError):
            while moved < _TURN_BYTES and not self._complete:
                if not (nbytes := self._socket.recv_into(self._decoder.free_space())):
                    raise EOFError("the process that wrote it has ended")
                self._decoder.advance(nbytes)
                moved += nbytes

    def _end(self) -> None:
        if not self._over:
            self._over, self._pipe.on_change = True, None
            self._read_if(False)
            os.kill(self._pid, signal.SIGKILL)
            self._socket.close()
            self._decoder.close()
            _reap(self._pid)


def _write(messages: Iterator[Message], sock: socket.socket) -> None:
    outbox = Outbox()
    with contextlib.suppress(ConnectionError):  # The server has been killed.
        for message in chain(messages, [Message("end", OWN, {})]):
            outbox.put(message)
            while (frame := outbox.next_frame()) is not None:
                while not frame.advance(sock.sendmsg(frame.views)):
                    pass


def _reap(pid: int) -> None:
    """A large process takes a while to end, which the loop must not wait for."""
    if not os.waitpid(pid, os.WNOHANG)[0]:
        asyncio.get_running_loop().call_later(_REAP_SECONDS, _reap, pid)
