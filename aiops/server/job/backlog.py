"""A job's long work outside rounds, which gets one slice in each turn of the loop."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from aiops.server.job.members import Member
from aiops.server.store.slices import Work
from aiops.server.store.store import Target


class Task(NamedTuple):
    """Some work, and if it changes the job, for whom it does and what it updates."""

    work: Work[None]
    member: Member | None = None
    targets: Sequence[Target] = ()


class Backlog:
    """Tasks that are done one after another, in the order of their arrival."""

    def __init__(self) -> None:
        self.tasks: deque[Task] = deque()
        self.midway = False  # The first has begun.

    def start(self, work: Work[None]) -> None:
        """Does one slice of work that depends on no other task, and queues any that is left."""
        for _ in work:
            self.tasks.append(Task(work))
            return

    def involves(self, member: Member) -> bool:
        return any(member is task.member for task in self.tasks)

    def updates_any(self, targets: Sequence[Target]) -> bool:
        return not all({*targets}.isdisjoint(task.targets) for task in self.tasks)

    def work(self) -> Task | None:
        """Does one slice, and returns its task if that was the last."""
        self.midway = True
        for _ in self.tasks[0].work:
            return None
        self.midway = False
        return self.tasks.popleft()

    def cancel(self) -> None:
        self.midway = False
        while self.tasks:
            self.tasks.pop().work.close()
