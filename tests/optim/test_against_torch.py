"""Three trainers and two servers, for 20 steps, against one process."""

import inspect

import numpy as np
import pytest
import torch

import aiops
from tests.kernels.reference import CASES, Reference
from tests.support import step_all
from wire import BFLOAT16

STEPS = 20
cases = pytest.mark.parametrize(("kind", "options"), CASES, ids=str)


def two_blocks(dtype):
    return np.random.default_rng(0).normal(size=(16384 // np.dtype(dtype).itemsize + 1, 128))


def assert_all_hold(clients, expected, tolerance):
    np.testing.assert_allclose(clients[0].w["w"], expected, rtol=tolerance, atol=tolerance)
    assert all(client.w["w"].tobytes() == clients[0].w["w"].tobytes() for client in clients)


@cases
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-11)])
async def test_dense(team, kind, options, dtype, tolerance):
    start, rng = two_blocks(dtype).astype(dtype), np.random.default_rng(1)
    clients = await team(3, {"w": start}, getattr(aiops, kind)(**options))
    param = torch.tensor(start)
    optimizer = getattr(torch.optim, kind)([param], **options)
    # Away from zero, where an adaptive rule would magnify rounding.
    noise = (rng.random((3, start.size + STEPS), dtype) + 1) * rng.choice(
        [-1, 1], start.size + STEPS
    )
    for step in range(STEPS):
        grads = noise[:, step : step + start.size].astype(dtype).reshape(3, *start.shape)
        for client, grad in zip(clients, grads, strict=True):
            await client.send_grad("w", grad)
        await step_all(clients)
        param.grad = torch.from_numpy((grads[0] + grads[1] + grads[2]) / 3)
        optimizer.step()
    assert_all_hold(clients, param.numpy(), tolerance)


def torch_with_the_same_sparse_rule(kind, options, param):
    if options.keys() & {"momentum", "weight_decay", "amsgrad"} or kind in ("RMSprop", "AdamW"):
        return None
    return getattr(torch.optim, kind.replace("Adam", "SparseAdam"))([param], **options)


@cases
async def test_sparse(team, kind, options):
    start, rng = two_blocks("f8"), np.random.default_rng(1)
    clients = await team(3, {"w": start}, ours := getattr(aiops, kind)(**options))
    reference, param = Reference(ours, start), torch.tensor(start)
    optimizer = torch_with_the_same_sparse_rule(kind, options, param)
    for step in range(STEPS):
        # Every third step leaves one server without rows, and it must count that step too.
        rows = rng.choice([*range(20), *range(2020, 2049)][: 20 if step % 3 else None], (3, 15))
        values = rng.normal(size=(3, 15, 128))
        for client, ids, part in zip(clients, rows, values, strict=True):
            await client.send_grad("w", aiops.SelectedRows(ids, part))
        await step_all(clients)
        mean, touched = np.zeros_like(start), np.unique(rows)
        np.add.at(mean, rows, values / 3)
        reference.step(mean, touched)
        if optimizer is not None:
            with torch.sparse.check_sparse_tensor_invariants():
                param.grad = torch.sparse_coo_tensor(touched[None], mean[touched], start.shape)
                optimizer.step()
    assert_all_hold(clients, reference.weights, 1e-9)
    if optimizer is not None:
        assert_all_hold(clients, param.numpy(), 1e-9)


@pytest.mark.parametrize("dtype", [np.dtype("f2"), BFLOAT16], ids=str)
@pytest.mark.parametrize("kind", ["SGD", "Adagrad", "RMSprop", "Adam", "AdamW"])
async def test_16_bit_weights_have_float32_masters_and_sums(team, kind, dtype):
    rng = np.random.default_rng(0)
    start = rng.normal(size=(50, 8)).astype(dtype)
    clients = await team(3, {"w": start}, optimizer := getattr(aiops, kind)(lr=1e-3))
    reference = Reference(optimizer, start)
    for step in range(STEPS):
        grads = (rng.random((3, 2, 50, 8)) + 0.1).astype(dtype)
        for client, pair in zip(clients, grads, strict=True):
            for grad in (pair[0], pair[1].astype("f4") if step % 3 else pair[1]):
                sparse = aiops.SelectedRows(range(50), grad)
                await client.send_grad("w", sparse if step % 2 else grad)
        await step_all(clients)
        reference.step(grads.astype("f8").sum(axis=(0, 1)) / 3, np.arange(50) if step % 2 else None)
    # A step is smaller than the spacing of most weights, so without masters few would move.
    assert (clients[0].w["w"] == reference.weights.astype(dtype)).mean() > 0.99


@pytest.mark.parametrize("kind", ["SGD", "Adagrad", "RMSprop", "Adam", "AdamW"])
def test_argument_names_order_and_defaults_are_torchs(kind):
    ours = inspect.signature(getattr(aiops, kind)).parameters
    theirs = dict(inspect.signature(getattr(torch.optim, kind)).parameters)
    for name in ("params", "foreach", "fused", "capturable", "differentiable"):
        theirs.pop(name, None)
    assert [(p.name, p.default) for p in ours.values()] == [
        (p.name, p.default) for p in theirs.values()
    ]


async def test_momentum_switched_on_later(team):
    (client,) = await team(1, {"w": np.zeros(2)}, aiops.SGD(lr=0.1, dampening=0.5))
    param = torch.zeros(2, dtype=torch.float64)
    optimizer = torch.optim.SGD([param], lr=0.1, dampening=0.5)
    for momentum in (0, 0, 0.9, 0.8, 0, 0.5):
        optimizer.param_groups[0]["momentum"], param.grad = momentum, torch.ones_like(param)
        optimizer.step()
        await client.set_hyperparameters(momentum=momentum)
        await client.send_grad("w", np.ones(2))
        await client.step()
        np.testing.assert_allclose(client.w["w"], param.numpy())


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: aiops.SGD(lr=-1), ValueError, "lr of SGD must be at least 0.*-1"),
        (lambda: aiops.SGD(lr=float("nan")), ValueError, "nan"),
        (lambda: aiops.SGD(lr="0.1"), TypeError, "must be a number, got str"),
        (lambda: aiops.Adam(learning_rate=1), TypeError, "no setting 'learning_rate'; it has lr"),
        (lambda: aiops.SGD(nesterov=True), ValueError, "momentum above 0"),
        (lambda: aiops.Adam(betas=(0.9, 1)), ValueError, "below 1, got 1"),
        (lambda: aiops.Adam(betas=0.9), TypeError, "pair"),
        (lambda: aiops.RMSprop(centered="no"), TypeError, "True or False"),
        (lambda: aiops.RMSprop(alpha=1.5), ValueError, "alpha.*1.5"),
    ],
)
def test_nonsense_settings_are_refused(make, kind, words):
    with pytest.raises(kind, match=words) as raised:
        make()
    assert isinstance(raised.value, aiops.Error)
