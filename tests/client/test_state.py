"""Reading and replacing state without a checkpoint, dropping names, and clipping one step."""

import asyncio

import numpy as np
import pytest
import torch

import aiops
from tests.support import Proxy, step_all

SHAPE = (80_000, 8)


def grad(step):
    return np.random.default_rng(step).standard_normal(SHAPE, np.float32)


async def fit(client, steps):
    for step in steps:
        await client.send_grad("w", grad(step))
        await client.step()


def fit_in_torch(optimizer, steps):
    (param,) = optimizer.param_groups[0]["params"]
    for step in steps:
        param.grad = torch.from_numpy(grad(step))
        optimizer.step()
    return optimizer.state[param]


@pytest.mark.parametrize(("kind", "settings"), [("Adam", {}), ("SGD", {"momentum": 0.9})])
@pytest.mark.parametrize("mode", [aiops.Sync(), aiops.Geo(), aiops.DiLoCo()], ids=str)
async def test_optimizer_state_is_torchs_both_ways(connect, kind, settings, mode):
    client, w, param = await connect(mode=mode), np.zeros(SHAPE, np.float32), torch.zeros(SHAPE)
    await client.register("w", w, getattr(aiops, kind)(lr=0.1, **settings))
    local = getattr(torch.optim, kind)([param], lr=0.1, **settings)
    await client.assign_state("w", {**fit_in_torch(local, range(2)), "values": param})
    await fit(client, [2])
    theirs, ours = fit_in_torch(local, [2]), (await client.pull_state(["w"]))["w"]
    for key, value in {**theirs, "values": param}.items():
        np.testing.assert_allclose(ours[key], value, atol=1e-5)
    local.state.clear()
    await client.assign_state("w", {})
    await fit(client, [3])
    fit_in_torch(local, [3])
    np.testing.assert_allclose(w, param, atol=1e-5)


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"exp_avg": np.ones(3)}, "shape"),
        ({"exp_avg": np.full(2, np.nan)}, "NaN"),
        ({"velocity": np.ones(2)}, "velocity"),
        ({"momentum_buffer": np.ones(2)}, "has no state"),
        ({"step": 1.5}, "integer"),
        ([], "dict"),
    ],
)
async def test_a_bad_state_changes_nothing(connect, state, words):
    await (client := await connect()).register("w", np.zeros(2), aiops.Adam())
    await client.send_grad("w", [1, 1])
    await client.step()
    with pytest.raises(aiops.Error, match=words):
        await client.assign_state("w", state)
    assert (await client.pull_state(["w"]))["w"]["step"] == 1


async def test_a_tables_state_goes_on_under_another_name_and_number_of_servers(connect, job):
    ids = np.arange(-30, 30) * 2**57

    async def push(client, name, step):
        chosen = np.random.default_rng(step).choice(ids, 20)
        await client.send_grad(name, aiops.SelectedRows(chosen, np.full((20, 3), step + 1)))
        await client.step()

    clients = {"a": await connect(3), "b": await connect(1, job=f"{job} b")}
    for name, client in clients.items():
        await client.create_table(name, 3, aiops.Adam(lr=0.1), min_count=2, ttl_steps=3)
    await push(clients["b"], "b", 9)
    for step in range(3):
        await push(clients["a"], "a", step)
    assert await clients["a"].digest("a") != await clients["b"].digest("b")
    await clients["b"].assign_state("b", (await clients["a"].pull_state(["a"]))["a"])
    for step in range(3, 6):
        for name, client in clients.items():
            await push(client, name, step)
    np.testing.assert_array_equal(*[await c.pull_rows(name, ids) for name, c in clients.items()])
    assert await clients["a"].digest("a") == await clients["b"].digest("b")


async def test_a_digest_tells_apart_rows_that_are_swapped_or_off_by_a_bit(connect):
    await (client := await connect()).create_table("t", 2)
    rows, found = np.array([[1, 2], [3, 4]], np.float32), {await client.digest("t")}
    variants = rows, rows[::-1], rows[:, ::-1], -rows, np.nextafter(rows, 9), rows * 0
    for values in variants:
        await client.assign_rows("t", [1, 2], values)
        found.add(await client.digest("t"))
    assert len(found) == 1 + len(variants)


async def test_tables_start_from_their_names(connect, job):
    rows = []
    for run, name in enumerate(["users", "users", "items"]):
        await (client := await connect(job=f"{job} {run}")).create_table(name, 4)
        rows.append((await client.pull_rows(name, [1, 2])).tolist())
    assert rows[0] == rows[1] != rows[2]


@pytest.mark.parametrize("eager", [False, True])
async def test_pull_all_gives_one_step_beside_trainers(team, connect, eager):
    arrays = {str(n): np.zeros(4, np.float32) for n in range(12)}
    clients = await team(2, arrays, mode=aiops.Sync(eager=eager))
    reader, done, steps = await connect(readonly=True), asyncio.Event(), set()

    async def run(client):
        while not done.is_set():
            for name in arrays:
                await client.send_grad(name, np.ones(4, np.float32))
            await client.step()
        await client.close()

    training = asyncio.gather(*map(run, clients))
    while len(steps) < 15:
        (step,) = np.unique([*(await reader.pull_all(list(arrays))).values()])
        steps.add(step)
    done.set()
    await training


