"""What a job needs of a client's connection, and the replies that it owes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from aiops import errors
from aiops.server.store.store import Reader
from wire import Array, DType, Message

_RANKS_NAMED_MAX = 16


class Link(Reader, Protocol):
    """The way to one client.

    A message may go out a second time, with its tensors as they are then, until the client has
    confirmed it. So it counts as queued for that long, and its buffers are not free for reuse
    before its `release` is called.
    """

    def send(self, message: Message, *, urgent: bool = False, counted: bool = True) -> None: ...

    def stream(
        self, messages: Iterator[Message], kept_bytes: int = 0, source: Array | None = None
    ) -> None: ...

    def may_touch(self) -> bool:
        """Says whether the client's arrays in shared memory may be used for the rest of this turn.
        A client whose step was cancelled has taken them back, though its goodbye may not have
        come."""

    def shared_array(self, offset: int, dtype: DType, count: int) -> Array | None:
        """Returns a view of the client's shared memory, if it has any. See `may_touch()`."""

    def is_alive(self) -> bool:
        """Says whether the client is connected, and has been heard of in the last seconds."""

    def dismiss(self, error: errors.Error) -> None:
        """Ends the session, with this as its last message."""


@dataclass(slots=True)
class Reply:
    """The answer that a request is owed, which may be sent much later."""

    link: Link
    request: int
    deadline: float
    unanswered: dict[int, Message]  # Its session's requests, this one among them.

    def send_in_turn(
        self,
        tensors: Callable[[], Sequence[Array] | errors.Error],
        kept_bytes: int,
        written_bytes: int = 0,
    ) -> None:
        """Answers with `tensors()`, which is called once the link has room, and may give an error
        instead. `kept_bytes` is the memory that it takes until then. If it gives no tensors, it
        has put `written_bytes` into shared memory."""

        def answer() -> Iterator[Message]:
            if not isinstance(made := tensors(), errors.Error):
                message = Message("ok", self.request, {}, made)
                message.lendable, message.written_bytes = bool(made), 0 if made else written_bytes
                yield message
            elif not isinstance(made, errors.JobDeleted):  # The session's last message says that.
                yield Message("error", self.request, errors.to_fields(made))

        self.unanswered.pop(self.request, None)
        self.link.stream(answer(), kept_bytes)

    def send(
        self,
        fields: dict[str, Any] | None = None,
        tensors: Sequence[Array] = (),
        *,
        urgent: bool = False,
    ) -> None:
        """Answers. An urgent answer overtakes queued values, so it must promise none of them."""
        self.unanswered.pop(self.request, None)
        self.link.send(Message("ok", self.request, fields or {}, tensors), urgent=urgent)

    def tell(self, op: str, fields: dict[str, Any]) -> None:
        """Sends news that the client must act on before the answer can come."""
        self.link.send(Message(op, self.request, fields), urgent=True)

    def fail(self, error: errors.Error) -> None:
        self.unanswered.pop(self.request, None)
        self.link.send(Message("error", self.request, errors.to_fields(error)))


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    named = ", ".join(f"rank {rank}" for rank in ordered[:_RANKS_NAMED_MAX])
    more = len(ordered) - _RANKS_NAMED_MAX
    return f"{named} and {more} more" if more > 0 else named
