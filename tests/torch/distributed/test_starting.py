"""How a group finds its servers, and what it leaves on them."""

import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import aiops
from tests.launch.processes import ROOT, alive, descendants, output_of, reports, started
from tests.support import eventually, free_port
from tests.torch.distributed.ranks import DIED, SIZE

SCRIPT = ROOT / "tests/torch/distributed/script.py"
TORCHRUN = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", 2]


def totals(*command, **variables):
    with started(*command, **variables) as process:
        return [each["total"] for each in reports(output_of(process))]


def test_under_aiops_run():
    assert totals("-m", "aiops", "run", "--trainers", 2, SCRIPT) == [12, 12]


def test_under_torchrun():
    assert totals(*TORCHRUN, "--master-port", free_port(), SCRIPT) == [12, 12]


@pytest.mark.cluster
@pytest.mark.parametrize("named", [True, False])
def test_after_a_restart_by_torchrun(own_server, named):
    options = "--master-port", free_port(), "--max-restarts", 1
    servers = own_server.address if named else ""
    assert totals(*TORCHRUN, *options, SCRIPT, "crash", AIOPS_SERVERS=servers) == [12, 12]


def again_and_again(rank, path):
    store, found = dist.FileStore(os.fspath(path)), []
    for _ in range(3):
        dist.init_process_group("aiops", store=store, rank=rank, world_size=SIZE)
        for group in (None, dist.new_group()):
            dist.all_reduce(total := torch.ones(1), group=group)
            found.append(total.item())
        dist.destroy_process_group()
    return found


async def test_a_store_serves_many_groups_and_the_servers_keep_none(ranks, own_server):
    ranks.servers = own_server.address
    assert ranks.run(again_and_again, ranks.store, init=False) == [[3] * 6] * SIZE
    with aiops.connect_blocking(own_server.address, readonly=True) as reader:
        await eventually(
            lambda: not reader.stats()["servers"][own_server.address]["server"]["jobs"]
        )


def hosting(rank):
    group = dist.new_group([0, 2])
    helpers = descendants(os.getpid())
    if rank != 1:
        dist.all_reduce(total := torch.ones(1), group=group)
        assert total == 2
    dist.barrier()
    return helpers


def test_ranks_on_one_machine_start_a_server_if_none_is_named(ranks):
    ranks.servers = ""
    helpers = ranks.run(hosting)
    assert [len(each) for each in helpers] == [2, 0, 0]  # One server, and its lease server.
    assert not alive(helpers[0], after_seconds=20)


def without_rank_1(rank, path):
    if rank != 1:
        with pytest.raises(aiops.Timeout, match="rank 1"):
            dist.init_process_group("aiops", f"file://{path}", timedelta(seconds=1), SIZE, rank)
        sys.exit()  # Torch has counted the group, and would name the next unlike rank 1.


def test_a_rank_that_never_comes_is_named(ranks):
    assert ranks.run(without_rank_1, ranks.store, init=False) == [DIED, None, DIED]
