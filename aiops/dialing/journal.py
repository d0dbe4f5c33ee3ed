"""What a client keeps for a shard's backup, which is told the sums of gradients but not the parts.

If the primary is lost before a sum is complete, the backup needs the parts again: a *refill*.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

from wire import Ledger, Message

_OF_A_ROUND = frozenset({"push", "push_rows", "push_ids", "discard"})


class Journal(Ledger):
    """The ledger of a replicated session. Beyond their receipts it keeps a round's gradients until
    its commit is answered, and each `reduce` until that is. It does no I/O, and any thread may use
    it."""

    __slots__ = ("_borrowed", "_commit", "_entries", "_lock", "_of_a_round")

    def __init__(self, has_rounds: bool) -> None:
        super().__init__()
        self._of_a_round = _OF_A_ROUND if has_rounds else frozenset()
        # By request and in the order sent, each with the number of messages sent before it.
        self._entries: dict[int, tuple[int, Message]] = {}
        self._borrowed: set[int] = set()  # The requests whose tensors are the caller's.
        self._commit: int | None = None  # The request of the latest.
        self._lock = threading.Lock()

    def keep(self, message: Message, nbytes: int) -> None:
        if message.op in self._of_a_round or message.op == "reduce":
            entry = Message(
                message.op, message.request, message.fields, message.tensors, message.tag
            )
            if message.release is not None:  # Its buffer is reused after the receipt.
                _copy_tensors(entry)
            with self._lock:
                self._entries[message.request] = self.sent, entry
                if message.release is None:
                    self._borrowed.add(message.request)
        elif message.op == "commit":
            self._commit = message.request
        super().keep(message, nbytes)

    def trim(self) -> list[Message]:
        """Drops nothing: a primary may have read any amount that its backup never heard of."""
        return []

    def rewind(self, count: int) -> tuple[list[Message], list[Message]]:
        outcome = super().rewind(count)
        self._forget(lambda position, _: position >= count)  # They enter again as they are resent.
        return outcome

    def answered(self, request: int) -> None:
        """Notes the final answer to any request. Call it before the next round can begin."""
        if request == self._commit:
            self._forget(lambda _, message: message.op != "reduce")
            return
        with self._lock:
            if request in self._entries and self._entries[request][1].op == "reduce":
                del self._entries[request]
                self._borrowed.discard(request)

    def detach(self, unwanted: Callable[[Message], bool]) -> None:
        """Copies the tensors of the messages that their caller is taking back."""
        with self._lock:
            messages = [self._entries[request][1] for request in self._borrowed]
            messages = [message for message in messages if unwanted(message)]
            self._borrowed.difference_update(message.request for message in messages)
        for message in messages:
            _copy_tensors(message)

    def refill(self, received: int) -> list[Message]:
        """Returns those that were among the first `received` messages, in their order."""
        with self._lock:
            return [message for position, message in self._entries.values() if position < received]

    def clear(self) -> None:
        self._forget(lambda *_: True)

    def _forget(self, is_over: Callable[[int, Message], bool]) -> None:
        with self._lock:
            self._entries = {key: each for key, each in self._entries.items() if not is_over(*each)}
            self._borrowed.intersection_update(self._entries)


def _copy_tensors(message: Message) -> None:
    message.tensors = [tensor.copy() for tensor in message.tensors]
