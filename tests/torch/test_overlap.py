"""`overlap_forward=True` gives the bits that waiting for the whole step gives."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import aiops
from aiops.torch import ServerOptimizer
from aiops.torch.guards import ArrivingParameter
from tests.torch import models, scripts
from tests.torch import test_following as following
from tests.torch.models import assert_same
from tests.torch.scripts import OVERLAP, Session, assert_as_one_process

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="removed from torch"
)


def is_pending(model):
    parameters = (vars(module)["_parameters"] for module in model.modules())
    return any(not isinstance(each, dict) for each in parameters)


def trained(run, kind):
    run.start(kind=kind, make=lambda params: models.local_optimizer(run.model, kind))
    pending = []
    weights = run.train(4, after_step=lambda: pending.append(is_pending(run.model)))
    assert all(pending[1:]) == (run.wrapper == OVERLAP)
    return weights, run.optimizer.state_dict()["state"]


def with_and_without(client, script, *args):
    """The script's results under two optimizers, one after the other."""
    return [script(Session(client, wrapper), *args) for wrapper in (OVERLAP, "ServerOptimizer")]


def assert_same_bits(on_two_trainers, script, *args):
    """Gives the leader's result."""
    results = on_two_trainers(with_and_without, script, *args)
    for overlapped, waited in results:
        assert_same(overlapped, waited, 0)
    return results[0][0]


@pytest.mark.parametrize("kind", models.MODELS)
def test_it_gives_the_same_bits_and_what_torch_gives(on_two_trainers, kind):
    result = assert_same_bits(on_two_trainers, trained, kind)
    if kind != "batchnorm":
        assert_same(result, trained(Session(), kind))


@pytest.mark.parametrize("kind", ["mlp", "transformer", "sparse"])
def test_eager(on_two_trainers, kind):
    assert_as_one_process(on_two_trainers, trained, OVERLAP, kind, mode=aiops.Sync(eager=True))


@pytest.mark.parametrize("mode", [aiops.Async(staleness=0), aiops.Geo(every=1)], ids=str)
def test_other_modes_have_nothing_to_overlap(servers, job, mode):
    with aiops.connect_blocking(servers[:2], job=job, mode=mode) as client:
        run, expected = Session(client, OVERLAP), Session()
        run.start(), expected.start()
        run.train(1)
        assert not is_pending(run.model)
        run.optimizer.flush()
        assert_same(run.weights(), expected.train(1))


def scheduled_and_clipped(run):
    model = run.start(kind="mlp")
    scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5)
    return run.train(4, lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1), scheduler.step)


def clamped(run):
    """Through `.data`, and between a weight's arrival and the step's end."""
    model = run.start()
    run.train(3, after_step=lambda: model[0].weight.data.clamp_(-0.2, 0.2))
    return run.train(1)


def averaged_through_a_list(run):
    params = list(run.start(kind="mlp").parameters())
    means = [param.detach().clone() for param in params]
    with_mean = torch.no_grad()(lambda: torch._foreach_lerp_(means, params, 0.5))
    return run.train(3, after_step=with_mean), means


def accumulated_in_place(run):
    """These gradients leave at `step()`, and are zeroed while the step is pending."""
    run.start(kind="mlp")
    for _ in range(3):
        with getattr(run.optimizer, "no_sync", torch.enable_grad)():
            run.backward(), run.backward()
        run.optimizer.step()
        run.model.zero_grad(set_to_none=False)
    return run.weights()


def resumed(run):
    run.start()
    run.train()
    saved = run.dump()
    run.train()
    run.restore(saved)
    return run.train()


def evaluated(run):
    """Without gradients, attention takes a path that reads all its children's weights itself."""
    model, outputs = run.start(kind="transformer"), []

    def evaluate():
        with torch.inference_mode():
            outputs.append(model.eval()(models.batch("transformer", 9)[0]))
        model.train()

    return run.train(3, after_step=evaluate), outputs


@pytest.mark.parametrize(
    "script",
    [
        scheduled_and_clipped,
        clamped,
        averaged_through_a_list,
        accumulated_in_place,
        resumed,
        evaluated,
    ],
)
def test_what_scripts_do_between_steps(on_two_trainers, script):
    assert_same(assert_same_bits(on_two_trainers, script), script(Session()))


@pytest.mark.parametrize(
    "change", [following.inserted_in_front, following.pruned, following.grown_with_its_state]
)
def test_a_changed_model(on_two_trainers, change):
    assert_as_one_process(on_two_trainers, following.changing, OVERLAP, change)


def scaled(run):
    run.start()
    scaler, scales = torch.amp.GradScaler("cpu"), []
    for step in range(4):
        run.optimizer.zero_grad()
        spoil = torch.inf if step == 1 and run.rank != 0 else 1
        run.backward(lambda loss, spoil=spoil: scaler.scale(loss * spoil))
        scaler.step(run.optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return run.weights(), scales


def test_one_trainers_overflow_lowers_the_scale_of_all(on_two_trainers):
    assert_as_one_process(on_two_trainers, scaled, OVERLAP)


def test_a_table_beside_the_layers(client):
    def trained(name, overlap):
        table = aiops.torch.Embedding(name, 4, aiops.SGD(lr=0.5), seed=1, client=client)
        torch.manual_seed(0)
        model = nn.Sequential(table, nn.Linear(4, 1))
        inner = scripts.adam(model.parameters())
        optimizer = ServerOptimizer(model, inner, client=client, overlap_forward=overlap)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.arange(5)).square().sum().backward()
            optimizer.step()
        return model(torch.arange(5))

    assert_same(trained("a", True), trained("b", False), 0)


