"""The ports of a server, and the record that keeps those of its shards across a restart."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import json
import os
import socket
from pathlib import Path

from aiops.errors import BadCheckpoint, InvalidArgument, Mismatch, StorageError
from aiops.protocol.access import TOKEN_VARIABLE

_RECORD = "shards.json"


def bind(host: str, port: int, anywhere: bool, way_out: str) -> socket.socket:
    try:
        # IPv4 first: it is what "localhost" means to most clients.
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not anywhere and not ipaddress.ip_address(address[0]).is_loopback:
            raise InvalidArgument(
                f"{host!r} is not a loopback address, and whoever reaches it could read and "
                f"change every job; set {TOKEN_VARIABLE} or give --token-file, or on a network "
                "that you trust, add --insecure"
            )
        return socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise InvalidArgument(
                f"port {port} on {host} is already in use; stop the program that has it, or "
                f"choose another with {way_out}"
            ) from None
        raise InvalidArgument(f"cannot listen on {host!r}, port {port}: {error}") from None


def ports_for(first: int, shards: int, state_dir: Path | None) -> list[int]:
    """Returns each shard's port, or 0 for a free one. Recorded ones come first, since trainers
    resume at the ports that they had."""
    recorded = [] if state_dir is None else _recorded_ports(state_dir, shards)
    if recorded and first in (0, recorded[0]):
        return recorded
    if first + shards - 1 > 65535:
        raise InvalidArgument(f"{shards} shards from --port {first} go beyond 65535; lower it")
    return [first and first + index for index in range(shards)]


def folder_of(state_dir: Path, index: int) -> Path:
    return state_dir / f"shard-{index}"


def record(state_dir: Path, ports: list[int], *, replace: bool) -> None:
    file, draft = state_dir / _RECORD, state_dir / f"{_RECORD}.tmp"
    try:
        for index in range(len(ports)):
            folder_of(state_dir, index).mkdir(parents=True, exist_ok=True)
        if replace or not file.exists():
            with draft.open("w") as output:
                print(json.dumps({"ports": ports}), file=output, flush=True)
                os.fsync(output.fileno())
            draft.replace(file)
    except OSError as error:
        raise StorageError(f"cannot use the state folder {str(state_dir)!r}: {error}") from None


def _recorded_ports(state_dir: Path, shards: int) -> list[int]:
    """Reads a state folder's ports. Refuses another number of shards, since blocks and rows are
    dealt out over them."""
    file, ports, where = state_dir / _RECORD, [], f"the state folder {str(state_dir)!r}"
    try:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            ports = list(json.loads(file.read_bytes())["ports"])
        if not all(type(port) is int and 0 < port <= 65535 for port in ports):
            raise ValueError("a port is not from 1 to 65535")
        folders = len(list(state_dir.glob("shard-*/server.json")))
        stored = len(ports) or folders or int((state_dir / "server.json").exists())
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise BadCheckpoint(f"cannot read {str(file)!r} ({error}); restore or remove it") from None
    if stored not in (0, shards):
        raise Mismatch(
            f"{where} was written with --shards {stored}, got {shards}; start it with {stored}, or "
            "save() each job and load() it on a server with an empty folder"
        )
    for index in range(len(ports)):
        if not (folder := folder_of(state_dir, index)).is_dir():
            raise BadCheckpoint(f"{where} lacks {folder.name}; restore it, or use an empty folder")
    return ports
