"""Lets a launcher use the tests' shared servers, as starting its own takes seconds."""

import contextlib

import aiops
from aiops.launch.local import LocalServers


def lend(monkeypatch, module, addresses):
    @contextlib.contextmanager
    def local_servers(count):
        try:
            yield LocalServers(addresses[:count], token="")
        finally:
            aiops.connect_blocking(addresses[:count]).delete_job()

    monkeypatch.setattr(f"{module}.local_servers", local_servers)
