"""Tables in PyTorch, against torch's own embeddings with the same first rows."""

import copy
import functools

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import aiops
import aiops.torch
from aiops.torch import (
    DataParallel,
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    ServerOptimizer,
    lookup,
)
from tests.torch.gloo import init_gloo
from tests.torch.models import assert_same

HEIGHT, DIM, STEPS = 12, 4, 5
IDS = torch.arange(HEIGHT) * 0x5851F42D4C957F2D  # What the tables use for torch's 0, 1, 2...
ADAGRAD = {"lr": 0.1, "eps": 0.1}  # With so large an eps, a wrong scale shows.
INIT = aiops.Normal(1.0)
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def first_rows(client, name):
    return torch.from_numpy(client.pull_rows(name, IDS))


def rows_after(client, name):
    client.flush()
    return first_rows(client, name)


def plain(client, name="t", **options):
    return Embedding(name, DIM, aiops.SGD(lr=1), init=aiops.Zeros(), client=client, **options)


def column(client, name="t", ids=(1,)):
    return client.pull_rows(name, list(ids))[:, 0].tolist()


def jagged(lists):
    return torch.nested.nested_tensor([torch.as_tensor(x) for x in lists], layout=torch.jagged)


class Model(nn.Module):
    """One table is looked up twice, and the other pools bags with weights that are learned."""

    def __init__(self, client=None, rows=None):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.weigh = nn.Linear(DIM, 1), nn.Linear(1, 3)
        self.ids = torch.arange(HEIGHT) if client is None else IDS
        if client is None:
            options = {"freeze": False, "sparse": True}
            self.words = nn.Embedding.from_pretrained(rows["words"].clone(), **options)
            self.tags = nn.EmbeddingBag.from_pretrained(rows["tags"].clone(), mode="sum", **options)
        else:
            options = {"optimizer": aiops.Adagrad(**ADAGRAD), "init": INIT, "client": client}
            self.words = Embedding("words", DIM, **options)
            self.tags = EmbeddingBag("tags", DIM, mode="sum", **options)

    def forward(self, step, rank=None):
        places = torch.randint(HEIGHT, (8, 5), generator=torch.Generator().manual_seed(step))
        places = places if rank is None else places.chunk(2)[rank]
        ids, weights = self.ids[places], self.weigh(places[:, :1] / HEIGHT)
        return self.head(self.hidden(ids, weights)).square().mean()

    def hidden(self, ids, weights):
        product = self.words(ids[:, 0]) * self.words(ids[:, 1])
        return product + self.tags(ids[:, 2:], per_sample_weights=weights)


class Collected(Model):
    """The same sums from one collection, in which two features share a table."""

    def __init__(self, client):
        super().__init__(client)
        bag = EmbeddingBag("words", DIM, aiops.Adagrad(**ADAGRAD), init=INIT, client=client)
        self.features = EmbeddingBagCollection({"a": bag, "tags": self.tags, "b": bag})
        self.words = bag

    def hidden(self, ids, weights):
        pooled = self.features(
            {"a": ids[:, 0], "b": ids[:, 1], "tags": (ids[:, 2:], None, weights)}
        )
        return pooled["a"] * pooled["b"] + pooled["tags"]


def reference(rows, steps=range(STEPS)):
    model = Model(rows=rows)
    optimizer = torch.optim.Adagrad(model.parameters(), **ADAGRAD)
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        with torch.sparse.check_sparse_tensor_invariants():
            optimizer.step()
    return dict(model.state_dict())


