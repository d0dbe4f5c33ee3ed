"""A connection with a writer and a receiving thread, for a process whose own thread is busy.

Blocking socket calls release the GIL for a whole block, where uvloop holds it while it sends.
But waking a thread takes longer than a small exchange does, so a caller may send a little by
itself, and may take the receiver's place for a moment with `poll()`.

With a ledger it outlives its socket: the receiving thread asks the handler for another.
"""

from __future__ import annotations

import socket
import struct
import threading
import time
from typing import Protocol

from wire.decoder import FrameDecoder, Receiver
from wire.frames import Message
from wire.ledger import SILENCE_SECONDS, Ledger
from wire.outbox import release
from wire.sharing import Sharing
from wire.tls import Stream, socket_of
from wire.writer import DONT_WAIT, FrameWriter, hang_up

# A read that has begun returns at least this often, so that the handler can give up on it.
_READ_SECONDS = 0.2
_WAIT_ALL = int(socket.MSG_WAITALL)
_JOIN_SECONDS = 5.0
_STAND_ASIDE_SECONDS = 0.02
_HANDOVER_SECONDS = 0.001


class Handler(Receiver, Protocol):
    """The callbacks through which a `ThreadedConnection` reports to its owner."""

    def abandons_message(self) -> bool:
        """Says whether to drop the message that is half received, and write no more to its
        tensors."""

    def will_poll(self) -> bool:
        """Says whether a caller is about to `poll()`. The receiving thread then pauses briefly."""

    def frame_sent(self) -> None: ...

    def reconnect(self, error: OSError | None, received: int) -> tuple[Stream, int]:
        """Opens a new stream, and tells the peer how many messages were `received`. Returns the
        stream and the peer's own count. An exception ends the connection."""

    def disconnected(self, error: BaseException | None) -> None:
        """Called once, last of all. `error` is None if the stream simply ended."""


