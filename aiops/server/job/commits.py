"""A trainer's word that its step is over, and which pushes belong to it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from aiops.server.job.link import Reply
from aiops.server.job.members import Member
from wire import WireError

Sent: TypeAlias = dict[int, tuple[int, int]]  # By parameter id: how many dense and sparse pushes.
NOTHING = 0, 0


class CommitState(NamedTuple):
    """A `Commit` as plain values."""

    member: int
    request: int
    scale: float
    sent: Sent
    clock: int
    outstanding: int


@dataclass(slots=True)
class Commit:
    """One trainer's commit of a round. It may overtake the pushes that it names."""

    reply: Reply
    scale: float
    sent: Sent
    clock: int  # The steps that the trainer has taken, with those of this round.
    outstanding: int = 0  # The blocks and sparse pushes that are still on their way.
    early: bool = False  # Its trainer uses each parameter as soon as that is whole.
    deferred: Sequence[int] = ()  # What its trainer proposes to defer in the next round.

    def count_outstanding(self, member: Member) -> None:
        """Raises if more has come than the commit names."""
        sent, gradients, outstanding = self.sent, member.gradients, 0
        for param, (dense, sparse) in sent.items():
            pending = gradients.get(param)
            if pending is None or pending.row_pushes > sparse or (dense and not pending.blocks):
                raise _mismatch(param)
            outstanding += dense * pending.blocks + sparse - pending.row_pushes
        for block, count in member.dense.counts.items():
            if block.param in sent:
                if count > sent[block.param][0]:
                    raise _mismatch(block.param)
                outstanding -= count
        self.outstanding = outstanding

    def export(self, member: Member) -> CommitState:
        request = self.reply.request
        return CommitState(member.id, request, self.scale, self.sent, self.clock, self.outstanding)


def _mismatch(param: int) -> WireError:
    return WireError(f"the commit does not match the pushes to parameter {param}")
