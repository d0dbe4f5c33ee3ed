"""What lets a conversation outlive its connection: counts, and the messages not yet confirmed."""

from __future__ import annotations

from collections import deque

from wire.frames import Message, WireError

# Past this the oldest are let go unconfirmed, as no network holds so much. Waiting for a receipt
# instead could last for ever: it may lie behind requests that back-pressure keeps unread.
KEPT_BYTES_MAX = 64 << 20
RECEIPT_BYTES = 8 << 20  # A receipt is asked for each time that this much has been sent.
HEARTBEAT_SECONDS = 1.0  # A heartbeat is a frame with a receipt and nothing else.
SILENCE_SECONDS = 4.0  # After this long without one, a connection counts as broken.


class Ledger:
    """One side's books. Messages count in the order that they leave, so they need no numbers."""

    __slots__ = (
        "_ask_at",
        "confirmed",
        "kept",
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
        self._ask_at = RECEIPT_BYTES

    def keep(self, message: Message, nbytes: int) -> None:
        self.kept.append((message, self.sent_bytes))
        self.sent += 1
        self.sent_bytes += nbytes

    def wants_receipt(self) -> bool:
        if self.sent_bytes < self._ask_at:
            return False
        self._ask_at = self.sent_bytes + RECEIPT_BYTES
        return True

    def trim(self) -> list[Message]:
        """Returns the messages that no longer fit."""
        dropped = []
        while self.kept and self.sent_bytes - self.kept[0][1] > KEPT_BYTES_MAX:
            dropped.append(self.kept.popleft()[0])
        return dropped

    def confirm(self, count: int) -> list[Message]:
        """The peer has handled `count` messages in all. Returns those that this lets go."""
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
        """The peer will handle no more than `count`. Returns the confirmed and the lost ones."""
        if count < (oldest := self.sent - len(self.kept)):
            raise WireError(f"message {count + 1} is wanted again, but {oldest} are gone")
        confirmed = self.confirm(count)
        lost = self.confirm(self.sent)
        self.sent = self.confirmed = count
        return confirmed, lost
