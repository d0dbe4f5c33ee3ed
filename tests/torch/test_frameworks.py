"""Trainer, Accelerate and Lightning on two trainers, under both launchers. The trainings are in
framework_runs.py. Run with `tox -e frameworks`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from aiops.spawn import free_port

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
LAUNCHERS = ["aiops run", "torchrun"]
each_framework = pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning"])
TWO_EPOCHS = sorted(2 * list(range(32)))
STEPS = 8


def launch(launcher, folder, *arguments):
    command = ["aiops", "run", "--trainers", "2"]
    if launcher == "torchrun":
        command = ["torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
        command += ["--master-port", str(free_port("127.0.0.1"))]
    environment = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    log = folder / "log"
    with (
        log.open("w") as file,
        subprocess.Popen(
            [sys.executable, "-m", *command, *map(str, arguments)],
            cwd=folder,
            env=os.environ | environment,
            stdout=file,
            stderr=file,
        ) as process,
    ):
        try:
            status = process.wait(850)
        finally:
            process.terminate()  # Not killed, so that it stops its trainers.
    assert status == 0, log.read_text()[-5000:]
    return log.read_text()


@pytest.fixture(scope="module", params=LAUNCHERS)
def results(request, tmp_path_factory):
    """Gives both trainers' results of a run. With `error`, both must have raised that."""
    folder = tmp_path_factory.mktemp("frameworks")
    launch(request.param, folder, "-m", "tests.torch.framework_runs", folder)

    def of(name, error=None):
        both = [torch.load(folder / f"{name}.{rank}.pt") for rank in range(2)]
        for each in both:
            if error is None:
                assert "error" not in each, each["error"]
            else:
                assert each["of aiops"], each["error"]
                assert re.search(error, each["error"].splitlines()[-1])
        return both

    return of


