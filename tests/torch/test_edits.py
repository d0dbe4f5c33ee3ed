"""Whose writes to the weights count, in each mode, and trainers that come and go."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import aiops
from aiops.torch import ServerOptimizer, pull_state_dict
from aiops.torch.fingerprints import Fingerprints
from tests.support import python
from tests.torch.models import assert_same, build
from tests.torch.scripts import Session, on_a_trainer

LOADS = {
    "load_state_dict": lambda model, other: model.load_state_dict(other.state_dict()),
    "vector": lambda model, other: nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(other.parameters()).detach(), model.parameters()
    ),
}


def standing_still(params):
    return torch.optim.SGD(params, lr=0)


def loading(run, how, after):
    run.start(make=standing_still)
    run.train(after)
    run.client.barrier()
    LOADS[how](run.model, build("linear", 7))
    run.train(1)
    run.client.barrier()
    run.train(6)
    run.client.flush()
    return run.train(1), pull_state_dict(run.client)


@pytest.mark.parametrize("mode", [aiops.Async(), aiops.Geo(2), aiops.DiLoCo(2)], ids=str)
@pytest.mark.parametrize(
    ("how", "after"), [("load_state_dict", 0), ("load_state_dict", 3), ("vector", 3)]
)
def test_loading_weights_is_an_assignment(on_two_trainers, mode, how, after):
    results = on_two_trainers(on_a_trainer, loading, "ServerOptimizer", how, after, mode=mode)
    assert_same(results, [(dict(build("linear", 7).state_dict()),) * 2] * 2)


def test_a_load_just_before_closing_is_no_progress(servers, job):
    with aiops.connect_blocking(servers[:2], job=job, mode=aiops.DiLoCo(4)) as client:
        (run := Session(client, "ServerOptimizer")).start()
        run.train(1)
        run.model.load_state_dict(best := dict(build("linear", 7).state_dict()))
        assert b"aiops" not in pickle.dumps(run.model)
    with aiops.connect_blocking(servers[:2], job=job, readonly=True) as reader:
        assert_same(pull_state_dict(reader), best, 0)


def loaded_then_flushed(run):
    run.start(kind="batchnorm")
    best = run.train(1)
    run.train(1)
    for rank in (1, 0):
        if run.rank == rank:
            run.model.load_state_dict(best)
            run.optimizer.flush()
            assert_same(run.weights(), best, 0)
        run.client.barrier()
    return pull_state_dict(run.client), best


def test_a_flush_keeps_what_was_loaded_also_before_the_leader_has_loaded(on_two_trainers):
    for stored, best in on_two_trainers(on_a_trainer, loaded_then_flushed, "ServerOptimizer"):
        assert_same(stored, best, 0)


def counter(client, size=1):
    """A model whose every step adds its learning rate to its weights."""
    model = nn.Linear(size, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = ServerOptimizer(model, torch.optim.SGD(model.parameters(), 1, 0.5), client=client)

    def step(size=1.0):
        optimizer.zero_grad()
        (-size * model.weight.sum()).backward()
        optimizer.step()

    return model, optimizer, step


def clamped(client):
    model, optimizer, step = counter(client, 4)
    optimizer.param_groups[0]["momentum"] = 0
    for _ in range(4):
        step(1 + 2 * client.rank)
        model.weight.data[0, 0].clamp_(max=0.5)
    return model.weight.tolist()


def test_a_clamp_in_diloco_is_progress_and_keeps_the_others(on_two_trainers):
    results = on_two_trainers(clamped, mode=aiops.DiLoCo(4, aiops.SGD(lr=1)))
    assert results == [[[0.5, 8, 8, 8]]] * 2


def clamped_in_async(client):
    model, _, step = counter(client, 4)
    client.barrier()
    step()
    model.weight.data[0, 0] = -1
    with pytest.raises(aiops.InvalidArgument, match=r"'weight' was edited.*Async"):
        step()
    client.flush()
    client.barrier()
    return len(set(client.pull("weight").flat))


def test_a_clamp_in_async_is_refused_since_it_would_undo_steps(on_two_trainers):
    assert on_two_trainers(clamped_in_async, mode=aiops.Async(staleness=0)) == [1, 1]


def edited_as_the_leader_leaves(client):
    model, _, step = counter(client)
    step()
    if client.rank == 1:
        model.weight.data.fill_(50)
        step()
    return model.weight.item()


def loaded_by_a_leader_that_exits(client):
    model, _, step = counter(client)
    step()
    if client.rank == 0:
        model.load_state_dict({"weight": torch.full((1, 1), 50.0)})
    else:
        step()
    return model.weight.item()


def test_what_a_leader_loads_after_its_last_step_sets_nobody_back(on_two_trainers):
    assert on_two_trainers(loaded_by_a_leader_that_exits) == [50, 2.5]


def test_an_edit_outlasts_the_leader(on_two_trainers):
    assert on_two_trainers(edited_as_the_leader_leaves) == [1, 50]


@pytest.mark.parametrize("mode", [aiops.Sync(), aiops.Async(staleness=0)], ids=str)
def test_a_restarted_rank_0_follows_the_job(servers, job, mode):
    def connect(rank):
        return aiops.connect_blocking(
            servers[:2], job=job, rank=rank, world_size=2, mode=mode, timeout=20
        )

    with connect(1) as survivor, ThreadPoolExecutor(1) as pool:
        with connect(0) as first:
            model, optimizer, _ = counter(first)
            old = model.state_dict(), optimizer.state_dict()
            ours, _, step = counter(survivor)
        for _ in range(2):
            step()
        with connect(0) as second:
            model, optimizer, its_step = counter(second)
            model.load_state_dict({"weight": torch.zeros(1, 1)})
            optimizer.load_state_dict(old[1])
            optimizer.state.clear()
            optimizer.param_groups[0]["lr"] = 0.001
            assert model.weight.item() == 2.5
            theirs = pool.submit(its_step)
            step()
            theirs.result()
            second.flush()
            survivor.flush()
    # The momentum is 1.5 after two steps. In Async, each trainer's step is one of its own.
    assert ours.weight.item() == model.weight.item() == 4.25 + 1.875 * (mode != aiops.Sync())


def test_a_bare_pull_in_a_child_process_pushes_out_no_trainer(own_server):
    with aiops.connect_blocking(own_server.address, rank=0, world_size=1) as client:
        model, _, step = counter(client)
        step()
        place = {"AIOPS_SERVERS": own_server.address, "RANK": "0", "WORLD_SIZE": "1"}
        script = "import aiops.torch; print(aiops.torch.pull_state_dict()['weight'].item())"
        with python(script, env={**os.environ, **place}) as child:
            assert child.stdout.read() == "1.0\n"
        step()
        assert model.weight.item() == 2.5


def pulling_beside_steps(client, servers, job):
    model = nn.ParameterList(torch.zeros(2) for _ in range(16))
    optimizer = ServerOptimizer(model, torch.optim.SGD(model.parameters(), 1), client=client)
    with (
        aiops.connect_blocking(servers, job=job, readonly=True) as reader,
        ThreadPoolExecutor(1) as pool,
    ):
        pulls = pool.submit(lambda: [pull_state_dict(reader) for _ in range(10)])
        while not pulls.done():
            for param in model:
                param.grad = torch.ones(2)
            optimizer.step()
    return [len({value[0].item() for value in pull.values()}) for pull in pulls.result()]


def test_a_reader_gets_the_weights_of_one_step(client, servers, job):
    assert pulling_beside_steps(client, servers[:2], job) == [1] * 10


@given(
    dtype=st.sampled_from([torch.bfloat16, torch.float32, torch.float64, torch.complex128]),
    rows=st.sampled_from([1, 2, 509, 1024]),
    offset=st.integers(0, 3),
    edit=st.sampled_from(["one", "negate", "negate a column", "swap", "none"]),
    seed=st.integers(0, 99),
)
def test_fingerprints_find_every_edit_and_no_other(dtype, rows, offset, edit, seed):
    torch.manual_seed(seed)
    memory = torch.randn(offset + rows * 24 + 1, dtype=dtype)
    tensor, other = memory[offset:-1].view(rows, 24).T, torch.full((5000,), torch.nan)
    (fingerprints := Fingerprints([other, tensor], exact=True)).take()
    memory[-1] = 7
    if edit == "one":
        tensor[seed % 24, -1 - seed % rows] += 1
    elif edit == "swap":
        tensor[:] = tensor.flip(0)
    elif edit != "none":
        (tensor if edit == "negate" else tensor[1]).neg_()
    changes = fingerprints.changes()
    assert list(changes) == ([] if edit == "none" else [1])
    if edit in ("one", "negate"):
        assert changes[1] == (edit == "negate")
