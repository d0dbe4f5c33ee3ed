"""Tables through real servers."""

import asyncio

import numpy as np
import pytest
import torch

import aiops
from aiops.spawn import ServerProcess
from tests.support import step_all

DIM = 8
IDS = np.array([2**31, 2**63 - 1, -1, 0, -(2**63), 2**32, 7, 12345])


async def with_table(team, size=1, optimizer=None, table=(), **options):
    clients = await team(size, **options)
    for client in clients:
        await client.create_table("t", DIM, optimizer or aiops.SGD(lr=1), **dict(table))
    return clients


def ones(ids):
    return aiops.SelectedRows(ids, np.ones((*np.shape(ids), DIM), np.float32))


@pytest.mark.parametrize(
    ("ours", "theirs", "mode"),
    [
        (aiops.SGD(lr=0.1), torch.optim.SGD, aiops.Sync(eager=True)),
        (aiops.SGD(lr=0.1), torch.optim.SGD, aiops.Sync(max_grad_norm=0.5)),
        (aiops.Adagrad(lr=0.1), torch.optim.Adagrad, aiops.Sync()),
        (aiops.Adam(lr=0.1), torch.optim.SparseAdam, aiops.Sync()),
    ],
)
async def test_it_equals_torch_and_has_the_same_bits_on_1_and_3_servers(team, ours, theirs, mode):
    results = []
    for shards in (1, 3):
        clients = await with_table(
            team, 2, ours, shards=shards, mode=mode, job=f"{ours}{mode}{shards}"
        )
        first = torch.from_numpy(await clients[0].pull_rows("t", IDS))
        embedding = torch.nn.Embedding.from_pretrained(first, freeze=False, sparse=True)
        optimizer, rng = theirs(embedding.parameters(), lr=0.1), np.random.default_rng(0)
        for step in range(6):
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] = lr = 0.1 / (1 + step)
            for client in clients:
                await client.set_hyperparameters(lr=lr)
                places = rng.integers(len(IDS), size=(2, 2))
                rows = await client.pull_rows("t", IDS[places])
                await client.send_grad("t", aiops.SelectedRows(IDS[places], 2 * (rows - 1)))
                ((embedding(torch.from_numpy(places)) - 1).square().sum() / 2).backward()
            await step_all(clients)
            if mode.max_grad_norm:
                embedding.weight.grad *= 0.5 / embedding.weight.grad.to_dense().norm()
            with torch.sparse.check_sparse_tensor_invariants():
                optimizer.step()
        results.append(await clients[1].pull_rows("t", IDS))
        np.testing.assert_allclose(results[-1], embedding.weight.detach(), atol=1e-5)
    np.testing.assert_allclose(*results, rtol=0, atol=1e-6 if mode.max_grad_norm else 0)


@pytest.mark.parametrize("compression", [None, "int8"])
@pytest.mark.parametrize("mode", [aiops.Sync(), aiops.Async()], ids=["Sync", "Async"])
async def test_two_trainers_update_the_same_ids_and_lose_nothing(team, mode, compression):
    table = {"init": aiops.Zeros()}
    clients = await with_table(team, 2, table=table, mode=mode, compression=compression)
    ids = np.concatenate([IDS, IDS, np.arange(20_000, 60_000)])  # Several messages for each shard.

    async def train(client):
        for _ in range(5):
            for _ in range(10):
                await client.send_grad("t", ones(IDS[:1]))
            await client.discard_grads("t")
            await client.send_grad("t", ones(ids))
            await client.step(grad_scale=2)
        await client.send_grad("t", ones(ids))
        await client.step(skip=True)
        await client.flush()

    await asyncio.gather(*map(train, clients))
    unit = -2.5 if isinstance(mode, aiops.Sync) else -5
    rows = await clients[0].pull_rows("t", ids)
    np.testing.assert_allclose(rows[:16], 2 * unit, rtol=1e-6)
    np.testing.assert_allclose(rows[-1000:], unit, rtol=1e-6)


async def test_rows_are_set_counted_iterated_and_deleted_and_reads_make_none(team, connect):
    (client,), reader = await with_table(team, shards=3), await connect(3, readonly=True)
    first = await reader.pull_rows("t", IDS)
    assert len(np.unique(first[:, 0])) == len(IDS)
    assert (await reader.count_rows("t"), await reader.names()) == (0, ["t"])
    ids = np.random.default_rng(0).integers(-(2**63), 2**63, 150_000)
    values = np.random.default_rng(1).normal(size=(len(ids), DIM)).astype(np.float32)
    await client.assign_rows("t", ids, values)
    await client.assign_rows("t", [7, 7], [[1] * DIM, [2] * DIM])
    assert (await reader.pull_rows("t", 7) == 2).all()
    assert await client.delete_rows("t", [7, 7, 8]) == 1
    np.testing.assert_array_equal(await reader.pull_rows("t", IDS), first)
    assert await reader.count_rows("t") == len(ids)
    found, rows = map(np.concatenate, zip(*[c async for c in reader.scan_rows("t")], strict=True))
    np.testing.assert_array_equal(rows[found.argsort()], values[ids.argsort()])


