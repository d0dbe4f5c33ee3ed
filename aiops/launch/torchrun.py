"""Under torchrun with no servers named: each node starts one, and publishes it in torchrun's store.

The trainers also agree on a fresh secret there, which is their token unless the user has one.
Anyone who reaches the store can read it, so it is removed once all trainers have it.

The store outlasts a restart, and nodes count restarts differently. So the other keys lie under a
prefix made from the secret, and an address is believed only once a lease has been granted there.
"""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import importlib
import ipaddress
import os
import socket
import threading
import time
from pathlib import Path
from typing import Any

from aiops.errors import ConnectionLost, InvalidArgument, ServerUnavailable, Timeout
from aiops.launch.leases import Lease, LeaseServer
from aiops.protocol.access import TOKEN_VARIABLE
from aiops.spawn import fresh_token

_POLL_SECONDS = 0.05

_lock = threading.Lock()
_completed: list[_Rendezvous] = []  # At most one. Its leases last as long as the process.


def find_servers(token: str | None, timeout: float) -> tuple[list[str], str]:
    """Returns the job's servers and their token. The first call waits for all ranks to call too."""
    with _lock:
        if not _completed:
            rendezvous = _Rendezvous(token, timeout)
            try:
                rendezvous.join()
            except BaseException:
                rendezvous.leave()
                raise
            _completed.append(rendezvous)
            # Readonly clients and child processes find the servers there.
            os.environ.update(
                AIOPS_SERVERS=",".join(rendezvous.servers()), AIOPS_TOKEN=rendezvous.token
            )
        return _completed[0].servers(), _completed[0].token


