"""What the server's logic needs of a connection. None of that logic does I/O or reads a clock."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from aiops import errors
from wire import Array, Message

_RANKS_NAMED_MAX = 16


class Link(Protocol):
    """A message may go out a second time, with its tensors as they are then, until the client has
    confirmed it. So it counts as queued for that long, and its buffers are not free for reuse
    before its `release` is called."""

    def send(self, message: Message, *, urgent: bool = False, counted: bool = True) -> None: ...

    def stream(
        self, messages: Iterator[Message], held_bytes: int = 0, source: Array | None = None
    ) -> None: ...

    def may_touch(self) -> bool:
        """Whether the client's arrays in shared memory may be used for the rest of this turn. One
        whose step was cancelled has them back, though its goodbye may not have come."""

    def detach(self, memory: Array) -> None:
        """Lets a half-sent message end as it began, although `memory` is about to change."""

    def freeze(self, memory: Array) -> None:
        """Does the same for queued messages, and for streams with that `source`."""

    def dismiss(self, error: errors.Error) -> None:
        """Ends the session, with this as its last message."""


@dataclass(slots=True)
class Reply:
    """A request that is owed an answer."""

    link: Link
    request: int
    deadline: float
    unanswered: dict[int, Message]  # Its session's requests, this one among them.

    def reply_in_turn(self, tensor: Callable[[], Array | None], held_bytes: int) -> None:
        """The tensor is made only when the link has room for it. None leaves the answer out."""

        def answer() -> Iterator[Message]:
            if (made := tensor()) is not None:
                message = Message("ok", self.request, {}, (made,))
                message.lendable = True
                yield message

        self.unanswered.pop(self.request, None)
        self.link.stream(answer(), held_bytes)

    def reply(
        self,
        fields: dict[str, Any] | None = None,
        tensors: Sequence[Array] = (),
        *,
        urgent: bool = False,
    ) -> None:
        """An urgent one overtakes the values that are queued, so it must promise none of them."""
        self.unanswered.pop(self.request, None)
        self.link.send(Message("ok", self.request, fields or {}, tensors), urgent=urgent)

    def tell(self, op: str, fields: dict[str, Any]) -> None:
        """Sends news that the caller must act on before the answer can come."""
        self.link.send(Message(op, self.request, fields), urgent=True)

    def fail(self, error: errors.Error) -> None:
        self.unanswered.pop(self.request, None)
        self.link.send(Message("error", self.request, errors.to_fields(error)))


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    named = ", ".join(f"rank {rank}" for rank in ordered[:_RANKS_NAMED_MAX])
    more = len(ordered) - _RANKS_NAMED_MAX
    return f"{named} and {more} more" if more > 0 else named
