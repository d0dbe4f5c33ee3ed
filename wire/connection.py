"""A connection that sends and receives frames on an asyncio event loop."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import Callable
from typing import Protocol, cast

from wire.decoder import FrameDecoder, Receiver
from wire.dtypes import Array
from wire.flow import FlowControl
from wire.frames import MAGIC
from wire.loans import Loans
from wire.outbox import QUEUED_BYTES_MAX, Frame, Outbox, release
from wire.sockets import WakeMark, tune
from wire.tls import PIECE_BYTES, Stream, TlsStream

_TURN_BYTES = 4 << 20  # One fast reader must not keep the loop to itself.
_READ_TURN_BYTES = 1 << 20
_HANDSHAKE_BYTES_MAX = 32 << 10  # The most that a peer may send over TLS before it is let in.
_SCRATCH = memoryview(bytearray(PIECE_BYTES))  # What is read into it is dealt with at once.


class TlsExpected(ssl.SSLError):
    """Raised when the peer sends plain frames to a TLS server. The reply is sent in plain too."""


class Handler(Receiver, Protocol):
    """The callbacks through which a `Connection` reports to its owner."""

    def connected(self) -> None: ...

    def after_read(self) -> None:
        """Called once the bytes of a read have been handled, which is the time to flush replies."""

    def failed(self, error: Exception) -> None:
        """Called when the peer's bytes could not be handled. Nothing more will be delivered."""

    def disconnected(self) -> None: ...


class Connection(asyncio.BufferedProtocol):
    """Receives tensors in place and sends them uncopied. Queue on `outbox`, then `flush()`.

    It writes to the socket itself. A transport would keep the unsent part of a frame out of
    reach, and then neither could `detach()` protect it nor an urgent message overtake.
    """

    def __init__(self, handler: Handler) -> None:
        self.outbox = Outbox()
        self.decoder = FrameDecoder(handler)
        self.bytes_sent = 0
        self.bytes_received = 0
        self.peer = "a peer"
        self.heard = False  # Set at each sign of life from the peer.
        self.on_drained: Callable[[], None] | None = None  # Called after a write that had to wait.
        self.queued_bytes_max: float = QUEUED_BYTES_MAX  # With more to send, reading pauses.
        self._handler = handler
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport
        self._socket: socket.socket | None = None
        self._stream: Stream | None = None
        self._wake_mark: WakeMark | None = None
        self._flow: FlowControl | None = None
        self._frame: Frame | None = None
        self._loans: Loans | None = None
        self._awaiting_room = False
        self._reading_paused = self._yielding = self._held = False
        self._turn_began = 0
        self._close_timer: asyncio.TimerHandle | None = None

    @property
    def raw_socket(self) -> socket.socket | None:
        """The socket while it is open, for its options."""
        return self._socket

    @property
    def is_sending(self) -> bool:
        return self._frame is not None or bool(self.outbox)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        try:
            # A loop refuses to watch a descriptor that a transport owns, so use a duplicate.
            self._socket = socket.socket(fileno=os.dup(transport.get_extra_info("socket").fileno()))
            self._socket.setblocking(False)
            self._stream = self._socket
            if not tune(self._socket):
                self._wake_mark = WakeMark(self._socket)
                self._flow = FlowControl(self._socket)
            self.peer = "{}:{}".format(*self._socket.getpeername())
            self._begin()
        except OSError:  # Out of descriptors, or the peer has already gone.
            self.abort()
            return
        self._handler.connected()

    def get_buffer(self, sizehint: int) -> memoryview:
        if self._close_timer is not None:
            return _SCRATCH
        return self.decoder.free_space()

    def buffer_updated(self, nbytes: int) -> None:
        self.bytes_received += nbytes
        self.heard = True
        if self._close_timer is not None or self._socket is None:
            return
        try:
            self._decode(nbytes)
        except Exception as error:  # The loop would swallow it.
            self._handler.failed(error)
        if self.decoder.segment is not None:
            self.bytes_received += self.decoder.take_shared_bytes()
        if self._wake_mark is not None and self._close_timer is None:
            self._wake_mark.follow(self.decoder)
        self._handler.after_read()
        outbox = self.outbox
        if outbox.awaits_receipt or (outbox.ledger is not None and outbox.ledger.owes_receipt):
            self.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self._release_socket()
        self.decoder.close()
        if self._close_timer is not None:
            self._close_timer.cancel()
        self._handler.disconnected()

    def adopt(self, outbox: Outbox) -> None:
        """Sends the one small message that is queued, and then switches to `outbox`, which belongs
        to the caller and outlives the connection."""
        self._write()
        self.outbox = outbox
        self.decoder.segment = outbox.segment
        if (ledger := outbox.ledger) is not None:
            self.decoder.count_in(ledger, lambda count: release(ledger.confirm(count)))
            if self._stream is self._socket:
                self._loans = Loans(ledger)
        self.flush()

    def listen(self) -> None:
        """Reads whatever has arrived, even part of a tensor, so that `heard` is set."""
        if self._wake_mark is not None:
            self._wake_mark.follow(None)

    def take_turns(self) -> None:
        """Pauses reading for one turn of the loop once this peer has had its share. Call it after a
        read, or the loop would read a fast peer dozens of times in a row."""
        moved = self.bytes_received + self.bytes_sent  # A short request may have a long answer.
        if moved - self._turn_began >= _READ_TURN_BYTES and not self._yielding:
            self._turn_began, self._yielding = moved, True
            self._apply_back_pressure()
            self._loop.call_soon(self._end_yield)

    def hold_reading(self, held: bool) -> None:
        """Pauses reading for a reason of the owner's, or lets it go on."""
        self._held = held
        self._apply_back_pressure()

    def weigh(self, weight: int) -> None:
        """Lets it send up to so many times as fast as each other connection on a busy link."""
        if self._flow is not None:
            self._flow.weigh(weight)

    def detach(self, memory: Array) -> None:
        """Copies what is still being sent from `memory`, so that the caller may change it."""
        if self._frame is not None:
            self._frame.detach(memory)
        if self._loans is not None:
            self._loans.recall(memory)

    def flush(self) -> None:
        """Writes as much of the outbox as the socket takes now, and the rest when it has room."""
        if not self._awaiting_room:
            self._write()
        self._apply_back_pressure()

    def close(self, within_seconds: float) -> None:
        """Sends what is queued, then closes. Input is read and dropped until the peer closes too,
        because closing with unread input resets the connection and loses the last messages."""
        if self._close_timer is None and self._socket is not None:
            self._close_timer = self._loop.call_later(within_seconds, self.abort)
            if self.outbox.sharing is not None:  # No receipt is read from now on.
                self.outbox.sharing.active = False
            self._stop_lending()
            self.listen()
            self.flush()

    def abort(self) -> None:
        self._release_socket()
        self._transport.abort()

    def _begin(self) -> None:
        """Sends what must come before any frame."""

    def _decode(self, nbytes: int) -> None:
        self.decoder.advance(nbytes)

    def _write(self) -> None:
        written = 0
        while self._socket is not None and self._stream is not None and written < _TURN_BYTES:
            if self._frame is None:
                self._frame = self.outbox.next_frame() if self.outbox else None
                if self._frame is None:
                    self._await_room(False)
                    if self._close_timer is not None:
                        with contextlib.suppress(OSError):
                            self._socket.shutdown(socket.SHUT_WR)
                    return
                if self._frame.shared_bytes:
                    written += self._frame.shared_bytes
                    self.bytes_sent += self._frame.shared_bytes
                    self._frame.copy_to_segment()
                if self._flow is not None and self._flow.is_too_slow_to_lend:
                    self._frame.lendable = 0
            try:
                if self._frame.lendable and self._loans is not None:
                    nbytes = self._loans.send(self._socket, self._frame)
                else:
                    nbytes = self._stream.sendmsg(self._frame.views)
            except BlockingIOError:
                break
            except OSError:
                self.abort()
                return
            written += nbytes
            self.bytes_sent += nbytes
            if self._flow is not None:
                self._flow.adjust()
            if not self._frame.advance(nbytes):
                if self._frame.lendable:  # It takes several calls, even where there is room.
                    continue
                break
            if self._frame.spent:
                release(self._frame.spent)
            self._frame = None
        self._await_room(self._stream is not None)

    def _stop_lending(self) -> None:
        if self._loans is not None:
            self._loans.recall()
            self._loans = None

    def _end_yield(self) -> None:
        self._yielding = False
        self._apply_back_pressure()

    def _on_room(self) -> None:
        self.heard |= self._reading_paused  # With reading paused, this is the only sign of life.
        self._write()
        self._apply_back_pressure()
        if self.on_drained is not None:
            self.on_drained()

    def _await_room(self, wanted: bool) -> None:
        if wanted != self._awaiting_room and self._socket is not None:
            self._awaiting_room = wanted
            if wanted:
                self._loop.add_writer(self._socket.fileno(), self._on_room)
            else:
                self._loop.remove_writer(self._socket.fileno())

    def _apply_back_pressure(self) -> None:
        full = self.outbox.queued_bytes > self.queued_bytes_max or self._held
        full &= self._close_timer is None
        full |= self._yielding
        if full != self._reading_paused and not self._transport.is_closing():
            self._reading_paused = full
            if full:
                self._transport.pause_reading()
            else:
                self._transport.resume_reading()

    def _release_socket(self) -> None:
        self._await_room(False)
        self._stop_lending()
        self.outbox, self.decoder.segment = Outbox(), None
        if self._frame is not None:
            release(self._frame.spent)
        self._frame = self._stream = None
        if self._socket is not None:
            self._socket.close()
            self._socket = None


