"""Copies and pickles of a `DataParallel`."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import aiops
from aiops.torch import DataParallel
from tests.torch.models import assert_same
from tests.torch.teams import Progress, inputs, network, on_trainers


def averaged(model, is_alone):
    """Trains on rank 0's batches. `is_alone` says that no other trainer keeps averages."""
    optimizer, options = torch.optim.SGD(model.parameters(), lr=0.1), {"use_buffers": True}
    ema = swa_utils.get_ema_multi_avg_fn(0.9)
    kinds = [{}, {"multi_avg_fn": ema, **options}, {"avg_fn": swa_utils.get_ema_avg_fn(0.5)}]
    means = [swa_utils.AveragedModel(model, **each) for each in kinds if is_alone]
    for step in range(3):
        optimizer.zero_grad()
        model(inputs(step, 0)).square().mean().backward()
        optimizer.step()
        for mean in means:
            mean.update_parameters(model)
    if not is_alone:
        return None
    swa_utils.update_bn([inputs(7, 0), inputs(8, 0)], means[0])
    outputs = [means[2](inputs(9, 0)), *(mean.eval()(inputs(9, 0)) for mean in means)]
    outputs.append(means[0].float()(inputs(9, 0).float()))
    return outputs, [[*mean.state_dict().values()] for mean in means]


def test_one_trainer_alone_may_keep_averaged_models(servers, job):
    def script(client):
        model = DataParallel(network(nn.BatchNorm1d), client=client, state={"at": Progress()})
        with model.join():
            result = averaged(model, client.rank == 0)
        client.barrier()
        return result

    assert_same(on_trainers(servers, job, 2, script)[0], averaged(network(nn.BatchNorm1d), True))


def test_copies_that_all_trainers_train_are_averaged(servers, job):
    def script(client):
        model = DataParallel(network(nn.SyncBatchNorm), client=client)
        if client.rank:
            copy.deepcopy(model)
        twin = copy.deepcopy(model)
        twin(inputs(0, client.rank)).square().mean().backward()
        assert all(param.grad is None for param in model.parameters())
        return [param.grad for param in twin.parameters()], twin.module.state_dict()

    model = network(nn.BatchNorm1d)
    model(torch.cat([inputs(0, 0), inputs(0, 1)])).square().mean().backward()
    for result in on_trainers(servers, job, 2, script):
        assert_same(result, ([param.grad for param in model.parameters()], model.state_dict()))


def test_a_saved_wrapper_predicts_anywhere_and_trains_with_the_shared_client(client, monkeypatch):
    model, saved, x = DataParallel(network(), client=client), io.BytesIO(), inputs(0, 0)
    model(x).sum().backward()
    torch.save(model, saved)
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    monkeypatch.setattr("aiops.torch.data_parallel.has_shared_client", lambda: False)
    assert_same(output := loaded(x), model(x), 0)
    with pytest.raises(aiops.InvalidArgument, match=r"unpickled.* DataParallel\(loaded.module"):
        output.sum().backward()
    monkeypatch.setattr("aiops.torch.data_parallel.has_shared_client", lambda: True)
    monkeypatch.setattr("aiops.torch.data_parallel.shared_client", lambda: client)
    before = client.stats()["bytes_sent"]
    loaded(x).sum().backward()
    assert client.stats()["bytes_sent"] - before > sum(p.nbytes for p in model.parameters())
    assert_same(*([param.grad for param in each.parameters()] for each in (loaded, model)), 0)
