"""Sends a tensor without any copy, by lending its pages to the kernel.

The kernel may read them until the peer has them. So memory that has to change before a receipt
comes is first moved to new pages.
"""

from __future__ import annotations

import socket
import sys
import threading
from collections import deque
from typing import NamedTuple

from wire import pages
from wire.dtypes import Array, address_of
from wire.ledger import Ledger
from wire.outbox import Frame

_LOAN_BYTES_MIN = 128 << 10  # Below this, the copy costs less than the extra system calls.
_HEAD_BYTES_MAX = 64 << 10


class _Loan(NamedTuple):
    message: int  # The loan ends when a receipt reaches this count.
    start: int
    stop: int
    tensor: Array  # Kept, so that its memory is not freed and reused meanwhile.


class Loans:
    """Tracks the memory that one connection has lent to the kernel. It needs a plain socket. Only
    `forget_confirmed()` may be called while another thread uses it."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._open: deque[_Loan] = deque()
        self._lock = threading.Lock()

    def send(self, stream: socket.socket, frame: Frame) -> int:
        """Works like `sendmsg()`, but lends the frame's last tensor where that is possible."""
        worth_it = frame.lendable and len(frame.views[-1]) >= _LOAN_BYTES_MIN
        if worth_it and (pipe := pages.PIPES.take()) is not None:
            try:
                if nbytes := self._lend(pipe, stream.fileno(), frame):
                    return nbytes
            finally:
                pages.PIPES.give_back(pipe)
        frame.lendable = 0
        return stream.sendmsg(frame.views)

    def recall(self, memory: Array | None = None) -> None:
        """Takes `memory`, or by default all that was lent, back from the kernel, so that it may
        change."""
        self.forget_confirmed()
        if not self._open:
            return
        start = 0 if memory is None else address_of(memory)
        stop = sys.maxsize if memory is None else start + memory.nbytes
        with self._lock:
            for loan in [loan for loan in self._open if loan.start < stop and start < loan.stop]:
                if loan.message > self._ledger.confirmed:
                    pages.replace(loan.start, loan.stop)
                self._open = deque(other for other in self._open if other is not loan)

    def forget_confirmed(self) -> None:
        if self._open:
            with self._lock:
                while self._open and self._open[0].message <= self._ledger.confirmed:
                    self._open.popleft()

    def _lend(self, pipe: pages.Pipe, descriptor: int, frame: Frame) -> int:
        (*before, rest), tensor = frame.views, frame.borrowed[-1]
        if sum(map(len, before)) > _HEAD_BYTES_MAX:
            return 0
        with self._lock:
            last = self._open[-1] if self._open else None
        if last is None or last.message != frame.lendable or last.tensor is not tensor:
            start = address_of(tensor)
            known = last is not None and last.tensor.base is tensor.base is not None
            if not (tensor.flags.writeable and (known or pipe.is_private(start + pages.PAGE))):
                return 0
            self.forget_confirmed()
            self._open.append(last := _Loan(frame.lendable, start, start + tensor.nbytes, tensor))
        return pipe.send(descriptor, b"".join(before), last.stop - len(rest), last.stop)
