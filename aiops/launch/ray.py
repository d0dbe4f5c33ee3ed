"""Runs servers as Ray actors. Ray restarts a dead one at its address, from its state folder."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from pathlib import Path
from typing import Any, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from aiops import checks, protocol
from aiops.checkpoint import disk
from aiops.errors import InvalidArgument, ServerUnavailable
from aiops.launch.local import servers_for
from aiops.spawn import START_SECONDS, ServerProcess, address_family, free_port, fresh_token

_SNAPSHOT_SECONDS = 600.0  # For a server that is stopping to write its state.


class Servers:
    """Starts `count` servers, dealt out over the cluster's nodes: by default, one on each.

    Server i keeps its state in `state_dir`/server-i on its node. Without a folder, Ray does not
    restart it. Trainers connect with `addresses` and `token`.

    `replicas=2` suits trainers that connect with the same: there are at least 3 servers, and Ray
    restarts a dead one even without a folder, so that the job can use it again.
    """

    def __init__(
        self,
        count: int | None = None,
        *,
        state_dir: str | os.PathLike[str] | None = None,
        snapshot_every: float = 60,
        token: str | None = None,
        replicas: int = 1,
    ) -> None:
        state_dir = None if state_dir is None else disk.local(state_dir)
        if not ray.is_initialized():
            raise InvalidArgument("Ray is not running; call ray.init() first")
        nodes = [node for node in ray.nodes() if node["Alive"]]
        nodes.sort(key=lambda node: (node["NodeManagerAddress"], node["NodeID"]))
        if count is not None:
            count = checks.integer("count", count, 1, protocol.SERVERS_MAX)
        count = servers_for(count, replicas, fewest=len(nodes))
        self._restarts = -1 if state_dir is not None or replicas > 1 else 0
        snapshot_every = checks.number("snapshot_every", snapshot_every, positive=True)
        self.token = token or fresh_token()
        self.actors: list[Any] = []
        try:
            for index in range(count):
                args = []
                if state_dir is not None:
                    folder = Path(state_dir, f"server-{index}").absolute()
                    args = ["--state-dir", str(folder), "--snapshot-every", str(snapshot_every)]
                self.actors.append(self._start(nodes[index % len(nodes)], args))
            asked = [actor.address.remote() for actor in self.actors]
            self.addresses: list[str] = ray.get(asked, timeout=2 * START_SECONDS)
        except BaseException as error:
            self._kill()
            if isinstance(error, ray.exceptions.RayError):
                raise ServerUnavailable(f"Ray could not start the servers: {error}") from error
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Lets each server write its state, and removes its actor."""
        stopping = [actor.stop.remote() for actor in self.actors]
        try:
            ray.wait(stopping, num_returns=len(stopping) or 1, timeout=_SNAPSHOT_SECONDS)
        finally:
            self._kill()

    def _start(self, node: dict[str, Any], args: list[str]) -> Any:
        # Ray repeats an actor's arguments at a restart, so node and port are settled before it.
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        options: dict[str, Any] = {"num_cpus": 0, "scheduling_strategy": there}
        host = node["NodeManagerAddress"]
        port = ray.get(ray.remote(free_port).options(**options).remote(host), timeout=START_SECONDS)
        actor: Any = ray.remote(_Server)
        return actor.options(**options, max_restarts=self._restarts).remote(
            host, port, args, self.token
        )

    def _kill(self) -> None:
        while self.actors:
            ray.kill(self.actors.pop())


class _Server:
    """The Ray actor that runs one server process. When either dies, so does the other."""

    def __init__(self, host: str, port: int, args: list[str], token: str) -> None:
        _wait_until_free(host, port)
        self._server = ServerProcess(["--host", host, "--port", str(port), *args], token=token)
        self._server.wait_until_ready()
        self._stopping = False
        threading.Thread(target=self._follow, daemon=True).start()

    def address(self) -> str:
        return self._server.wait_until_ready()

    def stop(self) -> None:
        self._stopping = True
        self._server.process.terminate()
        self._server.process.wait(_SNAPSHOT_SECONDS)

    def _follow(self) -> None:
        self._server.process.wait()
        if not self._stopping:
            os._exit(1)


def _wait_until_free(host: str, port: int) -> None:
    """Waits for the previous actor's server to give up the port.

    If it never does, the new server reports that the port is in use.
    """
    deadline = time.monotonic() + _SNAPSHOT_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            socket.create_server((host, port), family=address_family(host)).close()
            return
        time.sleep(0.1)
