"""`DataParallel.join()`, against DDP's and against one process."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import aiops
import aiops.torch
from aiops.torch import DataParallel
from tests.torch import models
from tests.torch.gloo import init_gloo
from tests.torch.models import assert_same
from tests.torch.teams import Progress, WithTable, inputs, network, on_trainers, seeded


class Branches(nn.Module):
    """The mean of a batch chooses which head it uses."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(8, 10) for _ in range(3))

    def forward(self, x):
        return self.heads[int(x.mean() > 0.8)](x)


def epochs(model, kind, rank, batches, accumulate, options):
    optimizer, states = torch.optim.SGD(model.parameters(), lr=0.1), []
    for epoch, counts in enumerate(batches):
        with contextlib.suppress(RuntimeError), model.join(**options):
            for step in range(100 * epoch, 100 * epoch + counts[rank]):
                optimizer.zero_grad()
                for extra in range(accumulate):
                    with model.no_sync():
                        models.loss(model, kind, step + 50 + extra, rank).backward()
                models.loss(model, kind, step, rank).backward()
                optimizer.step()
            states.append("its loop ended")
        states.append(copy.deepcopy(model.module.state_dict()))
    return states


UNEVEN = [(2, 5), (4, 1), (0, 2), (2, 2), (3, 0)]
CASES = {
    "buffers": ("batchnorm", UNEVEN, 0, {}),
    "no_sync": ("batchnorm", UNEVEN, 2, {}),
    "active only": ("batchnorm", UNEVEN, 0, {"divide_by_initial_world_size": False}),
    "sparse": ("sparse", UNEVEN, 0, {}),
    "unused": ("linear", UNEVEN, 0, {}),
    "disabled": ("linear", [(2, 2)], 0, {"enable": False}),
    "throw": ("batchnorm", [(2, 2), (2, 4)], 0, {"throw_on_early_termination": True}),
}


def beside_ddp(client, store):
    def build(name, kind):
        return seeded(Branches()) if name == "unused" else models.build(kind, client.rank)

    init_gloo(store, client.rank)
    results = {}
    try:
        for name, (kind, *case) in CASES.items():
            unused = {"find_unused_parameters": name == "unused"}
            ddp = nn.parallel.DistributedDataParallel(build(name, kind), **unused)
            ours = DataParallel(build(name, kind), client=client, bucket_cap_mb=1e-4)
            results[name] = [epochs(each, kind, client.rank, *case) for each in (ours, ddp)]
    finally:
        dist.destroy_process_group()
    return results


def test_it_equals_ddp_after_each_of_several_epochs(on_two_trainers, tmp_path):
    for results in on_two_trainers(beside_ddp, tmp_path / "store"):
        for name, (ours, theirs) in results.items():
            assert len(ours) == len(theirs) >= len(CASES[name][1]), name
            for own, expected in zip(ours, theirs, strict=True):
                if isinstance(expected, str):
                    assert own == expected, name
                else:
                    assert_same(own, expected)


BATCHES = [(1, 4, 2), (3, 0, 2)]  # For each epoch and rank.


def active_ranks():
    """Each step's number, and the ranks that have data for it."""
    steps = [[r for r, n in enumerate(each) if n > i] for each in BATCHES for i in range(max(each))]
    return enumerate(steps)


