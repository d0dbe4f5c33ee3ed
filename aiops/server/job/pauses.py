"""Keeps a job at a step boundary while a client saves or loads it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from aiops.errors import Timeout
from aiops.server.job.link import Link, Reply

if TYPE_CHECKING:
    from aiops.server.job.job import Job


@dataclass(slots=True)
class Pause:
    round: int  # The first that may not begin.
    deadline: float
    caller: Reply | None  # While it waits for the rounds before that one.
    broken: bool = False


class Pauses:
    def __init__(self, job: Job) -> None:
        self.by_link: dict[Link, Pause] = {}
        self._job = job

    def __bool__(self) -> bool:
        return bool(self.by_link)

    def block(self, round: int) -> bool:
        return any(hold.round <= round for hold in self.by_link.values())

    def place(self, round: int, caller: Reply) -> None:
        """Also renews or moves the caller's hold."""
        if (old := self.by_link.get(caller.link)) is not None and old.caller is not None:
            old.caller.fail(Timeout("this hold was replaced"))
        broken = old is not None and old.broken and old.round == round
        self.by_link[caller.link] = Pause(round, caller.deadline, caller, broken)
        self.reconsider()

    def note_joiner(self) -> None:
        """A hold granted early, as the job had no trainers, does not keep this one back."""
        for hold in self.by_link.values():
            hold.broken |= hold.caller is None and hold.round > self._job.round.step

    def lift(self, link: Link) -> Pause | None:
        hold = self.by_link.pop(link, None)
        if hold is not None and hold.caller is not None:
            hold.caller.fail(Timeout("this hold was lifted before it took effect"))
        return hold

    def reconsider(self) -> None:
        job = self._job
        deserted = not job.roster and job.round.verdict is None
        for hold in self.by_link.values():
            reached = job.round.step >= hold.round
            if hold.caller is not None and (reached or deserted):
                clean = job.round.step <= hold.round and not (job.roster and job.round.begun)
                hold.broken |= not clean
                answer = {"round": hold.round, "clean": not hold.broken, "clock": job.clock}
                hold.caller.reply(answer)
                hold.caller = None

    def expire(self, now: float) -> bool:
        """Says whether any was lifted."""
        late = [link for link, hold in self.by_link.items() if now > hold.deadline]
        for link in late:
            if (caller := self.by_link.pop(link).caller) is not None:
                caller.fail(Timeout(f"step {self._job.clock + 1} did not end within the timeout"))
        return bool(late)
