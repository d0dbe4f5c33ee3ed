"""What a server's crash has cost a job."""

from __future__ import annotations

from typing import Any, NamedTuple

from aiops.errors import StepsLost
from wire.frames import field


class Crash(NamedTuple):
    """How far a job had come on a server, and how far the snapshot that it came back with."""

    restored: int  # The snapshot's step.
    reached: int
    changed: bool  # Whether anything changed after the snapshot, steps or not.

    def error(self, job: str) -> StepsLost:
        lost = max(0, self.reached - self.restored)
        more = ", but perhaps other changes," if self.changed and not lost else ""
        return StepsLost(
            f"the server crashed, and has lost {lost} step{'s' * (lost != 1)}{more} of job "
            f"{job!r}: its snapshot is of step {self.restored}. To go on from there, or to load() "
            "a checkpoint, connect with allow_lost_steps=True"
        )

    def to_fields(self) -> dict[str, Any]:
        return {"restored": self.restored, "reached": self.reached, "changed": self.changed}

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Crash:
        steps = field(fields, "restored", int), field(fields, "reached", int)
        return cls(*steps, field(fields, "changed", bool))
