"""What client and server agree on above the framing: see docs/reference/protocol.md."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from aiops import checks
from wire.frames import field, items

VERSION = 2
RESUME = "resume"  # A feature that a server names only to clients that do.
DEFAULT_PORT = 7164
READY_LINE = "aiops server listening on "

# Messages that answer no request carry this number: fresh weights, and a session's last error.
UNSOLICITED = 0
UNTIL_THE_END = -1  # In `due`, for a parameter that is whole only when the round ends.

PARAMETERS_MAX = 32768
SERVERS_MAX = 1024
WORLD_SIZE_MAX = 65536
DIMENSIONS_MAX = 32
TIMEOUT_SECONDS_MAX = 1e8

CHUNK_BYTES = 512 << 10  # Rows and collectives travel in pieces of about this size.

# Where messages follow each other faster than this, both sides poll for the next one that long.
POLL_SECONDS = 500e-6


def rows_per_chunk(row_bytes: int) -> int:
    return max(1, CHUNK_BYTES // max(row_bytes, 16))  # An id takes 8 bytes besides.


@dataclass(slots=True)
class Verdict:
    """The arbiter's decision on one round. Trainers carry it to the other shards."""

    step: int
    members: list[int]
    skip: bool
    # Each is {"params": [id, ...], "values": {hyperparameter: value}}.
    tuning: list[dict[str, Any]]
    max_norm: float | None = None  # Where a trainer has asked to clip this round.

    def to_fields(self) -> dict[str, Any]:
        fields = {
            "step": self.step,
            "members": self.members,
            "skip": self.skip,
            "tuning": self.tuning,
        }
        return fields if self.max_norm is None else {**fields, "max_norm": self.max_norm}

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Verdict:
        return cls(
            field(fields, "step", int),
            items(fields, "members", int),
            field(fields, "skip", bool),
            items(fields, "tuning", dict),
            max_norm_in(fields),
        )


def max_norm_in(fields: dict[str, Any]) -> float | None:
    """Returns the norm that a commit or a verdict asks to clip to, if any."""
    if (norm := fields.get("max_norm")) is None:
        return None
    return checks.number("max_norm", norm, positive=True)
