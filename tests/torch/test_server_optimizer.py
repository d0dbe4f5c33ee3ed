import copy
import os

import pytest
import torch
from torch import nn

import aiops
from aiops.torch import ServerOptimizer, pull_state_dict
from tests.support import eventually, python
from tests.torch import models
from tests.torch.models import assert_same, build, loss, reference, train


def wrap(client, kind):
    """Each rank starts from other weights."""
    model = build(kind, client.rank)
    return model, ServerOptimizer(model, models.local_optimizer(model, kind), client=client)


def plain(client, kind, options=()):
    return train(*wrap(client, kind), kind, client.rank, **dict(options))


@pytest.mark.parametrize("kind", [kind for kind in models.MODELS if kind != "batchnorm"])
def test_it_equals_one_process_on_the_joined_batch(on_two_trainers, kind):
    first, second = on_two_trainers(plain, kind)
    assert_same(first, second, 0)
    assert_same(first, reference(kind))


@pytest.mark.parametrize("kind", ["mlp", "cnn", "transformer", "sparse", "non-reentrant"])
def test_eager_gives_the_same(on_two_trainers, kind):
    assert_same(on_two_trainers(plain, kind, mode=aiops.Sync(eager=True))[1], reference(kind))


def test_clipping_the_global_norm_over_two_servers(on_two_trainers):
    expected = reference("mlp", before_step=lambda m: nn.utils.clip_grad_norm_(m.parameters(), 1.0))
    assert_same(on_two_trainers(plain, "mlp", mode=aiops.Sync(max_grad_norm=1.0))[0], expected)


def scaled(client, unscale):
    (model, optimizer), scaler, scales = wrap(client, "linear"), torch.amp.GradScaler("cpu"), []
    for step in range(3):
        optimizer.zero_grad()
        spoil = torch.inf if (step, client.rank) == (1, 1) else 1
        scaler.scale(loss(model, "linear", step, client.rank) * spoil).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales, model.state_dict()


@pytest.mark.parametrize("unscale", [False, True])
def test_one_trainers_overflow_skips_the_step_for_all(on_two_trainers, unscale):
    for scales, state in on_two_trainers(scaled, unscale):
        assert scales == [65536, 32768, 32768]
        assert_same(state, reference("linear", steps=[0, 2]))


def uneven(client):
    return plain(client, "batchnorm", {"steps": range(6 if client.rank else 3)})


def test_buffers_agree_and_are_exported(on_two_trainers, servers, job):
    first, second = on_two_trainers(plain, "batchnorm")
    assert_same(first, second, 0)
    alone = reference("batchnorm", rank=0)
    assert_same(second["0.running_mean"], alone["0.running_mean"])
    with aiops.connect_blocking(servers[:2], job=job, readonly=True) as reader:
        exported = pull_state_dict(reader)
    assert_same(exported, dict(first), 0)
    assert exported["0.num_batches_tracked"] == models.STEPS


def test_buffers_go_on_when_rank_0_has_left(on_two_trainers):
    first, second = on_two_trainers(uneven)
    assert first["0.num_batches_tracked"] == 3
    assert second["0.num_batches_tracked"] >= 5


def with_forked_workers(client):
    model, optimizer = wrap(client, "linear")
    loader = torch.utils.data.DataLoader(
        range(2), batch_size=None, num_workers=2, multiprocessing_context="fork"
    )
    steps = (2 * epoch + step for epoch in range(3) for step in loader)
    return train(model, optimizer, "linear", client.rank, steps)


def test_a_data_loader_with_forked_workers(on_two_trainers):
    assert_same(on_two_trainers(with_forked_workers)[0], reference("linear"))


def twice(model):
    loss(model, "linear", 99).backward()


def zero_then_again(model):
    model.zero_grad(set_to_none=False)
    twice(model)


EDITS = {
    "accumulated": twice,
    "zeroed and redone": zero_then_again,
    "set to None": lambda model: model.zero_grad(),
    "clipped": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01),
    "through .data": lambda model: model[1].weight.grad.data[0, 0].neg_(),
    "through NumPy": lambda model: model[1].bias.grad.numpy().sort(),
    "swapped": lambda model: setattr(model[0].bias, "grad", torch.ones(8).double()),
}


@pytest.mark.parametrize("edit", EDITS)
def test_what_is_applied_is_what_grad_holds_at_step(client, edit, caplog):
    state = train(*wrap(client, "linear"), "linear", before_step=EDITS[edit])
    assert_same(state, reference("linear", before_step=EDITS[edit]))
    assert caplog.text.count("keeps changing") == 1
    assert client.stats()["gradients"] <= 4 * (models.STEPS + 3)