def train(client, how, scaling=None, store=None, kind=Model):
    """With `scaling`, rank 1 overflows in a table in step 1, and rank 0 in a layer in step 3."""
    model = wrapped = kind(client)
    rows = {name: first_rows(client, name) for name in ("words", "tags")}
    optimizer = torch.optim.Adagrad(model.parameters(), **ADAGRAD)
    scaler = torch.amp.GradScaler("cpu", 1024.0, enabled=scaling is not None)
    if how == "ServerOptimizer":
        optimizer = ServerOptimizer(model, optimizer, client=client)
    elif how == "DataParallel":
        wrapped = DataParallel(model, client=client)
    else:
        init_gloo(store, client.rank)
        wrapped = nn.parallel.DistributedDataParallel(model)
    if scaling:
        model.head.bias.register_hook(lambda g: g / 0 if (step, client.rank) == (3, 0) else g)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = wrapped(step, client.rank)
        if scaling and (step, client.rank) == (1, 1):
            loss = loss + 1e38 * model.words(IDS[:1, None]).tanh().sum()
        scaler.scale(loss).backward()
        if scaling == "unscaled":
            scaler.unscale_(optimizer)
        if how != "ServerOptimizer":
            aiops.torch.step(scaler, client=client)
        scaler.step(optimizer)
        scaler.update()
    if how == "DDP":
        dist.destroy_process_group()
    tables = {f"{name}.weight": rows_after(client, name) for name in rows}
    dense = {key: value.data for key, value in model.named_parameters() if value.numel()}
    return rows, dense | tables, scaler.get_scale()


@pytest.mark.parametrize(
    ("how", "scaling"),
    [
        *[(how, None) for how in ("ServerOptimizer", "DataParallel", "DDP")],
        *[(how, "unscaled") for how in ("ServerOptimizer", "DataParallel", "DDP")],
        ("ServerOptimizer", "scaled"),
    ],
)
@pytest.mark.parametrize("kind", [Model, Collected])
def test_two_trainers_equal_one_process(on_two_trainers, how, scaling, kind, tmp_path):
    results = on_two_trainers(train, how, scaling, tmp_path / "s", kind)
    (rows, first, scale), (_, second, other) = results
    assert_same(first, second, 0)
    assert_same(first, reference(rows, [0, 2, 4] if scaling else range(STEPS)), 1e-5)
    assert scale == other == (256 if scaling else 1)


def test_eager_mode_takes_several_lookups(on_two_trainers):
    (rows, state, _), _ = on_two_trainers(train, "ServerOptimizer", mode=aiops.Sync(eager=True))
    assert_same(state, reference(rows), 1e-5)


def tables_alone(client, how):
    """Rank 1 overflows in step 0, and has no data in step 2."""
    table = model = plain(client)
    scaler = torch.amp.GradScaler("cpu", 1024.0)
    step = functools.partial(aiops.torch.step, scaler)
    if how == "DataParallel":
        model = DataParallel(table, client=client)
    elif how == "ServerOptimizer":
        optimizer = ServerOptimizer(table, torch.optim.SGD([{"params": []}]), client=client)
        step = functools.partial(scaler.step, optimizer)
    for factor in [[1, 1, 1], [1e38, 3, None]][client.rank]:
        if factor:
            scaler.scale(factor * model([1]).sum()).backward()
        step()
        scaler.update()
    return column(client), scaler.get_scale()


@pytest.mark.parametrize("how", ["bare", "DataParallel", "ServerOptimizer"])
def test_a_model_of_tables_alone(on_two_trainers, how):
    assert on_two_trainers(tables_alone, how) == [([-2.5], 512)] * 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])])
