"""`connect_group()`, which gets the ranks of a group onto the same servers under a fresh name."""

from __future__ import annotations

import contextlib
import json
import secrets
import ssl
import time
from collections.abc import Iterator, Sequence
from typing import Protocol

from aiops import checks, protocol
from aiops.client import environment, joining, settings
from aiops.client.cluster import Cluster
from aiops.client.group import Group
from aiops.client.waiting import ThreadMonitor, run_blocking
from aiops.errors import ProtocolError, Timeout
from aiops.protocol.collectives import new_group_name
from aiops.protocol.modes import Sync
from wire import WireError

_POLL_SECONDS_MIN, _POLL_SECONDS_MAX = 0.001, 0.05


class Store(Protocol):
    """Keys and values that all ranks reach, such as a `torch.distributed.Store`."""

    def set(self, key: str, value: str, /) -> object: ...
    def get(self, key: str, /) -> bytes: ...
    def check(self, keys: list[str], /) -> bool: ...
    def delete_key(self, key: str, /) -> object: ...


def connect_group(
    store: Store,
    rank: int,
    world_size: int,
    *,
    servers: str | Sequence[str] | None = None,
    timeout: float = 300,
    token: str | None = None,
    transport: str = "auto",
    tls: ssl.SSLContext | None = None,
) -> Group:
    """Forms a group, and returns once all of its ranks have called this with the same `store`.

    It finds servers as `connect()` does. Where that finds none, ranks that are all on one machine
    start one. The servers forget the group when its last member has gone.
    """
    world_size = checks.integer("world_size", world_size, 1, protocol.WORLD_SIZE_MAX)
    rank = checks.integer(f"with world_size={world_size}, rank", rank, 0, world_size - 1)
    timeout = checks.number("timeout", timeout, positive=True, below=protocol.TIMEOUT_SECONDS_MAX)
    checks.choice("transport", transport, ["auto", "tcp", "shm"])
    with contextlib.ExitStack() as resources:
        plan = {"job": new_group_name()}
        if rank == 0 and not (settings.named_servers(servers) or environment.can_host(world_size)):
            from aiops.launch import lending

            plan |= resources.enter_context(lending.offer(token))
        plan = json.loads(_from_rank_0(store, rank, world_size, json.dumps(plan), timeout))
        if "leases" in plan:
            from aiops.launch import lending

            servers, token = resources.enter_context(lending.accept(plan, rank))
            tls = None
        resolved = settings.resolve(
            servers,
            rank=rank,
            world_size=world_size,
            mode=Sync(),
            job=plan["job"],
            exists=None,
            readonly=False,
            admin=False,
            timeout=timeout,
            token=token,
            transport=transport,
            compression=None,
            dispatcher="balanced",
            tls=tls,
            min_trainers=1,
            allow_lost_steps=False,
            replicas=1,
        )
        cluster = Cluster(resolved, ThreadMonitor())
        resources.callback(cluster.abort, "connect_group() failed")
        try:
            run_blocking(joining.join(cluster))
        except WireError as error:
            raise ProtocolError(f"a server's handshake is not that of aiops: {error}") from None
        group = Group(cluster, resources.pop_all())
    try:
        group.start("connect_group()").wait()
    except BaseException:
        group.abort()
        raise
    return group


def _from_rank_0(store: Store, rank: int, world_size: int, text: str, timeout: float) -> str:
    """Returns rank 0's text. The store may hold the keys of an earlier run, which broke off at any
    point. So each rank asks with a fresh word, and confirms with rank 0's."""
    word = secrets.token_hex(8)
    if rank:
        store.set(f"aiops/ask/{rank}", word)
        for _ in _polls(timeout, [0]):
            if store.check([f"aiops/answer/{word}"]):
                break
        theirs, _, text = store.get(f"aiops/answer/{word}").decode().partition(" ")
        store.set(f"aiops/ask/{rank}", theirs)
        return text
    missing, answered = list(range(1, world_size)), set[str]()
    try:
        for _ in _polls(timeout, missing):
            for other in [each for each in missing if store.check([f"aiops/ask/{each}"])]:
                if (asked := store.get(f"aiops/ask/{other}").decode()) == word:
                    missing.remove(other)
                elif asked not in answered:
                    answered.add(asked)
                    store.set(f"aiops/answer/{asked}", f"{word} {text}")
            if not missing:
                break
    finally:
        for asked in answered:  # The text may hold a token.
            store.delete_key(f"aiops/answer/{asked}")
    return text


def _polls(timeout: float, missing: list[int]) -> Iterator[None]:
    deadline, pause = time.monotonic() + timeout, _POLL_SECONDS_MIN
    while time.monotonic() < deadline:
        yield
        time.sleep(pause)
        pause = min(2 * pause, _POLL_SECONDS_MAX)
    ranks = ", ".join(f"rank {rank}" for rank in missing)
    raise Timeout(f"forming a group waited {timeout:g} s for {ranks}; every rank must take part")
