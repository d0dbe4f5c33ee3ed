"""The optimizer's state, which is on the servers, through torch's usual calls."""

import copy
import pickle
from collections import defaultdict

import pytest
import torch

import aiops
from aiops.torch import ServerOptimizer
from tests.torch.models import assert_same, build
from tests.torch.scripts import Session, adam, assert_as_one_process, momentum

OPTIMIZERS = {
    "SGD": lambda params: torch.optim.SGD(params, 0.1),
    "momentum": momentum,
    "Adagrad": lambda params: torch.optim.Adagrad(params, 0.1, 0.1, initial_accumulator_value=0.5),
    "RMSprop": lambda params: torch.optim.RMSprop(params, eps=1e-3, momentum=0.5, centered=True),
    "amsgrad": lambda params: torch.optim.Adam(params, 0.01, eps=1e-3, amsgrad=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_dicts_pass_between_plain_and_wrapped_optimizers(client, name):
    plain, wrapped = Session(), Session(client, "ServerOptimizer")
    for run in (plain, wrapped):
        run.start(make=OPTIMIZERS[name])
    for _ in range(2):
        ours, theirs = wrapped.optimizer.state_dict(), plain.optimizer.state_dict()
        assert ours["param_groups"] == theirs["param_groups"]
        assert_same(ours["state"], theirs["state"])
        plain.train(3)
        wrapped.train(3)
    from_plain, from_wrapped, expected = plain.dump(), wrapped.dump(), plain.train()
    wrapped.train(1)
    plain.restore(from_wrapped)
    wrapped.restore(from_plain)
    assert_same([plain.train(), wrapped.train()], [expected] * 2)


def test_sparse_adams_state(client):
    def script(run):
        model = torch.nn.Sequential(torch.nn.EmbeddingBag(10, 10, sparse=True)).double()
        torch.nn.init.eye_(model[0].weight)
        run.start(model, torch.optim.SparseAdam, "sparse")
        run.train()
        run.restore(run.dump())
        return run.train(), run.optimizer.state_dict()["state"]

    assert_same(script(Session(client, "ServerOptimizer")), script(Session()))


def roll_back(run):
    saved = run.dump()
    run.train()
    run.restore(saved)


def only_rank_1_looks(run):
    if run.rank != 0:
        assert run.optimizer.state_dict()["state"][0]["step"] == 2


def forget_one(run):
    del run.optimizer.state[run.model[0].weight]


def halve_in_place(run):
    for entry in run.optimizer.state.values():
        entry["exp_avg"].mul_(0.5)


HABITS = {
    "roll back": roll_back,
    "rank 1 looks": only_rank_1_looks,
    "clear": lambda run: run.optimizer.state.clear(),
    "new dict": lambda run: setattr(run.optimizer, "state", defaultdict(dict)),
    "fresh": lambda run: run.optimizer.load_state_dict(adam(run.model.parameters()).state_dict()),
    "forget one": forget_one,
    "in place": halve_in_place,
}


def with_habit(run, habit):
    run.start()
    run.train()
    HABITS[habit](run)
    return run.train()


@pytest.mark.parametrize("habit", HABITS)
def test_habits_give_what_they_give_in_one_process(on_two_trainers, habit):
    assert_as_one_process(on_two_trainers, with_habit, "ServerOptimizer", habit)


@pytest.mark.parametrize(
    "mode",
    [
        aiops.Sync(eager=True),
        aiops.Async(staleness=0),
        aiops.Geo(3),
        aiops.DiLoCo(3, aiops.SGD(lr=1)),
    ],
    ids=str,
)
@pytest.mark.parametrize("habit", ["roll back", "new dict", "in place"])
def test_in_every_mode(servers, job, mode, habit):
    with aiops.connect_blocking(servers[:2], job=job, mode=mode) as client:
        weights = with_habit(Session(client, "ServerOptimizer"), habit)
    assert_same(weights, with_habit(Session(), habit))


def wrapped_late(run):
    wrapper, rank, run.wrapper, run.rank = run.wrapper, run.rank, None, None
    run.start()
    run.train()
    run.wrapper, run.rank = wrapper, rank
    run.start(run.model, optimizer=run.optimizer)
    return run.train()


def test_an_optimizer_that_has_state_can_be_wrapped(on_two_trainers):
    assert_as_one_process(on_two_trainers, wrapped_late, "ServerOptimizer")


def resumed_in_a_new_job(servers, job, mode, dtype=torch.float64):
    """The weights of an unbroken run, and of one that resumed half-way."""

    def start(client):
        (run := Session(client, "ServerOptimizer")).start(model := build("linear").to(dtype))
        model.register_forward_pre_hook(lambda _, args: args[0].to(dtype))
        return run

    with aiops.connect_blocking(servers[:2], job=job, mode=mode) as client:
        (run := start(client)).train(4)
        saved, unbroken = run.dump(), run.train(6)
    with aiops.connect_blocking(servers[:3], job=f"{job} again", mode=mode) as client:
        (run := start(client)).restore(saved)
        return unbroken, run.train(6)


def test_16_bit_weights_resume_with_their_master_weights(servers, job):
    assert_same(*resumed_in_a_new_job(servers, job, aiops.Sync(), torch.bfloat16), 0)


def test_diloco_resumes_with_its_outer_momentum(servers, job):
    assert_same(*resumed_in_a_new_job(servers, job, aiops.DiLoCo(every=2)))


def test_a_state_dict_without_state_leaves_that_of_a_continued_job(servers, job):
    """Earlier releases saved only the hyperparameters."""
    for first in (0, 2):
        with aiops.connect_blocking(servers[:2], job=job) as client:
            (run := Session(client, "ServerOptimizer")).start()
            run.optimizer.load_state_dict({**run.optimizer.state_dict(), "state": {}})
            run.step = first
            weights = run.train()
    (plain := Session()).start()
    assert_same(weights, plain.train(4))


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [(OPTIMIZERS["RMSprop"], "linear", "keeps exp_avg"), (adam, "batchnorm", r"\(8,\).*\(8, 8\)")],
)
def test_state_that_does_not_fit_is_refused_and_nothing_changes(client, make, kind, words):
    (other := Session()).start(make=make, kind=kind)
    other.train(1)
    (run := Session(client, "ServerOptimizer")).start()
    run.train()
    with pytest.raises(aiops.Mismatch, match=words):
        run.optimizer.load_state_dict(other.optimizer.state_dict())
    (plain := Session()).start()
    assert_same(run.train(), plain.train(4))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_the_state_and_cannot_train(client, duplicate):
    (run := Session(client, "ServerOptimizer")).start()
    run.train()
    kept, expected = duplicate(run.optimizer), run.optimizer.state_dict()
    run.train()
    assert isinstance(kept, ServerOptimizer)
    assert_same(kept.state_dict()["state"], expected["state"], 0)
    with pytest.raises(aiops.InvalidArgument, match="copy of a ServerOptimizer"):
        kept.step()


def test_eager_state_is_refused_between_backward_and_step(servers, job):
    with aiops.connect_blocking(servers[:2], job=job, mode=aiops.Sync(eager=True)) as client:
        run, expected = Session(client, "ServerOptimizer"), Session()
        run.start(), expected.start()
        run.train(1)
        run.optimizer.zero_grad()
        run.backward()
        with pytest.raises(aiops.InvalidArgument, match="between backward and"):
            run.optimizer.state_dict()
        run.optimizer.step()
        expected.train(2)
        assert_same(run.optimizer.state_dict()["state"], expected.optimizer.state_dict()["state"])