class ThreadedConnection(FrameWriter):
    """A connection that any thread may use. It calls its handler on its own two threads."""

    def __init__(
        self,
        stream: Stream,
        handler: Handler,
        name: str,
        ledger: Ledger | None = None,
        sharing: Sharing | None = None,
    ) -> None:
        super().__init__(_prepared(stream), ledger, sharing)
        self.reconnecting = False
        self.bytes_received = 0
        self._handler = handler
        self._decoder = self._new_decoder()
        self._reading = threading.Lock()  # Taken by whoever feeds the decoder.
        self._empty_reads = 0
        self._read_error: OSError | None = None
        self._failure: BaseException | None = None
        self._threads = [
            threading.Thread(target=self._send_frames, name=f"{name} writer", daemon=True),
            threading.Thread(target=self._receive_frames, name=f"{name} receiver", daemon=True),
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def poll(self) -> bool:
        """Handles what has arrived, on this thread and without waiting. Returns False if the
        receiving thread must take over. A caller that stops polling calls `resume_receiver()`."""
        if self._closed or not self._reading.acquire(False):
            return False
        try:
            return self._receive(DONT_WAIT) and not self._decoder.in_tensor
        except BaseException as error:
            self._fail(error)
            if not isinstance(error, Exception):
                raise
            return False
        finally:
            self._reading.release()

    def resume_receiver(self) -> None:
        self._needed.set()

    def close(self, final_message: Message | None = None) -> None:
        """Drops what is queued, sends `final_message` if that takes no waiting, and closes. On
        return, no thread touches a caller's array any more."""
        with self._lock:
            if final_message is not None and not (self._closed or self._writer_busy):
                self._outbox.clear()
                self._outbox.put(final_message)
                self._send_without_waiting()
            self._shut_down()
            threads = self._threads[:1] if self.reconnecting else self._threads
        for thread in threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(_JOIN_SECONDS)
        if not self.reconnecting and self._reading.acquire(timeout=_JOIN_SECONDS):
            self._reading.release()  # Another caller may have been polling.
        socket_of(self._stream).close()
        self._loans.recall()

    def forget(self) -> None:
        """Closes a forked child's copy of the socket, without disturbing the parent's use of it."""
        socket_of(self._stream).close()

    def _frame_sent(self) -> None:
        self._handler.frame_sent()
        if self._writer_polls:
            self._poll_until_dry()

    def _poll_until_dry(self) -> None:
        """Reads on the writer thread until nothing more arrives.

        In shared memory nothing blocks, and one thread that takes turns at copying in and out is
        faster than two: each slot is reused at once, and nobody waits for the GIL.
        """
        # A receiver that has been woken may be queued behind this thread on its core.
        woken = self._reading.locked() and self._has_input()
        if woken and self._reading.acquire(timeout=_HANDOVER_SECONDS):
            self._reading.release()
        before = -1
        while before != self.bytes_received:
            before = self.bytes_received
            if not self.poll() and not self._reading.locked():
                self._stop_polling()
                return

    def _has_input(self) -> bool:
        try:
            return bool(socket_of(self._stream).recv(1, DONT_WAIT | socket.MSG_PEEK))
        except OSError:
            return False

    def _receive_frames(self) -> None:
        try:
            while self._receive_until_polled():
                if not self._needed.wait(_STAND_ASIDE_SECONDS):
                    self._writer_polls = False  # It may be stuck on a full socket.
        except Exception as error:
            self._fail(error)
        self._handler.disconnected(self._failure)

    def _receive_until_polled(self) -> bool:
        with self._reading:
            while not self._closed:
                decoder = self._decoder
                if decoder.in_tensor and self._handler.abandons_message():
                    decoder.skip_message()
                if not self._receive(_WAIT_ALL if decoder.in_tensor else 0):
                    self._replace_stream()
                    continue
                self._needed.clear()  # Before asking, so that no call for it is missed.
                if decoder.in_tensor or self._closed:
                    continue
                if self._handler.will_poll() or self._writer_polls:
                    return True
        return False

    def _receive(self, flags: int) -> bool:
        """Reads once, and returns False if the stream has ended, broken or fallen silent."""
        decoder, ledger = self._decoder, self._ledger
        try:
            nbytes = self._stream.recv_into(decoder.free_space(), 0, flags)
        except BlockingIOError:
            # Counted, not timed: while the GIL was held elsewhere, nobody was listening.
            self._empty_reads += flags != DONT_WAIT
            if self._outbox.ledger is None or self._empty_reads * _READ_SECONDS < SILENCE_SECONDS:
                return True
            self._read_error = TimeoutError(f"it was silent for {SILENCE_SECONDS:g} s")
            return False
        except OSError as error:
            self._read_error = error
            return False
        self._empty_reads = 0
        self.bytes_received += nbytes
        counted = ledger.received
        decoder.advance(nbytes)
        self.bytes_received += decoder.take_shared_bytes()
        if decoder.in_tensor or ledger.received != counted:
            self.last_progress = time.monotonic()
        if ledger.owes_receipt and self._outbox.ledger is not None:
            self.send(())
        return nbytes > 0

    def _new_decoder(self) -> FrameDecoder:
        decoder = FrameDecoder(self._handler)
        decoder.segment = self._outbox.segment
        decoder.count_in(self._ledger, self._take_receipt)
        return decoder

    def _replace_stream(self) -> None:
        """Reconnects, and queues the lost messages again. The old stream stays open meanwhile, so a
        peer that was only slow sees no break."""
        error, self._read_error, self._empty_reads = self._read_error, None, 0
        self._decoder.close()
        self._decoder = self._new_decoder()
        with self._lock:
            self.reconnecting = not self._closed and self._outbox.ledger is not None
        if not self.reconnecting:
            self._fail(error)
            return
        stream, handled = self._handler.reconnect(error, self._ledger.received)
        hang_up(self._stream)  # That frees the writer thread, which may be stuck on it.
        spent: list[Message] = []
        with self._writing, self._lock:
            try:
                if not self._closed:
                    spent = self._outbox.rewind(handled)
                    spent += self._begun.spent if self._begun else ()
                    broken = self._stream
                    self._use(_prepared(stream))
                    stream = broken
                    self._begun, self._write_failed, self._writer_busy = None, False, True
                    self.reconnecting, self.last_progress = False, time.monotonic()
                    self._work.notify()
            finally:
                socket_of(stream).close()
        release(spent)

    def _fail(self, error: BaseException | None) -> None:
        with self._lock:
            self._failure = self._failure or error
            self._shut_down()


def _prepared(stream: Stream) -> Stream:
    sock = socket_of(stream)
    sock.setblocking(True)
    timeval = struct.pack("ll", 0, int(_READ_SECONDS * 1e6))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
    return stream
