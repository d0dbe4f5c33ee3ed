"""Clipping under a `ServerOptimizer`, and the client's settings beside a `DataParallel`."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import aiops
from aiops.torch import DataParallel
from tests.torch import scripts
from tests.torch.models import assert_same, build, loss
from tests.torch.scripts import Session, assert_as_one_process, momentum


def first_norm(rank):
    loss(model := build("linear"), "linear", 0, rank).backward()
    return float(clip_grad_norm_(model.parameters(), torch.inf))


def between_the_trainers_norms():
    low, high = sorted(map(first_norm, (0, 1)))
    assert high > 1.05 * low
    return (low + high) / 2


def clip(run, how, limit):
    if how == "method" and run.client:
        run.optimizer.clip_grad_norm_(limit)
    elif how == "in halves":
        norm = nn.utils.get_total_norm([param.grad for param in run.model.parameters()])
        nn.utils.clip_grads_with_norm_(run.model.parameters(), limit, total_norm=norm)
    else:
        clip_grad_norm_(run.model.parameters(), limit)


def clipped(run, how, limit):
    run.start(make=momentum)
    return run.train(4, before_step=lambda: clip(run, how, limit))


@pytest.mark.parametrize("how", ["method", "torch", "in halves"])
@pytest.mark.parametrize("limit", [0.1, between_the_trainers_norms(), torch.inf])
def test_the_mean_is_clipped(on_two_trainers, how, limit):
    assert_as_one_process(on_two_trainers, clipped, "ServerOptimizer", how, limit)


@pytest.mark.parametrize(
    "mode", [aiops.Async(staleness=0), aiops.Geo(3), aiops.DiLoCo(3, aiops.SGD(lr=1))], ids=str
)
def test_the_other_modes_clip_the_trainers_own_gradient(servers, job, mode):
    with aiops.connect_blocking(servers[:2], job=job, mode=mode) as client:
        weights = clipped(Session(client, "ServerOptimizer"), "method", 0.1)
    assert_same(weights, clipped(Session(), "torch", 0.1))


def scaled_and_accumulated(run, how):
    run.start(make=momentum)
    scaler = torch.amp.GradScaler("cpu", init_scale=1000)
    for count in (3, 7, 1, 3, 3):
        run.optimizer.zero_grad()
        for _ in range(count):
            run.backward(scaler.scale)
        scaler.unscale_(run.optimizer)
        for param in run.model.parameters():
            param.grad /= count
        if how:
            clip(run, how, 0.1)
        scaler.step(run.optimizer)
        scaler.update()
    return run.weights()


@pytest.mark.parametrize("how", [None, "torch"])
def test_unscaling_and_dividing_by_a_count_raise_no_alarm(on_two_trainers, how):
    assert_as_one_process(on_two_trainers, scaled_and_accumulated, "ServerOptimizer", how)


def by_hand(params, limit=between_the_trainers_norms()):  # noqa: B008 (a constant)
    if (norm := torch.cat([param.grad.flatten() for param in params]).norm()) > limit:
        for param in params:
            param.grad.data *= limit / norm


def then_changed(params):
    clip_grad_norm_(params, 0.1)
    params[0].grad.add_(1)


WRONG_WAYS = {
    "by hand, where one trainer is over the limit": by_hand,
    "a part": lambda params: clip_grad_norm_(params[:2], 0.01),
    "another norm": lambda params: clip_grad_norm_(params, 0.01, torch.inf),
    "by value": lambda params: nn.utils.clip_grad_value_(params, 0.01),
    "then changed": then_changed,
}


def wrongly(run, way):
    params = list(run.start().parameters())
    run.train(1, before_step=lambda: WRONG_WAYS[way](params))


@pytest.mark.parametrize("way", WRONG_WAYS)
def test_other_ways_to_clip_are_refused_before_anything_is_applied(on_two_trainers, way):
    results = on_two_trainers(scripts.refusal_on_a_trainer, wrongly, "ServerOptimizer", way)
    assert any("optimizer.clip_grad_norm_(" in (message or "") for message, _ in results)
    assert_same([weights for _, weights in results], [dict(build("linear").state_dict())] * 2, 0)


def with_a_plain_optimizer_afterwards(run):
    run.start()
    run.train(1)
    wrapped, run.optimizer, run.rank = run.optimizer, momentum(run.model.parameters()), None
    with wrapped.no_sync() if run.client else contextlib.nullcontext():
        return run.train(before_step=lambda: clip(run, "torch", 0.1))


def test_a_plain_optimizer_on_the_same_model_still_gets_clipped_gradients(on_two_trainers):
    assert_as_one_process(on_two_trainers, with_a_plain_optimizer_afterwards, "ServerOptimizer")


def scaled_once(run):
    run.start()
    run.backward((scaler := torch.amp.GradScaler("cpu")).scale)
    try:
        scaler.step(run.optimizer)
    finally:
        run.client.barrier()
        run.client.flush()


@pytest.mark.parametrize(
    ("script", "args", "words"),
    [(scaled_once, (), "GradScaler"), (clipped, ("torch", 0.1), "cannot be clipped")],
)
def test_eager_mode_refuses_before_anything_is_applied(on_two_trainers, script, args, words):
    for message, weights in on_two_trainers(
        scripts.refusal_on_a_trainer, script, "ServerOptimizer", *args, mode=aiops.Sync(eager=True)
    ):
        assert words in message
        assert_same(weights, dict(build("linear").state_dict()), 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mode": aiops.Sync(max_grad_norm=1.0)}, "max_grad_norm"),
        ({"mode": aiops.DiLoCo()}, "DiLoCo"),
        ({"mode": aiops.Geo()}, "Geo"),
        ({"mode": aiops.Async()}, "Async"),
        ({"compression": "bf16"}, "compression='bf16'"),
    ],
)
def test_data_parallel_refuses_settings_that_would_do_nothing(servers, job, options, words):
    with (
        aiops.connect_blocking(servers[:2], job=job, **options) as client,
        pytest.raises(aiops.InvalidArgument, match=f"{words}.*would do nothing"),
    ):
        loss(DataParallel(build("linear"), client=client), "linear", 0)
