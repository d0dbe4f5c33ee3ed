"""Many tables in one lookup and one gradient, through real servers."""

import asyncio

import numpy as np
import pytest

import aiops
from aiops.client import fetches
from aiops.client.channel import Channel
from tests.support import Proxy, step_all

TABLES = {
    "adagrad": (32, aiops.Adagrad(lr=0.1), {}),
    "adam": (5, aiops.Adam(lr=0.1), {"ttl_steps": 2}),
    "ftrl": (32, aiops.FTRL(lr=0.1, l1=0.01), {"min_count": 2}),
    "momentum": (70, aiops.SGD(lr=0.1, momentum=0.5, dampening=0.5), {}),
    "rowwise": (9, aiops.RowwiseAdagrad(lr=0.1), {"init": aiops.Uniform(-1, 1)}),
}
IDS = np.arange(3000)


async def with_tables(team, size=1, tables=TABLES, **options):
    clients = await team(size, **options)
    for client in clients:
        for name, (dim, optimizer, settings) in tables.items():
            await client.create_table(name, dim, optimizer, **settings)
    return clients


def plain(*names, dim=8):
    return dict.fromkeys(names, (dim, aiops.SGD(lr=1), {"init": aiops.Zeros()}))


def ones(ids, dim=8):
    return aiops.SelectedRows(ids, np.ones((len(ids), dim), np.float32))


@pytest.fixture(params=[False, True], ids=["near", "far"])
def far(request, monkeypatch):
    """Takes sockets on loopback for ones across a network."""
    monkeypatch.setattr(fetches, "is_far", lambda each: request.param and not each.shares_memory)
    return request.param


@pytest.mark.parametrize("compression", [None, "bf16"])
async def test_unlike_tables_train_together_as_each_does_alone(team, job, compression, far):
    async def train(names, shards, transport):
        tables, options = {name: TABLES[name] for name in names}, {"compression": compression}
        options |= {"shards": shards, "transport": transport, "job": f"{job}{names}{shards}"}
        clients = await with_tables(team, 2, tables, **options)
        for step in range(4):
            for client in clients:
                ids = {
                    name: np.random.default_rng([step, client.rank, len(name)]).integers(
                        9000, size=6000
                    )
                    for name in names
                    if (step, name) != (1, "adam")
                }
                if ids:
                    batch, bags = await client.pull_batch(ids), [aiops.Bags()] * len(ids)
                    gradient = batch.gradient(bags, batch.pool(bags) - 1)
                    await client.send_grads(dict.fromkeys(ids, gradient))
            await step_all(clients)
        return {name: await clients[0].digest(name) for name in names}

    alone = {name: (await train([name], 1, "tcp"))[name] for name in TABLES}
    assert await train([*TABLES], 2, "tcp") == await train([*TABLES], 3, "shm") == alone


@pytest.fixture
def ops(monkeypatch):
    """The lookups and pushes of tables that any client sends."""
    sent, send = [], Channel.send

    def watched(self, messages, **options):
        sent.extend(each.op for each in messages if each.op.endswith("_ids"))
        send(self, messages, **options)

    monkeypatch.setattr(Channel, "send", watched)
    return sent


async def test_only_a_network_gets_a_batch_in_small_parts(team, ops, far):
    (client,) = await with_tables(team, tables=plain("t", dim=100), shards=1, transport="tcp")
    await client.send_grad("t", aiops.SelectedRows(IDS, await client.pull_rows("t", IDS) + 1))
    await client.step()
    parts = 3 if far else 1
    assert ops == ["pull_ids"] * parts + ["push_ids"] * parts
    assert (await client.pull_rows("t", IDS) == -1).all()


@pytest.mark.parametrize("mode", [aiops.Sync(), aiops.Async()], ids=["Sync", "Async"])
async def test_a_step_is_one_message_for_each_shard_and_direction(team, ops, mode):
    (client,) = await with_tables(team, mode=mode)
    for name, rows in (await client.pull_many(dict.fromkeys(TABLES, IDS[:100]))).items():
        for _ in range(20):
            await client.send_grad(name, aiops.SelectedRows(IDS[:100], rows))
    await client.step()
    await client.flush()
    assert ops == ["pull_ids"] * 2 + ["push_ids"] * 2


