"""What a trainer has heard of the others coming and going."""

from __future__ import annotations

import logging
from collections.abc import Callable

from wire import Message

log = logging.getLogger("aiops.client")


class Membership:
    """Follows the arbiter's `member` messages, and logs the trainers that fail."""

    def __init__(self, job: str) -> None:
        self.absent: set[int] = set()  # Ranks that were in the job, and have left.
        self.on_move: Callable[[], None] = lambda: None  # The arbiter tells of a resize.
        self._job = job

    def note(self, message: Message) -> None:
        rank = message.get("rank", int)
        if message.get("present", bool):
            self.absent.discard(rank)
        else:
            self.absent.add(rank)
        if (failure := message.fields.get("failure")) is not None:
            trainers = message.get("trainers", int)
            log.warning(
                "job %r: rank %d %s; it goes on with %d trainer%s",
                *(self._job, rank, failure, trainers, "s" * (trainers != 1)),
            )
