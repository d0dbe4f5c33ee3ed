"""Ranks that die, leave, stall or disagree."""

import contextlib
import os
import signal
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import aiops
from tests.torch.distributed.ranks import DIED, SIZE, same, values


@contextlib.contextmanager
def raises(kind, words):
    """The groups' own timeout is far longer than this allows."""
    start = time.monotonic()
    with pytest.raises(kind, match=words) as caught:
        yield
    assert isinstance(caught.value, dist.DistBackendError)
    assert time.monotonic() - start < 20


def one_is_killed(rank):
    groups = [dist.new_group() for _ in range(3)]
    pair, others = dist.new_group([0, 2]), dist.new_group([0, 1])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
    dist.barrier()
    if rank == 2:
        dist.all_reduce(torch.ones(8_000_000), group=groups[0], async_op=True)  # It sends a part.
        os.kill(os.getpid(), signal.SIGKILL)
    works = [
        dist.irecv(torch.zeros(1), 1 - rank, groups[1]),
        dist.barrier(groups[2], async_op=True),
        *([dist.barrier(pair, async_op=True)] if rank == 0 else []),
    ]
    future = works[1].get_future()
    with raises(aiops.MemberLost, "rank 2 is gone"):
        model(values(rank)).sum().backward()
    with raises(aiops.MemberLost, "rank 2 is gone"):
        dist.all_reduce(torch.ones(8_000_000), group=groups[0])
    for work in works:
        with raises(aiops.MemberLost, "rank 2 is gone"):
            work.wait()
        assert work.is_completed()
        assert not work.is_success()
    with pytest.raises(RuntimeError, match="rank 2 is gone"):
        future.wait()
    with raises(aiops.MemberLost, "rank 2 is gone"):
        dist.barrier()
    dist.all_reduce(total := torch.ones(1), group=others)
    return total.item()


def test_a_killed_rank_is_named_in_every_wait_of_its_groups(ranks):
    assert ranks.run(one_is_killed) == [2, 2, DIED]


def one_exits(rank, store, status):
    dist.init_process_group("aiops", f"file://{store}", timedelta(seconds=40), SIZE, rank)
    large = values(rank, (3000, 1000))
    work = dist.broadcast(large, 1, async_op=True)
    if rank == 1:
        if status:
            work.wait()
        dist.is_initialized = lambda: False  # So that nothing destroys its group.
        sys.exit(status)
    work.wait()
    same(large, values(1, (3000, 1000)))
    with raises(aiops.MemberLost, "rank 1 (has )?left"):
        dist.all_reduce(large)


@pytest.mark.parametrize("status", [0, 1])
def test_a_rank_that_exits_fails_only_the_calls_that_it_has_not_made(ranks, status):
    assert ranks.run(one_exits, ranks.store, status, init=False) == [None, DIED, None]


def disagreeing(rank):
    def tensor(odd=3, dtype=torch.float32):
        return torch.ones(odd, dtype=dtype) if rank == 1 else torch.ones(3)

    def splits(group):
        sizes = [1, 1, 2] if rank == 1 else [1, 1, 1]
        dist.all_to_all_single(torch.ones(3), tensor(4), [1, 1, 1], sizes, group)
        dist.barrier(group)

    def message(group):
        if rank:
            (dist.send if rank == 1 else dist.recv)(tensor(4), 3 - rank, group)
        dist.barrier(group)

    def another_call(group):
        if rank == 1:
            dist.gather(tensor(), None, 0, group)
        dist.all_reduce(tensor(), group=group)

    op = dist.ReduceOp.MAX if rank == 1 else dist.ReduceOp.SUM
    calls = {
        "4 float32": lambda group: dist.all_reduce(tensor(4), group=group),
        "4000000 float32": lambda group: dist.all_reduce(tensor(4_000_000), group=group),
        "0 float32|SUM": lambda group: dist.all_reduce(tensor(0), group=group),
        "int32": lambda group: dist.broadcast(tensor(3, torch.int32), 0, group),
        "MAX": lambda group: dist.all_reduce(tensor(), op, group),
        "from rank 1": lambda group: dist.broadcast(tensor(), rank % 2, group),
        "gather": another_call,
        "all_to_all.*2 float32": splits,
        "message.*4 float32": message,
    }
    for words, call in calls.items():
        group = dist.new_group()
        with raises(aiops.Mismatch, words):
            call(group)
        dist.barrier()


def test_calls_that_differ_raise_on_every_rank(ranks):
    ranks.run(disagreeing)


def stalling(rank):
    groups = [dist.new_group() for _ in range(3)]
    for group in groups[:2]:
        group.set_timeout(timedelta(seconds=0.3))
    calls = {
        "all_reduce.* waited 0.3 s for .*rank 2": lambda: dist.all_reduce(
            values(0), group=groups[0]
        ),
        "waited 0.3 s for rank 2": lambda: dist.recv(torch.ones(1), rank // 2 * -2 + 2, groups[1]),
        "barrier.* waited 0.2 s for .*rank 2": lambda: groups[2].monitored_barrier(
            timedelta(0, 0.2)
        ),
    }
    for words, call in calls.items():
        for is_turn in (rank != 2, rank == 2):  # The late one hears of it too.
            if is_turn:
                with raises(aiops.Timeout, words):
                    call()
            dist.barrier()


def test_a_timeout_names_the_rank_that_is_late(ranks):
    ranks.run(stalling)


def misusing(rank):
    three, four = torch.ones(3), torch.ones(4)
    calls = {
        "cannot take the xor of float32": lambda: dist.all_reduce(three, dist.ReduceOp.BXOR),
        "9 values, got 4": lambda: dist.all_gather_into_tensor(four, three),
        "each of 3 ranks, got 1": lambda: dist.all_gather([three], three),
        "cannot cut 4 rows": lambda: dist.all_to_all_single(four, four),
        "room for 4 float32": lambda: dist.reduce_scatter(four, [three] * SIZE),
        "expanded": lambda: dist.all_reduce(torch.ones(1).expand(3)),
        "to_dense": lambda: dist.broadcast(three.to_sparse(), 0),
        "float8": lambda: dist.all_reduce(three.to(torch.float8_e5m2)),
        "other ranks": lambda: dist.isend(three, rank),
        "any of servers": lambda: dist.new_group(pg_options={"server": ""}),
    }
    for words, call in calls.items():
        with raises(aiops.Error, words):
            call()
    dist.all_reduce(three)
    assert (three == SIZE).all()


def test_a_refused_call_leaves_the_group_usable(ranks):
    ranks.run(misusing)


def interrupted(rank, path):
    store = dist.FileStore(f"{path} apart", SIZE)
    store.set_timeout(timedelta(seconds=15))
    if rank:
        store.wait(["left"])
        with raises(aiops.MemberLost, "rank 0"):
            dist.barrier()
        return
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            dist.all_reduce(torch.ones(3))
        finally:
            dist.destroy_process_group()
    signal.signal(signal.SIGALRM, before)
    store.set("left", "")


def test_destroying_does_not_wait_for_a_blocking_call_that_was_interrupted(ranks):
    ranks.run(interrupted, ranks.store)
