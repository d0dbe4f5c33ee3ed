"""The arguments of `connect()`, checked and completed from the environment."""

from __future__ import annotations

import os
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field

from aiops import checks, protocol
from aiops.addresses import format_address, parse_address
from aiops.client import environment
from aiops.errors import InvalidArgument, InvalidType, LimitExceeded
from aiops.modes import Sync
from aiops.placement import DISPATCHERS


@dataclass(frozen=True)
class Settings:
    servers: list[str]  # Empty for an embedded server.
    rank: int | None  # None for a readonly client.
    world_size: int
    mode: Sync
    job: str
    exists: bool | None
    timeout: float
    dispatcher: str
    token: str | None = field(repr=False)
    tls: ssl.SSLContext | None


def resolve(
    servers: str | Sequence[str] | None,
    *,
    rank: int | None,
    world_size: int | None,
    mode: Sync,
    job: str,
    exists: bool | None,
    readonly: bool,
    timeout: float,
    token: str | None,
    transport: str,
    compression: str | None,
    dispatcher: str,
    tls: ssl.SSLContext | None,
) -> Settings:
    addresses = _addresses(servers)
    if not isinstance(mode, Sync):
        raise InvalidType(f"mode must be an instance such as aiops.Sync(), got {mode!r}")
    checks.choice("in this version, transport", transport, ["auto", "tcp"])
    if compression is not None:
        raise InvalidArgument(f"in this version, compression must be None; got {compression!r}")
    if token is not None and not isinstance(token, str):
        raise InvalidType(f"token must be a string, got {type(token).__name__}")
    if tls is not None and not isinstance(tls, ssl.SSLContext):
        raise InvalidType(f"tls must be an ssl.SSLContext or None, got {type(tls).__name__}")
    if not checks.flag("readonly", readonly):
        rank, world_size = _place(rank, world_size)
    elif rank is not None:
        raise InvalidArgument(f"a readonly client has no rank, got rank={rank}; leave one out")
    if not addresses and (readonly or not environment.can_host(world_size)):
        who = "a readonly client" if readonly else f"a job of {world_size} trainers"
        raise InvalidArgument(
            f"{who} needs servers: start them with `aiops server`, and name them in servers= or "
            "AIOPS_SERVERS"
        )
    return Settings(
        servers=addresses,
        rank=rank,
        world_size=world_size or 0,
        mode=mode,
        job=checks.name("job", job),
        exists=None if exists is None else checks.flag("exists", exists),
        timeout=checks.number(
            "timeout", timeout, positive=True, below=protocol.TIMEOUT_SECONDS_MAX
        ),
        dispatcher=checks.choice("dispatcher", dispatcher, DISPATCHERS),
        token=(os.environ.get("AIOPS_TOKEN") if token is None else token) or None,
        tls=tls,
    )


def _addresses(servers: str | Sequence[str] | None) -> list[str]:
    if servers is None:
        servers = os.environ.get("AIOPS_SERVERS", "")
        if not servers.strip():
            return []
    if isinstance(servers, str):
        servers = servers.split(",")
    if not isinstance(servers, Sequence) or not all(isinstance(text, str) for text in servers):
        raise InvalidType(f"servers must be a string or a list of strings, got {servers!r}")
    named = [format_address(*parse_address(text.strip())) for text in servers if text.strip()]
    if not named:
        raise InvalidArgument("servers names no server; pass None for an embedded one")
    if len(named) > protocol.SERVERS_MAX:
        raise LimitExceeded(f"{len(named)} servers are named: the limit is {protocol.SERVERS_MAX}")
    return list(dict.fromkeys(named))


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    rank = environment.rank() if rank is None else rank
    world_size = environment.world_size() if world_size is None else world_size
    if world_size is None and rank:
        raise InvalidArgument(f"rank is {rank}, but no world_size is given, nor WORLD_SIZE set")
    size = checks.integer(
        "world_size", 1 if world_size is None else world_size, 1, protocol.WORLD_SIZE_MAX
    )
    if rank is None and size > 1:
        raise InvalidArgument(f"world_size is {size}, but no rank is given, nor RANK set")
    what = f"with world_size={size}, rank"
    return checks.integer(what, 0 if rank is None else rank, 0, size - 1), size
