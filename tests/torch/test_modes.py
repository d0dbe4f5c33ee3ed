"""`ServerOptimizer` without lock-step."""

import copy

import pytest
import torch

import aiops
from aiops.torch import ServerOptimizer, pull_state_dict
from tests.torch import models
from tests.torch.models import STEPS, assert_same, build, loss, reference, train

LOCAL = [aiops.Geo(every=4), aiops.DiLoCo(every=4, outer=aiops.SGD(lr=1))]


def name_of(mode):
    return type(mode).__name__


class Rebinding(torch.optim.SGD):
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.data = param.data - 0.1 * param.grad


@pytest.mark.parametrize("mode", [aiops.Async(staleness=0), *LOCAL], ids=name_of)
@pytest.mark.parametrize("kind", ["cnn", "tied sparse", "sparse", "batchnorm"])
def test_one_trainer_equals_one_process(servers, job, mode, kind):
    with aiops.connect_blocking(servers[:2], job=job, mode=mode) as client:
        model = build(kind)
        optimizer = ServerOptimizer(model, models.local_optimizer(model, kind), client=client)
        train(model, optimizer, kind)
        optimizer.flush()
        assert_same(model.state_dict(), expected := reference(kind))
        assert_same(pull_state_dict(client), dict(expected))


@pytest.mark.parametrize("mode", LOCAL, ids=name_of)
@pytest.mark.parametrize("kind", [torch.optim.NAdam, torch.optim.LBFGS, Rebinding])
def test_any_optimizer_runs_locally_and_keeps_its_state(servers, job, mode, kind):
    def run(wrap):
        model = build("linear")
        optimizer = wrap(model, kind(model.parameters(), lr=0.01))
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        for step in range(STEPS):

            def closure(step=step):
                optimizer.zero_grad()
                (value := loss(model, "linear", step)).backward()
                return value

            optimizer.step(closure) if kind is torch.optim.LBFGS else (closure(), optimizer.step())
            schedule.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return model.state_dict()

    with aiops.connect_blocking(servers[:2], job=job, mode=mode) as client:
        run(lambda model, optimizer: ServerOptimizer(model, optimizer, client=client))
        client.flush()
        assert_same(pull_state_dict(client), dict(run(lambda _, optimizer: optimizer)))


def averaged_every_step(client):
    model, scaler = build("mlp", client.rank), torch.amp.GradScaler("cpu")
    optimizer = ServerOptimizer(model, torch.optim.SGD(model.parameters(), 1e-3), client=client)
    for step in range(STEPS):
        optimizer.zero_grad()
        scaler.scale(loss(model, "mlp", step, client.rank)).backward()
        scaler.step(optimizer)
        scaler.update()
    return model.state_dict()


def test_diloco_with_a_round_at_every_step_is_sgd_on_the_joined_batch(on_two_trainers):
    first, second = on_two_trainers(averaged_every_step, mode=aiops.DiLoCo(1, aiops.SGD(lr=1)))
    model = build("mlp")
    assert_same(first, second, 0)
    assert_same(first, train(model, torch.optim.SGD(model.parameters(), 1e-3), "mlp"))


def clamped(client):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = ServerOptimizer(model, torch.optim.SGD(model.parameters(), 1), client=client)
    for _ in range(10):
        model.weight.grad = torch.ones(1, 1)
        optimizer.step()
        with torch.no_grad():
            model.weight.clamp_(-100, 100)
    optimizer.flush()
    client.barrier()
    return client.pull("weight").item()


def test_an_edit_in_async_undoes_no_step(on_two_trainers):
    assert on_two_trainers(clamped, mode=aiops.Async()) == [-20, -20]


def overflowing(client):
    model, scaler = build("linear"), torch.amp.GradScaler("cpu")
    optimizer = ServerOptimizer(model, torch.optim.SGD(model.parameters(), 0.1), client=client)
    for step in range(4):
        optimizer.zero_grad()
        spoil = torch.inf if (step, client.rank) == (1, 1) else 1
        scaler.scale(loss(model, "linear", step, client.rank) * spoil).backward()
        scaler.step(optimizer)
        scaler.update()
        client.barrier()
    return client.step_count, model.state_dict()


def test_an_overflow_keeps_the_trainers_of_diloco_in_step(on_two_trainers):
    first, second = on_two_trainers(overflowing, mode=aiops.DiLoCo(every=2))
    assert first[0] == second[0] == 4
    assert_same(first[1], second[1], 0)


@pytest.mark.parametrize("wrap_first", [False, True])
def test_it_resumes_from_a_checkpoint_with_its_buffers(servers, job, tmp_path, wrap_first):
    def wrapped(client, seed):
        model = build("batchnorm", seed)
        return model, ServerOptimizer(model, models.local_optimizer(model, ""), client=client)

    with aiops.connect_blocking(servers[:2], job=job) as client:
        train(*wrapped(client, 0), "batchnorm", steps=range(3))
        client.save(tmp_path)
    with aiops.connect_blocking(servers[:3], job=f"{job} again") as client:
        pair = wrap_first and wrapped(client, 1)
        client.load(tmp_path)
        resumed = train(*(pair or wrapped(client, 1)), "batchnorm", steps=range(3, STEPS))
    assert_same(resumed, reference("batchnorm"))
