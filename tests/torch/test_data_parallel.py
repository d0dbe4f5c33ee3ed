import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

import aiops
from aiops.torch import DataParallel
from tests.torch import models
from tests.torch.gloo import init_gloo
from tests.torch.models import assert_same, build, loss, reference, train


def wrap(client, kind, **options):
    """Each rank starts from other weights."""
    model = DataParallel(build(kind, client.rank), client=client, bucket_cap_mb=1e-4, **options)
    return model, models.local_optimizer(model, kind)


def plain(client, kind):
    return train(*wrap(client, kind), kind, client.rank)


@pytest.mark.parametrize("kind", [kind for kind in models.MODELS if kind != "batchnorm"])
def test_it_equals_one_process_on_the_joined_batch(on_two_trainers, kind):
    first, second = on_two_trainers(plain, kind)
    assert_same(first, second, 0)
    assert_same(first, reference(kind))


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def beside_ddp(client, kind, store):
    init_gloo(store, client.rank)
    try:
        ddp = nn.parallel.DistributedDataParallel(build(kind, client.rank))
        options = {"before_step": None if kind == "sparse" else clip}
        theirs = train(ddp, models.local_optimizer(ddp, kind), kind, client.rank, **options)
        return train(*wrap(client, kind), kind, client.rank, **options), theirs
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("kind", ["mlp", "cnn", "transformer", "sparse", "batchnorm"])
def test_it_equals_ddp_with_clipping_and_buffers(on_two_trainers, kind, tmp_path):
    (ours, theirs), (other_rank, _) = on_two_trainers(beside_ddp, kind, tmp_path / "store")
    assert_same(ours, theirs)
    assert_same(ours, other_rank, 0)


def accumulate(client):
    model, _ = wrap(client, "linear")
    before = client.stats()["bytes_sent"]
    with model.no_sync():
        loss(model, "linear", 0, client.rank).backward()
    assert client.stats()["bytes_sent"] - before < 100
    for step in (1, 2):  # The second adds to gradients that are averaged already.
        loss(model, "linear", step, client.rank).backward()
    return [param.grad for param in model.parameters()]


def test_accumulation_with_and_without_no_sync(on_two_trainers):
    model = build("linear")
    for step in range(3):
        loss(model, "linear", step).backward()
    for grads in on_two_trainers(accumulate):
        assert_same(grads, [param.grad for param in model.parameters()])


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ParameterList(torch.ones(2) for _ in range(4))

    def forward(self, head):
        return {
            "loss": [
                (torch.ones(2, requires_grad=True) if head is None else self.heads[head]).sum() * 2
            ]
        }


def use_heads(client):
    model, seen = DataParallel(Heads(), client=client, bucket_cap_mb=0), []
    for heads in ([0, 1], [0, 0], [0, 3], [3, 0], [None, 0]):
        model.zero_grad()
        model(heads[client.rank])["loss"][0].backward()
        seen.append([None if p.grad is None else p.grad[0].item() for p in model.parameters()])
    return seen


def test_unused_parameters_need_no_flag(on_two_trainers):
    expected = [
        [1, 1, None, None],
        [2, None, None, None],
        [1, None, None, 1],
        [1, None, None, 1],
        [1, None, None, None],
    ]
    assert on_two_trainers(use_heads) == [expected] * 2


def uneven(client):
    steps = range(5 if client.rank else 3)
    return train(*wrap(client, "batchnorm"), "batchnorm", client.rank, steps)[
        "0.num_batches_tracked"
    ]


def test_uneven_batches_need_no_flag_even_if_rank_0_ends_first(on_two_trainers):
    assert on_two_trainers(uneven) == [3, 5]


def scaled(client):
    (model, optimizer), scaler, scales = wrap(client, "linear"), torch.amp.GradScaler("cpu"), []
    for step in range(3):
        optimizer.zero_grad()
        spoil = torch.inf if (step, client.rank) == (1, 1) else 1
        scaler.scale(loss(model, "linear", step, client.rank) * spoil).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales, model.module.state_dict()


def test_one_trainers_overflow_skips_the_step_for_all(on_two_trainers):
    for scales, state in on_two_trainers(scaled):
        assert scales == [65536, 32768, 32768]
        assert_same(state, reference("linear", steps=[0, 2]))