class _Rendezvous:
    """One trainer's part in starting the nodes' servers, and in finding those of the others."""

    def __init__(self, token: str | None, timeout: float) -> None:
        self._timeout, self._deadline = timeout, time.monotonic() + timeout
        self._rank, self._world_size = int(_variable("RANK")), int(_variable("WORLD_SIZE"))
        self._node, self._nodes = int(_variable("GROUP_RANK")), int(_variable("GROUP_WORLD_SIZE"))
        self._master = _variable("MASTER_ADDR").strip("[]"), int(_variable("MASTER_PORT"))
        self._leases: dict[int, Lease] = {}
        self._lease_server: LeaseServer | None = None
        self._store = self._open_store()
        self._given_token = token
        self.token = ""
        self._prefix = ""  # Of the keys that belong to this set of servers.

    def join(self) -> None:
        """Takes a lease on every node's server, and waits until all trainers have done so."""
        if not self._store.check(["secret"]) and self._rejoin():
            self._wait_for_all()
            return
        secret: str = self._store.compare_set("secret", "", fresh_token()).decode()
        self.token = self._given_token or secret
        self._prefix = hashlib.sha256(secret.encode()).hexdigest()[:16]
        if _variable("LOCAL_RANK") == "0" and self._try_to_lease(self._node) is not None:
            self._start_server()
        for node in range(self._nodes):
            while (obstacle := self._try_to_lease(node)) is not None:
                self._pause(f"the server of node {node} ({obstacle})")
        self._wait_for_all()
        with contextlib.suppress(RuntimeError):  # The store has ended with rank 0, which had it.
            self._store.delete_key("secret")

    def _rejoin(self) -> bool:
        """Lets a restarted trainer back onto the servers, if other nodes have gone on with them.

        It takes the token from its node's lease server, whose environment only its user can read.
        If one server is gone, the job that they had is incomplete, and none of them is used.
        """
        if (running := self._read(self._running_key())) is None:
            return False
        self._prefix, _, pid = running.partition(" ")
        self.token = self._given_token or _token_of(pid)
        if self.token and all(self._try_to_lease(node) is None for node in range(self._nodes)):
            return True
        while self._leases:
            self._leases.popitem()[1].close()
        return False

    def _running_key(self) -> str:
        return f"running/{self._node}/{self._nodes}/{self._world_size}"

    def _start_server(self) -> None:
        arguments = [self._own_host(), str(self._world_size)]
        self._lease_server = server = LeaseServer(arguments, token=self.token, shielded=True)
        self._store.set(f"{self._prefix}/leases/{self._node}", server.wait_until_ready())
        self._store.set(self._running_key(), f"{self._prefix} {server.process.pid}")

    def _wait_for_all(self) -> None:
        for node, lease in self._leases.items():
            try:
                lease.wait_for_all(self._deadline - time.monotonic())
            except TimeoutError:
                raise self._timed_out(self._ranks_missing()) from None
            except OSError as error:
                raise ConnectionLost(f"lost the server of node {node}: {error}") from None

    def servers(self) -> list[str]:
        return [lease.server for _, lease in sorted(self._leases.items())]

    def leave(self) -> None:
        for lease in self._leases.values():
            lease.close()
        if self._lease_server is not None:
            self._lease_server.close_pipes()

    def _open_store(self) -> Any:
        distributed = importlib.import_module("torch.distributed")

        agent_has_it = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        try:
            store = distributed.TCPStore(
                *self._master,
                is_master=self._rank == 0 and not agent_has_it,
                timeout=datetime.timedelta(seconds=self._timeout),
                wait_for_workers=False,
                multi_tenant=True,
            )
        except RuntimeError as error:
            raise ServerUnavailable(
                f"cannot reach torchrun's store at {self._master[0]}, port {self._master[1]} "
                f"({str(error).splitlines()[0]}); name servers in AIOPS_SERVERS to do without it"
            ) from None
        return distributed.PrefixStore(f"aiops/{_variable('TORCHELASTIC_RUN_ID')}", store)

    def _try_to_lease(self, node: int) -> str | None:
        """Takes a lease on a node's server. Returns None, or else why that is not yet possible."""
        if node not in self._leases:
            if (address := self._read(f"{self._prefix}/leases/{node}")) is None:
                return "it has started none"
            try:
                self._leases[node] = Lease(address, self.token, self._rank)
            except OSError as error:
                return f"{address}: {error}"
            self._store.set(f"{self._prefix}/rank/{self._rank}", "")
        return None

    def _own_host(self) -> str:
        """Returns the address with which this node reaches the master."""
        if self._nodes == 1:
            return "127.0.0.1"
        own, master = _route(*self._master)
        self._store.set(f"{self._prefix}/master/{self._node}", master)
        # On the master its own name often means loopback. The other nodes know better.
        for node in range(self._nodes):
            if ipaddress.ip_address(own).is_loopback:
                while (seen := self._read(f"{self._prefix}/master/{node}")) is None:
                    self._pause(f"node {node}")
                if not ipaddress.ip_address(seen).is_loopback:
                    return seen
        return own

    def _read(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None

    def _ranks_missing(self) -> str:
        keys = {rank: f"{self._prefix}/rank/{rank}" for rank in range(self._world_size)}
        ranks = [rank for rank, key in keys.items() if self._read(key) is None]
        return ", ".join(f"rank {rank}" for rank in ranks) or "the other trainers"

    def _pause(self, awaited: str) -> None:
        if time.monotonic() > self._deadline:
            raise self._timed_out(awaited)
        time.sleep(_POLL_SECONDS)

    def _timed_out(self, awaited: str) -> Timeout:
        return Timeout(
            f"connect() waited {self._timeout:g} s for {awaited}; under torchrun every trainer has "
            "to connect, unless servers are named in AIOPS_SERVERS"
        )


def _token_of(pid: str) -> str:
    """Returns the token in a local process's environment, or "" if that cannot be read."""
    with contextlib.suppress(OSError, ValueError):
        for variable in Path(f"/proc/{int(pid)}/environ").read_bytes().split(b"\0"):
            name, _, value = os.fsdecode(variable).partition("=")
            if name == TOKEN_VARIABLE:
                return value
    return ""


def _route(host: str, port: int) -> tuple[str, str]:
    """Returns the local and the remote IP address of a connection to `host`, sending nothing."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
    for family, kind, *_, address in sorted(found, key=lambda entry: entry[0] != socket.AF_INET):
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)
            return probe.getsockname()[0], probe.getpeername()[0]
    raise ServerUnavailable(f"there is no route to MASTER_ADDR, which is {host!r}")


def _variable(name: str) -> str:
    if not (value := os.environ.get(name)):
        raise InvalidArgument(
            f"TORCHELASTIC_RUN_ID is set, as by torchrun, but {name} is not; name servers in "
            "AIOPS_SERVERS"
        )
    return value


def _close_leases_in_child() -> None:
    """Closes a forked child's copies of the leases, which would keep the servers alive."""
    for rendezvous in _completed:
        rendezvous.leave()


os.register_at_fork(after_in_child=_close_leases_in_child)
