"""`client.save()` and `client.load()` beside both wrappers."""

import gc
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import aiops
from aiops.checkpoint import export
from aiops.torch import pull_state_dict
from tests.torch import test_following as following
from tests.torch import write_layout_1
from tests.torch.models import assert_same, build
from tests.torch.scripts import WRAPPERS, Session, on_a_trainer

LAYOUT_1 = Path(__file__).parent / "layout-1"


@pytest.fixture
def other(servers, job):
    with aiops.connect_blocking(servers[:3], job=f"{job} again", timeout=30) as client:
        yield client


def exported(folder, **options):
    export(folder, output := folder.parent / "model.safetensors", **options)
    return safetensors.torch.load_file(output)


def saved_and_loaded(run, folder):
    run.start(kind="batchnorm")
    weights = run.train()
    if run.rank == 1:
        run.client.save(folder)
    run.client.barrier()
    run.train()
    run.client.load(folder)
    return weights, run.weights()


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_checkpoint_holds_the_model(on_two_trainers, other, tmp_path, wrapper):
    folder = tmp_path / "saved"
    (weights, loaded), second = on_two_trainers(on_a_trainer, saved_and_loaded, wrapper, folder)
    assert_same([loaded, *second, exported(folder)], [weights] * 4, 0)
    other.load(folder)
    assert_same(pull_state_dict(other), weights, 0)
    (run := Session(other, wrapper)).start(kind="batchnorm")
    assert_same(run.weights(), weights, 0)


def test_data_parallel_names_what_does_not_fit(client, other, tmp_path):
    (run := Session(client, "DataParallel")).start(kind="batchnorm")
    client.save(tmp_path)
    (run := Session(other, "DataParallel")).start()
    with pytest.raises(aiops.Mismatch, match=r"'0.weight' is float64 of shape \(8,\).*\(8, 8\)"):
        other.load(tmp_path)
    assert_same(run.weights(), dict(build("linear").state_dict()), 0)


def edited(run):
    run.model[0].bias.data.zero_()
    run.model.register_buffer("epoch", torch.tensor(3))


@pytest.mark.parametrize("mode", [aiops.Sync(), aiops.Async(), aiops.DiLoCo(5)], ids=str)
@pytest.mark.parametrize("change", [edited, following.widened])
def test_it_holds_changes_that_no_step_has_sent(servers, job, tmp_path, mode, change):
    with aiops.connect_blocking(servers[:2], job=job, mode=mode) as client:
        (run := Session(client, "ServerOptimizer")).start()
        run.train()
        client.flush()
        change(run)
        client.save(tmp_path / "saved")
        assert_same(exported(tmp_path / "saved"), run.weights(), 0)


def test_state_that_no_step_has_sent_is_not_left_out(client, tmp_path):
    (run := Session(client, "ServerOptimizer")).start()
    run.train()
    run.optimizer.state[run.model[0].bias]["exp_avg"].zero_()
    with pytest.raises(aiops.InvalidArgument, match=r"'0.bias'.*optimizer.flush\(\)"):
        client.save(tmp_path)
    run.optimizer.flush()
    client.save(tmp_path)
    assert not client.pull_state(["0.bias"])["0.bias"]["exp_avg"].any()


@pytest.mark.parametrize("order", ["load, wrap", "wrap, load", "wrap, change, load"])
@pytest.mark.parametrize("change", [following.widened, following.pruned])
def test_a_changed_model_resumes_with_its_state(client, other, tmp_path, change, order):
    (run := Session(client, "ServerOptimizer")).start()
    run.train(1)
    change(run)
    run.train(1)
    client.save(tmp_path)
    (resumed := Session(other)).start(build("linear", 5))
    if "change" not in order:
        change(resumed)
    for action in order.split(", "):
        if action == "wrap":
            resumed.wrapper = "ServerOptimizer"
            resumed.start(resumed.model)
        else:
            other.load(tmp_path) if action == "load" else change(resumed)
    resumed.step = run.step
    assert_same(resumed.train(), run.train())


def test_loading_an_earlier_checkpoint_undoes_a_replacement(client, tmp_path):
    (run := Session(client, "ServerOptimizer")).start()
    before = run.train()
    client.save(tmp_path)
    run.model[1] = following.layer()
    run.optimizer.add_param_group({"params": run.model[1].parameters()})
    run.train()
    client.load(tmp_path)
    assert_same(run.weights(), before, 0)
    run.step = 2
    (plain := Session()).start()
    assert_same(run.train(), plain.train(4))


def test_a_model_whose_optimizer_is_gone_stays_in_checkpoints(client, tmp_path):
    (run := Session(client, "ServerOptimizer")).start()
    weights = run.train()
    del run
    gc.collect()
    Session(client, "ServerOptimizer").start()
    client.save(tmp_path / "saved")
    assert_same(exported(tmp_path / "saved", optimizer=""), weights, 0)


def test_buffers_load_by_name(client, other, tmp_path):
    def model(**buffers):
        result = build("linear")
        for name, value in buffers.items():
            result.register_buffer(name, torch.tensor(value))
        return result

    Session(client, "ServerOptimizer").start(model(b=[1.0], c=[2.0, 3.0], gone=[9.0]))
    client.save(tmp_path)
    loaded = Session(other, "ServerOptimizer").start(model(c=[0.0], a=[4.0], b=[0.0]))
    other.load(tmp_path)
    assert {k: v.tolist() for k, v in loaded.named_buffers()} == {"a": [4], "b": [1], "c": [2, 3]}


@pytest.mark.parametrize("wrap_first", [False, True])
def test_a_checkpoint_with_layout_1_loads_and_exports(client, tmp_path, caplog, wrap_first):
    expected = write_layout_1.Model()
    plain = write_layout_1.optimizers(expected, lambda _, optimizer: optimizer)
    write_layout_1.train(expected, plain, range(2))
    export(LAYOUT_1, tmp_path / "model", optimizer=["", "2"])
    assert_same(safetensors.torch.load_file(tmp_path / "model"), dict(expected.state_dict()))

    def wrap():
        return write_layout_1.optimizers(
            model, lambda *pair: aiops.torch.ServerOptimizer(*pair, client=client)
        )

    model = write_layout_1.Model()
    for param in model.parameters():
        nn.init.zeros_(param)
    optimizers = wrap_first and wrap()
    client.load(LAYOUT_1)
    assert "has nothing for" not in caplog.text
    write_layout_1.train(model, optimizers or wrap(), range(2, 4))
    write_layout_1.train(expected, plain, range(2, 4))
    assert_same([model.state_dict(), pull_state_dict(client)], [expected.state_dict()] * 2)