@pytest.mark.parametrize("call", ["step", "flush"])
def test_nan_is_raised_by_the_next_step_or_flush_and_breaks_nothing_off(client, caplog, call):
    run, expected = Session(client, OVERLAP), Session()
    run.start(), expected.start()
    run.backward(lambda loss: loss * torch.nan)
    run.optimizer.step()
    client.all_reduce("loss", torch.ones(1))
    assert "next step() or flush() raises" in caplog.text
    run.optimizer.zero_grad()
    run.backward()
    with pytest.raises(aiops.NonFinite, match="in step 1"):
        getattr(run.optimizer, call)()
    if call == "flush":
        run.optimizer.step()
    expected.step = 1
    assert_same(run.train(), expected.train(3))


def test_nan_breaks_off_no_pass_while_another_thread_ends_the_step(client, caplog, monkeypatch):
    run, commit = Session(client, OVERLAP), client.commit
    is_ending, may_go_on = threading.Event(), threading.Event()

    def commit_with_a_slow_end(**options):
        (pending := commit(**options)).on_end(lambda: (is_ending.set(), may_go_on.wait(30)))
        return pending

    run.start()
    run.backward(lambda loss: loss * torch.nan)
    with monkeypatch.context() as patch:
        patch.setattr(client, "commit", commit_with_a_slow_end)
        run.optimizer.step()
    with ThreadPoolExecutor(1) as pool:
        pulled = pool.submit(client.pull, "0.weight")
        try:
            assert is_ending.wait(30)
            run.optimizer.zero_grad()
            run.backward()
        finally:
            may_go_on.set()
        assert pulled.result().shape == run.model[0].weight.shape
    with pytest.raises(aiops.NonFinite, match="in step 1"):
        run.optimizer.step()
    run.train()
    assert caplog.text.count("next step() or flush() raises") == 1


def test_a_thread_that_waits_for_a_weight_does_not_hold_up_the_steps_end(client, monkeypatch):
    """After a server's crash, such a wait lasts until another thread has lifted the guards."""
    run, wait = Session(client, OVERLAP), aiops.BlockingPendingStep.wait
    is_waiting, has_ended = threading.Event(), threading.Event()

    def wait_for_the_end(pending, name=None):
        if name is not None:
            is_waiting.set()
            assert has_ended.wait(10)
        return wait(pending, name)

    model = run.start()
    run.backward()
    run.optimizer.step()
    monkeypatch.setattr(aiops.BlockingPendingStep, "wait", wait_for_the_end)
    with ThreadPoolExecutor(1) as pool:
        weight = pool.submit(lambda: model[0].weight.detach().clone())
        assert is_waiting.wait(30)
        pulled = client.pull("0.weight")
        has_ended.set()
        assert torch.equal(weight.result(), torch.from_numpy(pulled))


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*jit.script")
def test_torchscript_and_subclasses_of_parameter_are_waited_for_at_once(client):
    class Marked(nn.Parameter):
        pass

    def trained(run):
        model = models.build("linear")
        model[0] = torch.jit.script(model[0])
        model[1].bias = Marked(model[1].bias.data)
        run.start(model)
        weights = run.train(3)
        assert type(model[1].bias) is Marked
        return weights

    assert_same(trained(Session(client, OVERLAP)), trained(Session()))


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*jit.script")
def test_a_layer_that_is_scripted_later_is_waited_for_at_once(client):
    run = Session(client, OVERLAP)
    params = list((model := run.start())[0].parameters())
    run.train(1)
    model[0] = torch.jit.script(model[0])
    run.backward()
    run.optimizer.step()
    assert {*map(type, params)} == {nn.Parameter}


def test_a_weight_may_arrive_under_torch_func(client):
    def trained(run):
        torch.manual_seed(0)
        model, x = run.start(nn.Sequential(nn.Linear(80, 80), nn.Tanh())), torch.randn(2, 80)
        for _ in range(3):
            run.optimizer.zero_grad()
            torch.func.grad(lambda x: model(x).sum())(x).square().sum().backward()
            run.optimizer.step()
        return run.weights()

    assert_same(*with_and_without(client, trained), 0)


def test_compiled_code_gets_whole_weights_and_is_compiled_once(client, caplog):
    run, expected, graphs = Session(client, OVERLAP), Session(), []
    run.start(), expected.start()
    torch.compiler.reset()
    try:
        run.train()
        assert is_pending(run.model)
        backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
        run.forward = torch.compile(run.model, backend=backend, fullgraph=True)
        assert_same(run.train(3), expected.train(5))
    finally:
        torch.compiler.reset()
    assert len(graphs) == 1
    assert caplog.text.count("torch.compile") == 1


def test_nothing_of_the_guards_outlasts_the_step(client):
    run = Session(client, OVERLAP)
    params = list((model := run.start()).parameters())
    dicts = [vars(module)["_parameters"] for module in model]
    run.backward()
    run.optimizer.step()
    assert {*map(type, params)} == {ArrivingParameter}
    assert type(copy.deepcopy(params[0])) is nn.Parameter
    client.close()
    assert {*map(type, params)} == {nn.Parameter}
    assert all(vars(module)["_parameters"] is own for module, own in zip(model, dicts, strict=True))


def test_the_flag_is_checked(client):
    model = models.build("linear")
    with pytest.raises(aiops.InvalidType, match="overlap_forward"):
        ServerOptimizer(model, scripts.adam(model.parameters()), client=client, overlap_forward="x")
