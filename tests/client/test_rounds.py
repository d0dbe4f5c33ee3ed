"""What a Sync step computes."""

import asyncio

import numpy as np
import pytest
import torch

import aiops
from aiops import SelectedRows
from tests.support import MIB, eventually, step_all

pytestmark = pytest.mark.both_transports

BIG = (4096, 256)  # In float32, 16 blocks of 256 rows.


def zeros(shape=BIG):
    return np.zeros(shape, "f4")


def full(value, shape=BIG):
    return np.full(shape, value, "f4")


def assert_all_hold(clients, name, expected):
    for client in clients:
        assert (client.w[name] == expected).all()


async def test_the_mean_is_applied_and_reported(team):
    a, b = clients = await team(2, {"w": zeros()})
    await a.send_grad("w", full(1))
    await a.send_grad("w", full(2))
    await b.send_grad("w", full(5))
    assert await step_all(clients) == [aiops.StepResult(step=1, applied=True, trainers=2)] * 2
    assert_all_hold(clients, "w", -4)
    assert a.step_count == 1


@pytest.mark.parametrize("split", [False, True])
async def test_repeated_rows_are_summed_then_updated_once(team, split):
    a, b = clients = await team(2, {"w": zeros((10, 2))}, aiops.Adagrad(lr=1))
    await a.send_grad("w", SelectedRows([3, 7], full(1, (2, 2))))
    await (b if split else a).send_grad("w", SelectedRows([3], full(1, (1, 2))))
    await step_all(clients)
    assert_all_hold(clients, "w", -np.isin(np.arange(10), [3, 7])[:, None].astype("f4"))


async def test_more_repeats_than_the_parameter_has_rows(team):
    (client,) = await team(1, {"w": zeros((4, 8))})
    await client.send_grad("w", SelectedRows(np.arange(400_000) % 2, full(1, (400_000, 8))))
    await client.step()
    assert client.w["w"][:, 0].tolist() == [-200_000, -200_000, 0, 0]


@pytest.mark.parametrize("rows", [[], [5, 6]])
async def test_no_rows_or_all_on_one_of_four_servers(team, rows):
    (client,) = await team(1, {"w": full(1)}, aiops.SGD(lr=1, weight_decay=1), shards=4)
    await client.send_grad("w", SelectedRows(rows, zeros((len(rows), 256))))
    await client.step()
    assert np.flatnonzero(client.w["w"][:, 0] != 1).tolist() == rows
    assert np.array_equal(await client.pull("w"), client.w["w"])


async def test_only_the_changed_rows_come_back(team):
    a, b = clients = await team(2, {"w": zeros()})
    before = (await b.stats())["bytes_received"]
    await a.send_grad("w", SelectedRows([4095, 0], full(2, (2, 256))))
    await step_all(clients)
    assert (await b.stats())["bytes_received"] - before < 5000
    assert b.w["w"].sum() == -512


@pytest.mark.parametrize("same_trainer", [False, True])
async def test_a_dense_gradient_makes_the_round_dense(team, same_trainer):
    a, b = clients = await team(2, {"w": full(4)}, aiops.SGD(lr=1, weight_decay=0.5))
    await a.send_grad("w", SelectedRows([1, 4000, 1], full(2, (3, 256))))
    await (a if same_trainer else b).send_grad("w", full(2))
    await step_all(clients)
    expected = full(1)
    expected[1], expected[4000] = -1, 0
    assert_all_hold(clients, "w", expected)


async def test_two_heads_and_a_layer_that_nobody_used(team):
    names = ["left", "right", "unused"]
    clients = await team(2, dict.fromkeys(names, np.ones(3)), aiops.AdamW(lr=0.1))
    params = {name: torch.ones(3, dtype=torch.float64) for name in names}
    optimizer = torch.optim.AdamW(params.values(), lr=0.1)
    for step, used in enumerate([names[:2]] * 3 + [names[1:]], 1):
        optimizer.zero_grad()
        for client, name in zip(clients, used, strict=True):
            await client.send_grad(name, np.full(3, step))
            params[name].grad = torch.full((3,), step / 2, dtype=torch.float64)
        await step_all(clients)
        optimizer.step()
        for name in names:
            np.testing.assert_allclose(clients[1].w[name], params[name].numpy(), rtol=1e-12)