@pytest.mark.parametrize("edit", ["accumulated", "through .data"])
def test_with_eager_a_changed_gradient_is_an_error(servers, job, edit):
    with (
        aiops.connect_blocking(servers[:2], job=job, mode=aiops.Sync(eager=True)) as client,
        pytest.raises(aiops.InvalidArgument, match=r"'1\.\w+'.*changed after it was sent"),
    ):
        train(*wrap(client, "linear"), "linear", before_step=EDITS[edit])


def test_hooks_send_early_but_not_under_no_sync(client, caplog):
    model, optimizer = wrap(client, "linear")
    for step in range(models.STEPS):
        optimizer.zero_grad()
        with optimizer.no_sync():
            twice(model)
        assert client.stats()["gradients"] == 4 * step
        loss(model, "linear", step).backward()
        assert client.stats()["gradients"] == 4 * (step + 1)
        optimizer.step()
    assert_same(model.state_dict(), reference("linear", before_step=twice))
    assert not caplog.text


def full_featured(make, wrapper):
    """Groups, a scheduler, a closure, frozen parameters, a late group, and edits to weights."""
    model = build("transformer")
    block, extra = model.block, list(model.block.self_attn.parameters())
    block.norm1.requires_grad_(False)
    groups = [
        {"params": [model.embedding.weight], "lr": 0.05},
        {"params": [*block.norm1.parameters(), *block.linear1.parameters()], "weight_decay": 0.1},
    ]
    optimizer = wrapper(model, make(groups))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    for step in range(8):

        def closure(step=step):
            model.zero_grad()
            (value := loss(model, "transformer", step)).backward()
            return value

        with torch.no_grad():
            assert optimizer.step(closure) > 0
        if step == 1:
            block.norm1.requires_grad_(True)
        if step == 2:
            scheduler.step()
            optimizer.param_groups[0]["lr"] = 0.0
            optimizer.add_param_group({"params": extra, "initial_lr": 0.01})
        if step == 3:
            model.load_state_dict(build("transformer", 5).state_dict())
        if step == 4:
            block.linear1.weight.data = block.linear1.weight.data * 2
        if step > 4:
            scheduler.step()
    return model.state_dict()


@pytest.mark.parametrize(
    "make",
    [
        lambda groups: torch.optim.SGD(groups, 0.1, momentum=0.9, nesterov=True, foreach=True),
        lambda groups: torch.optim.Adam(groups, torch.tensor(2**-7), eps=1e-3, amsgrad=True),
        lambda groups: torch.optim.AdamW(groups, eps=1e-3, fused=True),
        lambda groups: torch.optim.RMSprop(groups, eps=1e-3, centered=True),
    ],
    ids=["SGD", "Adam", "AdamW", "RMSprop"],
)
def test_it_behaves_as_the_optimizer_that_it_wraps(client, make):
    ours = full_featured(make, lambda *pair: ServerOptimizer(*pair, client=client))
    assert_same(ours, full_featured(make, lambda _, optimizer: optimizer), 1e-6)


def test_a_one_cycle_schedule_made_for_the_inner_optimizer(client):
    def run(wrapper):
        model = build("linear")
        inner = models.local_optimizer(model, "linear")
        scheduler = torch.optim.lr_scheduler.OneCycleLR(inner, 0.1, total_steps=9)
        inner._opt_called = True  # Else torch warns that the inner one has not stepped.
        return train(model, wrapper(model, inner), "linear", before_step=lambda _: scheduler.step())

    assert_same(run(lambda *pair: ServerOptimizer(*pair, client=client)), run(lambda _, o: o))


def test_a_new_run_continues_from_the_servers(servers, job):
    for seed, steps in enumerate([range(3), range(3, 6)]):
        with aiops.connect_blocking(servers[:2], job=job) as client:
            model = build("batchnorm", seed)
            optimizer = ServerOptimizer(model, models.local_optimizer(model, ""), client=client)
            state = train(model, optimizer, "batchnorm", steps=steps)
    assert_same(state, reference("batchnorm"))


def test_bfloat16_tied_and_untrained_parameters_are_exported(client):
    model = build("transformer").bfloat16()
    optimizer = ServerOptimizer(model, torch.optim.SGD(model.head.parameters(), 1), client=client)
    before = copy.deepcopy(model.state_dict())
    after = train(model, optimizer, "transformer", steps=[0])
    assert [k for k in after if not after[k].equal(before[k])] == [
        "embedding.weight",
        "head.weight",
    ]
    assert_same(pull_state_dict(client), dict(after), 0)