def assert_close(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def weights(state):
    """A model's state dict, with a table's rows as those of an nn.Embedding."""
    dense = {key: value for key, value in state.items() if not key.startswith("users.")}
    if "users.ids" in state:
        return dense | {"users.weight": state["users.values"][state["users.ids"].argsort()]}
    return state


def assert_one_model(both):
    for each in both:
        assert_close(each["model"], both[0]["model"])
        assert_close(each["saved"], dict(both[0]["model"]))


@each_framework
@pytest.mark.parametrize(
    "case", ["plain", "ddp", "sync", "ddp tables", "sync tables", "sync tables own_optimizer"]
)
def test_equals_ddp_over_gloo(results, framework, case):
    """With clipping, accumulation, a schedule, and unequal label counts."""
    expected = results(f"{framework} gloo" + " tables" * ("tables" in case))
    both = results(f"{framework} {case}")
    assert_one_model(both)
    assert sorted(both[0]["seen"] + both[1]["seen"]) == TWO_EPOCHS
    for each, reference in zip(both, expected, strict=True):
        assert (each["backend"], reference["backend"]) == ("aiops", "gloo")
        assert each["seen"] == reference["seen"]
        assert each["has ddp"] == (not case.startswith("sync"))
        assert_close(weights(each["model"]), reference["model"], 2e-6)
        assert not [text for text in each["warnings"] if "lr_scheduler" in text]


@pytest.mark.parametrize("case", ["ddp tables 16-mixed", "sync tables 16-mixed", "sync bf16-mixed"])
def test_lightning_clips_in_mixed_precision(results, case):
    expected, _ = results("lightning gloo" + " tables" * ("tables" in case))
    for each in results(f"lightning {case}"):
        assert_close(weights(each["model"]), expected["model"], 2e-6)


@each_framework
def test_each_gradient_is_sent_once(results, framework):
    for each in results(f"{framework} sync"):
        assert each["sent"] == STEPS * each["size"]


@each_framework
@pytest.mark.parametrize("case", ["async", "async tables", "diloco", "geo", "busy geo"])
def test_other_modes_see_each_sample_and_end_with_one_model(results, framework, case):
    both = results(f"{framework} {case}")
    assert_one_model(both)
    assert sorted(both[0]["seen"] + both[1]["seen"]) == TWO_EPOCHS
    assert not any(each["has ddp"] for each in both)


@each_framework
@pytest.mark.parametrize("case", ["averaging", "geo"])
def test_the_last_local_steps_of_all_trainers_are_in_the_model(results, framework, case):
    both = results(f"{framework} {case}")
    first, second = (each["after the last step"] for each in both)
    assert (first["lm_head.weight"] - second["lm_head.weight"]).abs().max() > 1e-3
    assert_close(both[0]["saved"], {key: (first[key] + second[key]) / 2 for key in first}, 1e-6)


@each_framework
@pytest.mark.parametrize(
    "case",
    [
        *(f"{way} resume" for way in ("plain", "ddp", "sync", "diloco", "geo")),
        *(f"{way} tables resume" for way in ("ddp", "sync")),
        *(f"{way} tables large resume" for way in ("ddp", "sync")),
        *(f"{way} resume same_job" for way in ("sync tables", "diloco")),
    ],
)
def test_resumes_to_the_result_of_an_unbroken_run(results, framework, case):
    unbroken = results(f"{framework} {case.partition(' resume')[0]}")
    tolerance = 1e-6 if "geo" in case else 0  # Its shares are added in the order they arrive.
    for each, expected in zip(results(f"{framework} {case}"), unbroken, strict=True):
        assert 0 < len(each["seen"]) < len(expected["seen"])
        assert each["seen"] == expected["seen"][-len(each["seen"]) :]
        assert_close(each["model"], expected["model"], tolerance)
        assert_close(each["optimizer"], expected["optimizer"], tolerance)


@each_framework
@pytest.mark.parametrize("case", ["async", "async tables", "async tables large"])
def test_async_resumes_with_the_state_of_its_checkpoint(results, framework, case):
    """No two runs are alike, so the checkpoint is compared with what the run starts from."""
    both, unbroken = results(f"{framework} {case} resume"), results(f"{framework} {case}")
    assert_one_model(both)
    for each, expected in zip(both, unbroken, strict=True):
        assert each["seen"] == expected["seen"][-len(each["seen"]) :]
        assert_close(each["before the first step"], each["checkpoint"])
        loaded = [int(entry["step"]) for entry in each["optimizer"].values() if "step" in entry]
        assert max(loaded) > len(each["seen"]) // 2  # More than both trainers have made since.


@each_framework
@pytest.mark.parametrize("way", ["ddp", "sync"])
def test_a_table_too_large_for_a_state_dict_is_in_the_checkpoint(results, framework, way):
    expected, _ = results(f"{framework} gloo tables")
    for each in results(f"{framework} {way} tables large resume"):
        assert "users.values" not in each["saved"]
        assert_close(each["rows"], expected["model"]["users.weight"], 2e-6)


@pytest.mark.parametrize("mode", ["sync", "async", "diloco"])
def test_trainer_loads_the_best_model_and_trains_again(results, mode):
    first, second = results(f"best model {mode}")
    assert first["step"] < STEPS
    assert first["loss"] == second["loss"] == first["best"]
    assert first["later loss"] < first["loss"]
    assert_close(first["model"], second["model"])


@pytest.mark.parametrize(
    ("case", "reference"),
    [
        ("recipe", "recipe alone"),
        ("recipe launched", "recipe alone"),
        ("recipe resume", "recipe alone"),
        ("recipe equal", "recipe equal alone"),
        ("recipe use_cpu whole", "recipe alone"),
        ("recipe lightning", "recipe lightning alone"),
    ],
)
def test_a_server_optimizer_in_the_frameworks_own_classes(results, case, reference):
    for each, expected in zip(results(case), results(reference), strict=True):
        assert_close(each["model"], expected["model"], 2e-6)


@pytest.mark.parametrize(
    ("case", "error"),
    [
        ("recipe use_cpu", "1/2 of each; use Trainer .* of aiops.torch.huggingface"),
        ("without use_cpu", "rank 0 of 1, and the client as rank . of 2.*use_cpu=True"),
        ("DataParallel in transformers", "cannot train an aiops.torch.DataParallel"),
        ("DataParallel in aiops.torch.huggingface", "pass the bare model"),
        ("unprepared optimizer", "no prepared optimizer has the parameters of Linear"),
        ("trainer plain tables", "never committed.*aiops.torch.huggingface.Trainer"),
        ("accelerate plain tables", "never committed.*aiops.torch.accelerate.Accelerator"),
        ("lightning plain tables", "never committed.*aiops.torch.lightning.Strategy"),
    ],
)
def test_what_would_train_wrongly_raises(results, case, error):
    results(case, error)


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("example", ["hf_trainer", "hf_accelerate", "lightning_fit"])
def test_example(launcher, example, tmp_path):
    output = launch(launcher, tmp_path, ROOT / "examples" / f"{example}.py")
    (loss,) = re.findall(r"final loss (\S+)", output)
    assert float(loss) < 0.2
    assert [*tmp_path.glob("out/final/*.safetensors"), *tmp_path.glob("out/**/*.ckpt")]
