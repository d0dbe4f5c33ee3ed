"""What torch's habits do to a table's gradient, against `nn.Embedding` in one process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import aiops
import aiops.torch
from aiops.torch import DataParallel, Embedding, ServerOptimizer
from tests.torch.gloo import init_gloo
from tests.torch.models import assert_same

HEIGHT, DIM, LR = 9, 3, 0.25
ALL = torch.arange(HEIGHT)


class Towers(nn.Module):
    """Two modules share one table, and a third has its own, which only `rare` batches use."""

    def __init__(self, client=None):
        super().__init__()
        torch.manual_seed(0)
        weights, head = torch.randn(2, HEIGHT, DIM), nn.Linear(DIM, 1)
        self.client, self.tables = client, nn.ModuleDict()
        for key, name, rows in ("left", "words", 0), ("right", "words", 0), ("rare", "rare", 1):
            if client is None:
                self.tables[key] = nn.Embedding.from_pretrained(weights[rows], freeze=False)
            else:
                self.tables[key] = Embedding(name, DIM, aiops.SGD(lr=LR), client=client)
                client.assign_rows(name, ALL, weights[rows])
        if client is None:
            self.tables.right.weight = self.tables.left.weight
        self.head = head

    def forward(self, seed, rare=True):
        ids = torch.randint(HEIGHT, (3, 6), generator=torch.Generator().manual_seed(seed))
        hidden = self.tables.left(ids[0]) * self.tables.right(ids[1])
        return self.head(hidden + self.tables.rare(ids[2]) if rare else hidden).square().mean()

    def commit(self, scaler=None):
        if self.client is not None:
            aiops.torch.step(scaler, client=self.client)

    @torch.no_grad()
    def weights(self):
        return [self.tables.left(ALL), self.tables.rare(ALL), self.head.weight.data]


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), lr=LR, **options)


def grads(model):
    return [param.grad for param in model.parameters() if param.grad is not None]


def clip_by_hand(model, optimizer):
    norm = sum(grad.data.pow(2).sum() for grad in grads(model)) ** 0.5
    for grad in grads(model):
        grad.data.mul_(0.1 / norm)
    return norm


def halve(model, optimizer):
    for param in model.parameters():
        param.grad /= 2


def set_to_none(model, optimizer):
    for param in model.parameters():
        param.grad = None


def freeze_one_by_one(model, optimizer):
    for param in model.tables.parameters():
        param.requires_grad = False


HABITS = {
    "a parent's zero_grad": lambda model, _: model.tables.zero_grad(),
    "zero_grad in place": lambda model, _: model.zero_grad(set_to_none=False),
    "zero_grad of one module of a shared table": lambda model, _: model.tables.right.zero_grad(),
    "the optimizer's zero_grad": lambda _, optimizer: optimizer.zero_grad(),
    "the optimizer's zero_grad in place": lambda _, optimizer: optimizer.zero_grad(False),
    "set_to_none": set_to_none,
    "a parent's requires_grad_": lambda model, _: model.tables.requires_grad_(False) and None,
    "freeze_one_by_one": freeze_one_by_one,
    "eval": lambda model, _: model.eval() and None,
    "a change of dtype": lambda model, _: model.double().float() and None,
    "halve": halve,
    "clip": lambda model, _: clip_grad_norm_(model.parameters(), 0.1),
    "clip foreach": lambda model, _: clip_grad_norm_(model.parameters(), 0.1, foreach=True),
    "clip the maximum": lambda model, _: clip_grad_norm_(model.parameters(), 0.1, "inf"),
    "clip a part": lambda model, _: clip_grad_norm_(model.tables.right.parameters(), 0.1, 1),
    "clip values": lambda model, _: clip_grad_value_(model.parameters(), 0.05),
    "clip_by_hand": clip_by_hand,
    "autograd.grad": lambda model, _: torch.autograd.grad(model(9), [*model.parameters()])[-1],
}


@pytest.mark.parametrize("wrapped", [False, True], ids=["local", "ServerOptimizer"])
@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_acts_as_on_torchs_embedding(client, habit, wrapped):
    """It comes between two backward passes in one step, and after the only one in the next."""
    results = []
    for model in Towers(client), Towers():
        optimizer, seen = sgd(model, foreach=True), []
        if on_servers := wrapped and model.client:
            optimizer = ServerOptimizer(model, optimizer, client=client)
        for step in range(3):
            optimizer.zero_grad()
            model(step).backward()
            if step < 2 and (step == 0 or model.tables.left(ALL).requires_grad):
                seen.append(HABITS[habit](model, optimizer))
            if step == 0:
                model(7).backward()
            if not on_servers:
                model.commit()
            optimizer.step()
        results.append([model.weights(), seen])
    assert_same(*results, 1e-5)


@pytest.mark.parametrize("has_anchors", [True, False])
@pytest.mark.parametrize("closure", [True, False])
def test_zero_grad_after_a_local_step_leaves_that_steps_gradient(client, has_anchors, closure):
    ours, theirs = Towers(client), Towers()
    for model in ours, theirs:
        optimizer = sgd(model.head if model is ours and not has_anchors else model)
        for step in range(3):
            backward = model(step).backward
            optimizer.step(backward) if closure else (backward(), optimizer.step())
            model.zero_grad()
            model.commit()
    assert_same(ours.weights(), theirs.weights(), 1e-5)


def test_what_another_optimizers_loss_left_is_dropped(client):
    """As in a GAN, where the critic's backward pass reaches the generator."""
    ours, theirs = Towers(client), Towers()
    for model in ours, theirs:
        critic, generator = sgd(model.head), sgd(model.tables)
        for step in range(4):
            optimizer = (critic, generator)[step % 2]
            optimizer.zero_grad()
            model(step).backward()
            optimizer.step()
            if optimizer is generator:
                model.commit()
    assert_same(ours.weights(), theirs.weights(), 1e-5)