async def test_ids_of_any_type_and_several_names_at_once(team):
    (client,) = await with_table(team)
    await client.create_table("u", 3, init=aiops.Uniform(1, 2))
    await client.register("w", np.arange(6.0).reshape(3, 2))
    expected = await client.pull_rows("t", [[5, -1]])
    for ids in (np.array([[5, -1]], np.int8), [[5, 2**64 - 1]], torch.tensor([[5, -1]]).int()):
        np.testing.assert_array_equal(await client.pull_rows("t", ids), expected)
    out = np.zeros((DIM, 2), np.float32).T
    await client.pull_rows("t", np.array([5, 2**64 - 1], np.uint64), out=out)
    np.testing.assert_array_equal(out, expected[0])
    rows = await client.pull_many({"u": [], "w": [2], "t": [[5, -1]]})
    np.testing.assert_equal(rows, {"u": np.empty((0, 3)), "w": [[4, 5]], "t": expected})


@pytest.mark.parametrize("mode", [aiops.Sync(), aiops.Async(staleness=0)], ids=["Sync", "Async"])
async def test_prefetched_rows_are_fresh_and_cost_no_request(team, mode):
    clients = await with_table(team, 2, mode=mode)
    first, ids = clients[0], np.arange(5000)
    for assigned in (False, False, True):
        await first.prefetch_rows("t", ids)
        await clients[1].send_grad("t", ones(ids))
        await step_all(clients)
        if assigned:
            await clients[1].assign_rows("t", [3], np.ones((1, DIM)))
            await asyncio.gather(*(client.barrier() for client in clients))
        before = (await first.stats())["bytes_sent"]
        rows = await first.pull_rows("t", ids)
        asked = (await first.stats())["bytes_sent"] - before > ids.nbytes
        assert asked == assigned
        np.testing.assert_array_equal(rows, await clients[1].pull_rows("t", ids))


async def test_a_flush_outdates_what_was_prefetched(team):
    (client,) = await with_table(team, table={"init": aiops.Zeros()}, mode=aiops.Async())
    await client.prefetch_rows("t", IDS)
    await client.send_grad("t", ones(IDS))
    await client.step()
    await client.flush()
    assert (await client.pull_rows("t", IDS) == -1).all()


@pytest.mark.parametrize("mode", [aiops.Sync(), aiops.Async(merge_wait=9)], ids=["Sync", "Async"])
async def test_occurrences_count_towards_admission(team, mode):
    (client,) = await with_table(team, table={"min_count": 3}, mode=mode)
    for ids in ([1, 1, 2, 3], [1, 2]):
        await client.send_grad("t", ones(ids))
        await client.step()
    await client.flush()
    assert [list(ids) async for ids, _ in client.scan_rows("t")] == [[1]]


@pytest.mark.parametrize("mode", [aiops.Sync(), aiops.Async()], ids=["Sync", "Async"])
async def test_a_row_with_nan_is_left_out(team, mode):
    (client,), grad = await with_table(team, table={"init": aiops.Zeros()}, mode=mode), ones(IDS)
    grad.values[0, 0] = np.nan
    await client.send_grad("t", grad)

    async def finish():
        await client.step()
        await client.flush()

    with pytest.raises(aiops.NonFinite, match="'t'"):
        await finish()
    await client.flush()
    assert list((await client.pull_rows("t", IDS)).sum(axis=1)) == [0] + [-DIM] * 7


async def test_mistakes_are_named_and_change_nothing(team, connect):
    (client,) = await with_table(team)
    await client.register("w", np.zeros((2, DIM)))
    local = await connect(job="tables in Geo", mode=aiops.Geo())
    for call, words in [
        (client.pull_rows("t", [1.0]), "must be integers"),
        (
            client.send_grad("t", aiops.SelectedRows([1], np.ones((1, 3)))),
            r"\(1, 8\), got \(1, 3\)",
        ),
        (client.send_grad("t", np.ones(DIM)), "SelectedRows"),
        (client.assign_rows("t", [1, 2], [[0] * DIM, [np.inf] * DIM]), "none was set"),
        (client.create_table("t", 4, aiops.SGD(lr=1)), "dim 8, got 4"),
        (client.create_table("w", 4), "'w' is a parameter"),
        (client.register("t", np.zeros(3)), "'t' is a table"),
        (client.register("v", np.zeros(3), aiops.FTRL()), "for tables"),
        (client.pull("t"), "scan_rows"),
        (client.count_rows("w"), "for tables"),
        (client.pull_rows("nobody", [1]), "'nobody'"),
        (local.create_table("t", 4), "Geo"),
    ]:
        with pytest.raises(aiops.Error, match=words):
            await call
    await client.step()
    assert await client.count_rows("t") == 0