async def train_randomly(team, shards, job, **options):
    arrays = {"dense": zeros(), "sparse": zeros(), "mixed": zeros(), "small": zeros(5)}
    clients = await team(3, arrays, aiops.Adam(lr=0.1), shards=shards, job=job, **options)
    order = np.random.default_rng(shards)
    for step in range(3):
        for rank in order.permutation(3):
            rng = np.random.default_rng([step, rank])
            rows = SelectedRows(rng.integers(0, 4096, 3000), rng.normal(size=(3000, 256)))
            dense = rng.random(BIG, "f4") - 0.5
            grads = dense, rows, dense if rank == 1 else rows, dense[0, :5]
            for name, grad in zip(arrays, grads, strict=True):
                await clients[rank].send_grad(name, grad)
        await step_all(clients)
    return {b"".join(array.tobytes() for array in client.w.values()) for client in clients}


async def test_the_bits_do_not_depend_on_servers_timing_or_placement(team, job):
    results = await train_randomly(team, 1, job)
    results |= await train_randomly(team, 3, job + "b", dispatcher="hash")
    results |= await train_randomly(team, 4, job + "c", mode=aiops.Sync(eager=True))
    assert len(results) == 1


async def test_one_trainers_skip_drops_the_step_for_all(team):
    a, b = clients = await team(2, {"w": zeros()}, aiops.Adagrad(lr=1))
    await a.send_grad("w", full(np.inf))
    await b.send_grad("w", full(100))
    results = await asyncio.gather(a.step(skip=True), b.step())
    assert results == [aiops.StepResult(1, False, 2)] * 2
    assert_all_hold(clients, "w", 0)
    await a.send_grad("w", full(1))
    await step_all(clients)
    assert_all_hold(clients, "w", -1)


async def test_each_trainer_has_its_own_grad_scale(team):
    a, b = clients = await team(2, {"w": zeros(), "rows": zeros()})
    for client, value in ((a, 8), (b, 3072)):
        await client.send_grad("w", full(value))
        await client.send_grad("rows", SelectedRows(range(4096), full(value)))
    await asyncio.gather(a.step(grad_scale=8), b.step(grad_scale=1024))
    assert_all_hold(clients, "w", -2)
    assert_all_hold(clients, "rows", -2)


@pytest.mark.parametrize("arrived", [False, True])
async def test_discarded_gradients_never_count(team, arrived):
    (client,) = await team(1, {"w": zeros(), "rows": zeros(), "kept": zeros(3)})
    for _ in range(5):
        for name in ("w", "rows", None):
            await client.send_grad("w", full(100))
            await client.send_grad("rows", SelectedRows(range(4096), full(100)))
            if arrived:
                await client.assign("w", client.w["w"])  # Queued behind them, and answered.
            await client.discard_grads(name)
        await client.send_grad("kept", full(1, 3))
        await client.send_grad("w", full(100))
        await client.discard_grads("w")
        await client.send_grad("w", full(1))
        await client.step()
    assert_all_hold([client], "w", -5)
    assert_all_hold([client], "kept", -5)
    assert_all_hold([client], "rows", 0)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("max_norm", [1.0, 1e6])