@pytest.mark.parametrize("has_anchors", [True, False])
def test_zero_grad_does_not_hide_a_forgotten_commit(client, has_anchors):
    model = Towers(client)
    optimizer = sgd(model if has_anchors else model.head)
    for step in range(2):
        model(step).backward()
        optimizer.step()
        model.zero_grad()
    with pytest.raises(aiops.InvalidArgument, match="never committed"):
        model(2)


@pytest.mark.parametrize("kind", ["Adam", "Adagrad", "Adafactor", "LBFGS"])
def test_an_optimizer_resumes_from_a_state_that_has_no_anchors(client, kind):
    def fit(optimizer, seed):
        def closure():
            optimizer.zero_grad()
            (loss := model(seed)).backward()
            return loss

        optimizer.step(closure)
        aiops.torch.step(skip=True)
        return copy.deepcopy((model.head.state_dict(), optimizer.state_dict()))

    model, make = Towers(client), functools.partial(getattr(torch.optim, kind), lr=0.01)
    if kind == "LBFGS":  # Its state belongs to its first parameter.
        model.tables = model._modules.pop("tables")
    without = make(model.head.parameters())
    (head, state), (expected, _) = fit(without, 0), fit(without, 1)
    model.head.load_state_dict(head)
    (resumed := make(model.parameters())).load_state_dict(state)
    assert_same(fit(resumed, 1)[0], expected, 1e-6)


def assign_gradients(model):
    params = list(model.parameters())
    for param, grad in zip(params, torch.autograd.grad(model(0), params), strict=True):
        param.grad = grad


def replace_gradients(model):
    model(0).backward()
    for param in model.parameters():
        param.grad = param.grad / 2


def add_noise(model):
    model(0).backward()
    for grad in grads(model):
        grad.add_(torch.randn_like(grad))


@pytest.mark.parametrize("habit", [assign_gradients, replace_gradients, add_noise])
def test_what_cannot_reach_a_table_raises(client, habit):
    model = Towers(client)
    with pytest.raises(aiops.InvalidArgument, match=r"table '(words|rare)'"):
        habit(model), model.commit()
    assert_same(model.weights(), Towers().weights(), 0)


def clip_and_train(client, how, store=None):
    """Without a client, it takes both ranks' batches. Rank 1 never uses the table "rare"."""
    model = wrapped = Towers(client)
    optimizer, scaler, norms = sgd(model), torch.amp.GradScaler("cpu", 256.0), []
    if client is not None:
        client.barrier()
    if how == "DataParallel":
        wrapped = DataParallel(model, client=client)
    elif how == "ServerOptimizer":
        optimizer = ServerOptimizer(model, optimizer, client=client)
    elif how is not None:
        init_gloo(store, client.rank)
        wrapped = nn.parallel.DistributedDataParallel(
            model, find_unused_parameters=True, gradient_as_bucket_view=how == "DDP with views"
        )
    ranks = [0, 1] if client is None else [client.rank]
    for step, limit in enumerate([0.1, 1e3, 0.5]):
        for batch in 100, step:  # The first is dropped.
            optimizer.zero_grad(set_to_none=step != 1)
            for rank in ranks:
                scaler.scale(wrapped(2 * batch + rank, rare=rank == 0) / len(ranks)).backward()
        scaler.unscale_(optimizer)
        if ranks == [0]:  # Logging on one trainer must not wait for the other.
            clip_grad_norm_(model.parameters(), float("inf"))
        norms.append(clip_grad_norm_(model.parameters(), limit))
        if how != "ServerOptimizer":
            model.commit(scaler)
        scaler.step(optimizer)
        scaler.update()
    if dist.is_initialized():
        dist.destroy_process_group()
    return model.weights(), norms


