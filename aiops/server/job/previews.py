"""Tells the trainers of an eager round what is due before their commits have come.

A commit reaches a shard only after the arbiter's verdict, and on a busy link that round trip takes
as long as several layers do. So trainers send a preview of it at once.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from aiops.protocol import UNSOLICITED, Verdict
from aiops.server.job.commits import NOTHING, Sent
from aiops.server.job.delivery import Delivery
from aiops.server.job.members import Member
from aiops.server.job.updates import Update
from wire import Message


class Previews:
    """One round's previews. They change nothing that is applied, so they are not stored."""

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._sent: dict[Member, Sent] = {}
        self._assumed: list[int] | None = None  # The round's members, once it has spoken.

    def add(
        self, member: Member, sent: Sent, trainers: list[Member], updates: Mapping[int, Update]
    ) -> None:
        self._sent[member] = sent
        if self._assumed is not None or not all(map(self._sent.__contains__, trainers)):
            return
        self._assumed, is_dense = [each.id for each in trainers], dict[int, bool]()
        for each in trainers:
            for param, counts in self._sent[each].items():
                if counts != NOTHING:
                    is_dense[param] = is_dense.get(param, True) and not counts[1]
        for each in trainers:
            self._delivery.announce(each, partial(self._tell, each), updates, is_dense)

    def hold_for(self, verdict: Verdict) -> bool:
        """Says whether what was announced is true: a trainer may have joined or left since."""
        return self._assumed in (None, verdict.members)

    def _tell(self, member: Member, due: dict[str, Any]) -> None:
        member.link.send(
            Message("due", UNSOLICITED, {**due, "members": self._assumed}), urgent=True
        )
