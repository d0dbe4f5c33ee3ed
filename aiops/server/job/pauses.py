"""Keeps a job at a step boundary while a client saves or loads it."""

from __future__ import annotations

from dataclasses import dataclass

from aiops.errors import Timeout
from aiops.server.job.link import Link, Reply
from aiops.server.job.members import Roster


@dataclass(slots=True)
class Pause:
    """One client's request that the job stop before a round."""

    round: int  # The first that may not begin.
    deadline: float
    reply: Reply | None  # While it waits for the rounds before that one.
    broken: bool = False  # The weights have changed in spite of it.


class Pauses:
    """The pauses of one job. Each link has at most one."""

    def __init__(self, roster: Roster) -> None:
        self.by_link: dict[Link, Pause] = {}
        self._roster = roster

    def __bool__(self) -> bool:
        return bool(self.by_link)

    def block(self, round: int) -> bool:
        """Says whether that round must not begin yet."""
        return any(pause.round <= round for pause in self.by_link.values())

    def place(self, round: int, reply: Reply, afresh: bool = False) -> None:
        """Adds a link's pause, or renews or moves it. `reconsider()` answers it. `afresh` says
        that nothing has been read under it yet."""
        if (old := self.by_link.get(reply.link)) is not None and old.reply is not None:
            old.reply.fail(Timeout("this pause was replaced"))
        broken = old is not None and old.broken and old.round == round and not afresh
        self.by_link[reply.link] = Pause(round, reply.deadline, reply, broken)

    def note_joiner(self, round: int) -> None:
        """Breaks the pauses that were granted early because the job had no trainers: one that
        joins at `round` is not kept back by them."""
        for pause in self.by_link.values():
            pause.broken |= pause.reply is None and pause.round > round

    def break_others(self, link: Link) -> None:
        """Notes that this link replaces state, so that what the others have read is not whole."""
        for other, pause in self.by_link.items():
            pause.broken |= other is not link

    def lift(self, link: Link) -> Pause | None:
        pause = self.by_link.pop(link, None)
        if pause is not None and pause.reply is not None:
            pause.reply.fail(Timeout("this pause was lifted before it took effect"))
        return pause

    def reconsider(self, round: int, decided: bool, begun: bool, clock: int, loading: bool) -> None:
        """Answers those that have taken effect, now that the job is at `round` and step `clock`."""
        deserted = not self._roster and not decided
        for pause in self.by_link.values():
            if pause.reply is not None and (round >= pause.round or deserted):
                pause.broken |= round > pause.round or bool(self._roster and begun)
                answer = {"round": pause.round, "clean": not pause.broken, "clock": clock}
                pause.reply.send({**answer, "loading": loading})
                pause.reply = None

    def expire(self, now: float, clock: int) -> bool:
        """Lifts those that are past their deadline, and says whether there were any."""
        late = [link for link, pause in self.by_link.items() if now > pause.deadline]
        for link in late:
            if (reply := self.by_link.pop(link).reply) is not None:
                reply.fail(Timeout(f"step {clock + 1} did not end within the timeout"))
        return bool(late)
