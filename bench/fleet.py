"""Servers for a replicated job, which can be killed, frozen and cut off, and then brought back."""

from __future__ import annotations

import argparse
import contextlib
import signal
import time
from collections.abc import Sequence
from typing import IO, Any, Self

from aiops.spawn import ServerProcess
from aiops.status import access
from aiops.status.survey import survey
from bench import network

KILL, FREEZE, CUT = FAULTS = "kill", "freeze", "cut"
_POLL_SECONDS = 0.1


class Fleet:
    """With `hosts`, each server is on a host of `bench.network`. Else all are on loopback, where
    none can be cut off."""

    def __init__(
        self, count: int, log: IO[bytes], args: Sequence[str] = (), hosts: bool = False
    ) -> None:
        self._log, self._args, self._has_hosts = log, args, hosts
        self.struck: dict[int, str] = {}  # The fault of each server that is down.
        self.servers: list[ServerProcess] = []
        try:
            for index in range(count):
                self.servers.append(self._start(index, "0"))
            self.addresses = [server.wait_until_ready() for server in self.servers]
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for server in self.servers:
            server.stop()

    def strike(self, index: int, fault: str) -> None:
        self.struck[index] = fault
        if fault == KILL:
            self.servers[index].stop()
        elif fault == FREEZE:
            self.servers[index].process.send_signal(signal.SIGSTOP)
        else:
            network.cut_off(index)

    def heal(self, index: int) -> None:
        """A killed server comes back at its address, with nothing."""
        if (fault := self.struck.pop(index)) == KILL:
            self.servers[index] = self._start(index, self.addresses[index].rpartition(":")[2])
            self.servers[index].wait_until_ready()
        elif fault == FREEZE:
            self.servers[index].process.send_signal(signal.SIGCONT)
        else:
            network.plug_in(index)

    def have_crashed(self) -> bool:
        """Says whether a server has ended that was not killed."""
        spared = (each for at, each in enumerate(self.servers) if self.struck.get(at) != KILL)
        return any(server.process.poll() is not None for server in spared)

    def standing(self, job: str) -> dict[str, Any] | None:
        """Returns what `aiops status --json` shows of a job's replication."""
        access.add_arguments(parser := argparse.ArgumentParser())
        healthy = [each for at, each in enumerate(self.addresses) if at not in self.struck]
        found = survey(access.settings(healthy, parser.parse_args([])), 0.0, first=job)
        return next((each["replication"] for each in found["jobs"] if each["name"] == job), None)

    def protected(self, job: str) -> dict[str, Any] | None:
        """Returns the job's standing if it knows who is down, and would survive another loss."""
        standing = self.standing(job)
        if standing is None or not standing["survives"]:
            return None
        down = {each["address"] for each in standing["servers"] if not each["alive"]}
        return standing if down == {self.addresses[index] for index in self.struck} else None

    def wait_for_protection(self, job: str, seconds: float = 60) -> dict[str, Any]:
        deadline = time.monotonic() + seconds
        while (standing := self.protected(job)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"job {job!r} is not protected: {self.standing(job)}")
            time.sleep(_POLL_SECONDS)
        return standing

    def holder(self, standing: dict[str, Any], shard: int, role: str = "primary") -> int:
        return self.addresses.index(standing["shards"][shard][role])

    def _start(self, index: int, port: str) -> ServerProcess:
        args = [*self._args, "--port", port, "--log-level", "info"]
        if self._has_hosts:
            args += ["--host", network.address(index), "--insecure"]
        with network.entered(index) if self._has_hosts else contextlib.nullcontext():
            return ServerProcess(args, stderr=self._log)
