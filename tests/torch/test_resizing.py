"""The wrappers across resizes, against the same script without any."""

import pytest
import torch

from aiops.torch import DataParallel, ServerOptimizer
from tests.torch.teams import WithTable, inputs, network, on_trainers


def server_optimizer(client, **options):
    model = WithTable(client)
    optimizer = torch.optim.AdamW(model.dense.parameters(), lr=0.05)
    return model, ServerOptimizer(model, optimizer, client=client, **options)


def overlapped(client):
    return server_optimizer(client, overlap_forward=True)


def data_parallel(client):
    model = DataParallel(network(torch.nn.SyncBatchNorm), client=client, bucket_cap_mb=1e-4)
    return model, torch.optim.AdamW(model.parameters(), lr=0.05)


@pytest.mark.parametrize("wrap", [server_optimizer, overlapped, data_parallel])
def test_rank_0_resizes_in_its_loop(servers, job, wrap):
    def training(sets):
        def script(client):
            model, optimizer = wrap(client)
            schedule, losses = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), []
            for step in range(6):
                if client.rank == 0 and step in sets:
                    client.resize(sets[step])
                optimizer.zero_grad()
                (loss := model(inputs(step, client.rank)).square().mean()).backward()
                optimizer.step()
                schedule.step()
                losses.append(loss.item())
            return losses

        return script

    expected = on_trainers(servers, f"{job}-still", 2, training({}))
    assert on_trainers(servers, job, 2, training({2: servers, 4: servers[3:]})) == expected