async def test_a_dropped_name_frees_its_memory_and_can_be_used_again(connect, own_server):
    at = {"at": own_server.address}
    first, second = [await connect(rank=rank, world_size=2, **at) for rank in range(2)]
    reader = await connect(readonly=True, **at)
    for client in (first, second):
        await client.register("w", np.ones(3), aiops.Adam())
        await client.create_table("t", 2, aiops.SGD())
    await reader.pull_many({"w": [0], "t": [0]})
    with pytest.raises(aiops.InvalidArgument, match="rank 1 has it"):
        await first.drop("w")
    await first.send_grad("w", np.ones(3))
    await second.unregister("w")
    await second.unregister("t")
    await first.discard_grads()
    for name in "wt":
        await first.drop(name)
        with pytest.raises(aiops.UnknownName):
            await reader.pull_rows(name, [0])
    assert not (await first.stats())["servers"][own_server.address]["server"]["reserved_bytes"]
    arrays = np.full(5, 4.0), np.zeros(5)
    for client, array in zip((first, second), arrays, strict=True):
        await client.register("w", array, aiops.SGD(lr=1))
        await client.send_grad("w", np.ones(5))
    await step_all([first, second])
    assert [each.tolist() for each in (*arrays, await reader.pull("w"))] == [[3] * 5] * 3


@pytest.mark.parametrize("shards", [1, 3])
async def test_one_trainer_clips_one_step_over_parameters_and_tables(team, shards):
    clients = await team(2, {"w": np.zeros(SHAPE, np.float32)}, shards=shards)
    for client in clients:
        await client.create_table("t", 2, aiops.SGD(lr=1), init=aiops.Zeros())
    mean = [torch.from_numpy(grad(0) + grad(1)) / 2, torch.full((2,), 450.0)]
    params = [torch.zeros_like(each, requires_grad=True) for each in mean]
    for limit in (3.0, None):
        for client in clients:
            await client.send_grad("w", grad(client.rank))
            await client.send_grad("t", aiops.SelectedRows([7], [[300 + 300 * client.rank] * 2]))
        await asyncio.gather(clients[0].step(), clients[1].step(max_grad_norm=limit))
        for param, each in zip(params, mean, strict=True):
            param.grad = each.clone()
        torch.nn.utils.clip_grad_norm_(params, limit or np.inf)
        torch.optim.SGD(params, lr=1).step()
        np.testing.assert_allclose(clients[0].w["w"], params[0].detach(), rtol=1e-4, atol=1e-7)
        np.testing.assert_allclose(
            await clients[0].pull_rows("t", 7), params[1].detach(), rtol=1e-4
        )


@pytest.mark.parametrize("mode", [aiops.Sync(eager=True), aiops.Async(), aiops.DiLoCo()], ids=str)
async def test_a_step_that_cannot_be_clipped_is_refused(connect, mode):
    client = await connect(mode=mode)
    with pytest.raises(aiops.InvalidArgument, match="max_grad_norm"):
        await client.step(max_grad_norm=1)
    assert (await client.step()).step == 1


@pytest.mark.parametrize("call", ["assign", "assign_state"])
async def test_a_cancelled_assignment_leaves_its_array_alone(connect, servers, call):
    with Proxy(servers[0]) as proxy:
        client, value = await connect(at=proxy.address), np.ones(1 << 22, np.float32)
        await client.register("w", value * 0)
        proxy.up.allow(100_000)
        given = value if call == "assign" else {"values": value}
        assigning = asyncio.ensure_future(getattr(client, call)("w", given))
        await proxy.up.until_stalled()
        assigning.cancel()
        await asyncio.wait([assigning])
        value[:] = 77
        proxy.cut()  # So that what has left is sent once more.
        proxy.up.allow()
        await client.stats()
        assert set(np.unique(await client.pull("w"))) == {0, 1}
        await client.delete_job()


async def test_a_name_that_was_refused_is_free_for_a_table(connect):
    with pytest.raises(aiops.NonFinite):
        await (client := await connect()).register("x", np.full(1, np.nan), aiops.SGD())
    await client.create_table("x", 2)
    await client.register("y", np.ones(1))
    assert await client.names() == ["y", "x"]


async def test_a_table_is_read_whole_while_another_client_replaces_it(connect):
    trainer, ids = await connect(1), np.arange(60_000)
    await trainer.create_table("t", 16)
    states = [{"ids": ids[::way], "values": np.full((len(ids), 16), way)} for way in (1, -1)]
    await trainer.assign_state("t", states[0])
    reader = await connect(1, readonly=True)

    async def replace():
        for turn in range(1, 9):
            await trainer.assign_state("t", states[turn % 2])

    replacing = asyncio.ensure_future(replace())
    while not replacing.done():
        state = (await reader.pull_state(["t"]))["t"]
        assert np.array_equal(state["ids"], ids)
        assert len(np.unique(state["values"])) == 1
    await replacing
