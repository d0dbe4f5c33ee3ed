"""Answers that wait for the end of the round, so that they carry its new values."""

from __future__ import annotations

from collections.abc import Callable

from aiops.server.job.members import Member
from aiops.server.store.memory import Memory

_OVERHEAD_BYTES = 1024


class Prefetches:
    """The waiting answers of each member, whose memory counts against the shard's limit."""

    def __init__(self, memory: Memory) -> None:
        self.by_member: dict[Member, list[tuple[Callable[[], None], int]]] = {}
        self._memory = memory

    def add(self, member: Member, answer: Callable[[], None], nbytes: int) -> None:
        self._memory.require(nbytes := nbytes + _OVERHEAD_BYTES, "a prefetch")
        self._memory.charge(nbytes)
        self.by_member.setdefault(member, []).append((answer, nbytes))

    def take(self, member: Member) -> list[Callable[[], None]]:
        waiting = self.by_member.pop(member, [])
        self._memory.refund(sum(nbytes for _, nbytes in waiting))
        return [answer for answer, _ in waiting]

    def answer_all(self) -> None:
        for member in list(self.by_member):
            for answer in self.take(member):
                answer()