@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.parametrize("mode", [None, "sum", "mean", "max", "weighted"])
def test_outputs_and_gradients_equal_torchs(client, device, padding, mode):
    flat = torch.tensor([3, 1, 1, 3, 3, 7, 0, 3, 11, 5], device=device)
    cases = [(flat.view(5, 2), None, False), (flat, [0, 3, 3, 5, 10], False)]
    cases += [(flat, [0, 0, 4, 10], True), (flat[:0], [0, 0], False)]
    cases += [(flat[:0].view(0, 2), None, False)]
    for number, (places, offsets, last) in enumerate(cases):
        name, padding_id = f"t{number}", padding and int(IDS[padding])
        options = (
            {"mode": mode.replace("weighted", "sum"), "include_last_offset": last} if mode else {}
        )
        ours = (EmbeddingBag if mode else Embedding)(
            name, DIM, aiops.SGD(lr=1), init=INIT, padding_idx=padding_id, client=client, **options
        )
        rows = first_rows(client, name)
        theirs = (nn.EmbeddingBag if mode else nn.Embedding)(
            HEIGHT, DIM, padding_idx=padding, sparse=mode != "max", **options
        )
        with torch.no_grad():
            theirs.weight.copy_(rows)[[padding] if padding else []] = 0
        results = []
        for module, ids in (ours, IDS.to(device)[places]), (theirs, places):
            weights = (places + 0.5).requires_grad_() if mode == "weighted" else None
            args = [offsets and torch.tensor(offsets, device=device), weights] if mode else []
            output = module.to(device)(ids, *args)
            (output + 1).square().sum().backward()
            results.append((output, weights.grad if mode == "weighted" else None))
        aiops.torch.step()
        assert_same(*results, 1e-5)
        assert_same(rows_after(client, name), rows - theirs.weight.grad.to_dense().cpu(), 1e-5)
        assert client.count_rows(name) == len(set(places.flatten().tolist()) - {padding})


def beside_torchs(client, kind, **options):
    """A table under SGD, and torch's layer with the same rows for the ids 0 to HEIGHT."""
    theirs = getattr(nn, kind.__name__)(HEIGHT, DIM, **options)
    ours = kind("t", DIM, aiops.SGD(lr=0.5), client=client, **options)
    client.assign_rows("t", torch.arange(HEIGHT), theirs.weight.detach().float())
    return ours, theirs


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Embedding, {"max_norm": 1.5}),
        (Embedding, {"max_norm": 0.8, "norm_type": float("inf"), "sparse": True}),
        (EmbeddingBag, {"max_norm": 2.5, "norm_type": 1, "mode": "max"}),
        (Embedding, {"scale_grad_by_freq": True, "sparse": False}),
        (EmbeddingBag, {"dtype": torch.float64}),
    ],
)
def test_torchs_options_train_as_torchs(client, kind, options):
    torch.manual_seed(0)
    ours, theirs = beside_torchs(client, kind, **options)
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.5)
    for ids in torch.randint(HEIGHT - 2, (3, 4, 3)):
        optimizer.zero_grad()
        outputs = [module(ids) for module in (ours, theirs)]
        assert_same(*outputs, 1e-5)
        sum(output.sin().sum() for output in outputs).backward()
        optimizer.step()
        aiops.torch.step()
    rows = torch.from_numpy(client.pull_rows("t", range(HEIGHT)))
    assert_same(rows, theirs.weight.detach().float(), 1e-5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(Embedding, {}), (EmbeddingBag, {}), (EmbeddingBag, {"mode": "sum", "sparse": True})],
)
def test_jagged_ids_give_torchs_outputs_and_gradients(client, kind, options):
    ours, theirs = beside_torchs(client, kind, **options)
    ids = jagged([[9, 9, 2], [0], [3, 2]])
    weights = torch.nested.nested_tensor_from_jagged(torch.arange(6.0), ids.offsets())
    args = [None, weights] if options else []
    outputs = [module(ids, *args) for module in (ours, theirs)]
    assert outputs[0].shape == outputs[1].shape
    outputs = [output.values() if output.is_nested else output for output in outputs]
    assert_same(*outputs, 1e-6)
    sum(output.sin().sum() for output in outputs).backward()
    aiops.torch.step()
    rows = torch.from_numpy(client.pull_rows("t", range(HEIGHT)))
    assert_same(rows, theirs.weight.detach() - 0.5 * theirs.weight.grad.to_dense(), 1e-5)


def test_tables_of_other_names_start_unrelated(client):
    first, second = (Embedding(name, 50, client=client)(IDS).flatten() for name in ("a", "b"))
    assert torch.corrcoef(torch.stack([first, second]))[0, 1].abs() < 0.2


