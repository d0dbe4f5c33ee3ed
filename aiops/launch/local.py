"""Starts a job's servers on this machine, and builds the environment of its trainers."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from aiops import checks
from aiops.client import environment
from aiops.errors import InvalidArgument
from aiops.protocol.shard_map import MIN_VOTERS
from aiops.spawn import ServerProcess, free_port, fresh_token

PROCESSES_MAX = 256  # Of each kind.


@dataclass(frozen=True)
class LocalServers:
    """The addresses of running local servers, and the token that they ask for."""

    addresses: list[str]
    token: str = field(repr=False)

    def environments(
        self, gpus: Sequence[str], replicas: int | None = None
    ) -> list[dict[str, str]]:
        """Returns each trainer's environment variables, given its CUDA_VISIBLE_DEVICES."""
        spare_cores = len(os.sched_getaffinity(0)) - len(self.addresses)
        shared = {
            "OMP_NUM_THREADS": str(max(1, spare_cores // len(gpus))),
            **os.environ,
            "PYTHONUNBUFFERED": "1",
            "AIOPS_SERVERS": ",".join(self.addresses),
            "AIOPS_TOKEN": self.token,
            "WORLD_SIZE": str(len(gpus)),
            "LOCAL_WORLD_SIZE": str(len(gpus)),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port("127.0.0.1")),
        }
        if replicas is not None:
            shared[environment.REPLICAS_VARIABLE] = str(replicas)
        shared.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # No agent has a store on that port.
        return [
            # Scripts use LOCAL_RANK as their GPU's index, and a trainer sees only its own.
            shared
            | {
                "RANK": str(rank),
                "LOCAL_RANK": str(0 if gpu else rank),
                "CUDA_VISIBLE_DEVICES": gpu,
            }
            for rank, gpu in enumerate(gpus)
        ]


def servers_for(count: int | None, replicas: int | None, fewest: int = 1) -> int:
    """Returns how many servers to start: `count`, or by default the `fewest` that `replicas`
    allow. Those are by default AIOPS_REPLICAS."""
    given = environment.replicas() if replicas is None else replicas
    needed = (
        MIN_VOTERS if checks.integer("replicas", 1 if given is None else given, 1, 2) > 1 else 1
    )
    if count is not None and count < needed:
        raise InvalidArgument(
            f"2 replicas need at least {needed} servers, so that a majority outlives the loss of "
            f"one, got {count}; ask for more servers, or for 1 replica"
        )
    return max(needed, fewest) if count is None else count


@contextlib.contextmanager
def local_servers(count: int) -> Iterator[LocalServers]:
    """Runs `count` servers with a fresh token until the block ends."""
    token, args = fresh_token(), ["--servers-here", str(count)]
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(ServerProcess(args, token=token, shielded=True))
            for _ in range(count)
        ]
        for server in processes:  # All at once, or with replicas they warn of each other.
            stack.callback(server.process.kill)
        yield LocalServers([process.wait_until_ready() for process in processes], token)
