"""What a server's crash has cost a job."""

from __future__ import annotations

from typing import Any, NamedTuple

from aiops.errors import StepsLost, steps_lost
from wire.frames import field


class Crash(NamedTuple):
    """How far a job had come on a server, and how far the snapshot that it came back with."""

    restored: int  # The snapshot's step.
    reached: int
    changed: bool  # Whether anything changed after the snapshot, steps or not.

    def error(self, job: str) -> StepsLost:
        return steps_lost(job, self.restored, self.reached, self.changed)

    def to_fields(self) -> dict[str, Any]:
        return {"restored": self.restored, "reached": self.reached, "changed": self.changed}

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Crash:
        steps = field(fields, "restored", int), field(fields, "reached", int)
        return cls(*steps, field(fields, "changed", bool))
