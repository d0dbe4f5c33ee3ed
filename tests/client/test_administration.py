"""An admin client, and the memory that rows take and give back."""

import numpy as np
import pytest

import aiops
from aiops.spawn import ServerProcess
from tests.support import MIB, RawClient, eventually, memory_of


async def table_bytes(client):
    return sum(each["table_bytes"] for each in (await client.stats())["servers"].values())


def gradient(ids, dim):
    return aiops.SelectedRows(ids, np.ones((len(ids), dim), "f4"))


async def test_it_edits_a_running_job_and_has_no_part_in_its_rounds(connect, tmp_path):
    trainer, admin = await connect(), await connect(admin=True)
    await trainer.register("w", w := np.zeros(3, "f4"), aiops.SGD(lr=1))
    await trainer.create_table("t", 2, aiops.SGD(lr=1), init=aiops.Zeros())
    await admin.assign("w", [1, 2, 3], wait=False)
    await admin.assign_rows("t", [1, 2, 3], np.full((3, 2), 9, "f4"))
    assert await admin.delete_rows("t", [2, 7]) == 1
    await trainer.send_grad("t", gradient([1, 2], 2))
    assert ((await trainer.step()).trainers, w.tolist(), admin.rank) == (1, [1, 2, 3], None)
    assert (await admin.pull_rows("t", [1, 2, 3]))[:, 0].tolist() == [8, -1, 9]
    await admin.save(tmp_path)
    with pytest.raises(aiops.InvalidArgument, match="rank 0"):
        await admin.drop("t")
    for call in (admin.step, lambda: admin.load(tmp_path), lambda: admin.create_table("u", 2)):
        with pytest.raises(aiops.InvalidArgument, match="an admin client cannot"):
            await call()
    await trainer.unregister("t")
    await admin.drop("t")
    assert (await trainer.names(), await table_bytes(admin)) == (["w"], 0)
    await admin.delete_job()
    with pytest.raises(aiops.JobDeleted):
        await trainer.step()


async def test_a_reader_still_cannot_write(connect, servers, job):
    await (await connect(shards=1)).create_table("t", 2)
    with pytest.raises(aiops.InvalidArgument, match="admin=True"):
        await (await connect(shards=1, readonly=True)).delete_rows("t", [1])
    with pytest.raises(aiops.InvalidArgument, match="leave one out"):
        await connect(readonly=True, admin=True)
    with RawClient(servers[0]).hello(job) as raw:
        raw.ask("observe", servers=[raw.id])
        raw.send("delete_job")
        assert "only a trainer" in raw.last_words()


async def test_it_stays_an_admin_when_its_server_restarts(durable, connect):
    server = durable("a")
    await (await connect(at=server.address)).create_table("t", 2)
    admin = await connect(at=server.address, admin=True)
    await server.restart()
    await admin.assign_rows("t", [1], np.ones((1, 2), "f4"))
    assert await admin.count_rows("t") == 1


async def test_deleted_and_dropped_rows_give_their_memory_back(connect, own_server):
    client, ids = await connect(at=own_server.address, transport="tcp"), np.arange(500_000)
    await client.create_table("t", 32, aiops.Adam())
    empty = memory_of(own_server.pid, "VmRSS")
    await client.assign_rows("t", ids, np.ones((len(ids), 32), "f4"))
    charged, resident = await table_bytes(client), memory_of(own_server.pid, "VmRSS") - empty
    await client.delete_rows("t", ids[ids % 5 > 0])
    assert await table_bytes(client) < 0.21 * charged
    await eventually(lambda: memory_of(own_server.pid, "VmRSS") - empty < 0.3 * resident)
    await client.drop("t")
    await eventually(lambda: memory_of(own_server.pid, "VmRSS") - empty < 0.1 * resident)


@pytest.mark.parametrize(
    "optimizer", [aiops.Adam(), aiops.SGD(1, 0.9), aiops.RowwiseAdagrad()], ids=str
)
async def test_giving_memory_back_changes_no_result(connect, job, optimizer):
    """The reference holds a scan open, which keeps its rows where they are."""
    clients = packed, reference = [await connect(job=f"{job} {n}") for n in range(2)]
    rng = np.random.default_rng(0)
    for client in clients:
        await client.create_table("t", 3, optimizer, max_rows=40_000, ttl_steps=6)
        await client.assign_rows("t", [0], np.ones((1, 3), "f4"))
    await anext(scan := reference.scan_rows("t"))
    for _ in range(8):
        ids, gone = rng.integers(80_000, size=30_000), rng.integers(80_000, size=90_000)
        gradients = aiops.SelectedRows(ids, rng.normal(size=(len(ids), 3)).astype("f4"))
        for client in clients:
            await client.send_grad("t", gradients)
            await client.step()
            await client.delete_rows("t", gone[: len(gone) // (1 + client.step_count % 3 * 9)])
        np.testing.assert_equal(*[await client.pull_state(["t"]) for client in clients])
    assert await table_bytes(packed) < await table_bytes(reference)
    await scan.aclose()


async def test_a_scan_that_deletes_as_it_goes_sees_each_row_once(connect):
    client, ids, seen = await connect(), np.arange(100_000), []
    await client.create_table("t", 64)
    await client.assign_rows("t", ids, np.ones((len(ids), 64), "f4"))
    full = await table_bytes(client)
    async for some, _ in client.scan_rows("t"):
        seen += some.tolist()
        await client.delete_rows("t", some[some % 10 > 0])
    assert sorted(seen) == ids.tolist()

    async def has_shrunk():
        return await table_bytes(client) < 0.12 * full

    await eventually(has_shrunk)


@pytest.mark.parametrize("mode", [aiops.Sync(), aiops.Async()], ids=str)
async def test_a_full_server_trains_its_rows_and_refuses_only_new_ones(connect, mode):
    with ServerProcess(["--max-memory", "32M"]) as server:
        client = await connect(at=server.wait_until_ready(), mode=mode)
        await client.create_table("t", 64, aiops.SGD(lr=1), init=aiops.Zeros())

        async def fill():
            for start in range(0, MIB, 100):
                await client.assign_rows("t", np.arange(100) + start, np.zeros((100, 64), "f4"))

        async def train(ids):
            await client.send_grad("t", gradient(ids, 64))
            await client.step()
            await client.flush()

        with pytest.raises(aiops.LimitExceeded):
            await fill()
        old, new = np.arange(1000), -1 - np.arange(1000)
        with pytest.raises(aiops.LimitExceeded, match="table 't' needs"):
            await train(np.stack([old, new], 1).ravel())
        await train(old)
        assert (await client.pull_rows("t", old) == -2).all()
        assert not (await client.pull_rows("t", new[100:])).any()
        await client.delete_rows("t", np.arange(1000, 20_000))
        await train(new)
        assert (await client.pull_rows("t", new)).all()
        await client.close()


async def test_expired_rows_give_their_memory_back_unasked(connect):
    await (client := await connect()).create_table("t", 16, aiops.SGD(), ttl_steps=2)
    await client.assign_rows("t", np.arange(200_000), np.ones((200_000, 16), "f4"))
    full = await table_bytes(client)
    for _ in range(2):
        await client.send_grad("t", gradient([1, 2], 16))
        await client.step()

    async def has_shrunk():
        return await table_bytes(client) < 0.02 * full

    await eventually(has_shrunk)
    assert await client.count_rows("t") == 2


async def test_deleting_a_job_that_is_not_there_raises(connect):
    with pytest.raises(aiops.JobNotFound):
        await (await connect(admin=True)).delete_job()