@pytest.mark.parametrize("mode", [aiops.Sync(), aiops.Async()], ids=["Sync", "Async"])
async def test_a_batch_is_sent_for_some_tables_added_to_and_discarded(team, mode):
    (client,) = await with_tables(team, tables=plain("a", "b", "c"), mode=mode)
    batch = await client.pull_batch([("a", IDS), ("b", IDS), ("a", IDS[::-1]), ("c", IDS)])
    gradient = batch.gradient([aiops.Bags()] * 4, np.ones((len(IDS), 32)))
    await client.send_grads({"a": gradient, "b": gradient.divided(4), "c": gradient})
    await client.send_grads({"a": ones(IDS), "b": gradient.selected_rows("b")})
    await client.discard_grads("c")
    await client.step(grad_scale=2)
    await client.flush()
    rows = await client.pull_many(dict.fromkeys("abc", IDS))
    assert [np.unique(rows[name]).tolist() for name in "abc"] == [[-1.5], [-0.625], [0]]
    assert not batch.values.any()  # Its memory was not used again meanwhile.


async def test_a_nan_is_blamed_on_its_own_table_and_sender(team):
    first, second = await with_tables(team, 2, plain("a", "b"))
    (bad := ones(IDS)).values[5, 0] = np.nan
    await first.send_grads({"a": ones(IDS), "b": bad})
    await second.send_grads({"a": ones(IDS), "b": ones(IDS)})
    error, result = await asyncio.gather(first.step(), second.step(), return_exceptions=True)
    assert (type(error), result.applied) == (aiops.NonFinite, True)
    assert "'b'" in str(error)
    assert "'a'" not in str(error)
    rows = await first.pull_many({"a": [4, 5], "b": [4, 5]})
    assert (rows["a"][:, 0].tolist(), rows["b"][:, 0].tolist()) == ([-1, -1], [-1, -0.5])


@pytest.mark.parametrize("edit", ["delete", "assign", "replace"])
async def test_rows_that_move_between_the_lookup_and_the_gradient_are_found_again(team, edit):
    (client,) = await with_tables(team, tables=plain("t"))
    await client.assign_rows("t", IDS[:2000], ones(IDS[:2000]).values)
    await client.pull_rows("t", IDS)
    if edit == "delete":  # Other ids then take their rows.
        await client.delete_rows("t", IDS[:1000])
        await client.assign_rows("t", -1 - IDS[:1000], 5 * ones(IDS[:1000]).values)
    elif edit == "assign":
        await client.assign_rows("t", IDS[2000:], 3 * ones(IDS[2000:]).values)
    else:
        await client.assign_state(
            "t", {"ids": IDS[::-1], "values": IDS[:, None] + np.zeros(8, "f4")}
        )
    before = (await client.pull_state(["t"]))["t"]
    await client.send_grad("t", ones(IDS))
    await client.step()
    expected = dict.fromkeys(IDS.tolist(), 0) | dict(
        zip(before["ids"], before["values"][:, 0], strict=True)
    )
    after = (await client.pull_state(["t"]))["t"]
    found = dict(zip(after["ids"], after["values"][:, 0], strict=True))
    assert found == {id: value - (id >= 0) for id, value in expected.items()}


@pytest.mark.parametrize("transport", ["tcp", "shm"])
async def test_prefetched_rows_have_all_that_the_step_has_changed(team, far, transport):
    tables = plain("a") | plain("b", dim=3) | {"c": (4, aiops.SGD(lr=1), {"ttl_steps": 1})}
    first, second = clients = await with_tables(team, 2, tables, transport=transport)
    wanted = [("a", IDS), ("b", IDS[::2]), ("c", IDS[:50]), ("a", IDS[:9])]
    for step in range(3):
        await first.prefetch_batch(wanted)
        await first.pull_rows("b", IDS)  # Any early rows have been read by now.
        await second.assign_rows("a", [7 + step], np.full((1, 8), 9))
        await second.delete_rows("b", [2 * step])
        grads = {"a": ones(IDS[step::5]), "b": ones(IDS, 3), "c": ones(IDS[step : step + 1], 4)}
        await second.send_grads(grads)
        await step_all(clients)
        fresh = await second.pull_batch(wanted)
        batch = await first.pull_batch(wanted[:: -1 if step == 1 else 1])
        for at in range(4):
            np.testing.assert_array_equal(batch.rows(3 - at if step == 1 else at), fresh.rows(at))


