"""The token, and how each side shows that it has it, as in docs/reference/protocol.md."""

from __future__ import annotations

import hmac
import os
from dataclasses import dataclass
from typing import Literal

from wire import WireError

TOKEN_VARIABLE = "AIOPS_TOKEN"
NONCE_BYTES = 32

Role = Literal["client", "server"]


def token_from_environment() -> str | None:
    return os.environ.get(TOKEN_VARIABLE, "").strip() or None


@dataclass(frozen=True)
class Challenge:
    """What a proof is good for: one connection of one session."""

    client_nonce: bytes
    server_nonce: bytes
    session: str

    def __post_init__(self) -> None:
        if not len(self.client_nonce) == len(self.server_nonce) == NONCE_BYTES:
            raise WireError(f"a nonce must have {NONCE_BYTES} bytes")

    def proof(self, token: str, role: Role) -> bytes:
        key = token.encode(errors="surrogatepass")
        parts = role.encode(), self.client_nonce, self.server_nonce, self.session.encode()
        return hmac.digest(key, b"aiops " + b"".join(parts), "sha256")

    def is_met(self, proof: bytes, token: str, role: Role) -> bool:
        return hmac.compare_digest(proof, self.proof(token, role))
