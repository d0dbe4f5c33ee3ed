"""Whom a server lets in, and how much it gives them."""

from __future__ import annotations

import ssl
from dataclasses import dataclass, field
from pathlib import Path

CONNECTIONS_MAX = 4096
GRACE_SECONDS = 3.0
SNAPSHOT_SECONDS = 60.0

# For peers that have no session yet.
STRANGERS_MAX = 1024
GREETING_BYTES_MAX = 4096
GREETING_SECONDS = 5.0


@dataclass(frozen=True)
class Policy:
    memory_bytes: int
    token: str | None = field(default=None, repr=False)
    tls: ssl.SSLContext | None = None
    connections_max: int = CONNECTIONS_MAX
    grace_seconds: float = GRACE_SECONDS  # For a session whose connection broke.
    state_dir: Path | None = None
    snapshot_seconds: float = SNAPSHOT_SECONDS
