"""A model that changes between two runs, and one that is served. The reference is plain torch."""

import collections
import contextlib
import copy
import itertools

import pytest
import torch
from torch import nn

import aiops.torch

X = torch.linspace(-1, 1, 24).reshape(6, 4)
IDS = torch.tensor([3, 1 << 40, 3, -9, 5, 6])


def layers(seed=0, **parts):
    torch.manual_seed(seed)
    return nn.Sequential(
        collections.OrderedDict(
            (name, nn.Sequential(nn.Linear(*sizes), nn.BatchNorm1d(sizes[1]), nn.Tanh()))
            for name, sizes in parts.items()
        )
    )


def fit(model, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        (model(X) - X[:, :1]).square().mean().backward()
        optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def wrap(model, client, wrapper="ServerOptimizer", optimizer=sgd):
    if wrapper == "DataParallel":
        return aiops.torch.DataParallel(model, client=client), optimizer(model)
    return model, aiops.torch.ServerOptimizer(model, optimizer(model), client=client)


@pytest.fixture
def anew(servers, job):
    with contextlib.ExitStack() as stack:
        names = (f"{job} {number}" for number in itertools.count())
        yield lambda **options: stack.enter_context(
            aiops.connect_blocking(servers[:2], job=next(names), timeout=30, **options)
        )


def first_day(client, folder, wrapper="ServerOptimizer"):
    """Saves a trained model, and returns its twin with its optimizer."""
    model, twin = (layers(body=(4, 5), old=(5, 5), head=(5, 2)) for _ in range(2))
    fit(*(wrapped := wrap(model, client, wrapper)))
    client.save(folder)
    del wrapped
    fit(twin, optimizer := sgd(twin))
    return twin, optimizer


def changed():
    """The body has another name, one layer is gone, one is new, and the head is wider."""
    return layers(seed=1, trunk=(4, 5), new=(5, 5), head=(5, 3))


def warm_twin(old, old_optimizer, with_state):
    twin, optimizer = (twin := changed()), sgd(twin)
    twin.trunk.load_state_dict(old.body.state_dict())
    twin.head[1].num_batches_tracked.fill_(2)
    for own, saved in zip(twin.trunk.parameters(), old.body.parameters(), strict=True):
        optimizer.state[own] = copy.deepcopy(old_optimizer.state[saved]) if with_state else {}
    return twin, optimizer


@pytest.mark.parametrize("first", ["load", "wrap"])
@pytest.mark.parametrize("wrapper", ["ServerOptimizer", "DataParallel"])
def test_a_changed_model_takes_what_fits(anew, tmp_path, wrapper, first):
    old = first_day(anew(), tmp_path / "1", wrapper)
    client, model = anew(), changed()
    options = {"rename": {"body": "trunk"}, "strict": False}
    if first == "load":
        client.load(tmp_path / "1", **options)
    wrapped = wrap(model, client, wrapper)
    if first == "wrap":
        with pytest.raises(aiops.Mismatch, match=r"'old\.0\.weight' is in the checkpoint"):
            client.load(tmp_path / "1", rename={"body": "trunk"})
        result = client.load(tmp_path / "1", **options)
        assert {key.split(".")[0] for key in result.missing} == {"new", "head"}
        assert (
            "(2, 5) in the checkpoint, and (3, 5) in the model" in result.skipped["head.0.weight"]
        )
        assert {*result.loaded, *result.missing} == model.state_dict().keys()
    twin, optimizer = warm_twin(*old, with_state=wrapper == "ServerOptimizer")
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    fit(*wrapped)
    fit(twin, optimizer)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    client.save(tmp_path / "2")
    saved = aiops.checkpoint.open(tmp_path / "2")
    torch.testing.assert_close(aiops.torch.pull_state_dict(saved), dict(twin.state_dict()))
    assert first == "load" or not [name for name in saved.names() if "old" in name]


def _warm_start(client, folder):
    model, optimizer = wrap(changed(), client)
    nn.init.constant_(model.head[0].bias, 7)  # An edit that no step has sent.
    client.load(folder, only=["body", "head.1.num_batches_tracked"], rename={"body": "trunk"})
    fit(model, optimizer, steps=3)
    return copy.deepcopy(model.state_dict())


def test_two_trainers_start_warm(on_two_trainers, anew, tmp_path):
    twin, optimizer = warm_twin(*first_day(anew(), tmp_path), with_state=True)
    nn.init.constant_(twin.head[0].bias, 7)
    fit(twin, optimizer, steps=3)
    for state in on_two_trainers(_warm_start, tmp_path):
        torch.testing.assert_close(state, twin.state_dict())


@pytest.mark.parametrize("mode", [aiops.Sync(), aiops.Async(), aiops.Geo(every=1)], ids=str)
@pytest.mark.parametrize("wrapper", ["ServerOptimizer", "DataParallel"])
def test_another_optimizer_trains_the_head_of_a_frozen_body(anew, tmp_path, wrapper, mode):
    def rmsprop(model):
        return torch.optim.RMSprop(model.head.parameters(), eps=1e-2)

    twin, _ = first_day(anew(), tmp_path, wrapper)
    client, model = anew(mode=mode), layers(seed=2, body=(4, 5), old=(5, 5), head=(5, 2))
    _, optimizer = wrap(model, client, optimizer=rmsprop)
    result = client.load(tmp_path, strict=False)
    assert (result.skipped, result.missing) == ({}, [])
    fit(model, optimizer, steps=1)
    optimizer.flush()
    fit(twin, rmsprop(twin), steps=1)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


class Recommender(nn.Module):
    def __init__(self, *features):
        super().__init__()
        optimizer = aiops.Adagrad(lr=0.1)
        bags = {name: aiops.torch.EmbeddingBag(name, 4, optimizer) for name in features}
        self.features = aiops.torch.EmbeddingBagCollection(bags)
        self.items = aiops.torch.Embedding("items", 4, optimizer, padding_idx=5)
        self.head = nn.Linear(4 * len(features) + 4, 1)

    def forward(self, _, ids=IDS):
        pooled = self.features(dict.fromkeys(self.features, ids)).values()
        return self.head(torch.cat([pooled, self.items(ids)], 1))


def test_a_model_may_gain_and_lose_features(anew, tmp_path):
    with aiops.torch.reading_from(old := anew()):
        fit(*wrap(Recommender("user", "city"), old))
    old.save(tmp_path)
    with aiops.torch.reading_from(new := anew()):
        model, optimizer = wrap(Recommender("user", "tag", "shop"), new)
    result = new.load(tmp_path, strict=False)
    assert result.loaded == ["head.bias", "user", "items"]
    assert ([*result.skipped], result.missing) == (
        ["head.weight", "city"],
        ["head.weight", "tag", "shop"],
    )
    torch.testing.assert_close(new.pull_state(["user"]), old.pull_state(["user"]))
    fit(model, optimizer)
    assert new.count_rows("tag") == 5


def test_a_trained_model_predicts_from_a_mirror_and_from_a_folder(client, servers, job, tmp_path):
    def served(source):
        with aiops.torch.reading_from(source):
            model = Recommender("user", "city")
        model.load_state_dict(aiops.torch.pull_state_dict(source))
        return model

    with aiops.torch.reading_from(client):
        model, optimizer = wrap(Recommender("user", "city"), client)
    with aiops.connect_blocking(servers[:2], job=job, readonly=True) as reader:
        live = served(mirror := reader.mirror())
        fit(model, optimizer)
        mirror.refresh()
    live.load_state_dict(aiops.torch.pull_state_dict(mirror))
    client.save(tmp_path)
    ids = torch.cat([IDS, torch.tensor([404])])
    with torch.no_grad():
        expected, trained = model(None, ids), model.state_dict()
    client.delete_job()
    for each in (live, served(aiops.checkpoint.open(tmp_path))):
        output = each(None, ids)
        assert torch.equal(output, expected)
        output.sum().backward()
        each.zero_grad()
        each.load_state_dict(trained)
        assert torch.equal(each.state_dict()["items.values"], trained["items.values"])
        assert each.double()(None, ids).dtype == torch.float64
        with pytest.raises(aiops.InvalidArgument, match="trainer's client"):
            each.items.set_hyperparameters(lr=1)


@pytest.mark.parametrize("first", ["load", "wrap"])
def test_the_servers_have_the_whole_model_as_soon_as_a_part_is_loaded(
    servers, job, anew, tmp_path, first
):
    old, _ = first_day(anew(), tmp_path)
    with aiops.connect_blocking(servers[:2], job=job) as client:
        model, optimizer = wrap(layers(seed=3, body=(4, 5), head=(5, 3)), client)
        fit(model, optimizer, steps=7)
        optimizer.flush()
        expected = {**copy.deepcopy(model.state_dict()), **old.body.state_dict(prefix="body.")}
        if first == "wrap":
            client.load(tmp_path, only=["body"])
    with aiops.connect_blocking(servers[:2], job=job) as client:
        if first == "load":
            client.load(tmp_path, only=["body"])
        torch.testing.assert_close(aiops.torch.pull_state_dict(client), expected)