def test_a_table_without_an_optimizer_must_have_rows_or_be_frozen(client):
    model = nn.Sequential(table := Embedding("t", DIM, client=client), nn.Linear(DIM, 1))
    with pytest.raises(aiops.InvalidArgument, match="'t' has neither an optimizer nor any rows"):
        model(IDS).sum().backward()
    table.requires_grad_(False)
    model(IDS).sum().backward()
    table.requires_grad_(True)
    client.assign_rows("t", [1], np.ones((1, DIM), np.float32))
    model([1]).sum().backward()
    aiops.torch.step()
    assert column(client) == [1]


def test_the_scripts_learning_rate_wins_over_a_stored_one(servers, job, tmp_path):
    def moves_by(table):
        before = column(client)[0]
        table([1]).sum().backward()
        aiops.torch.step(client=client)
        return before - column(client)[0]

    with aiops.connect_blocking(servers[:2], job=job) as client:
        plain(client).set_hyperparameters(lr=0.125)
        assert moves_by(plain(client)) == 0.125  # A second module does not reset the schedule.
        client.save(tmp_path)
    with aiops.connect_blocking(servers[:2], job=job) as client:
        table = Embedding("t", DIM, aiops.SGD(lr=2), init=aiops.Zeros(), client=client)
        aiops.torch.step(skip=True)
        assert moves_by(table) == 2
        table.set_hyperparameters(lr=4)
        client.load(tmp_path)
        assert moves_by(table) == 4
        with pytest.raises(aiops.Mismatch, match="earlier module"):
            plain(client)


@pytest.mark.parametrize("reentrant", [True, False])
def test_accumulation_and_checkpoints_count_each_lookup_once(client, reentrant):
    table, x = plain(client, max_accumulation=3), torch.ones(DIM, requires_grad=True)
    for _ in range(3):
        ids = torch.tensor([1, 1, 2])
        checkpoint(lambda x, ids: x * table(ids), x, ids, use_reentrant=reentrant).sum().backward()
    aiops.torch.step()
    assert column(client, ids=[1, 2]) == [-6, -3]


def test_ids_outputs_and_gradients_may_be_overwritten(client):
    table, ids, grad = plain(client), torch.tensor([[1]]), torch.ones(1, 1, DIM)
    output = table(ids)
    output += 1
    ids.fill_(2)
    output.backward(grad)
    grad.fill_(9)
    aiops.torch.step()
    assert column(client, ids=[1, 2]) == [-1, 0]


def test_dtypes_follow_the_model_and_autocast(client):
    bag = EmbeddingBag("t", DIM, aiops.SGD(lr=1), mode="sum", init=aiops.Zeros(), client=client)
    ids = np.array([[1, 2**64 - 1]], np.uint64)
    with torch.autocast("cpu"):
        weights = torch.ones(1, 2) @ torch.eye(2)
        bag(ids, per_sample_weights=weights).sum().backward()
    (output := nn.Sequential(bag).bfloat16()(ids)).sum().backward()
    aiops.torch.step()
    assert weights.dtype == output.dtype == torch.bfloat16
    assert column(client, ids=[1, -1]) == [-2, -2]


def test_nothing_is_sent_without_training(client, servers, job):
    table, x = plain(client), torch.ones(DIM, requires_grad=True)
    torch.autograd.grad((x * table([1])).sum(), x)
    with torch.no_grad():
        assert not table([2]).requires_grad
    with torch.inference_mode():
        table([3])
    (x * table.requires_grad_(False)([4])).sum().backward()
    aiops.torch.step()
    assert client.count_rows("t") == 0
    client.assign_rows("t", [5], np.ones((1, DIM), np.float32))
    with aiops.connect_blocking(servers[:2], job=job, readonly=True) as reader:
        assert Embedding("t", DIM, client=reader)(5).tolist() == [1] * DIM
        with pytest.raises(aiops.Mismatch, match="dim=2"):
            Embedding("t", 2, client=reader)([5])


