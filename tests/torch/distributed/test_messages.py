"""Sending and receiving."""

import pytest
import torch
import torch.distributed as dist

import aiops
from tests.torch.distributed.ranks import SIZE, like_gloo, same, values


def around_the_ring(rank):
    after, before = (rank + 1) % SIZE, (rank - 1) % SIZE

    def batched(group, shape, dtype):
        got = [torch.zeros(shape, dtype=dtype) for _ in range(2)]
        ops = [
            dist.P2POp(dist.isend, values(rank, shape, dtype), after, group),
            dist.P2POp(dist.irecv, got[0], after, group),
            dist.P2POp(dist.isend, values(rank, shape, dtype, salt=1), before, group),
            dist.P2POp(dist.irecv, got[1], before, group),
        ]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        return got

    def tagged(group):
        got = [torch.zeros(5, 3) for _ in range(4)]
        sends = [dist.isend(values(rank, salt=n), after, group, n % 2) for n in range(4)]
        for tensor, tag in zip(got, (1, 1, 0, 0), strict=True):
            assert dist.recv(tensor, before, group, tag) == before
        for work in sends:
            work.wait()
        return got

    def from_anybody(group):
        got = {}
        for _ in range(2 * (rank == 1)):
            sender = dist.recv(tensor := torch.zeros(5, 3), group=group, tag=7)
            got[sender] = tensor
        if rank != 1:
            dist.send(values(rank), 1, group, 7)
        return got

    kinds = [((5, 3), dtype) for dtype in (torch.bool, torch.bfloat16, torch.complex64)]
    like_gloo(batched, *kinds, ((0,), torch.int64), ((3000, 1000), torch.float32))
    like_gloo(tagged)
    like_gloo(from_anybody)


def test_messages_arrive_as_over_gloo(ranks):
    ranks.run(around_the_ring)


def beside_collectives(rank):
    """A collective that fills the windows and waits for rank 2 holds up no message to it."""
    large, shape = torch.ones(6_000_000), (300, 200)
    if rank == 2:
        got = [torch.zeros(200, 300).T for _ in range(200)]
        for work in [dist.irecv(each, salt % 2) for salt, each in enumerate(got)]:
            work.wait()
        same(got, [values(salt % 2, shape, salt=salt) for salt in range(200)])
    work = dist.all_reduce(large, async_op=True)
    if rank != 2:
        for each in [dist.isend(values(rank, shape, salt=n), 2) for n in range(rank, 200, 2)]:
            each.wait()
    work.wait()
    assert (large == SIZE).all()


def test_many_messages_pass_a_collective_that_waits(ranks):
    ranks.run(beside_collectives)


def after_one_has_left(rank):
    dist.barrier()
    if rank == 1:
        return
    with pytest.raises(aiops.MemberLost, match="rank 1 has left"):
        dist.recv(torch.zeros(1), 1)
    if rank == 0:
        dist.send(values(0), 2)
    else:
        got = torch.zeros(5, 3)
        assert dist.recv(got) == 0
        same(got, values(0))
        with pytest.raises(aiops.MemberLost, match="rank 0, rank 1"):
            dist.recv(got)


def test_two_ranks_go_on_talking_after_the_third_has_left(ranks):
    ranks.run(after_one_has_left)