def test_sync_batch_norm_and_the_state_of_three_trainers(servers, job):
    def parts(model):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return {"optimizer": optimizer, "scheduler": scheduler, "progress": Progress()}

    def update(state):
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
        state["progress"].step += 1

    def outcome(model, state):
        numbers = state["scheduler"].get_last_lr(), state["progress"].step
        return model.state_dict(), state["optimizer"].state_dict()["state"], numbers

    def script(client):
        state, seen = parts(model := network(nn.SyncBatchNorm, client.rank)), []
        wrapper = DataParallel(model, client=client, state=state)
        for counts in BATCHES:
            with wrapper.join():
                for _ in range(counts[client.rank]):
                    wrapper(inputs(state["progress"].step, client.rank)).square().mean().backward()
                    update(state)
                    client.all_reduce("trainers", trainers := torch.ones(1), "sum")
                    seen.append(int(trainers))
        return outcome(model, state), seen

    state = parts(model := network(nn.BatchNorm1d))
    for step, ranks in active_ranks():
        joined = torch.cat([inputs(step, rank) for rank in ranks])
        (model(joined).square().mean() * len(ranks) / 3).backward()
        update(state)
    results = on_trainers(servers, job, 3, script)
    for result, _ in results:
        assert_same(result, outcome(model, state))
        assert_same(result, results[0][0], 0)
    assert results[1][1] == [3, 2, 1, 1]


def fit_tables(client, divide, clip):
    model, progress = WithTable(client), Progress()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    wrapper = DataParallel(model, client=client, state={"progress": progress})
    for counts in BATCHES:
        with wrapper.join(divide):
            for _ in range(counts[client.rank]):
                optimizer.zero_grad()
                wrapper(inputs(progress.step, client.rank)).square().mean().backward()
                if clip:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                aiops.torch.step(client=client)
                progress.step += 1
    return model.dense.state_dict(), model.rows(), client.step_count


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("divide", [False, True])
def test_tables_step_on_and_are_averaged_as_the_dense_layers(servers, job, divide, clip):
    model = WithTable()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, ranks in active_ranks():
        optimizer.zero_grad()
        total = sum(model(inputs(step, rank)).square().mean() for rank in ranks)
        (total / (3 if divide else len(ranks))).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    for result in on_trainers(servers, job, 3, lambda client: fit_tables(client, divide, clip)):
        assert_same(result, (model.dense.state_dict(), model.rows(), 7), 1e-5)


def test_a_finished_trainer_does_not_hold_back_bounded_staleness(servers, job):
    mode = aiops.Async(staleness=0)
    results = on_trainers(servers, job, 3, lambda c: fit_tables(c, True, False), mode=mode)
    for dense, _, steps in results:
        assert_same(dense, results[0][0], 0)
        assert steps == 7


def test_one_join_covers_all_wrappers_and_lazy_layers(servers, job):
    def script(client):
        first = DataParallel(nn.LazyLinear(3, dtype=torch.float64), client=client)
        second = DataParallel(network(), client=client)
        with first.join(), second.join():
            for step in range(2 * (client.rank == 0)):
                second(first(inputs(step, 0))).sum().backward()
                torch.optim.SGD([*first.parameters(), *second.parameters()], lr=1).step()
        second.zero_grad()
        second(first(inputs(9, client.rank))).sum().backward()
        return first.state_dict(), second.state_dict(), second.module[0].weight.grad

    first, second = on_trainers(servers, job, 2, script)
    assert_same(first, second, 0)
    assert not torch.equal(second[1]["module.3.bias"], network()[3].bias)


def test_a_model_that_changed_after_a_trainer_ran_out_raises_on_all(servers, job):
    def grow(wrapper):
        wrapper.module.append(nn.Linear(1, 1).double())
        wrapper(inputs(0, 0)).sum().backward()

    def script(client):
        wrapper = DataParallel(network(), client=client)
        words = r"rank 0 cannot take .* '4.bias' is absent here"
        with pytest.raises(aiops.Mismatch, match=words), wrapper.join():
            client.rank and grow(wrapper)
        client.barrier()

    on_trainers(servers, job, 2, script)


def test_the_loss_of_the_last_trainer_with_data_is_an_error(servers, job):
    def fail(wrapper):
        wrapper(inputs(0, 0)).sum().backward()
        raise KeyError("so the final model is lost")

    def script(client):
        wrapper = DataParallel(network(), client=client)
        expected = KeyError if client.rank else aiops.Error
        with pytest.raises(expected, match="final model is lost"), wrapper.join():
            client.rank and fail(wrapper)

    on_trainers(servers, job, 2, script)
