"""Many gradients in one call, and the packs that small ones travel in."""

import asyncio
import random

import numpy as np
import pytest
import torch

import aiops
from aiops import SelectedRows
from tests.support import eventually, step_all

pytestmark = pytest.mark.both_transports

# More than two packs of small parameters on each of two shards, and a few large ones.
SHAPES = {f"w{n}": (1 + n * 97 % 2048, 4) for n in range(160)}
SHAPES |= {"just large": (8193, 1), "large": (40_000, 4), "scalar": (), "empty": (0, 3)}
OPTIMIZERS = [
    ("Adam", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.5}),
]


def optimizer_of(name):
    return OPTIMIZERS[[*SHAPES].index(name) % len(OPTIMIZERS)]


def gradients(step, rank):
    """Each trainer leaves out other parameters in each step, so step counts drift apart."""
    rng = np.random.default_rng([step, rank])
    grads = {name: rng.normal(size=shape).astype("f4") for name, shape in SHAPES.items()}
    return {name: grads[name] for name in reversed(grads) if rng.random() < 0.7}


async def train(connect, *, singly=False, **options):
    clients = [await connect(rank=rank, world_size=2, **options) for rank in range(2)]
    replicas = [{name: np.ones(shape, "f4") for name, shape in SHAPES.items()} for _ in clients]
    for client, arrays in zip(clients, replicas, strict=True):
        for name, array in arrays.items():
            kind, settings = optimizer_of(name)
            await client.register(name, array, getattr(aiops, kind)(**settings))
    for step in range(3):
        for rank, client in enumerate(clients):
            await client.set_hyperparameters(lr=0.1 / (1 + step))
            if singly:
                for name, grad in gradients(step, rank).items():
                    await client.send_grad(name, grad)
            else:
                await client.send_grads(gradients(step, rank))
        await step_all(clients)
    first, second = ({name: each.tobytes() for name, each in r.items()} for r in replicas)
    assert first == second
    return first


def train_with_torch(max_norm):
    weights = {name: torch.ones(shape) for name, shape in SHAPES.items()}
    optimizers = [
        getattr(torch.optim, optimizer_of(name)[0])([each], **optimizer_of(name)[1])
        for name, each in weights.items()
    ]
    for step in range(3):
        both = [gradients(step, rank) for rank in range(2)]
        for name, each in weights.items():
            sent = [torch.as_tensor(grads[name]) for grads in both if name in grads]
            each.grad = sum(sent) / 2 if sent else None
        if max_norm is not None:
            torch.nn.utils.clip_grad_norm_(weights.values(), max_norm)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
            optimizer.step()
    return weights


@pytest.mark.parametrize("max_norm", [None, 50.0])
async def test_many_gradients_train_as_torch_does(connect, max_norm):
    found = await train(connect, mode=aiops.Sync(max_grad_norm=max_norm))
    for name, expected in train_with_torch(max_norm).items():
        values = np.frombuffer(found[name], "f4")
        np.testing.assert_allclose(values, expected.ravel(), atol=1e-5, err_msg=name)


async def test_the_bits_depend_on_neither_the_calls_nor_the_servers_nor_eagerness(connect, job):
    expected = await train(connect, shards=1, singly=True)
    assert await train(connect, shards=3, job=job + "b") == expected
    assert await train(connect, shards=4, job=job + "c", mode=aiops.Sync(eager=True)) == expected