@pytest.mark.parametrize("how", ["DataParallel", "DDP", "DDP with views", "ServerOptimizer"])
def test_two_trainers_clip_by_the_norm_of_the_mean(on_two_trainers, how, tmp_path):
    first, second = on_two_trainers(clip_and_train, how, tmp_path / "store")
    expected = clip_and_train(None, None)
    if how == "ServerOptimizer":  # There the norms that it returns are each trainer's own.
        first, second, expected = first[0], second[0], expected[0]
    assert_same(first, second, 0)
    assert_same(first, expected, 1e-5)


def clip_wrongly(client):
    model, errors = Towers(client), []
    optimizer = ServerOptimizer(model, sgd(model), client=client)
    for habit in "clip a part", "clip values", "clip_by_hand":
        optimizer.zero_grad()
        model(client.rank).backward()
        with pytest.raises(aiops.InvalidArgument) as error:
            HABITS[habit](model, optimizer)
        errors.append(str(error.value))
    return errors, model.weights()


def test_clipping_by_one_trainers_share_is_refused(on_two_trainers):
    for errors, weights in on_two_trainers(clip_wrongly):
        assert all("optimizer.clip_grad_norm_(" in error for error in errors)
        assert_same(weights, Towers().weights(), 0)


@pytest.mark.parametrize("by_method", [True, False])
def test_in_async_a_server_optimizer_clips_the_trainers_own_gradient(servers, job, by_method):
    options = {"job": job, "mode": aiops.Async(), "rank": 0, "world_size": 2}
    with aiops.connect_blocking(servers[:2], **options) as client:
        ours, theirs = Towers(client), Towers()
        optimizer = ServerOptimizer(ours, sgd(ours), client=client)
        (ours(0) + theirs(0)).backward()
        optimizer.clip_grad_norm_(0.1) if by_method else clip_grad_norm_(ours.parameters(), 0.1)
        clip_grad_norm_(theirs.parameters(), 0.1)
        optimizer.step()
        sgd(theirs).step()
        optimizer.flush()
        assert_same(ours.weights(), theirs.weights(), 1e-5)


def test_in_async_replicas_are_not_clipped_apart(servers, job):
    options = {"job": job, "mode": aiops.Async(), "rank": 0, "world_size": 2}
    with aiops.connect_blocking(servers[:2], **options) as client:
        optimizer = sgd(model := Towers(client))
        optimizer.step()
        model(0).backward()
        with pytest.raises(aiops.InvalidArgument, match="drift apart"):
            clip_grad_norm_(model.parameters(), 0.1)


def clip_what_trains(client):
    """The tables are frozen. Without a client, it takes both ranks' batches."""
    model = Towers(client)
    model.tables.requires_grad_(False)
    optimizer = sgd(model)
    if client is not None:
        client.barrier()
        optimizer = ServerOptimizer(model, optimizer, client=client)
    ranks = [0, 1] if client is None else [client.rank]
    for rank in ranks:
        (model(rank) / len(ranks)).backward()
    clip_grad_norm_([param for param in model.parameters() if param.requires_grad], 0.1)
    optimizer.step()
    return model.weights()


def test_frozen_tables_may_be_left_out_of_clipping(on_two_trainers):
    assert_same(on_two_trainers(clip_what_trains), [clip_what_trains(None)] * 2, 1e-6)


def clip_without_a_table(client):
    model = Towers(client)
    optimizer = ServerOptimizer(model, sgd(model), client=client)
    model(client.rank).backward()
    with pytest.raises(aiops.InvalidArgument, match=r"optimizer\.clip_grad_norm_\("):
        clip_grad_norm_([*model.head.parameters(), model.tables.left.anchor], 0.1), optimizer.step()
    return model.weights()


def test_a_table_that_is_left_out_of_clipping_is_not_clipped_all_the_same(on_two_trainers):
    assert_same(on_two_trainers(clip_without_a_table), [Towers().weights()] * 2, 0)
