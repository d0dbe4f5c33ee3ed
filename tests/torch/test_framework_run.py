"""What the classes for Hugging Face and Lightning share, without any framework."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import aiops
from aiops.spawn import child_environment
from aiops.torch import Embedding
from aiops.torch.frameworks import own_state, tables
from aiops.torch.frameworks.run import Run

ROWS = torch.arange(6.0).view(3, 2)


def with_table(client, **options):
    table = Embedding("rows", 2, aiops.SGD(lr=0.1), client=client, **options)
    table.load_state_dict({"weight": ROWS})
    return nn.Sequential(table, nn.Linear(2, 1))


def test_importing_loads_no_framework():
    code = (
        "import sys; sys.modules.update(accelerate=None, lightning=None, transformers=None); "
        "import aiops.torch, aiops.torch.frameworks.run"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_local_optimizer_steps_the_tables(client, scaled):
    model, plain = with_table(client), nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 1))
    plain[0].load_state_dict({"weight": ROWS})
    plain[1].load_state_dict(model[1].state_dict())
    for each in model, plain:
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu", enabled=scaled)
        assert Run(None, None).adopt(each, optimizer, scaler, (0, 1)) is optimizer
        for factor in 1.0, torch.inf if scaled else 1.0, 1.0, 1.0:
            optimizer.zero_grad()
            scaler.scale(each(torch.tensor([0, 2])).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    torch.testing.assert_close(model[0].state_dict()["values"], plain[0].weight.detach())
    torch.testing.assert_close(model[1].state_dict(), plain[1].state_dict())


def test_a_large_table_is_saved_beside_its_checksum(client, tmp_path):
    model = with_table(client, max_state_bytes=0)
    state = model.state_dict()
    tables.save_if_large(model, tmp_path / "tables")
    model[0].load_state_dict({"weight": -ROWS})
    tables.load_if_saved(model, tmp_path / "tables")
    model.load_state_dict(state)
    assert model[0](torch.arange(3)).equal(ROWS)


@pytest.mark.parametrize(
    ("mode", "place", "error"),
    [(aiops.Async(), (0, 1), "mode=Async.*has Sync"), (None, (1, 2), "rank 1 of 2.*rank 0 of 1")],
)
def test_the_client_must_fit_the_framework(client, mode, place, error):
    model = with_table(client)
    with pytest.raises(aiops.Mismatch, match=error):
        Run(mode, None).adopt(model, torch.optim.SGD(model.parameters()), None, place)


def settle_and_resume(client, folder):
    torch.manual_seed(0)
    run, model = Run(None, client), nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    optimizer = run.adopt(model, optimizer, None, (client.rank, 2))
    before = model.weight.detach().clone()
    model(torch.full((2,), 1.0 + 2 * client.rank)).backward()
    optimizer.step()
    with run.saving():
        own_state.save(run, folder)
    optimizer.state[model.weight]["momentum_buffer"].zero_()
    own_state.load(run, folder)
    return before - model.weight.detach(), optimizer.state[model.weight]["momentum_buffer"]


@pytest.mark.parametrize("mode", [aiops.Geo(), aiops.DiLoCo(outer=aiops.SGD(lr=1))])
def test_saving_gives_one_model_and_keeps_each_trainers_state(on_two_trainers, mode, tmp_path):
    first, second = on_two_trainers(settle_and_resume, tmp_path, mode=mode)
    assert first[0].equal(second[0])
    torch.testing.assert_close(first[0], torch.full((1, 2), 2.0))
    assert second[1].equal(torch.full((1, 2), 3.0))


FRESH_RUN = """
import os, torch, aiops
from aiops.torch.frameworks.run import Run

model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.ones_(model.weight)
sgd = torch.optim.SGD(model.parameters(), 1)
optimizer = Run(aiops.Sync(), None).adopt(model, sgd, None, (0, 1))
model(torch.ones(1)).backward()
optimizer.step()
print(model.weight.item(), flush=True)
os._exit(0)  # As if killed.
"""


def test_a_run_with_a_mode_never_finds_the_weights_of_an_earlier_one(servers):
    environment = child_environment() | {"AIOPS_SERVERS": servers[0]}
    for _ in range(2):
        output = subprocess.check_output([sys.executable, "-c", FRESH_RUN], env=environment)
        assert float(output) == 0
