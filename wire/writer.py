"""The sending half of a `ThreadedConnection`."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from wire.flow import FlowControl
from wire.frames import Message
from wire.ledger import HEARTBEAT_SECONDS, Ledger
from wire.loans import Loans
from wire.outbox import SMALL_BYTES, Frame, Outbox, release
from wire.sharing import Sharing
from wire.sockets import tune
from wire.tls import Stream, socket_of

DONT_WAIT = int(socket.MSG_DONTWAIT)


class FrameWriter(ABC):
    """Queues messages from any thread, and writes their frames on a writer thread."""

    def __init__(self, stream: Stream, ledger: Ledger | None, sharing: Sharing | None) -> None:
        self.bytes_sent = 0
        self.last_progress = time.monotonic()  # Heartbeats do not count as progress.
        self._use(stream)
        self._ledger = ledger or Ledger()
        self._outbox = Outbox(ledger)
        self._outbox.sharing = sharing
        self._loans = Loans(self._ledger)
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._writing = threading.Lock()  # Taken while the writer thread uses a socket.
        self._needed = threading.Event()  # Wakes a receiving thread that has yielded to poll().
        self._write_failed = False
        self._begun: Frame | None = None
        self._writer_busy = False
        self._writer_polls = False
        self._closed = False

    @property
    def queued_bytes(self) -> int:
        return self._outbox.queued_bytes

    @property
    def is_on_loopback(self) -> bool:
        return self._flow is None

    @property
    def bytes_per_second(self) -> float | None:
        """The rate at which the socket has lately sent, or None if it has not been measured."""
        return None if self._flow is None else self._flow.bytes_per_second

    def send(
        self, messages: Sequence[Message], *, urgent: bool = False, counted: bool = True
    ) -> None:
        """Queues messages, and never blocks. A little data on an idle link is written at once by
        the calling thread."""
        sent: Sequence[Message] = ()
        with self._lock:
            if self._closed:
                return
            for message in messages:
                self._outbox.put(message, urgent=urgent, counted=counted)
            if self._writer_busy:
                return
            try:
                if self._outbox.queued_bytes <= SMALL_BYTES:
                    sent = self._send_without_waiting()
            except BaseException:  # Such as Ctrl-C: how much of the frame has left is unknown.
                self._shut_down()
                raise
            finally:
                if self._begun is not None or self._outbox:
                    self._writer_busy = True
                    self._work.notify()
                    self._needed.set()
        if sent:
            release(sent)

    def withdraw(self, unwanted: Callable[[Message], bool]) -> None:
        with self._lock:
            withdrawn = self._outbox.withdraw(unwanted)
        release(withdrawn)

    def reorder(self, priority: Callable[[Message], int]) -> None:
        """Sorts the queued messages by new priorities, as `Outbox.reorder()` does."""
        with self._lock:
            self._outbox.reorder(priority)

    def _use(self, stream: Stream) -> None:
        sock = socket_of(stream)
        self._stream, self._flow = stream, None if tune(sock) else FlowControl(sock)

    def _shut_down(self) -> None:
        self._closed = True
        self._outbox.clear()
        self._ledger.kept.clear()
        self._work.notify()
        self._needed.set()
        hang_up(self._stream)

    def _send_without_waiting(self) -> Sequence[Message]:
        """Writes one frame if the socket has room, and returns the messages to be released."""
        frame = self._outbox.next_frame()
        if frame is None:
            return ()
        if frame.copies:  # Lost messages count for nothing in the queue, so they may be large.
            self._begun = frame
            return ()
        try:
            nbytes = self._stream.sendmsg(frame.views, (), DONT_WAIT)
        except OSError:  # Full or broken: either is for the threads to deal with.
            nbytes = 0
        self.bytes_sent += nbytes + frame.shared_bytes
        frame.shared_bytes = 0
        if frame.advance(nbytes):
            return frame.spent
        self._begun = frame
        return ()

    def _next_frame(self) -> tuple[Frame, Stream] | None:
        with self._lock:
            while not self._closed:
                if not self._write_failed:
                    frame, self._begun = self._begun or self._outbox.next_frame(), None
                    self._writer_busy = frame is not None
                    if frame is not None and not self._outbox.awaits_receipt:
                        self._writer_polls |= bool(frame.copies)
                    elif self._writer_polls or self._outbox.awaits_receipt:
                        self._stop_polling()
                    if frame is not None:
                        return frame, self._stream
                if not self._work.wait(HEARTBEAT_SECONDS):
                    self._ledger.owes_receipt = True
        return None

    def _send_frames(self) -> None:
        while (work := self._next_frame()) is not None:
            self._write(*work)
            del work  # An idle thread must not keep the last gradient alive.
            self._frame_sent()

    @abstractmethod
    def _frame_sent(self) -> None:
        """Called on the writer thread after each frame, with no lock taken."""

    def _stop_polling(self) -> None:
        self._writer_polls = False
        self._needed.set()

    def _write(self, frame: Frame, stream: Stream) -> None:
        try:
            with self._writing:
                if stream is not self._stream:  # It has reconnected, and the shared ring was reset.
                    raise ConnectionAbortedError
                frame.copy_to_segment()
                self.bytes_sent += frame.shared_bytes
                if self._flow is not None and self._flow.is_too_slow_to_lend:
                    frame.lendable = 0
                while frame.views:
                    if frame.lendable and isinstance(stream, socket.socket):
                        nbytes = self._loans.send(stream, frame)
                    else:
                        nbytes = stream.sendmsg(frame.views)
                    self.bytes_sent += nbytes
                    frame.advance(nbytes)
                    if self._flow is not None:
                        self._flow.adjust()
            if not frame.bare:
                self.last_progress = time.monotonic()
        except OSError:  # The receiver acts on it, once it has read the peer's last messages.
            with self._lock:
                self._write_failed = stream is self._stream
        release(frame.spent)

    def _take_receipt(self, count: int) -> None:
        if self._ledger.kept or count != self._ledger.sent:
            with self._lock:
                confirmed = self._ledger.confirm(count)
                if self._outbox.awaits_receipt:
                    self._work.notify()
            self._loans.forget_confirmed()
            release(confirmed)


def hang_up(stream: Stream) -> None:
    """Shuts the socket down, which wakes any thread that is blocked on it."""
    with contextlib.suppress(OSError):
        socket_of(stream).shutdown(socket.SHUT_RDWR)
