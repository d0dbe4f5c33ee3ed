"""A group's arrays on a GPU: read after the work that their stream has queued, and written before
the work that follows the wait."""

import types
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import torch

from aiops import Route
from aiops.torch.distributed.process_group import ProcessGroup
from tests.device.holding import hold
from tests.device.test_tensors import device, pretend_cuda  # noqa: F401
from tests.groups import DictStore, members

SHAPE = 600, 500


def test_routes_and_messages_keep_the_order_of_the_stream(cp, servers):
    def zeros():
        return cp.asarray(np.zeros(SHAPE, np.float32))

    with members(servers[:2], 2) as groups:
        summed, sent, got = ([zeros() for _ in groups] for _ in range(3))
        gate, pendings = hold(cp), []
        for rank, group in enumerate(groups):
            for array in (summed[rank], sent[rank]):
                array.fill(rank + 1)
            got[rank].fill(9)
            pendings += [
                group.start("sum", [Route(None, None, summed[rank], summed[rank])]),
                group.send(sent[rank], 1 - rank),
                group.receive(got[rank]),
            ]
        assert not any(pending.ended for pending in pendings)
        gate.set()
        for pending in pendings:
            pending.wait()
        assert [np.unique(each.get()).tolist() for each in summed + got] == [[3], [3], [2], [1]]


def test_a_process_group_takes_tensors_on_the_device(device, servers):  # noqa: F811
    store, start = DictStore(), torch.arange(300_000.0, device=device).view(SHAPE)

    def run(rank):
        setup = types.SimpleNamespace(store=store, timeout=timedelta(seconds=30), group_id="0")
        setup.group_rank, setup.group_size, setup.global_ranks_in_group = rank, 2, []
        group = ProcessGroup(setup, {"servers": servers[:2]})
        try:
            (summed,) = group.allreduce([(start + rank).T]).get_future().wait()
            group.all_gather_single(both := start.new_zeros(2, *SHAPE), start + rank).wait()
            return summed.T.cpu(), both.cpu()
        finally:
            group.shutdown()

    with ThreadPoolExecutor(2) as threads:
        for summed, both in threads.map(run, range(2)):
            assert summed.equal((2 * start + 1).cpu())
            assert both.equal(torch.stack([start, start + 1]).cpu())
