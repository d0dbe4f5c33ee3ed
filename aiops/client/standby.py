"""Staying in the job while the other trainers go on without this one."""

from __future__ import annotations

from typing import NamedTuple

from aiops import checks
from aiops.client.cluster import Cluster
from aiops.errors import Error, InvalidArgument
from aiops.protocol.collectives import GATHERED, LABEL_CHARACTERS_MAX
from wire import Message
from wire.frames import items


class Recall(NamedTuple):
    """How a `stand_by()` has ended."""

    # "gathered": all trainers stand by. "step": the others wait for this one's `step()`.
    # "busy": they are still at work after `timeout`.
    reason: str
    missed: bool = False  # Collectives have taken place without this trainer.
    newcomer: bool = False  # It joined a running job, and has been in no round or collective.


class Attendance(NamedTuple):
    """Who was there when the trainers met for a series. All of them get the same."""

    ranks: list[int]
    standing_by: list[str]  # The label of each trainer that stood by.
    lacking: int = 0  # How many must be restarted for the job to have `min_trainers`.

    @classmethod
    def of(cls, meeting: Message) -> Attendance:
        ranks, labels = (
            items(meeting.fields, "ranks", int),
            items(meeting.fields, "standing_by", str),
        )
        return cls(ranks, labels, meeting.get("lacking", int))


async def stand_by(cluster: Cluster, label: str, min_trainers: bool, joining: bool) -> Recall:
    if len(checks.name("label", label)) > LABEL_CHARACTERS_MAX:
        raise InvalidArgument(f"label has at most {LABEL_CHARACTERS_MAX} characters, got {label!r}")
    fields = {"label": label, "min_trainers": checks.flag("min_trainers", min_trainers)}
    fields["joining"] = checks.flag("joining", joining)
    if cluster.settings.dry:
        return Recall(GATHERED)
    try:
        answer = await cluster.ask(cluster.arbiter, "stand_by", fields, "stand_by()", peers=True)
    except BaseException as error:
        if not isinstance(error, Error):  # The others would go on leaving this trainer out.
            cluster.abort(f"stand_by() was interrupted by {type(error).__name__}")
        raise
    return Recall(
        answer.get("reason", str), answer.get("missed", bool), answer.get("newcomer", bool)
    )
