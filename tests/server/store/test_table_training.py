import numpy as np
import pytest
import torch

from aiops import optim
from aiops.optim import FTRL, SGD, Adagrad, Adam, RMSprop, RowwiseAdagrad, optimizers
from aiops.protocol.tables import Normal, TableSpec
from tests.kernels.reference import CASES, Reference
from tests.server.store.sharded import EDGE_IDS, Sharded, contents, random_ids

DIM = 19
IDS = np.concatenate([EDGE_IDS, random_ids(np.random.default_rng(0), 44)])
EACH_KIND = [SGD(0.1, 0.9), Adagrad(), RMSprop(), Adam(), RowwiseAdagrad(), FTRL(l1=0.3)]


def make(optimizer, shards=3, **options):
    return Sharded(TableSpec("t", DIM, optimizer, Normal(1.0), **options), shards)


def batches(steps=12):
    """Places in IDS, and gradients. Some batches leave shards without a row."""
    rng = np.random.default_rng(1)
    for step in range(steps):
        places = rng.integers(len(IDS), size=1 if step % 3 == 0 else 40)
        yield places, rng.normal(size=(len(places), DIM)).astype("f4")


def dense(places, values):
    grad = np.zeros((len(IDS), DIM))
    np.add.at(grad, places, values)
    return grad


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(SGD, torch.optim.SGD), (Adagrad, torch.optim.Adagrad), (Adam, torch.optim.SparseAdam)],
)
def test_training_equals_a_sparse_torch_embedding(ours, theirs):
    table = make(ours(lr=0.05))
    embedding = torch.nn.Embedding.from_pretrained(
        torch.from_numpy(table.pull(IDS)), freeze=False, sparse=True
    )
    optimizer = theirs(embedding.parameters(), lr=0.05)
    for places, targets in batches():
        table.step((IDS[places], table.pull(IDS[places]) - targets))
        optimizer.zero_grad()
        error = embedding(torch.from_numpy(places)) - torch.from_numpy(targets)
        (error.square().sum() / 2).backward()
        optimizer.step()
    np.testing.assert_allclose(table.pull(IDS), embedding.weight.detach(), atol=1e-5)


@pytest.mark.parametrize(("kind", "options"), CASES, ids=str)
def test_the_five_optimizers_match_numpy(kind, options):
    optimizer = getattr(optim, kind)(**options)
    table = make(optimizer)
    reference = Reference(optimizer, table.pull(IDS))
    for places, values in batches():
        table.step((IDS[places], values))
        reference.step(dense(places, values), np.unique(places))
    np.testing.assert_allclose(table.pull(IDS), reference.weights, atol=1e-4)


def test_momentum_can_be_switched_on():
    table, later = make(SGD(lr=0.1)), SGD(lr=0.2, momentum=0.9, dampening=0.5)
    table.step((IDS, np.ones((len(IDS), DIM), "f4")))
    table.tune(later)
    reference = Reference(later, table.pull(IDS))
    for places, values in batches():
        table.step((IDS[places], values))
        reference.step(dense(places, values), np.unique(places))
        table = table.reloaded(2)
    np.testing.assert_allclose(table.pull(IDS), reference.weights, atol=1e-5)


@pytest.mark.parametrize(
    "o", [RowwiseAdagrad(), RowwiseAdagrad(0.1, 0.2, 0.3, 0.4, 0.5, maximize=True)], ids=str
)
def test_rowwise_adagrad_matches_numpy(o):
    table = make(o)
    w, sums = table.pull(IDS).astype("f8"), np.full((len(IDS), 1), o.initial_accumulator_value)
    for step, (places, values) in enumerate(batches()):
        table.step((IDS[places], values))
        at = np.unique(places)
        g = dense(places, values)[at] * (-1 if o.maximize else 1) + o.weight_decay * w[at]
        sums[at] += (g * g).mean(axis=1, keepdims=True)
        w[at] -= o.lr / (1 + step * o.lr_decay) * g / (np.sqrt(sums[at]) + o.eps)
    np.testing.assert_allclose(table.pull(IDS), w, atol=1e-5)
    assert table.tables[0].scan(0, 9, saving=True)[0]["sum"].shape == (9, 1)


