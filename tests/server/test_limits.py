import asyncio
import contextlib
import os
import resource

import numpy as np
import pytest

import aiops
from aiops.server.host_memory import available_bytes, physical_bytes
from aiops.spawn import ServerProcess
from tests.support import MIB, RawClient, memory_of, step_all


async def test_a_request_beyond_max_memory_is_refused_and_the_job_goes_on(connect, special):
    client, ones = await connect(at=special.small), np.ones(MIB // 4, "f4")
    await client.register("w", weights := ones * 0, aiops.SGD(lr=1))
    with pytest.raises(aiops.LimitExceeded, match=f"'v' needs.*{6 * MIB} of {8 * MIB}.*max-memory"):
        await client.register("v", np.zeros(MIB, "f4"), aiops.SGD())
    await client.register("v", np.zeros(3 * MIB // 4, "f4"), aiops.SGD())
    await client.send_grad("w", ones)
    await client.step()
    assert (weights == -1).all()
    await client.delete_job()


async def test_a_client_beyond_max_connections_is_refused_until_one_leaves(connect, special):
    clients = [await connect(at=special.small, readonly=True) for _ in range(3)]
    with pytest.raises(aiops.LimitExceeded, match=r"3 connections.*--max-connections"):
        await connect(at=special.small, readonly=True, timeout=600)
    await clients[0].close()
    await clients[1].names()
    assert await (await connect(at=special.small, readonly=True)).names() == []


def test_a_server_out_of_descriptors_says_so_and_goes_on(own_server):
    def connect(**options):
        return stack.enter_context(aiops.connect_blocking(own_server.address, **options))

    def connect_many():
        for _ in range(80):
            readers.append(connect(readonly=True, timeout=600))

    resource.prlimit(own_server.pid, resource.RLIMIT_NOFILE, (80, 80))
    readers = []
    with contextlib.ExitStack() as stack:
        for _ in range(60):  # They never greet, and make room for those who do.
            stack.enter_context(RawClient(own_server.address))
        trainer = connect(timeout=30)
        with pytest.raises(aiops.LimitExceeded, match=r"server has run out.*80 open.*ulimit -n"):
            connect_many()
        assert len(readers) > 5
        trainer.register("w", w := np.zeros(MIB), aiops.SGD(lr=1))
        trainer.send_grad("w", np.ones(MIB))
        trainer.step()
        assert (w == -1).all()
        for reader in readers:
            reader.close()
        assert connect(readonly=True).names() == ["w"]


def test_a_client_out_of_descriptors_says_so(servers):
    aiops.connect_blocking(servers[0], readonly=True).close()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    os.close(lowest_free := os.open(os.devnull, os.O_RDONLY))
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
    try:
        with pytest.raises(aiops.LimitExceeded, match=r"this process has run out.*ulimit -n"):
            aiops.connect_blocking(servers[0], readonly=True, timeout=600)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_growing_table_is_refused_before_the_server_outgrows_its_memory():
    def grow():
        for start in range(0, 3_000_000, len(grad)):
            client.send_grad("items", aiops.SelectedRows(start + np.arange(len(grad)), grad))
            client.step()

    count, grad = available_bytes() // (512 * MIB), np.ones((10_000, 64), "f4")
    with (
        ServerProcess(["--servers-here", str(count)]) as server,
        aiops.connect_blocking(server.wait_until_ready(), transport="tcp") as client,
    ):
        client.create_table("items", 64, optimizer=aiops.Adagrad(lr=0.1))
        with pytest.raises(aiops.LimitExceeded, match="--max-memory"):
            grow()
        assert 300 * MIB < memory_of(server.process.pid) < available_bytes() // count


async def test_256_trainers_at_once(connect, special):
    options = {"at": special.guarded, "token": special.token, "world_size": 256, "timeout": 60}
    clients = await asyncio.gather(*(connect(rank=rank, **options) for rank in range(256)))
    weights = np.zeros((256, 4))
    for client, replica in zip(clients, weights, strict=True):
        await client.register("w", replica, aiops.SGD(lr=1))
        await client.send_grad("w", np.full(4, client.rank))
    assert set(await step_all(clients)) == {aiops.StepResult(1, True, 256)}
    assert (weights == -127.5).all()


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/a/b\n", {"a/b/memory.max": "max\n", "a/memory.max": "1000\n"}, 1000),
        ("0::/seen/from/outside\n", {"memory.max": "2000\n"}, 2000),
        ("2:cpu:/c\n1:memory:/a\n", {"memory/a/memory.limit_in_bytes": "3000\n"}, 3000),
        ("1:memory:/\n", {"memory/memory.limit_in_bytes": f"{2**63 - 4096}\n"}, physical_bytes()),
        ("nonsense", {}, physical_bytes()),
    ],
)
def test_the_default_memory_is_the_tightest_cgroups(tmp_path, cgroup, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": cgroup, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == expected
