"""Message counts and unconfirmed messages, with which a session resumes on a new connection.

A receipt is the number of messages that one side has handled. It confirms them to the other.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from wire.frames import Message, WireError

# Past this the oldest messages are dropped unconfirmed, as no network buffers so much. Waiting for
# a receipt could last for ever: it may lie behind requests that back-pressure keeps unread.
KEPT_BYTES_MAX = 64 << 20
RECEIPT_BYTES = 8 << 20  # A receipt is asked for each time that this much has been sent.
HEARTBEAT_SECONDS = 1.0  # A heartbeat is a frame with a receipt and nothing else.
SILENCE_SECONDS = 4.0  # After this long without one, a connection counts as broken.


class Ledger:
    """Counts the messages that one side has sent and received, and keeps the unconfirmed ones.
    Messages are counted in the order that they leave, so they carry no sequence numbers."""

    __slots__ = (
        "_ask_at",
        "confirmed",
        "kept",
        "on_sent",
        "owes_receipt",
        "received",
        "sent",
        "sent_bytes",
        "told",
    )

    def __init__(self) -> None:
        self.sent = 0
        self.sent_bytes = 0
        self.confirmed = 0
        self.received = 0
        self.told = 0  # The count in the last receipt.
        self.owes_receipt = False
        self.kept: deque[tuple[Message, int]] = deque()  # Each with `sent_bytes` before it.
        self.on_sent: Callable[[Message], None] | None = None  # Sees each message enter a frame.
        self._ask_at = RECEIPT_BYTES

    def keep(self, message: Message, nbytes: int) -> None:
        """Counts a message as sent, and keeps it until a receipt confirms it."""
        if self.on_sent is not None:
            self.on_sent(message)
        self.kept.append((message, self.sent_bytes))
        self.sent += 1
        self.sent_bytes += nbytes

    def wants_receipt(self) -> bool:
        """Says whether enough has been sent for the next frame to ask for a receipt."""
        if self.sent_bytes < self._ask_at:
            return False
        self._ask_at = self.sent_bytes + RECEIPT_BYTES
        return True

    def trim(self) -> list[Message]:
        """Drops the oldest messages beyond `KEPT_BYTES_MAX`, and returns them."""
        dropped = []
        while self.kept and self.sent_bytes - self.kept[0][1] > KEPT_BYTES_MAX:
            dropped.append(self.kept.popleft()[0])
        return dropped

    def confirm(self, count: int) -> list[Message]:
        """Notes that the peer has handled `count` messages in all, and returns those that this
        newly confirms."""
        kept, unconfirmed, confirmed = self.kept, self.sent - count, []
        if not unconfirmed:
            self._ask_at = self.sent_bytes + RECEIPT_BYTES
        elif not 0 <= count < self.sent:
            raise WireError(f"a receipt for {count} messages, but {self.sent} were sent")
        self.confirmed = count
        while len(kept) > unconfirmed:
            confirmed.append(kept.popleft()[0])
        return confirmed

    def rewind(self, count: int) -> tuple[list[Message], list[Message]]:
        """Goes back to `count` sent messages, all that the peer got before the connection broke.
        Returns the newly confirmed messages and the lost ones."""
        if count < (oldest := self.sent - len(self.kept)):
            raise WireError(f"message {count + 1} is wanted again, but {oldest} are gone")
        confirmed = self.confirm(count)
        lost = self.confirm(self.sent)
        self.sent = self.confirmed = count
        return confirmed, lost
