"""A server's settings: whom it lets in, and how much it gives them."""

from __future__ import annotations

import os
import secrets
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from aiops.dialing.users import user_of_peer
from aiops.protocol.access import TOKEN_VARIABLE
from aiops.server.listening import folder_of

CONNECTIONS_MAX = 4096
SHARDS_MAX = 256
GRACE_SECONDS = 3.0
SNAPSHOT_SECONDS = 60.0

# For peers that have no session yet.
GREETINGS_MAX = 1024
GREETING_BYTES_MAX = 4096
GREETING_SECONDS = 5.0


@dataclass(frozen=True)
class Policy:
    """A server's settings, from its command line."""

    memory_bytes: int
    token: str | None = field(default=None, repr=False)
    insecure: bool = False  # Whether to let in everybody when there is no token.
    tls: ssl.SSLContext | None = None
    peer_tls: Callable[[], ssl.SSLContext] | None = None  # For connections to other servers.
    connections_max: int = CONNECTIONS_MAX
    grace_seconds: float = GRACE_SECONDS  # For a session whose connection broke.
    state_dir: Path | None = None
    snapshot_seconds: float = SNAPSHOT_SECONDS
    group: dict[str, Any] | None = None  # For one of several shards: where the others are.

    def objection_to(self, sock: socket.socket) -> str | None:
        """Says why a new connection is refused: without a token, only the own user gets in."""
        if self.token is not None or self.insecure or (uid := user_of_peer(sock)) == os.geteuid():
            return None
        whose = "it cannot tell whose this connection is" if uid is None else f"you are uid {uid}"
        return (
            f"this server has no token, so it lets in only its own user, uid {os.geteuid()}, and "
            f"{whose}; give server and clients the same {TOKEN_VARIABLE}, or start the server "
            "with --insecure to let in everybody"
        )


def shares(whole: Policy, ports: list[int]) -> list[Policy]:
    """Divides a server's policy among its shards."""
    id = secrets.token_hex(8)
    return [
        replace(
            whole,
            memory_bytes=whole.memory_bytes // len(ports),
            state_dir=whole.state_dir and folder_of(whole.state_dir, index),
            group={"id": id, "index": index, "ports": ports},
        )
        for index in range(len(ports))
    ]