@pytest.mark.parametrize("mode", [aiops.Sync(), aiops.Async(staleness=0)], ids=["Sync", "Async"])
def test_lookups_together_with_prefetching_and_a_new_rate(servers, job, mode):
    with aiops.connect_blocking(servers[:2], job=job, mode=mode) as client:
        table, tied, other = plain(client), plain(client), plain(client, "u")
        sum(each.sum() for each in lookup((table, [1]), (other, [1]), (tied, [[1, 2]]))).backward()
        other.set_hyperparameters(lr=0.25)
        table.prefetch(torch.tensor([[2], [1]]))
        aiops.torch.step()
        first, second = lookup((table, torch.tensor([[2], [1]])), (other, [1]))
        assert (first[..., 0].tolist(), second[:, 0].tolist()) == ([[-1], [-2]], [-0.25])


def test_a_gradient_finds_its_rows_whatever_was_pulled_last(client):
    table = plain(client)
    for last in [1, 2], [2, 1], [3, 3], [1]:
        (table([1, 2]) * torch.tensor([[1], [10]])).sum().backward()
        table(last)
        aiops.torch.step()
    assert column(client, ids=[1, 2, 3]) == [-4, -40, 0]


def optimizer_for(client, *tables):
    model = nn.ModuleList([nn.Linear(1, 1), *tables])
    return ServerOptimizer(model, torch.optim.SGD(model.parameters(), lr=1), client=client), model


def test_gradients_can_be_dropped(client):
    table = plain(client)
    optimizer, _ = optimizer_for(client)
    for drop in optimizer.zero_grad, table.zero_grad, lambda: aiops.torch.step(skip=True):
        table([1]).sum().backward()
        drop()
        table([2]).sum().backward()
        optimizer.step()
    assert column(client, ids=[1, 2]) == [0, -3]


def test_load_drops_the_gradients_that_wait(client, tmp_path):
    table = plain(client)
    client.save(tmp_path / "saved")
    table(torch.tensor([1])).sum().backward()
    client.load(tmp_path / "saved")
    aiops.torch.step(client=client)
    assert column(client) == [0]


def test_a_module_can_be_frozen_and_thawed(client):
    table = plain(client)
    for wanted in (False, True):
        assert table.requires_grad_(wanted)(torch.tensor([1])).requires_grad == wanted


def test_a_module_takes_every_setting_of_a_table(client):
    settings = {"min_count": 2, "max_candidates": 4096}
    client.create_table("t", DIM, aiops.SGD(lr=1), init=aiops.Zeros(), **settings)
    table = plain(client, **settings)
    table(torch.tensor([1, 1, 2])).sum().backward()
    aiops.torch.step(client=client)
    assert column(client, ids=(1, 2)) == [-2, 0]


@pytest.mark.parametrize("arguments", [("0",), ([[0], [1, 2]],), ([0], None, "sum")])
def test_a_bag_refuses_arguments_that_are_no_offsets(client, arguments):
    with pytest.raises(aiops.InvalidType, match="offsets"):
        lookup((EmbeddingBag("t", DIM, client=client), torch.tensor([1, 2]), *arguments))


def test_each_step_commits_only_its_own(client):
    table = plain(client)
    (owner, model), (other, _) = optimizer_for(client, table), optimizer_for(client)
    table([1]).sum().backward()
    other.step()
    other.zero_grad()
    assert column(client) == [0]
    table([1]).sum().backward()
    owner.step()
    before = model[0].bias.item()
    (model[0].bias + table([1]).sum()).backward()
    aiops.torch.step()
    assert (column(client), model[0].bias.item()) == ([-3], before)


@pytest.mark.parametrize(
    ("instead", "passes", "words"),
    [("nothing", 100, "max_accumulation"), ("local", 2, "local optimizer"), ("client", 1, "see")],
)
def test_gradients_that_are_never_committed_raise(client, instead, passes, words):
    table, local = plain(client), torch.optim.SGD(nn.Linear(1, 1).parameters())
    for _ in range(passes):
        table([1]).sum().backward()
        {"nothing": list, "local": local.step, "client": client.step}[instead]()
    with pytest.raises(aiops.InvalidArgument, match=f"'t' were never committed.*{words}"):
        table([1])
    aiops.torch.step()
    assert table([1])[0, 0] == -passes


