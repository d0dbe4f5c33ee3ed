import os
import shutil

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import aiops
from aiops.checkpoint import TABLE, Entry, Part, export
from aiops.checkpoint.command import main
from aiops.torch import ServerOptimizer
from tests.checkpoint.fuzz import GOLDEN
from tests.checkpoint.sample import PARTS, W, parameter, save, whole
from wire import BFLOAT16


@pytest.fixture
def client(servers, job):
    with aiops.connect_blocking(servers[:2], job=job, timeout=30) as client:
        yield client
        client.delete_job()


@pytest.fixture
def output(tmp_path):
    return tmp_path / "model.safetensors"


def pulled(client, folder):
    """Backwards, and in pieces that cut through the packed buffers."""
    parts = []
    for name in client.names():
        entry, flat = parameter(name, array := client.pull(name)), array.reshape(-1)
        parts += [
            Part(entry, {"values": flat[at : at + 7]}, at) for at in range(flat.size + 1)[::7]
        ]
    return save(folder / "checkpoint", reversed(parts))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.head.weight = self.embedding.weight
        self.wrapped = checkpoint_wrapper(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.gain = nn.Parameter(torch.rand((), dtype=torch.bfloat16))
        self.register_buffer("mask", torch.rand(3) > 0.5)
        self.register_buffer("phase", torch.rand(2, dtype=torch.complex64))
        self.register_buffer("scale", torch.rand(3).to(torch.float8_e4m3fn))
        self.register_buffer("nothing", torch.empty(0, 2))
        self.register_buffer("cache", torch.rand(2), persistent=False)

    def forward(self):
        hidden = self.frozen(self.wrapped(self.embedding(torch.arange(5))))
        return (self.head(hidden) * self.gain).square().mean()


def train(model, *optimizers):
    for optimizer in optimizers * 2:
        model.zero_grad()
        model().backward()
        optimizer.step()


def assert_loads_as(model, output):
    fresh, state = Model(), safetensors.torch.load_file(output)
    fresh.load_state_dict(state, strict=True)
    assert state.keys() == model.state_dict().keys()
    for key, value in model.state_dict().items():
        assert (state[key].dtype, state[key].tolist()) == (value.dtype, value.tolist()), key
    assert fresh.wrapped[1].num_batches_tracked > 0


@pytest.mark.parametrize("name", [None, "a/b"])
def test_a_trained_model_loads_strictly(client, tmp_path, output, name):
    model = Model()
    local = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.1)
    train(model, ServerOptimizer(model, local, client=client, name=name))
    client.register("epoch", np.array(3))
    folder = pulled(client, tmp_path)
    export(folder, output)
    assert_loads_as(model, output)
    assert sorted(export(folder, output, plain=True)) == sorted(client.names())


def test_optimizers_that_share_a_model(client, tmp_path, output):
    model, other = Model(), nn.Linear(2, 2)
    first, second, _ = (
        ServerOptimizer(owner, torch.optim.SGD(part.parameters(), lr=0.1), client=client)
        for owner, part in ((model, model.head), (model, model.wrapped), (other, other))
    )
    train(model, first, second)
    folder = pulled(client, tmp_path)
    with pytest.raises(aiops.InvalidArgument, match="choose with --optimizer"):
        export(folder, output)
    with pytest.raises(aiops.InvalidArgument, match="different models"):
        export(folder, output, optimizer=["", "3"])
    assert export(folder, output, optimizer="3") == ["weight", "bias"]
    assert main([str(folder), str(output), "--optimizer", "", "--optimizer", "2"], "export") == 0
    assert_loads_as(model, output)


def test_extra_state_is_named_as_missing(client, tmp_path, output, caplog):
    class Extra(nn.Linear):
        def get_extra_state(self):
            return {"any": "object"}

    model = Extra(2, 2)
    ServerOptimizer(model, torch.optim.SGD(model.parameters()), client=client)
    assert export(pulled(client, tmp_path), output) == ["weight", "bias"]
    assert "['_extra_state']" in caplog.text


def test_parameters_and_tables(tmp_path, output, capsys):
    folder = save(tmp_path / "checkpoint", [*PARTS, Part(Entry(TABLE, "new", {"dim": 3}))])
    expected = {
        "w": W.astype(BFLOAT16),
        "../é\n": np.array([1.0, 2.0]),
        "users.ids": np.array([-5, 1 << 62, 9]),
        "users.values": np.float32([[0, 1], [3, 4], [1, 2]]),
        "new.ids": np.empty(0, np.int64),
        "new.values": np.empty((0, 3), np.float32),
    }
    for options, count in (([], 6), (["--no-tables"], 2)):
        assert main([str(folder), str(output), *options], "aiops export") == 0
        assert capsys.readouterr().out == f"wrote {count} tensors to '{output}'\n"
        found = safetensors.numpy.load_file(output)
        assert found.keys() == set(list(expected)[:count])
        for name, tensor in found.items():
            np.testing.assert_array_equal(tensor, expected[name], strict=True)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["absent", "out"], "No such file"),
        (["altered", "out"], "altered"),
        (["shard", "out"], "only shard 0 of 2"),
        (["clash", "out"], "'users.ids' would be in the file twice"),
        (["odd", "out"], "does not describe a model"),
        (["good", "good"], "is not a file"),
        (["good", "absent/out"], "cannot write"),
        (["good", "good/manifest.json"], "belongs to a checkpoint"),
        (["good", ""], "not a path"),
        (["good", "out", "--optimizer", "x"], "no ServerOptimizer named 'x'"),
    ],
)
def test_a_mistake_prints_one_line_and_changes_nothing(
    tmp_path, monkeypatch, capsys, argv, message
):
    monkeypatch.chdir(tmp_path)
    made = {"shard": PARTS[:1], "clash": [*PARTS, whole("users.ids", W)]}
    if parts := {**made, "odd": [whole("torch:layout", W)]}.get(argv[0]):
        save(argv[0], parts, shard=(0, 2) if argv[0] == "shard" else None)
    shutil.copytree(GOLDEN, "good")
    (altered,) = shutil.copytree(GOLDEN, tmp_path / "altered").glob("*.safetensors")
    altered.write_bytes(altered.read_bytes()[:-1] + b"x")
    (tmp_path / "out").write_text("before")
    names = set(os.listdir())
    assert main(argv, "aiops export") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("aiops export: ")
    assert message in line
    assert ((tmp_path / "out").read_text(), set(os.listdir())) == ("before", names)
