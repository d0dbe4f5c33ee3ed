"""The arguments of `connect()`, checked and completed from the environment."""

from __future__ import annotations

import os
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field

from aiops import checks, protocol
from aiops.client import environment
from aiops.dialing.dialer import DialOptions
from aiops.dialing.memory import SharedMemory
from aiops.errors import InvalidArgument, InvalidType, LimitExceeded
from aiops.protocol.addresses import format_address, parse_address, split_addresses
from aiops.protocol.compression import CODE_BYTES
from aiops.protocol.modes import Async, Mode, Sync
from aiops.protocol.placement import DISPATCHERS
from aiops.protocol.shard_map import MIN_VOTERS

DEFAULT_JOB = "default"


@dataclass(frozen=True)
class Settings:
    """The checked arguments of `connect()`."""

    servers: list[str]  # Empty for an embedded server.
    readonly: bool  # It is no trainer.
    admin: bool  # It may write all the same.
    rank: int | None  # None for a readonly client, and until the servers have given one.
    replaces: bool  # Whether `rank=` was given, which allows pushing out a live trainer.
    world_size: int  # 0 if none was given.
    # With transport="null", where no gradient is sent: the rank and world size to report.
    dry: tuple[int | None, int] | None
    mode: Mode
    compression: str | None
    transport: str
    memory: SharedMemory = field(compare=False)
    job: str
    exists: bool | None
    timeout: float
    dispatcher: str
    token: str | None = field(repr=False)
    tls: ssl.SSLContext | None
    min_trainers: int
    allow_lost_steps: bool
    replicas: int | None  # None takes the job's number, or 1 for a new job.

    def dial_options(self) -> DialOptions:
        """The part of the settings that a `Dialer` needs."""
        named = bool(self.servers)  # A server that the client starts has no TLS, and no restart.
        return DialOptions(
            job=self.job,
            timeout=self.timeout,
            token=self.token,
            tls=self.tls if named else None,
            transport=self.transport,
            memory=self.memory,
            awaits_server=named,
        )


def resolve(
    servers: str | Sequence[str] | None,
    *,
    rank: int | None,
    world_size: int | None,
    mode: Mode,
    job: str,
    exists: bool | None,
    readonly: bool,
    admin: bool,
    timeout: float,
    token: str | None,
    transport: str,
    compression: str | None,
    dispatcher: str,
    tls: ssl.SSLContext | None,
    min_trainers: int,
    allow_lost_steps: bool,
    replicas: int | None = None,
) -> Settings:
    addresses, replaces = named_servers(servers), rank is not None
    if not isinstance(mode, Mode):
        raise InvalidType(f"mode must be an instance such as aiops.Sync(), got {mode!r}")
    checks.choice("transport", transport, ["auto", "tcp", "shm", "null"])
    if compression is not None:
        checks.choice("compression, if not None,", compression, CODE_BYTES)
    if token is not None and not isinstance(token, str):
        raise InvalidType(f"token must be a string, got {type(token).__name__}")
    if tls is not None and not isinstance(tls, ssl.SSLContext):
        raise InvalidType(f"tls must be an ssl.SSLContext or None, got {type(tls).__name__}")
    if checks.flag("admin", admin) & checks.flag("readonly", readonly):
        raise InvalidArgument("admin=True may write, and readonly=True may not; leave one out")
    readonly, reader = readonly or admin, "an admin client" if admin else "a readonly client"
    if not readonly:
        rank, world_size = _rank_and_world_size(
            rank, world_size, optional=bool(addresses) and isinstance(mode, Async)
        )
    elif rank is not None:
        raise InvalidArgument(f"{reader} has no rank, got rank={rank}; leave one out")
    min_trainers = checks.integer(
        "min_trainers", min_trainers, 1, world_size or protocol.WORLD_SIZE_MAX
    )
    dry = None
    if transport == "null":
        if readonly:
            raise InvalidArgument(f'{reader} has nothing to read with transport="null"')
        dry, addresses, rank, world_size = (rank or 0, world_size or 0), [], 0, 1
    if not addresses and (readonly or not environment.can_host(world_size)):
        who = reader if readonly else f"a job of {world_size} trainers"
        raise InvalidArgument(
            f"{who} needs servers: start them with `aiops server`, and name them in servers= or "
            "AIOPS_SERVERS"
        )
    if replicas is not None:
        replicas = checks.integer("replicas", replicas, 1, 2)
    elif not readonly:  # The variable is about the job that this process trains.
        replicas = environment.replicas()
    if dry:
        replicas = 1
    elif replicas == 2:
        _require_means_to_replicate(addresses, world_size, transport)
    if readonly:  # It takes no steps.
        mode, compression = Sync(), None
    return Settings(
        servers=addresses,
        readonly=bool(readonly),
        admin=bool(admin),
        rank=rank,
        replaces=replaces,
        world_size=world_size or 0,
        dry=dry,
        mode=mode,
        compression=compression,
        transport=transport,
        memory=SharedMemory(),
        job=checks.name("job", job),
        exists=None if exists is None else checks.flag("exists", exists),
        timeout=checks.number(
            "timeout", timeout, positive=True, below=protocol.TIMEOUT_SECONDS_MAX
        ),
        dispatcher=checks.choice("dispatcher", dispatcher, DISPATCHERS),
        token=(os.environ.get("AIOPS_TOKEN") if token is None else token) or None,
        tls=tls,
        min_trainers=1 if dry else min_trainers,
        allow_lost_steps=checks.flag("allow_lost_steps", allow_lost_steps),
        replicas=replicas,
    )