def test_a_scaler_that_is_forgotten_or_updated_first_raises(client):
    table, scaler, x = plain(client), torch.amp.GradScaler("cpu"), torch.ones(1, requires_grad=True)
    scaler.scale(table([1]).sum() + x).backward()
    scaler.step(torch.optim.SGD([x]))
    with pytest.raises(aiops.InvalidArgument, match=r"step\(scaler\)"):
        aiops.torch.step()
    scaler.update()
    aiops.torch.step(scaler)
    with pytest.raises(aiops.InvalidArgument, match=r"before scaler\.update"):
        table([1])
    assert column(client) == [-1]


def test_in_async_an_overflow_in_a_table_leaves_the_replicas_in_step(servers, job, caplog):
    with aiops.connect_blocking(servers[:2], job=job, mode=aiops.Async()) as client:
        table, scaler = plain(client), torch.amp.GradScaler("cpu", 1024.0)
        optimizer = torch.optim.SGD([x := torch.ones(1, requires_grad=True)], lr=1)
        scaler.scale(1e38 * table([1]).sum() + x).backward()
        scaler.unscale_(optimizer)
        aiops.torch.step(scaler)
        scaler.step(optimizer)
        scaler.update()
        client.flush()
        assert (x.item(), scaler.get_scale(), client.count_rows("t")) == (0, 1024, 0)
        assert "overflowed" in caplog.text


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda bag: bag(torch.ones(1, 1, dtype=torch.bfloat16)), "integers"),
        (lambda bag: bag(torch.ones(1, 1, dtype=torch.bool)), "integers"),
        (lambda bag: bag([1, 2]), "without offsets"),
        (lambda bag: bag([[1, 2]], [0]), "with offsets"),
        (lambda bag: bag([1, 2], [0.0]), "integers"),
        (lambda bag: bag([1, 2], [1]), "start at 0"),
        (lambda bag: bag([1, 2], [0, 2, 1]), "never fall"),
        (lambda bag: bag([1, 2], [0, 3]), "within"),
        (lambda bag: bag([[1, 2]], None, torch.ones(2)), "shape"),
        (lambda bag: lookup(bag, [1]), "tuples"),
        (lambda bag: aiops.torch.step(bag), "GradScaler"),
        (lambda bag: EmbeddingBag("u", 2, mode="median", client=bag.client), "median"),
        (lambda bag: Embedding("u", 2, padding_idx=0.0, client=bag.client), "padding_idx"),
        (lambda bag: Embedding("t", 3, client=bag.client), "dim"),
        (copy.deepcopy, "cannot be copied"),
        (lambda bag: bag(np.ma.array([[7, 8, 9]], mask=[[1, 0, 0]])), "masked.*padding_idx"),
        (lambda bag: bag(jagged([[1], [2, 3]]), [0]), "no offsets"),
        (lambda bag: Embedding(500, 2, client=bag.client), "num_embeddings"),
        (lambda bag: EmbeddingBag(num_embeddings=5, embedding_dim=2), "num_embeddings"),
        (lambda bag: Embedding("u", embedding_dim=2), "embedding_dim"),
        (lambda bag: Embedding("u", 2, _weight=torch.ones(3, 2)), "_weight.*load_state_dict"),
        (lambda bag: Embedding.from_pretrained(torch.ones(3, 2)), "load_state_dict"),
        (lambda bag: EmbeddingBag("u", 2, max_nrom=1), "max_nrom"),
        (lambda bag: Embedding("u", 2, dtype=torch.int32), "dtype"),
        (lambda bag: Embedding("u", 2, aiops.Adam(), sparse=False), "sparse=False.*betas"),
        (lambda bag: Embedding("u", 2, max_norm=1, min_count=2, client=bag.client), "max_norm"),
        (lambda bag: EmbeddingBag("u", 2, mode="max", scale_grad_by_freq=True), "by_freq"),
    ],
)
def test_bad_input_is_refused(client, call, words):
    bag = EmbeddingBag("t", 2, mode="sum", client=client)
    with pytest.raises(aiops.Error, match=words):
        call(bag)
    assert client.names() == ["t"]
    assert bag([[1, 2]]).shape == (1, 2)
