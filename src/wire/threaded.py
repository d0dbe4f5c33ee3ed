"""A connection with a sending and a receiving thread, for a process whose own thread is busy.

Blocking socket calls release the GIL for a whole block, where uvloop holds it while it sends.
But waking a thread takes longer than a small exchange does, so a caller may send a little by
itself, and may take the receiver's place for a moment with `poll()`.
"""

from __future__ import annotations

import contextlib
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from wire.decoder import FrameDecoder, Receiver
from wire.frames import Message
from wire.outbox import SMALL_BYTES, Frame, Outbox
from wire.sockets import tune

# A read that has begun returns at least this often, so that the handler can give up on it.
_READ_SLICE = struct.pack("ll", 0, 200_000)
_JOIN_SECONDS = 5.0
_STAND_ASIDE_SECONDS = 0.02


class Handler(Receiver, Protocol):
    def abandons_message(self) -> bool:
        """Asked while a tensor is half received. If so, nothing more is written to it."""

    def will_poll(self) -> bool:
        """Asked after each read. If so, the receiving thread stands aside for a short while."""

    def frame_sent(self) -> None: ...

    def disconnected(self, error: BaseException | None) -> None:
        """The last call, made once. `error` is None if the stream simply ended."""


class ThreadedConnection:
    """Thread-safe. The handler is called on the connection's threads."""

    def __init__(self, sock: socket.socket, handler: Handler, name: str) -> None:
        sock.setblocking(True)
        tune(sock)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _READ_SLICE)
        self.bytes_sent = 0
        self.bytes_received = 0
        self.last_progress = time.monotonic()
        self._socket = sock
        self._handler = handler
        self._outbox = Outbox()
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._decoder = FrameDecoder(handler)
        self._reading = threading.Lock()  # Held by whoever feeds the decoder.
        self._needed = threading.Event()
        self._failure: BaseException | None = None
        self._begun: Frame | None = None
        self._sender_busy = False
        self._closed = False
        self._threads = [
            threading.Thread(target=self._send_frames, name=f"{name} sender", daemon=True),
            threading.Thread(target=self._receive_frames, name=f"{name} receiver", daemon=True),
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    @property
    def queued_bytes(self) -> int:
        return self._outbox.queued_bytes

    def send(self, messages: Sequence[Message], *, urgent: bool = False) -> None:
        """Never blocks. A little data on an idle link leaves at once, without a thread's help."""
        sent: Sequence[Message] = ()
        with self._lock:
            if self._closed:
                return
            for message in messages:
                self._outbox.put(message, urgent=urgent)
            if self._sender_busy:
                return
            try:
                if self._outbox.queued_bytes <= SMALL_BYTES:
                    sent = self._send_without_waiting()
            except BaseException:  # Such as Ctrl-C: how much of the frame has left is unknown.
                self._shut_down()
                raise
            finally:
                if self._begun is not None or self._outbox:
                    self._sender_busy = True
                    self._work.notify()
                    self._needed.set()
        _release(sent)

    def poll(self) -> bool:
        """Handles what has arrived, on this thread and without waiting. False means that the
        receiving thread has to, and a caller that stops polling calls `resume_receiver()`."""
        if self._closed or not self._reading.acquire(blocking=False):
            return False
        try:
            return self._receive(socket.MSG_DONTWAIT) and not self._decoder.in_tensor
        except BaseException as error:
            self._fail(error)
            if not isinstance(error, Exception):
                raise
            return False
        finally:
            self._reading.release()

    def resume_receiver(self) -> None:
        self._needed.set()

    def withdraw(self, unwanted: Callable[[Message], bool]) -> None:
        with self._lock:
            withdrawn = self._outbox.withdraw(unwanted)
        _release(withdrawn)

    def close(self) -> None:
        """Drops what is queued. On return, no thread touches a caller's array any more."""
        with self._lock:
            self._shut_down()
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(_JOIN_SECONDS)
        self._socket.close()

    def forget(self) -> None:
        """For a forked child: lets go of the socket without disturbing the parent's use of it."""
        self._socket.close()

    def _shut_down(self) -> None:
        self._closed = True
        self._outbox.clear()
        self._work.notify()
        self._needed.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _send_without_waiting(self) -> Sequence[Message]:
        """Returns the messages that have left whole."""
        frame = self._outbox.next_frame()
        if frame is None:
            return ()
        try:
            nbytes = self._socket.sendmsg(frame.views, (), socket.MSG_DONTWAIT)
        except OSError:  # Full or broken: either is for the threads to deal with.
            nbytes = 0
        self.bytes_sent += nbytes
        if frame.advance(nbytes):
            return frame.messages
        self._begun = frame
        return ()

    def _next_frame(self) -> Frame | None:
        with self._lock:
            while not self._closed:
                frame, self._begun = self._begun or self._outbox.next_frame(), None
                if frame is not None:
                    self._sender_busy = True
                    return frame
                self._sender_busy = False
                self._work.wait()
        return None

    def _send_frames(self) -> None:
        # On a broken socket the receiver reports, after it has read the peer's last words.
        with contextlib.suppress(OSError):
            while (frame := self._next_frame()) is not None:
                while frame.views:
                    nbytes = self._socket.sendmsg(frame.views)
                    self.bytes_sent += nbytes
                    frame.advance(nbytes)
                _release(frame.messages)
                del frame  # An idle thread must not keep the last gradient alive.
                self.last_progress = time.monotonic()
                self._handler.frame_sent()

    def _receive_frames(self) -> None:
        try:
            while self._receive_until_polled():
                self._needed.wait(_STAND_ASIDE_SECONDS)
        except Exception as error:
            self._fail(error)
        self._fail(None)
        self._handler.disconnected(self._failure)

    def _receive_until_polled(self) -> bool:
        decoder = self._decoder
        with self._reading:
            while not self._closed:
                if decoder.in_tensor and self._handler.abandons_message():
                    decoder.skip_message()
                if not self._receive(socket.MSG_WAITALL if decoder.in_tensor else 0):
                    break
                self._needed.clear()  # Before asking, so that no call for it is missed.
                if not decoder.in_tensor and not self._closed and self._handler.will_poll():
                    return True
        return False

    def _receive(self, flags: int) -> bool:
        """One read. False at the end of the stream."""
        try:
            nbytes = self._socket.recv_into(self._decoder.free_space(), 0, flags)
        except BlockingIOError:
            return True
        self.bytes_received += nbytes
        self.last_progress = time.monotonic()
        self._decoder.advance(nbytes)
        return nbytes > 0

    def _fail(self, error: BaseException | None) -> None:
        with self._lock:
            self._failure = self._failure or error
            self._shut_down()


def _release(messages: Sequence[Message]) -> None:
    for message in messages:
        if message.release is not None:
            message.release()