def unfreeze_and_penalise(model, rank=None):
    params = list(model.parameters())
    for step in range(2):
        model.zero_grad()
        params[0].requires_grad_(step == 1)
        x = models.batch("linear", step, rank)[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
        slope.square().mean().backward()
    return [param.grad for param in params]


def wrapped_penalty(client):
    model = build("linear")
    model[0].weight.requires_grad_(False)
    return unfreeze_and_penalise(DataParallel(model, client=client), client.rank)


def test_gradient_penalties_and_parameters_unfrozen_later(on_two_trainers):
    for grads in on_two_trainers(wrapped_penalty):
        assert_same(grads, unfreeze_and_penalise(build("linear")))


def fail_once(client):
    model, _ = wrap(client, "linear")
    x = models.batch("linear", 0, client.rank)[0].requires_grad_()
    x.register_hook(lambda _: 1 / client.rank and None)
    with pytest.raises(aiops.Error if client.rank else ZeroDivisionError):
        model(x).sum().backward()
    model.zero_grad()
    value = loss(model, "linear", 1, client.rank)
    value.backward()
    return [param.grad for param in model.parameters()]


def test_training_goes_on_after_a_backward_that_raised_on_one_trainer(on_two_trainers):
    model = build("linear")
    loss(model, "linear", 1).backward()
    for grads in on_two_trainers(fail_once):
        assert_same(grads, [param.grad for param in model.parameters()])


def differ(client, how):
    layer = nn.Linear(2, 2 + client.rank) if how == "shape" else nn.Linear(2, 2, bool(client.rank))
    with pytest.raises(aiops.Mismatch) as raised:
        DataParallel(layer, client=client)
    return str(raised.value)


@pytest.mark.parametrize(
    ("how", "words"),
    [("shape", "'bias' is float32 of shape (3,) on rank 1"), ("count", "absent on rank 0")],
)
def test_different_models_are_refused_at_once(on_two_trainers, how, words):
    assert all(words in message for message in on_two_trainers(differ, how))


def test_buckets_leave_before_backward_ends(client):
    model, sent = DataParallel(build("mlp"), client=client, bucket_cap_mb=1), []
    x = models.batch("mlp", 0)[0].requires_grad_()
    before, last_layer = client.stats()["bytes_received"], model.module[2].weight.nbytes

    def wait_for_the_last_layer(_):
        while client.stats()["bytes_received"] - before < last_layer:
            sent.append(None)
            assert len(sent) < 2000

    x.register_hook(wait_for_the_last_layer)
    model(x).sum().backward()
    assert x.grad is not None


class Backwards(nn.Module):
    """Its layers are defined in the opposite order to their use, and the last is never used."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(200, 200, bias=False) for _ in range(3))

    def forward(self, x, between):
        (x := self.layers[1](x)).register_hook(between)
        return self.layers[0](x).sum()


def test_buckets_follow_the_order_of_the_first_backward_pass(client):
    model = DataParallel(Backwards(), client=client, bucket_cap_mb=0)
    model(torch.ones(200), lambda _: None).backward()
    first, before = model.module.layers[0].weight, client.stats()["bytes_received"]
    expected, polls = first.grad * 2, []

    def wait_for_the_layer_used_last(_):
        while client.stats()["bytes_received"] - before < first.nbytes:
            polls.append(None)
            assert len(polls) < 2000

    model(torch.ones(200), wait_for_the_layer_used_last).backward()
    assert torch.equal(first.grad, expected)


def freeze_different_layers(client):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[client.rank].requires_grad_(False)
    with pytest.raises(aiops.Mismatch, match="2 parameters that need a gradient"):
        DataParallel(model, client=client)(torch.ones(2)).sum().backward()
    client.barrier()


def test_trainers_that_freeze_different_layers_of_one_size_are_refused(on_two_trainers):
    on_two_trainers(freeze_different_layers)


def wrap_twice(client):
    model = build("linear")
    first, second = (DataParallel(model, client=client) for _ in range(2))
    (loss(first, "linear", 0, client.rank) + loss(second, "linear", 1, client.rank)).backward()
    return [param.grad for param in model.parameters()]


def test_two_wrappers_of_one_model_may_share_a_backward_pass(on_two_trainers):
    model = build("linear")
    (loss(model, "linear", 0) + loss(model, "linear", 1)).backward()
    for grads in on_two_trainers(wrap_twice):
        assert_same(grads, [param.grad for param in model.parameters()])


def test_a_restarted_trainer_is_refused_and_the_others_go_on(servers, job):
    def connect(rank):
        return aiops.connect_blocking(servers[:2], job=job, rank=rank, world_size=2, timeout=600)

    with connect(0) as survivor:
        connect(1).close()
        model, optimizer = wrap(survivor, "linear")
        joiner = connect(1)
        training = threading.Thread(target=train, args=(model, optimizer, "linear"))
        training.start()
        with pytest.raises(aiops.InvalidArgument, match=r"cannot join .* state="):
            wrap(joiner, "linear")
        training.join()
    assert_same(model.module.state_dict(), reference("linear"))
