"""Torch's own tools for training, unchanged on this backend."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import aiops
import aiops.torch
from tests.torch.distributed.ranks import SIZE, same, values


class Model(nn.Module):
    def __init__(self, seed, sparse=False):
        super().__init__()
        torch.manual_seed(seed)
        self.table = nn.Embedding(20, 8, sparse=sparse)
        self.body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8))
        self.head = nn.Linear(8, 8)
        self.double()

    def forward(self, ids, with_head=True):
        hidden = self.body(self.table(ids))
        return (self.head(hidden) if with_head else hidden).square().mean()


def ids(rank, step):
    return torch.randint(20, (6,), generator=torch.Generator().manual_seed(10 * step + rank))


def train(rank, group, way):
    options = {"bucket_cap_mb": 1e-4}
    if way in ("find_unused_parameters", "gradient_as_bucket_view", "static_graph"):
        options[way] = True
    if way == "powerSGD":
        options.clear()  # Its callbacks start collectives, which several buckets would reorder.
    model = Model(rank, sparse=way == "sparse")
    parallel = DistributedDataParallel(model, process_group=group, **options)
    if way == "fp16":
        parallel.register_comm_hook(group, default_hooks.fp16_compress_hook)
    elif way == "powerSGD":
        state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
        parallel.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    if way == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer  # Importing it warns.

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, group, eps=1e-3)
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with parallel.join(enable=way == "join"):
        for step in range(4 + rank * (way == "join")):
            holds_back = way == "no_sync" and step % 2 == 0
            with parallel.no_sync() if holds_back else contextlib.nullcontext():
                parallel(
                    ids(rank, step), way != "find_unused_parameters" or rank == step
                ).backward()
            if not holds_back:
                optimizer.step()
                optimizer.zero_grad()
    if way == "zero":
        optimizer.consolidate_state_dict(1)
    return model.state_dict(), way == "zero" and rank == 1 and optimizer.state_dict()["state"]


def compare(rank, way):
    ours, theirs = (train(rank, group, way) for group in (None, dist.new_group(backend="gloo")))
    # Gloo adds in another order, and rounds after each addition.
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 if way == "fp16" else 1e-9)
    dist.barrier()


WAYS = "plain", "join", "find_unused_parameters", "no_sync", "gradient_as_bucket_view"
WAYS += "static_graph", "sparse", "fp16", "powerSGD", "zero"


@pytest.mark.parametrize("way", WAYS)
def test_ddp_trains_as_over_gloo(ranks, way):
    ranks.run(compare, way)


def normalising(rank):
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4), nn.Conv1d(4, 2, 1)).double()
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone))
    parallel = DistributedDataParallel(model)
    for sizes in ([2, 5, 1], [3, 0, 4]):
        batch = torch.randn(sum(sizes), 3, 7, dtype=torch.float64)
        alone(batch).pow(3).sum().backward()
        (SIZE * parallel(batch.split(sizes)[rank]).pow(3).sum()).backward()
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, alone)))
    torch.testing.assert_close(model.eval()(batch), alone.eval()(batch))
    with pytest.raises(ValueError, match="GPU"):
        nn.SyncBatchNorm(3, process_group=dist.new_group(backend="gloo"))(batch.float())
    dist.barrier()


def test_sync_batch_norm_on_the_cpu_equals_one_process(ranks):
    ranks.run(normalising)


def saving(rank, folder):
    def state(salt, dim):
        sharded = distribute_tensor(values(0, (7, 6), salt=salt), mesh, [Shard(dim)])
        return {"model": Model(salt).state_dict(), "sharded": sharded}

    mesh = init_device_mesh("cpu", (SIZE,))
    checkpoint.save(state(1, 0), checkpoint_id=folder / "1")
    checkpoint.async_save(state(2, 0), checkpoint_id=folder / "2").result()
    for salt in (1, 2):
        checkpoint.load(loaded := state(3, 1), checkpoint_id=folder / str(salt))
        same(loaded["model"], Model(salt).state_dict())
        same(loaded["sharded"].full_tensor(), values(0, (7, 6), salt=salt))


def test_a_distributed_checkpoint_is_saved_and_resharded(ranks, tmp_path):
    ranks.run(saving, tmp_path)


def beside_a_job(rank, job):
    def run(wrap):
        model = Model(0)
        model.body[1] = nn.SyncBatchNorm(8).double()
        model, optimizer = wrap(model, torch.optim.SGD(model.parameters(), lr=0.1))
        losses = []
        for step in range(3):
            (loss := model(ids(rank, step))).backward()
            work = dist.all_reduce(total := loss.detach().clone(), async_op=True)
            optimizer.step()
            optimizer.zero_grad()
            work.wait()
            losses.append(total)
        return losses

    with aiops.connect_blocking(job=job, rank=rank, world_size=SIZE, timeout=30) as client:
        ours = run(lambda m, o: (m, aiops.torch.ServerOptimizer(m, o, client=client)))
        torch.testing.assert_close(ours, run(lambda m, o: (DistributedDataParallel(m), o)))
        dist.destroy_process_group()
        assert client.step().trainers == SIZE


def test_a_group_and_a_job_share_a_process(ranks, job):
    ranks.run(beside_a_job, job)
