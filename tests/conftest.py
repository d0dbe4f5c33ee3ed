import asyncio
import contextlib
import itertools
import os
import signal

import pytest
from hypothesis import settings

import aiops
from aiops.spawn import ServerProcess
from tests.server.persistence.durable import durable, starter, trio  # noqa: F401
from tests.special_servers import special  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

for variable in ("AIOPS_SERVERS", "AIOPS_TOKEN", "AIOPS_REPLICAS", "RANK", "WORLD_SIZE"):
    os.environ.pop(variable, None)

# A shell's background job ignores SIGINT, and every process that a test starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_job_numbers = itertools.count()


@pytest.fixture(scope="session")
def server_log(tmp_path_factory):
    return tmp_path_factory.mktemp("servers") / "log"


@pytest.fixture(scope="session")
def servers(server_log):
    """The addresses of four real servers, which all tests share, each under its own job name."""
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(server_log.open("ab"))
        processes = [
            stack.enter_context(ServerProcess(["--log-level", "info"], stderr=log))
            for _ in range(4)
        ]
        yield [process.wait_until_ready() for process in processes]
        assert [process.process.poll() for process in processes] == [None] * 4
    assert "Traceback" not in server_log.read_text()


@pytest.fixture
def own_server(tmp_path):
    """A server for a test that measures or kills it."""
    with (tmp_path / "log").open("ab") as log, ServerProcess(stderr=log) as server:
        server.address, server.pid = server.wait_until_ready(), server.process.pid
        yield server
    assert "Traceback" not in (tmp_path / "log").read_text()


@pytest.fixture
def job():
    return f"job-{next(_job_numbers)}"


@pytest.fixture
def transport(request):
    """Modules marked `both_transports` run on each. Through a `Proxy`, "auto" means TCP."""
    return getattr(request, "param", "auto")


def pytest_generate_tests(metafunc):
    if (
        metafunc.definition.get_closest_marker("both_transports")
        and "connect" in metafunc.fixturenames
    ):
        metafunc.parametrize("transport", ["auto", "tcp"], indirect=True)


def pytest_configure(config):
    config.addinivalue_line("markers", "both_transports: runs over shared memory and over TCP")


@pytest.fixture
async def connect(servers, job, transport):
    """Connects to the first `shards` shared servers, or to `at`, and cleans up afterwards."""
    clients, jobs, stray = [], {}, []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: stray.append(context))

    async def connect(shards=2, at=None, **options):
        options = {"job": job, "timeout": 30, "transport": transport, **options}
        clients.append(await aiops.connect(at or servers[:shards], **options))
        if at is None:
            jobs[options["job"]] = servers[:shards]
        return clients[-1]

    yield connect
    for client in clients:
        await client.close()
    for name, addresses in jobs.items():
        with contextlib.suppress(aiops.JobNotFound, aiops.Mismatch):
            await (await aiops.connect(addresses, job=name, exists=True)).delete_job()
    assert not stray


@pytest.fixture
def team(connect):
    """Connects all trainers of a job, and registers a copy of each array on each."""

    async def team(size, arrays=None, optimizer=None, **options):
        clients = [await connect(rank=rank, world_size=size, **options) for rank in range(size)]
        for client in clients:
            client.w = {name: array.copy() for name, array in (arrays or {}).items()}
            for name, array in client.w.items():
                await client.register(name, array, optimizer or aiops.SGD(lr=1))
        return clients

    return team
