import os
import signal
import traceback

import numpy as np
import pytest
import torch

import aiops
from aiops.launch.executor import ParallelExecutor
from tests.launch import borrowing, replicas
from tests.launch.processes import output_of, reports, started

MAIN = """
import dataclasses, numpy as np, aiops.launch
from tests.launch.processes import report

@dataclasses.dataclass
class Result:
    rank: int
    weight: list

def train(x, steps):
    import torch, aiops.torch
    x = torch.from_numpy(x)
    torch.distributed.init_process_group("gloo")  # torch's own group works beside aiops.
    rank = torch.distributed.get_rank()
    torch.manual_seed(rank)
    model = torch.nn.Linear(3, 1)
    optimizer = aiops.torch.ServerOptimizer(model, torch.optim.Adam(model.parameters(), lr=0.1))
    for _ in range(steps):
        optimizer.zero_grad()
        model(x[rank]).square().mean().backward()
        optimizer.step()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    return Result(rank, model.weight[0].tolist())

if __name__ == "__main__":
    x = np.sin(np.arange(12, dtype="f4")).reshape(2, 2, 3)
    for result in aiops.ParallelExecutor(["cpu", "cpu"]).run(train, x, steps=5):
        assert type(result) is Result
        report(**vars(result))
"""


def test_the_main_scripts_functions_and_classes_travel(tmp_path):
    (tmp_path / "main.py").write_text(
        "import os, aiops.launch, aiops.spawn\n"
        f"aiops.spawn.ServerProcess.COMMAND = {replicas.FAKE_SERVER}\n"
        "class Result(str): pass\n"
        "def train(a, b): return Result(a + os.environ['RANK'] + b)\n"
        "if __name__ == '__main__':\n"
        "    results = aiops.ParallelExecutor(['cpu'] * 2).run(train, '<', b='>')\n"
        "    print(results, {type(each) for each in results} == {Result})"
    )
    with started(tmp_path / "main.py") as process:
        assert output_of(process) == "['<0>', '<1>'] True\n"


@pytest.mark.cluster
def test_a_function_of_the_main_script_trains_as_one_process_would(tmp_path):
    (tmp_path / "main.py").write_text(MAIN)
    with started(tmp_path / "main.py") as process:
        found = reports(output_of(process))
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.arange(12.0).reshape(4, 3).sin()).square().mean().backward()
        optimizer.step()
    assert [each["rank"] for each in found] == [0, 1]
    assert found[0]["weight"] == found[1]["weight"]
    assert found[0]["weight"] == pytest.approx(model.weight[0].tolist(), abs=1e-5)


def test_the_model_is_saved_from_the_servers(tmp_path, servers, job, monkeypatch):
    borrowing.lend(monkeypatch, "aiops.launch.executor", servers)
    results = ParallelExecutor(["cpu"] * 2).run(replicas.train, 100_000, save=tmp_path / "model")
    with aiops.connect_blocking(servers[:2], job=job) as client:
        client.load(tmp_path / "model")
        for weights in (*results, client.pull("w")):
            np.testing.assert_array_equal(weights, np.full(100_000, 9.5))
        client.delete_job()


def test_an_exception_comes_back_with_its_traceback(no_servers):
    with pytest.raises(KeyError, match="no such batch") as caught:
        ParallelExecutor(["cpu"] * 2).run(replicas.fail, KeyError("no such batch"))
    shown = "".join(traceback.format_exception(caught.value))
    assert "rank 1" in shown
    assert "in fail\n    raise error" in shown


@pytest.fixture
def no_servers(monkeypatch):
    monkeypatch.setattr("aiops.launch.local.ServerProcess.COMMAND", replicas.FAKE_SERVER)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ((signal.raise_signal, signal.SIGKILL), r"rank 0 exited with status 137 \(SIGKILL\)"),
        ((os._exit, 0), "rank 0 exited before its function returned"),
        ((open, os.devnull), "result cannot be sent back"),
        ((replicas.fail_oddly,), "OddError: 1 and 2"),
    ],
)
def test_other_ends_are_reported(no_servers, call, words):
    with pytest.raises(aiops.Error, match=words):
        ParallelExecutor(["cpu"]).run(*call)


def test_a_main_script_needs_its_guard(tmp_path):
    (tmp_path / "main.py").write_text(
        "import aiops.spawn\n"
        f"aiops.spawn.ServerProcess.COMMAND = {replicas.FAKE_SERVER}\n"
        "def train(): pass\n"
        "aiops.ParallelExecutor(['cpu']).run(train)"
    )
    with started(tmp_path / "main.py") as process:
        assert '`if __name__ == "__main__":`' in process.stderr.read().splitlines()[-1]


def test_mistakes_are_refused_before_anything_starts(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for devices in ("cpu", 2, [], [0], [-1], [None]):
        with pytest.raises(aiops.Error, match="device"):
            ParallelExecutor(devices)
    with pytest.raises(aiops.InvalidType, match="top level of a module"):
        ParallelExecutor(["cpu"]).run(lambda: 1)
    with pytest.raises(aiops.InvalidArgument, match="not a writable folder"):
        ParallelExecutor(["cpu"]).run(print, save=f"{__file__}/model")
    with pytest.raises(aiops.InvalidArgument, match="is a URL"):
        ParallelExecutor(["cpu"]).run(print, save="s3://bucket/model")