def _require_means_to_replicate(
    addresses: list[str], world_size: int | None, transport: str
) -> None:
    asked = f"replicas=2 (or {environment.REPLICAS_VARIABLE}=2)"
    if transport == "shm":
        raise InvalidArgument(
            f'{asked} shares no memory with its servers, got transport="shm"; use "auto"'
        )
    if addresses:
        return
    started = "connect() would start only one"
    if environment.is_torchrun_job(world_size):
        if (nodes := environment.torchrun_nodes()) >= MIN_VOTERS:
            return
        started = f"under torchrun each node starts one, which makes {nodes}"
    raise InvalidArgument(
        f"{asked} needs at least {MIN_VOTERS} servers, but none are named, and {started}; start "
        "them with `aiops server` and name them in servers= or AIOPS_SERVERS, or use "
        "`aiops run --replicas 2`"
    )


def named_servers(servers: str | Sequence[str] | None) -> list[str]:
    if servers is None:
        servers = os.environ.get("AIOPS_SERVERS", "")
        if not servers.strip():
            return []
    if isinstance(servers, str):
        servers = split_addresses(servers)
    if not isinstance(servers, Sequence) or not all(isinstance(text, str) for text in servers):
        raise InvalidType(f"servers must be a string or a list of strings, got {servers!r}")
    named = [format_address(*parse_address(text.strip())) for text in servers if text.strip()]
    if not named:
        raise InvalidArgument("servers names no server; pass None for an embedded one")
    if len(named) > protocol.SERVERS_MAX:
        raise LimitExceeded(f"{len(named)} servers are named: the limit is {protocol.SERVERS_MAX}")
    return list(dict.fromkeys(named))


def _rank_and_world_size(
    rank: int | None, world_size: int | None, optional: bool
) -> tuple[int | None, int]:
    rank = environment.rank() if rank is None else rank
    world_size = environment.world_size() if world_size is None else world_size
    if optional and world_size is None:
        return rank if rank is None else checks.integer(
            "rank", rank, 0, protocol.WORLD_SIZE_MAX - 1
        ), 0
    if world_size is None and rank:
        raise InvalidArgument(f"rank is {rank}, but no world_size is given, nor WORLD_SIZE set")
    size = checks.integer(
        "world_size", 1 if world_size is None else world_size, 1, protocol.WORLD_SIZE_MAX
    )
    if rank is None and optional:
        return None, size
    if rank is None and size > 1:
        raise InvalidArgument(f"world_size is {size}, but no rank is given, nor RANK set")
    what = f"with world_size={size}, rank"
    return checks.integer(what, 0 if rank is None else rank, 0, size - 1), size