@pytest.mark.parametrize(
    "o", [FTRL(), FTRL(0.5, l1=1, l2=0.3, beta=0.5), FTRL(l1=0.5, beta=0, maximize=True)], ids=str
)
def test_ftrl_matches_the_published_algorithm(o):
    table = make(o)
    w = table.pull(IDS).astype("f8")
    z, n = -w * o.beta / o.lr, np.zeros_like(w)
    for places, values in batches():
        table.step((IDS[places], values))
        at = np.unique(places)
        g = dense(places, values)[at] * (-1 if o.maximize else 1)
        z[at] += g - (np.sqrt(n[at] + g * g) - np.sqrt(n[at])) / o.lr * w[at]
        n[at] += g * g
        moved = (np.sign(z[at]) * o.l1 - z[at]) / ((o.beta + np.sqrt(n[at])) / o.lr + o.l2)
        w[at] = np.where(abs(z[at]) <= o.l1, 0, moved)
    np.testing.assert_allclose(table.pull(IDS), w, atol=1e-5)
    assert np.array_equal(table.pull(IDS) == 0, w == 0)
    assert (w == 0).any() == (o.l1 > 0)


def test_ftrl_goes_on_from_assigned_rows_and_rests_while_lr_is_zero():
    table, ones = make(FTRL(l1=0.1, l2=0.1), shards=1), np.ones((len(IDS), DIM), "f4")
    table.step((IDS, ones))
    table.tables[0].assign(IDS, ones * 7)
    table.step((IDS, ones * 0))
    table.tune(FTRL(lr=0.0, l1=0.1, l2=0.1))
    table.step((IDS, ones))
    np.testing.assert_allclose(table.pull(IDS), 7, rtol=1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("optimizer", EACH_KIND, ids=str)
def test_nothing_non_finite_reaches_rows_or_state(optimizer, bad):
    (table,), grad = make(optimizer, shards=1).tables, np.ones((len(IDS), DIM), "f4")
    grad[3, 5] = bad
    assert not table.update(IDS, grad, divisor=0.5)
    assert all(np.isfinite(array).all() for array in table.scan(0, 99, saving=True)[0].values())


def train(table, seeds):
    pool = random_ids(np.random.default_rng(0), 60_000)
    for seed in seeds:
        rng = np.random.default_rng(seed)
        each = [pool[rng.zipf(1.05, 6000) % len(pool)] for _ in range(3)]
        table.step(*((ids, table.pull(ids) + rng.random((1, DIM), "f4")) for ids in each))
    return table


@pytest.mark.parametrize(
    ("optimizer", "limits"),
    [
        *((optimizer, {}) for optimizer in EACH_KIND[3:]),
        (Adam(), {"min_count": 2, "ttl_steps": 3, "max_candidates": 1}),  # Buckets overflow.
    ],
    ids=str,
)
def test_the_same_bits_on_any_shards_and_across_a_checkpoint(optimizer, limits):
    alone = train(make(optimizer, 1, **limits), range(7))
    moved = train(train(make(optimizer, 2, **limits), range(4)).reloaded(3), range(4, 7))
    assert contents(*alone.tables) == contents(*moved.tables)
    assert min(table.count() for table in moved.tables) > 1000


def test_a_checkpoint_keeps_the_order_of_eviction():
    table = train(make(Adagrad(), 2, max_rows=20_000), range(3))
    assert len(contents(*table.reloaded(3).tables)) <= 20_000
    copy = table.reloaded(2)
    assert contents(*train(table, [3]).tables) == contents(*train(copy, [3]).tables)
    assert len(contents(*table.tables)) == 20_000


@pytest.mark.parametrize("optimizer", [RowwiseAdagrad(), FTRL()], ids=str)
def test_a_table_optimizer_is_refused_for_a_parameter(optimizer):
    optimizers.refuse_if_for_tables("w", Adagrad())
    with pytest.raises(TypeError, match="is for tables, and 'w' is a parameter"):
        optimizers.refuse_if_for_tables("w", optimizer)
