"""Servers with a state folder. They fork from one that has its kernels, so a start is quick."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from aiops.checkpoint import Reader
from aiops.protocol import READY_LINE
from aiops.spawn import child_environment
from tests.support import eventually, free_port

_NURSERY = """
import json, os, signal, sys
import aiops.server.service
from aiops.server.command import main

running = set()
for request in map(json.loads, sys.stdin):
    if "poll" in request:
        ended, status = os.waitpid(request["poll"], os.WNOHANG)
        running.discard(ended)
        answer = os.waitstatus_to_exitcode(status) if ended else None
    elif answer := os.fork():
        running.add(answer)
    else:
        log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1), os.dup2(log, 2)
        os._exit(main(request["args"], "aiops server"))
    print(json.dumps(answer), flush=True)
for pid in running:
    os.kill(pid, signal.SIGKILL)
"""


@contextlib.contextmanager
def nursery():
    """Gives a function that asks it to start a server, or whether one has ended."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", _NURSERY], env=child_environment(), **pipes) as p:

        def ask(**request):
            print(json.dumps(request), file=p.stdin, flush=True)
            return json.loads(p.stdout.readline())

        yield ask


class Durable:
    """It keeps its port, and unless it is `forgetful`, its folder."""

    def __init__(self, nursery, folder, *args, forgetful=False):
        self.folder, self.address = folder, f"127.0.0.1:{(port := free_port())}"
        self._args = [
            "--port",
            str(port),
            *([] if forgetful else ["--state-dir", str(folder)]),
            *args,
        ]
        self._nursery, self._log = nursery, folder.with_suffix(f".{port}.log")
        self._log.touch()
        self.start()

    @property
    def log(self):
        """Since its last start."""
        return self._log.read_text()[self._log_start :]

    def start(self):
        self._log_start, self._status = len(self._log.read_text()), None
        self.pid = self._nursery(log=str(self._log), args=[*self._args, "--log-level", "warning"])

    async def until_ready(self):
        await eventually(lambda: READY_LINE in self.log or self._has_ended())
        assert self._status is None, self.log

    async def exit_status(self):
        await eventually(self._has_ended)
        return self._status

    async def stop(self, how=signal.SIGTERM, status=0):
        await self.until_ready()
        os.kill(self.pid, how)
        assert await self.exit_status() == (status if how == signal.SIGTERM else -how), self.log

    async def restart(self, how=signal.SIGTERM):
        await self.stop(how)
        self.start()
        await self.until_ready()

    def job_folder(self):
        (folder,) = self.folder.glob("job-*")
        return folder

    def snapshot_step(self):
        """None until it holds a parameter."""
        with Reader(self.job_folder()) as reader:
            whole = reader.entries and not any(
                entry.meta.get("draft") or entry.meta.get("unfilled") for entry in reader.entries
            )
            return reader.meta["step"] if whole else None

    def close(self):
        while not self._has_ended():
            os.kill(self.pid, signal.SIGKILL)
            time.sleep(0.005)
        assert "Traceback" not in self._log.read_text()

    def _has_ended(self):
        if self._status is None:
            self._status = self._nursery(poll=self.pid)
        return self._status is not None


@pytest.fixture(scope="module")
def starter():
    with nursery() as ask:
        yield ask


@pytest.fixture
def durable(starter, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(name, *args, **options):
            server = Durable(starter, tmp_path / name, *args, **options)
            return stack.enter_context(contextlib.closing(server))

        yield start


@pytest.fixture
def trio(durable):
    """Starts three servers, as a replicated job needs. `each` has options for one alone."""

    async def start(*args, forgetful=True, each=((), (), ())):
        servers = [
            durable(name, *map(str, (*args, *own)), forgetful=forgetful)
            for name, own in zip("abc", each, strict=True)
        ]
        await asyncio.gather(*(server.until_ready() for server in servers))
        return servers

    return start