@pytest.mark.parametrize("seed", range(3))
async def test_repeats_discards_rows_and_dtypes_in_any_order_add_up(team, seed):
    choose, dtypes = random.Random(seed), ["f4", "f8", "f2", "f4"]
    arrays = {f"w{n}": np.zeros((1000, 4), dtypes[n % 4]) for n in range(40)}
    (client,) = await team(1, arrays)
    for _ in range(3):
        sums = {name: np.zeros((1000, 4)) for name in arrays}
        for _ in range(12):
            grads = {}
            for name in choose.sample([*arrays], choose.choice([1, 3, 30])):
                value, dtype = choose.randint(1, 5), choose.choice([arrays[name].dtype, "f4"])
                if choose.random() < 0.1:
                    grads[name] = SelectedRows([7], np.full((1, 4), value, dtype))
                    sums[name][7] += value
                else:
                    grads[name] = np.full((1000, 4), value, dtype)
                    sums[name] += value
            await client.send_grads(grads)
            await client.discard_grads(name := choose.choice([*grads]))
            sums[name][:] = 0
        await client.step()
        for name, array in arrays.items():
            array -= sums[name]
            assert np.array_equal(client.w[name], array), name


@pytest.mark.parametrize("mode", [aiops.Sync(), aiops.Sync(1e9), aiops.Async()], ids=str)
async def test_nan_in_a_pack_costs_only_its_own_parameter(team, mode):
    (client,) = await team(1, dict.fromkeys("abc", np.zeros(3)), mode=mode, shards=1)
    await client.send_grads({"a": np.ones(3), "b": np.array([1, np.nan, 1]), "c": np.ones(3)})

    async def finish():
        await client.step()
        await client.flush()

    with pytest.raises(aiops.NonFinite, match=r"gradient of 'b' "):
        await finish()
    await client.flush()
    assert [client.w[name].tolist() for name in "abc"] == [[-1] * 3, [0] * 3, [-1] * 3]


@pytest.mark.parametrize("eager", [False, True])
async def test_if_one_gradient_is_refused_none_is_sent(team, eager):
    ones, mode = np.ones(3), aiops.Sync(eager=eager)
    (client,) = await team(1, dict.fromkeys("abc", np.zeros(3)), mode=mode)
    with pytest.raises(aiops.Mismatch, match=r"'b' must have shape \(3,\), got \(4,\)"):
        await client.send_grads({"a": ones, "b": np.ones(4)})
    with pytest.raises(aiops.UnknownName, match="'d'"):
        await client.send_grads({"a": ones, "d": ones})
    with pytest.raises(aiops.InvalidType, match="takes a dict"):
        await client.send_grads([("a", ones)])
    await client.send_grads({"c": ones})
    if eager:
        with pytest.raises(aiops.InvalidArgument, match="a second"):
            await client.send_grads({"a": ones, "c": ones})
        await eventually(client.w["c"].all)
    await client.step()
    assert [client.w[name][0] for name in "abc"] == [0, 0, -1]


@pytest.mark.parametrize("mode", [aiops.Sync(eager=True), aiops.Async(), aiops.Geo()], ids=str)
async def test_gradients_may_be_replicas_or_copied(team, mode):
    (client,) = await team(
        1, {"a": np.full(3, 1.0), "b": np.full(3, 5.0), "c": np.zeros(3)}, mode=mode
    )
    await client.send_grads({"a": client.w["b"], "b": client.w["a"]})
    await client.send_grads({"c": (grad := np.ones(3))}, copy=True)
    grad[:] = 9
    await client.step()
    await client.flush()
    assert [client.w[name][0] for name in "abc"] == [-4, 4, -1]


async def test_a_pack_reaches_each_trainer_with_just_what_it_has_bound(team):
    a, b = clients = await team(2, dict.fromkeys("xyz", np.zeros(3)), shards=1)
    await b.register("x", strided := np.zeros(6)[::2], aiops.SGD(lr=1))
    await b.register("z", shared := b.empty(3, np.float64), aiops.SGD(lr=1))
    await b.unregister("y")
    await a.send_grads(dict.fromkeys("xyz", np.full(3, 2.0)))
    await asyncio.gather(*(client.step() for client in clients))
    assert [strided.tolist(), b.w["y"].tolist(), shared.tolist()] == [[-1] * 3, [0] * 3, [-1] * 3]
    assert all((a.w[name] == -1).all() for name in "xyz")
