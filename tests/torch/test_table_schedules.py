"""`torch_optimizer()`, against torch's optimizers on `nn.Embedding` with the same scheduler."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

import aiops
import aiops.torch
from aiops.torch import Embedding, EmbeddingBag, EmbeddingBagCollection, ServerOptimizer

IDS = torch.arange(3)  # Every step has all rows, so a sparse update is the dense one.
MODES = {"Sync": aiops.Sync(), "eager": aiops.Sync(eager=True), "Async": aiops.Async()}
SCHEDULES = {
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: 1 / (2 + step)),
    "step": lambda o: schedulers.StepLR(o, 2, 0.5),
    "one cycle": lambda o: schedulers.OneCycleLR(o, 0.3, total_steps=10),
    "cyclic": lambda o: schedulers.CyclicLR(o, 0.01, 0.2, step_size_up=2),
    "plateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=1),
    "sequential": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, total_iters=3), schedulers.ExponentialLR(o, 0.5)], [3]
    ),
}


def plain(client, name="t", kind=Embedding):
    return kind(name, 1, aiops.SGD(lr=1), init=aiops.Zeros(), client=client)


def halving(module):
    return schedulers.ExponentialLR(module.torch_optimizer(), 0.5)


def value(table):
    table.client.flush()
    return table.client.pull_rows(table.name, 1).item()


def moves_by(table):
    before = value(table)
    table([[1]]).sum().backward()
    aiops.torch.step(client=table.client)
    return before - value(table)


def compare(client, schedule, kind, wrapped):
    ours = Embedding("t", 2, getattr(aiops, kind)(lr=0.1), init=aiops.Normal(1), client=client)
    theirs = nn.Embedding.from_pretrained(ours(IDS).detach(), freeze=False)
    reference, model = getattr(torch.optim, kind)(theirs.parameters(), lr=0.1), nn.Linear(1, 1)
    model.table = ours
    if wrapped:
        optimizer = ServerOptimizer(model, torch.optim.SGD(model.parameters()), client=client)
    both = [SCHEDULES[schedule](each) for each in (ours.torch_optimizer(), reference)]
    for _ in range(7):
        (ours(IDS).sin().sum() + theirs(IDS).sin().sum() + model.bias.sum()).backward()
        optimizer.step() if wrapped else aiops.torch.step(client=client)
        reference.step()
        for each in model, theirs:
            each.zero_grad()
        client.flush()
        for scheduler in both:
            scheduler.step(1.0) if schedule == "plateau" else scheduler.step()
    torch.testing.assert_close(ours(IDS), theirs.weight)


@pytest.mark.filterwarnings("ignore:The epoch parameter")  # Older SequentialLR warns of itself.
@pytest.mark.parametrize("kind", ["SGD", "Adam"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_gives_torchs_rows(client, schedule, kind):
    compare(client, schedule, kind, wrapped=False)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_in_each_mode_and_under_a_server_optimizer(servers, job, mode, wrapped):
    with aiops.connect_blocking(servers[:2], job=job, mode=MODES[mode]) as client:
        compare(client, "one cycle", "AdamW", wrapped)


def test_it_needs_no_reference_and_keeps_no_client_alive(servers, job):
    with aiops.connect_blocking(servers[:2], job=job) as client:
        schedulers.LambdaLR((table := plain(client)).torch_optimizer(), lambda step: 0.25)
        gc.collect()
        assert moves_by(table) == 0.25
        assert table.torch_optimizer() is table.torch_optimizer()
    alive = weakref.ref(client)
    del client, table
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    "order",
    [
        "zero backward step commit schedule",
        "backward step zero commit schedule",
        "backward commit step zero schedule",
        "backward step schedule zero commit",
        "backward zero backward commit schedule",  # The first batch is given up.
    ],
)
def test_its_step_and_zero_grad_may_be_called_as_a_habit(client, order, wrapped):
    model = nn.Sequential(table := plain(client))
    scheduler, own = halving(table), table.torch_optimizer()
    calls = {"zero": own.zero_grad, "step": own.step, "schedule": scheduler.step}
    calls["backward"] = lambda: table([1]).sum().backward()
    calls["commit"] = lambda: aiops.torch.step(client=client)
    if wrapped:
        model.append(nn.Linear(1, 1))
        inner = torch.optim.SGD(model.parameters())
        calls["commit"] = ServerOptimizer(model, inner, client=client).step
    for call in order.split() * 3:
        calls[call]()
    assert value(table) == -1.75


def test_its_step_may_go_through_a_grad_scaler(client):
    model = nn.Sequential(table := plain(client), nn.Linear(1, 1))
    optimizer = ServerOptimizer(model, torch.optim.SGD(model.parameters()), client=client)
    scaler, own = torch.amp.GradScaler("cpu"), table.torch_optimizer()
    for first, second in (optimizer, own), (own, optimizer):
        optimizer.zero_grad()
        scaler.scale(table([1]).sum() + model[1].bias.sum()).backward()
        scaler.step(first)
        scaler.step(second)
        scaler.update()
    assert value(table) == -2


def test_its_step_alone_is_noticed(client):
    table = plain(client)
    for _ in range(2):
        table.torch_optimizer().step(lambda: table([1]).sum().backward())
    with pytest.raises(aiops.InvalidArgument, match="never committed"):
        table([1])


def clipped_by_two(client, habit):
    model = nn.Sequential(table := plain(client, f"t{habit}"), nn.Linear(1, 1))
    optimizer = ServerOptimizer(model, torch.optim.SGD(model.parameters()), client=client)
    scheduler = halving(table)
    for _ in range(2):
        optimizer.zero_grad()
        (2 * client.rank * (3 * table([1]).sum() + 4 * model[1].bias.sum())).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if habit:
            table.torch_optimizer().step()
        optimizer.step()
        scheduler.step()
    return value(table)


@pytest.mark.parametrize("habit", [False, True])
def test_two_trainers_clip_the_mean_and_follow_the_schedule(on_two_trainers, habit):
    assert on_two_trainers(clipped_by_two, habit) == pytest.approx([-0.9] * 2, rel=1e-5)


def test_a_collection_has_a_group_for_each_table_that_trains(client):
    a, b, also_a = (plain(client, name, EmbeddingBag) for name in "aba")
    fixed = EmbeddingBag("fixed", 1, client=client)
    features = EmbeddingBagCollection({"b": b, "f": fixed, "a": a, "query": also_a})
    optimizer = features.torch_optimizer()
    assert optimizer is features.torch_optimizer()
    assert [group["name"] for group in optimizer.param_groups] == ["b", "a"]
    schedulers.LambdaLR(optimizer, [lambda step: 0.5, lambda step: 0.25])
    assert (moves_by(b), moves_by(also_a)) == (0.5, 0.25)
    a.torch_optimizer().param_groups[0]["lr"] = torch.tensor(2.0)
    assert (moves_by(a), optimizer.param_groups[1]["lr"]) == (2, 2)


def test_only_changes_are_sent(client, monkeypatch):
    features = EmbeddingBagCollection({name: plain(client, name, EmbeddingBag) for name in "ab"})
    scheduler = schedulers.StepLR(features.torch_optimizer(), 2, 0.5)
    sent, send = [], client.set_hyperparameters
    monkeypatch.setattr(
        client, "set_hyperparameters", lambda *a, **k: (sent.append((*a, k)), send(*a, **k))
    )
    for expected in 1, 1, 0.5, 0.5:
        assert moves_by(features["a"]) == expected
        scheduler.step()
    assert sent == [(["a", "b"], {"lr": 0.5})]


def test_it_agrees_with_set_hyperparameters_and_survives_a_load(client, tmp_path):
    (table := plain(client)).set_hyperparameters(lr=8)
    scheduler = halving(table)
    assert moves_by(table) == 8
    client.save(tmp_path)
    scheduler.step()
    table.set_hyperparameters(lr=2)
    assert (table.torch_optimizer().param_groups[0]["lr"], moves_by(table)) == (2, 2)
    client.load(tmp_path)
    assert moves_by(table) == 2
    scheduler.step()
    client.load(tmp_path)
    assert moves_by(table) == 1


def test_state_dicts_resume_a_schedule(servers, job, tmp_path):
    for names, rates in ("ab", [1, 0.5]), ("ba", [0.25, 0.125]):
        with aiops.connect_blocking(servers[:2], job=job) as client:
            features = EmbeddingBagCollection({n: plain(client, n, EmbeddingBag) for n in names})
            scheduler, optimizer = halving(features), features.torch_optimizer()
            if names == "ab":
                features["b"].set_hyperparameters(lr=4)
            else:
                for each, state in zip(
                    (optimizer, scheduler), torch.load(tmp_path / "state"), strict=True
                ):
                    each.load_state_dict(state)
            for rate in rates:
                assert (moves_by(features["a"]), moves_by(features["b"])) == (rate, 4 * rate)
                scheduler.step()
            torch.save([optimizer.state_dict(), scheduler.state_dict()], tmp_path / "state")


def test_a_dropped_table_leaves_the_schedule(client):
    features = EmbeddingBagCollection({name: plain(client, name, EmbeddingBag) for name in "ab"})
    scheduler = halving(features)
    assert moves_by(features["a"]) == 1
    client.drop("b")
    scheduler.step()
    assert moves_by(features["a"]) == 0.5
    anew = plain(client, "b")
    scheduler.step()
    assert (moves_by(features["a"]), moves_by(anew)) == (0.25, 1)


def test_mistakes_are_named(client, servers, job):
    own = (table := plain(client)).torch_optimizer()
    adam = Embedding("u", 1, aiops.Adam(), client=client).torch_optimizer().state_dict()
    with aiops.connect_blocking(servers[:2], job=job, readonly=True) as reader:
        for call, words in [
            (Embedding("fixed", 1, client=client).torch_optimizer, "'fixed' has no optimizer"),
            (plain(reader).torch_optimizer, "readonly"),
            (lambda: own.add_param_group({"params": [torch.ones(1)]}), "of their own"),
            (lambda: own.load_state_dict(adam), "same kind"),
            (lambda: own.load_state_dict({**adam, "param_groups": []}), "0 param groups"),
            (lambda: own.load_state_dict({**adam, "state": {0: {"step": 1}}}), "on the servers"),
            (lambda: copy.deepcopy(own), "cannot be copied"),
        ]:
            with pytest.raises(aiops.Error, match=words):
                call()
    own.param_groups[0]["lr"] = -1
    table([1]).sum().backward()
    with pytest.raises(aiops.InvalidArgument, match="lr of SGD must be at least 0"):
        aiops.torch.step(client=client)
    own.param_groups[0]["lr"] = 2
    aiops.torch.step(client=client)
    assert value(table) == -2