async def test_the_global_norm_is_clipped_as_in_torch(team, shards, max_norm):
    mode, rng = aiops.Sync(max_grad_norm=max_norm), np.random.default_rng(0)
    shapes = {"w": (1024, 300), "rows": (1024, 300), "bias": (3,)}
    clients = await team(2, {k: np.zeros(v) for k, v in shapes.items()}, mode=mode, shards=shards)
    params = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
    for step in range(4):
        for name, param in params.items():
            grads = rng.normal(size=(2, *param.shape))
            param.grad = torch.from_numpy(grads.mean(axis=0) / 4)
            for client, grad in zip(clients, grads, strict=True):
                sparse = SelectedRows(range(1024), grad)
                await client.send_grad(name, sparse if name == "rows" else grad)
        await step_all(clients, grad_scale=4, skip=step == 1)
        if step != 1:
            torch.nn.utils.clip_grad_norm_(params.values(), max_norm)
            torch.optim.SGD(params.values(), lr=1).step()
    await step_all(clients)  # Nothing sent: the norm is zero.
    for name, param in params.items():
        np.testing.assert_allclose(clients[1].w[name], param.numpy(), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("eager", [False, True])
async def test_a_learning_rate_holds_from_exactly_that_step_for_that_parameter(team, eager):
    clients = await team(2, {"frozen": zeros(), "free": zeros()}, mode=aiops.Sync(eager=eager))
    for step in range(1, 6):
        for client in clients:
            if step == 3 and client.rank == 1:
                await client.set_hyperparameters("frozen", lr=0)
            for name in client.w:
                await client.send_grad(name, full(1))
        await step_all(clients)
    assert_all_hold(clients, "frozen", -2)
    assert_all_hold(clients, "free", -5)


async def test_the_lowest_calling_rank_sets_a_hyperparameter(team):
    clients = await team(3, {"w": zeros()})
    await clients[0].send_grad("w", full(3))
    for rank, lr in ((2, 100), (1, 50), (1, np.float32(4)), (2, 200)):
        await clients[rank].set_hyperparameters(lr=lr)
    await step_all(clients)
    assert_all_hold(clients, "w", -4)


async def test_weights_change_only_inside_step_and_flush(team):
    a, b = clients = await team(2, {"w": zeros(), "v": zeros()})
    for client in clients:
        await client.send_grad("w", full(1))
    waiting = asyncio.create_task(a.step())
    await b.assign("v", full(7))
    assert (await b.pull("v") == 7).all()
    assert not b.w["w"].any()
    assert not b.w["v"].any()
    await b.flush()
    assert (b.w["v"] == 7).all()
    assert not b.w["w"].any()
    await asyncio.gather(waiting, b.step())
    assert_all_hold(clients, "w", -1)
    assert_all_hold(clients, "v", 7)


async def test_copy_frees_the_gradient_at_once_and_step_frees_a_borrowed_one(team):
    (client,) = await team(1, {"w": zeros((8 * MIB,))})
    grad = full(1, 8 * MIB)
    await client.send_grad("w", grad, copy=True)
    grad[:] = 2
    await client.send_grad("w", grad)
    await client.step()
    grad[:] = 100
    assert (await client.pull("w") == -3).all()


async def test_a_gradient_may_be_another_parameters_array(team):
    (client,) = await team(1, {"a": full(1, 8 * MIB), "b": full(3, 8 * MIB)})
    await client.send_grad("a", client.w["b"])
    await client.send_grad("b", client.w["a"])
    await client.step()
    assert_all_hold([client], "a", -2)
    assert_all_hold([client], "b", 2)


async def test_eager_updates_come_back_before_step(team):
    a, b = clients = await team(2, {"w": zeros(), "half": zeros()}, mode=aiops.Sync(eager=True))
    await a.send_grad("half", full(2))
    for client in clients:
        await client.send_grad("w", full(1))
    await eventually(lambda: (a.w["w"] == -1).all() and (b.w["w"] == -1).all())
    assert not a.w["half"].any()
    for refused in (
        a.send_grad("w", full(1)),
        a.discard_grads(),
        a.step(skip=True),
        a.step(grad_scale=2),
        a.set_hyperparameters(lr=0),
    ):
        with pytest.raises(aiops.InvalidArgument, match="eager"):
            await refused
    with pytest.raises(aiops.InvalidArgument, match="eager"):
        aiops.Sync(max_grad_norm=1, eager=True)
    await step_all(clients)
    assert_all_hold(clients, "w", -1)
    assert_all_hold(clients, "half", -1)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("mode", [aiops.Sync(), aiops.Sync(1e9), aiops.Sync(eager=True)], ids=str)
async def test_a_non_finite_block_counts_as_not_sent(team, bad, sparse, mode):
    a, b = clients = await team(2, {"w": zeros(), "fine": zeros(3)}, mode=mode)
    spoiled = full(2)
    spoiled[1500, 7] = bad
    for client, grad in ((a, spoiled), (b, full(4))):
        await client.send_grad("w", SelectedRows(range(4096), grad) if sparse else grad)
        await client.send_grad("fine", full(1, 3))
    error, result = await asyncio.gather(a.step(), b.step(), return_exceptions=True)
    assert isinstance(error, aiops.NonFinite)
    assert "'w'" in str(error)
    assert "fine" not in str(error)
    assert result.step == a.step_count == 1
    expected = full(-3)
    expected[1280:1536] = -2
    assert_all_hold(clients, "w", expected)
    assert (await step_all(clients))[0].step == 2


@pytest.mark.parametrize("sparse", [False, True])
async def test_a_rejected_block_does_not_advance_its_optimizer(team, sparse):
    (client,) = await team(1, {"w": zeros()}, aiops.Adam(lr=1), shards=1)
    spoiled = full(1)
    spoiled[0, 0] = np.nan
    for grad in (spoiled, full(1)):
        await client.send_grad("w", SelectedRows(range(4096), grad) if sparse else grad)
        await asyncio.gather(client.step(), return_exceptions=True)
    np.testing.assert_allclose(client.w["w"][[0, 255, 256], 0], [-1, -1, -2], rtol=1e-5)


@pytest.mark.parametrize(("dtype", "huge"), [("f4", 3e38), ("f2", 6e4)])
async def test_an_update_that_overflows_never_reaches_the_weights(team, dtype, huge):
    (client,) = await team(1, {"w": np.zeros(2, dtype)}, aiops.SGD(lr=2, momentum=0.5))
    await client.send_grad("w", np.array([huge, 1], dtype))
    with pytest.raises(aiops.NonFinite, match="update of 'w' overflowed"):
        await client.step()
    await client.send_grad("w", np.ones(2, dtype))
    await client.step()
    assert client.w["w"].tolist() == [-2, -5]


async def test_jobs_on_the_same_servers_are_independent(team, job):
    (a,), (b,) = await team(1, {"w": zeros()}), await team(1, {"w": full(5, 2)}, job=job + "b")
    await a.send_grad("w", full(1))
    await b.send_grad("w", full(2, 2))
    await step_all([a, b])
    assert_all_hold([a], "w", -1)
    assert_all_hold([b], "w", 3)


async def test_registering_again_keeps_the_steps_gradients_in_hand(team):
    (client,) = await team(1, {"w": zeros(), "v": zeros()})
    for name in ("w", "v"):
        await client.send_grad(name, full(1))
        client.w[name] = full(9)
        await client.register(name, client.w[name], aiops.SGD(lr=1))
    await client.discard_grads("w")
    await client.send_grad("v", full(2))
    await client.step()
    assert_all_hold([client], "w", 0)
    assert_all_hold([client], "v", -3)


@pytest.mark.parametrize("shards", [1, 2])
async def test_nothing_is_applied_when_the_norm_overflows(team, shards):
    clients = await team(2, {"w": zeros(1), "v": zeros(1)}, mode=aiops.Sync(1), shards=shards)
    for client, sign in zip(clients, (1, -1), strict=True):
        await client.send_grad("w", full(sign * 3e38, 1))
        await client.send_grad("v", full(1e6, 1))
    for error in await asyncio.gather(
        *(c.step(grad_scale=1e-3) for c in clients), return_exceptions=True
    ):
        assert "'w', 'v' overflowed" in str(error)
    assert_all_hold(clients, "v", 0)


async def test_an_unregistered_array_is_left_alone(team):
    a, b = clients = await team(2, {"w": zeros()})
    for client in clients:
        await client.send_grad("w", full(2))
    await b.unregister("w")
    await step_all(clients)
    assert_all_hold([a], "w", -1)
    assert_all_hold([b], "w", 0)
