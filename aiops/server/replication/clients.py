"""What only a primary knows of a session: its connection, and how much it may be told."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from aiops.server.replication.logged_link import LoggedLink
from aiops.server.replication.ports import Outlet
from wire import WireError
from wire.outbox import QUEUED_BYTES_MAX

# Replies leave in the order in which they were taken, so an urgent one waits behind this much.
_WINDOW_BYTES = 2 << 20
_UNSAFE_BYTES_MAX = 16 << 20  # Far less than a client keeps for sending it again.


class _Counts(NamedTuple):
    position: int  # Of the log, when the session had these counts.
    sent: int
    received: int
    sent_bytes: int
    received_bytes: int


class Client:
    """Holds back a session's replies and receipts until the backup has what they tell of."""

    def __init__(self, link: LoggedLink, position: int, away_seconds: float) -> None:
        self.link, self.away_seconds = link, away_seconds
        self.attempt = 0
        self.receipt: int | None = None  # One that is not in the log yet.
        self._sent_bytes = self._received_bytes = 0
        self._safe = self._counts(position)
        self._unsafe: deque[_Counts] = deque()

    @property
    def safe_received(self) -> int:
        return self._safe.received

    @property
    def room_bytes(self) -> int:
        """How much more of its replies may be taken."""
        if (outlet := self.link.outlet) is None:
            return 0
        return _WINDOW_BYTES - outlet.queued_bytes - (self._sent_bytes - self._safe.sent_bytes)

    @property
    def is_flooding(self) -> bool:
        unsafe_bytes = self._received_bytes - self._safe.received_bytes
        return unsafe_bytes > _UNSAFE_BYTES_MAX or self.link.outbox.queued_bytes > QUEUED_BYTES_MAX

    @property
    def is_waiting(self) -> bool:
        return bool(self._unsafe)

    def note(self, position: int, sent_bytes: int = 0, received_bytes: int = 0) -> None:
        """Notes that the entry at this position has moved its counts."""
        self._sent_bytes += sent_bytes
        self._received_bytes += received_bytes
        self._unsafe.append(self._counts(position))

    def release(self, position: int) -> None:
        """Lets out what the entries up to this position have done."""
        before = self._safe
        while self._unsafe and self._unsafe[0].position <= position:
            self._safe = self._unsafe.popleft()
        if self._safe is not before:
            self._tell(before.sent)

    def require_kept(self, received: int) -> None:
        ledger = self.link.ledger
        oldest = max(ledger.sent - len(ledger.kept), self.receipt or 0)
        if not oldest <= received <= self._safe.sent:
            raise WireError(
                f"a receipt for {received} messages, but {oldest} to {self._safe.sent} are kept"
            )

    def attach(self, outlet: Outlet, received: int) -> None:
        """Goes on with a client that has `received` so many replies, and has been told
        `safe_received`."""
        self.link.outlet, self.away_seconds = outlet, 0.0
        self._tell(received)

    def _tell(self, sent: int) -> None:
        link, safe = self.link, self._safe
        if (outlet := link.outlet) is None:
            return
        outlet.send(link.taken(sent, safe.sent), safe.received)
        if not (link.is_open or link.outbox) and safe.sent == link.ledger.sent:
            outlet.close()

    def _counts(self, position: int) -> _Counts:
        ledger = self.link.ledger
        return _Counts(
            position, ledger.sent, ledger.received, self._sent_bytes, self._received_bytes
        )