async def test_across_a_network_only_changed_rows_follow_the_step(connect, servers, far):
    with Proxy(servers[0]) as proxy:
        client = await connect(at=[proxy.address], transport="tcp")
        await client.create_table("t", 256, aiops.SGD(lr=1), init=aiops.Zeros())
        await client.prefetch_rows("t", IDS)
        await client.pull_rows("t", [0])
        await client.send_grad("t", ones(IDS[::10], 256))
        before = (await client.stats())["bytes_received"]
        proxy.cut()
        await client.step()
        rows = await client.pull_rows("t", IDS)
        share = ((await client.stats())["bytes_received"] - before) / rows.nbytes
        assert share == pytest.approx(0.1 if far else 1, abs=0.02)
        assert rows[:, 0].tolist() == [-(id % 10 == 0) for id in IDS.tolist()]
        await client.delete_job()


async def test_prefetches_without_a_step_pile_up_on_neither_side(team, far):
    (client,) = await with_tables(team, tables=plain("t"), transport="tcp", shards=1)
    waiting = []
    for _ in range(2):
        for start in range(100):
            await client.prefetch_rows("t", IDS + start)
        await client.pull_rows("t", [0])
        waiting.append(len(client._state.cluster.arbiter._requests))
    assert waiting == [4 * far] * 2
    assert len(client._state.tables.lookups._prefetches) == 64
    await client.send_grad("t", ones(IDS))
    await client.step()
    assert (await client.pull_rows("t", IDS + 99))[[0, -1], 0].tolist() == [-1, 0]


async def test_a_dropped_prefetch_never_writes_into_a_later_lookup(team):
    first, second = clients = await with_tables(team, 2, plain("a", "b"), transport="shm")
    await first.assign_rows("a", IDS, ones(IDS).values)
    await first.prefetch_rows("a", IDS)
    pending = await first.commit()  # Its rows are written once the other has stepped too.
    first._state.tables.lookups.forget(first._state.parameters.known_table("a"))
    later = first._state.tables.lookups.buffers.take(8 * len(IDS))
    later[:] = 7
    await asyncio.gather(pending.wait(), second.step())
    await step_all(clients)
    assert (later == 7).all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
async def test_the_repeated_rows_of_a_registered_array_travel_once(team, dtype):
    (client,) = await team(1, {"w": np.zeros((5000, 16), dtype)}, transport="tcp")
    rng, expected = np.random.default_rng(0), np.zeros((5000, 16), dtype)
    rows, values = rng.integers(500, size=4000) * 10, rng.normal(size=(4000, 16)).astype(dtype)
    values.flags.writeable = False
    await client.send_grad("w", aiops.SelectedRows(rows, values))
    await client.step()
    np.add.at(expected, rows, values)
    np.testing.assert_array_equal(client.w["w"], -expected)
    assert (await client.stats())["gradient_bytes"] < values.nbytes / 6


async def test_mistakes_are_named(team):
    (client,) = await with_tables(team, tables=plain("a", "b"))
    batch, bags = await client.pull_batch([("a", [1, 2]), ("a", [3])]), aiops.Bags
    for call, words in [
        (lambda: batch.pool([bags(), bags()]), "has 2 bags, and feature 1, of table 'a', has 1"),
        (lambda: batch.pool([bags([0, 3]), bags()]), r"span its 2 ids; got \[0 3\]"),
        (lambda: batch.pool([bags([2, 9, 4]), bags([0, 0, 1])]), "never fall"),
        (lambda: batch.pool([bags([0.0, 2.0]), bags()]), "at least one integer"),
        (lambda: batch.pool([bags([0, 2], [1]), bags()]), r"shape \(2,\), one for each id"),
        (lambda: batch.pool([bags([0, 2]), None]), "takes Bags for each"),
        (lambda: batch.pool([bags()]), "has 2 features"),
        (lambda: batch.gradient([bags([0, 2]), None], np.ones((1, 8))), r"\(1, 16\), got \(1, 8\)"),
        (lambda: batch.rows(2), "feature"),
    ]:
        with pytest.raises(aiops.Error, match=words):
            call()
    for call, words in [
        (client.send_grad("b", batch), "no rows of table 'b'"),
        (client.pull_batch({}), "at least one entry"),
        (client.pull_batch(["a"]), "pairs"),
        (client.prefetch_batch({"a": [0.5]}), "must be integers"),
    ]:
        with pytest.raises(aiops.Error, match=words):
            await call