class TlsConnection(Connection):
    """The server's side of a TLS connection, or with a `server_hostname` the side that has dialed.
    A failed handshake is reported as `ssl.SSLError`."""

    def __init__(
        self, handler: Handler, context: ssl.SSLContext, server_hostname: str | None = None
    ) -> None:
        super().__init__(handler)
        self._context, self._server_hostname = context, server_hostname
        self._tls: TlsStream | None = None
        self._established = False

    def get_buffer(self, sizehint: int) -> memoryview:
        return _SCRATCH if self.decoder.frame_bytes_max is None else _SCRATCH[:4096]

    def _begin(self) -> None:
        if self._server_hostname is not None:
            self._encrypt().shake_hands()

    def _encrypt(self) -> TlsStream:
        assert self._socket is not None
        self._stream = self._wake_mark = None  # Nothing may be written in plain.
        self._tls = TlsStream(self._socket, self._context, self._server_hostname)
        return self._tls

    def _decode(self, nbytes: int) -> None:
        if self.bytes_received == nbytes and _SCRATCH[0] == MAGIC[0]:
            raise TlsExpected("it does not use TLS")
        tls = self._tls or self._encrypt()
        if self.decoder.frame_bytes_max is not None and self.bytes_received > _HANDSHAKE_BYTES_MAX:
            raise ssl.SSLError(f"a handshake of over {_HANDSHAKE_BYTES_MAX} bytes")
        tls.feed(_SCRATCH[:nbytes])
        if not self._established:
            if not tls.shake_hands():
                return
            self._established, self._stream = True, tls
            self.flush()
        while self._socket is not None and self._close_timer is None:
            if not (plain_bytes := tls.decrypt_into(self.decoder.free_space())):
                return
            self.decoder.advance(plain_bytes)