@pytest.mark.parametrize("whole_model", [False, True])
def test_two_optimizers_step_only_their_own_parameters(client, whole_model):
    def run(wrapper):
        model = build("linear")
        optimizers = [
            wrapper(model if whole_model else part, torch.optim.SGD(part.parameters(), 0.1), name)
            for name, part in model.named_children()
        ]
        for step in range(4):
            train(model, optimizers[step % 2], "linear", steps=[step])
        return model.state_dict()

    ours = run(lambda model, inner, name: ServerOptimizer(model, inner, client=client, name=name))
    assert_same(ours, run(lambda model, inner, name: inner))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (torch.optim.Adadelta, "cannot run torch.optim.*Adadelta"),
        (type("Mine", (torch.optim.SGD,), {}), "cannot run .*Mine"),
        (lambda params: torch.optim.Adam(params, differentiable=True), "differentiable=True"),
        (lambda params: torch.optim.SGD([*params, nn.Parameter(torch.ones(7))]), r"\(7,\).*not in"),
    ],
)
def test_what_the_servers_lack_is_refused_by_name(client, make, words):
    model = build("linear")
    with pytest.raises(aiops.Error, match=words):
        ServerOptimizer(model, make(list(model.parameters())), client=client)
    assert client.names() == []


def test_a_complex_parameter_is_refused_by_name(client):
    model = nn.Linear(1, 1, dtype=torch.complex64)
    with pytest.raises(aiops.InvalidType, match=r"'weight' has dtype torch.complex64"):
        ServerOptimizer(model, torch.optim.SGD(model.parameters()), client=client)


def test_each_new_optimizer_starts_fresh_and_takes_its_parameters_over(client):
    def run(wrapper):
        model, states = build("linear"), []
        for part in (model, model[1], model):
            optimizer = wrapper(model, models.local_optimizer(part, ""))
            states.append(copy.deepcopy(train(model, optimizer, "linear")))
        other = build("linear", 1)
        return [*states, train(other, wrapper(other, models.local_optimizer(other, "")), "linear")]

    assert_same(run(lambda *pair: ServerOptimizer(*pair, client=client)), run(lambda _, o: o))
    model, old = wrap(client, "linear")
    new = ServerOptimizer(model, models.local_optimizer(model, ""), client=client)
    assert (old.name, new.name) == ("5", "6")
    with pytest.raises(aiops.InvalidArgument, match="taken over"):
        old.step()
    with pytest.raises(aiops.InvalidArgument, match="name='6' already"):
        ServerOptimizer(model, models.local_optimizer(model, ""), client=client, name="6")


def load_on_rank_0(client):
    model = build("linear", client.rank)
    optimizer = ServerOptimizer(model, torch.optim.SGD(model[1].parameters()), client=client)
    if client.rank == 0:
        model.load_state_dict(build("linear", 7).state_dict())
    optimizer.step()
    return dict(model.state_dict()), pull_state_dict(client)


def test_loaded_weights_spread_to_all_trainers_whether_trained_or_not(on_two_trainers):
    expected = dict(build("linear", 7).state_dict())
    assert_same(on_two_trainers(load_on_rank_0), [(expected, expected)] * 2, 0)


@pytest.mark.parametrize(
    ("late", "words"),
    [
        (
            lambda _, optimizer: optimizer.param_groups[0].update(lr=torch.rand(())),
            "hyperparameter",
        ),
        (lambda model, _: model[0].bias.detach().mul_(2), "value of '0.bias'"),
        (lambda model, o: wrap(o._training.client, "linear"), "only one"),
    ],
    ids=["lr", "weight", "second optimizer"],
)
def test_what_eager_mode_cannot_follow_is_an_error(servers, job, late, words):
    with aiops.connect_blocking(servers[:2], job=job, mode=aiops.Sync(eager=True)) as client:
        model, optimizer = wrap(client, "linear")
        with pytest.raises(aiops.InvalidArgument, match=words):
            train(model, optimizer, "linear", before_step=lambda _: late(model, optimizer))


def test_without_a_client_the_wrappers_share_one_from_the_environment(own_server):
    script = """
        import torch, aiops.torch
        a, b = torch.nn.Linear(1, 1), aiops.torch.DataParallel(torch.nn.Linear(1, 1))
        optimizer = aiops.torch.ServerOptimizer(a, torch.optim.SGD(a.parameters()))
        b(a(torch.ones(1))).backward()
        optimizer.step()
        client = aiops.torch.shared_client()
        print(client.step_count, *client.stats()["servers"])
    """
    with python(script, env={**os.environ, "AIOPS_SERVERS": own_server.address}) as trainer:
        assert trainer.stdout.read() == f"1 {own_server.address}\n"
        assert trainer.wait() == 0


async def test_a_script_that_raises_leaves_the_shared_client_as_failed(own_server, connect, caplog):
    await connect(at=own_server.address, job="default", rank=0, world_size=2)
    place = {"AIOPS_SERVERS": own_server.address, "RANK": "1", "WORLD_SIZE": "2"}
    script = "import aiops.torch; aiops.torch.shared_client(); raise KeyError"
    with python(script, env={**os.environ, **place}):
        await eventually(lambda: "rank 1 left with an error" in caplog.text)