def test_a_table_that_outgrows_the_server_is_refused_and_the_job_goes_on():
    with (
        ServerProcess(["--max-memory", "64M"]) as server,
        aiops.connect_blocking(server.wait_until_ready()) as client,
    ):
        client.create_table("t", 256, aiops.SGD(lr=1), init=aiops.Zeros())
        values = np.ones((5000, 256), np.float32)

        def fill():
            for start in range(0, 100_000, 5000):
                client.send_grad("t", aiops.SelectedRows(np.arange(start, start + 5000), values))
                client.step()

        with pytest.raises(aiops.LimitExceeded, match="'t'"):
            fill()
        client.send_grad("t", aiops.SelectedRows([0], values[:1]))
        client.step()
        assert client.pull_rows("t", [0, 1])[:, 0].tolist() == [-2, -1]
        count = sum(len(ids) for ids, _ in client.scan_rows("t"))
        assert count // 5000 == client.step_count - 2


@pytest.fixture(scope="module")
def cramped():
    """A server with 16 MiB."""
    with ServerProcess(["--max-memory", "16M"]) as server:
        yield server.wait_until_ready()


async def reserved_bytes(client, address):
    return (await client.stats())["servers"][address]["server"]["reserved_bytes"]


@pytest.mark.parametrize("mode", [aiops.Sync(), aiops.Async()], ids=str)
async def test_a_large_gradient_keeps_no_room_whether_it_is_refused_or_not(connect, cramped, mode):
    client = await connect(at=[cramped], mode=mode)
    await client.create_table("t", DIM, aiops.SGD(lr=1), init=aiops.Zeros())

    async def push(count):
        await client.send_grad("t", ones(np.arange(count)))
        await client.step()
        await client.flush()

    before = await reserved_bytes(client, cramped)
    for count in (400_000, 150_000):  # The second fits, and its rows do not.
        with pytest.raises(aiops.LimitExceeded, match="'t'"):
            await push(count)
        assert (await client.count_rows("t"), await reserved_bytes(client, cramped)) == (0, before)
    await push(60_000)
    assert (await client.pull_rows("t", np.arange(60_000)) == -1).all()
    assert await reserved_bytes(client, cramped) - before < 60_000 * (4 * DIM + 40)
    await client.delete_job()


@pytest.mark.parametrize("roomy", [0, 1])
async def test_a_refused_assignment_sets_no_row_on_any_server(connect, cramped, servers, roomy):
    client = await connect(at=[cramped, *servers[:roomy]])
    await client.create_table("t", DIM)
    await client.create_table("bounded", DIM, max_rows=1000)
    ids = np.arange(800_000)
    values = ones(ids).values
    await client.assign_rows("t", ids[:200_000], 2 * values[:200_000])
    digest, before = await client.digest("t"), await reserved_bytes(client, cramped)
    with pytest.raises(aiops.LimitExceeded, match="'t'"):
        await client.assign_rows("t", ids, values)
    assert await client.digest("t") == digest
    assert await reserved_bytes(client, cramped) <= before
    await client.assign_rows("t", ids[:200_000], values[:200_000])  # These need no new room.
    assert await client.digest("t") != digest
    await client.drop("t")
    await client.assign_rows("bounded", ids, values)  # These push each other out.
    assert await client.count_rows("bounded") == 1000
    await client.delete_job()


@pytest.mark.parametrize("assigned", [False, True])
async def test_an_id_that_has_gone_is_counted_anew(team, assigned):
    (client,) = await with_table(team, table={"min_count": 3, "ttl_steps": 1})

    async def rows_after(*ids):
        await client.send_grad("t", ones(np.array(ids)))
        await client.step()
        return await client.count_rows("t")

    assert await rows_after(7, 7) == 0
    if assigned:  # Its row then expires.
        await client.assign_rows("t", [7], ones([7]).values)
    else:
        assert await client.delete_rows("t", [7]) == 0
    assert [await rows_after(8), await rows_after(7, 7), await rows_after(7)] == [0, 0, 1]


async def test_a_step_of_many_slices_is_exact_on_any_number_of_servers(team):
    rng = np.random.default_rng(0)
    ids = [rng.permutation(300_000)[:200_000] for _ in range(2)]
    values = rng.integers(-99, 99, (2, 200_000, DIM)).astype(np.float32)
    expected = np.zeros((300_000, DIM), np.float32)
    for some, rows in zip(ids, values, strict=True):
        expected[some] -= rows / 2
    for shards in (1, 3):
        options = {"arrays": {"w": 0 * expected}, "shards": shards, "job": f"slices{shards}"}
        clients = await team(2, **options)
        for client, some, rows in zip(clients, ids, values, strict=True):
            await client.create_table("t", DIM, aiops.SGD(lr=1), init=aiops.Zeros())
            for name in ("t", "w"):
                await client.send_grad(name, aiops.SelectedRows(some, rows))
        await step_all(clients)
        assert np.array_equal(await clients[0].pull_rows("t", np.arange(300_000)), expected)
        assert np.array_equal(clients[1].w["w"], expected)
