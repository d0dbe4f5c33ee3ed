"""Each collective, against Gloo, or against plain arithmetic where Gloo lacks it."""

import functools
import itertools
import os
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh

import aiops
from tests.torch.distributed.ranks import SIZE, like_gloo, same, values

FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
INTEGERS = torch.uint8, torch.int8, torch.int32, torch.int64
LARGE = 700, 1000  # Several chunks on each server.
ARITHMETIC = ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX
BITWISE = ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR


def several(rank, shape, dtype):
    return [values(rank, shape, dtype, salt) for salt in range(1, SIZE + 1)]


def all_reduce(rank, group, shape, dtype, op=ReduceOp.SUM):
    dist.all_reduce(tensor := values(rank, shape, dtype), op, group)
    return tensor


def reduce(rank, group, shape, dtype, op=ReduceOp.SUM):
    dist.reduce(tensor := values(rank, shape, dtype), 1, op, group)
    return tensor if rank == 1 or group is None else values(rank, shape, dtype)  # Gloo spoils it.


def reduce_scatter(rank, group, shape, dtype, op=ReduceOp.SUM):
    output = torch.zeros(shape, dtype=dtype)
    dist.reduce_scatter(output, several(rank, shape, dtype), op, group)
    return output


def reduce_scatter_tensor(rank, group, shape, dtype, op=ReduceOp.SUM):
    output = torch.zeros(shape, dtype=dtype)
    dist.reduce_scatter_tensor(output, torch.cat(several(rank, shape, dtype)), op, group)
    return output


def broadcast(rank, group, shape, dtype):
    dist.broadcast(tensor := values(rank, shape, dtype), 2, group)
    return tensor


def all_gather(rank, group, shape, dtype):
    dist.all_gather(outputs := several(9, shape, dtype), values(rank, shape, dtype), group)
    return outputs


def all_gather_into_tensor(rank, group, shape, dtype):
    output = torch.cat(several(9, shape, dtype))
    dist.all_gather_into_tensor(output, values(rank, shape, dtype), group)
    return output


def gather(rank, group, shape, dtype):
    outputs = several(9, shape, dtype) if rank == 1 else None
    dist.gather(values(rank, shape, dtype), outputs, 1, group)
    return outputs


def scatter(rank, group, shape, dtype):
    inputs = several(rank, shape, dtype) if rank == 2 else None
    dist.scatter(output := values(9, shape, dtype), inputs, 2, group)
    return output


def all_to_all_single(rank, group, shape, dtype):
    output = torch.cat(several(9, shape, dtype))
    dist.all_to_all_single(output, torch.cat(several(rank, shape, dtype)), group=group)
    return output


def all_to_all(rank, group, shape, dtype):
    if group is not None:  # Not every Gloo has it.
        return list(all_to_all_single(rank, group, shape, dtype).view(SIZE, *shape))
    dist.all_to_all(outputs := several(9, shape, dtype), several(rank, shape, dtype))
    return outputs


def uneven_all_to_all(rank, group, shape, dtype):
    rows = torch.tensor([[1, 0, 2], [3, 0, 1], [0, 2, 2]]) * shape[0]
    sent, received = rows[rank].tolist(), rows[:, rank].tolist()
    output = torch.zeros(sum(received), *shape[1:], dtype=dtype)
    dist.all_to_all_single(
        output, values(rank, (sum(sent), *shape[1:]), dtype), received, sent, group
    )
    return output


def coalesced(rank, group, shape, dtype):
    tensors = [values(rank, shape, dtype), values(rank, (2,), dtype)]
    outputs = [[torch.zeros_like(each) for each in tensors] for _ in range(SIZE)]
    dist.all_gather_coalesced(outputs, tensors, group)
    dist.all_reduce_coalesced(tensors, group=group)
    wholes = [torch.cat([each] * SIZE) for each in tensors]
    with dist._coalescing_manager(group):
        for whole, each in zip(wholes, tensors, strict=True):
            dist.all_gather_into_tensor(whole, each + rank, group)
    return outputs, tensors, wholes


REDUCTIONS = [all_reduce, reduce, reduce_scatter, reduce_scatter_tensor]
COPIES = [broadcast, all_gather, all_gather_into_tensor, gather, scatter]
COPIES += [all_to_all, all_to_all_single, uneven_all_to_all]


def compare(rank, call, variants):
    like_gloo(functools.wraps(call)(functools.partial(call, rank)), *variants)


@pytest.mark.parametrize("call", [*REDUCTIONS, *COPIES, coalesced], ids=lambda each: each.__name__)
def test_a_collective_gives_what_gloo_gives(ranks, call):
    variants = [((5, 3), dtype) for dtype in (*FLOATS, *INTEGERS)]
    variants += [((0, 3), torch.float32), (LARGE, torch.float32)]
    if call in COPIES:
        variants.append(((5, 3), torch.bool))
    if call in (all_reduce, broadcast, all_gather, all_to_all_single):
        variants.append(((5, 3), torch.complex64))
    if call in REDUCTIONS:
        variants += [((5, 3), d, op) for d in (torch.bfloat16, torch.int32) for op in ARITHMETIC]
        variants += [((5, 3), d, op) for d in (torch.uint8, torch.int64) for op in BITWISE]
        variants += [((5, 3), torch.bool, op) for op in (*ARITHMETIC[1:], *BITWISE)]
    ranks.run(compare, call, variants)


def beyond_gloo(rank):
    def total(dtype, salt=0):
        return sum(values(each, dtype=dtype, salt=salt) for each in range(SIZE))

    run = functools.partial(all_reduce, rank, None, (5, 3))
    same(run(torch.float32, ReduceOp.AVG), total(torch.float32) / SIZE)
    same(run(torch.int64, ReduceOp.AVG), total(torch.int64) // SIZE)
    same(run(torch.bool), total(torch.bool) > 0)
    same(run(torch.int16), total(torch.int16))
    for factor in (0.5, torch.tensor([0.5])):
        same(run(torch.float32, dist._make_nccl_premul_sum(factor)), total(torch.float32) / 2)
    mean = reduce_scatter_tensor(rank, None, (5, 3), torch.float64, ReduceOp.AVG)
    same(mean, total(torch.float64, rank + 1) / SIZE)
    summed = reduce_scatter(rank, None, (5, 3), torch.complex128)
    same(summed, total(torch.complex128, rank + 1))
    narrow = broadcast(rank, None, (5, 3), torch.float8_e4m3fn)
    same(narrow.float(), values(2))
    dist.all_reduce(scalar := torch.tensor(rank + 1.0))
    assert scalar == 6
    dist.group.WORLD.reduce(least := torch.tensor(rank + 1.0), 1, op=ReduceOp.MIN).wait()
    assert least == [1, 1, 3][rank]
    uneven = [torch.zeros(each) for each in range(SIZE)]
    dist.all_gather(uneven, values(rank, (rank,)))
    same(uneven, [values(each, (each,)) for each in range(SIZE)])
    outputs = [torch.zeros(5, 3) for _ in range(2)]
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as batch:
        for output in outputs:
            dist.reduce_scatter_tensor(output, torch.cat(several(rank, (5, 3), torch.float32)))
    batch.wait()
    same(outputs, [total(torch.float32, rank + 1)] * 2)


def test_what_gloo_lacks(ranks):
    ranks.run(beyond_gloo)


def strided(rank):
    """Each rank has another layout, and the memory around a view stays as it is."""

    def laid_out(tensor):
        frame = torch.full((2 * len(tensor), 3), -1.0)
        return [tensor.T.contiguous().T, frame[::2].copy_(tensor), tensor][rank], frame

    with torch.inference_mode(rank == 0):
        tensor, frame = laid_out(values(rank))
    dist.all_reduce(tensor, async_op=True).wait()
    same(tensor, all_reduce(rank, None, (5, 3), torch.float32))
    assert (frame[1::2] == -1).all()
    dist.broadcast(tensor := laid_out(values(rank))[0], 1)
    same(tensor, values(1))
    whole = laid_out(torch.zeros(15, 3))[0]
    dist.all_gather_into_tensor(whole, laid_out(values(rank))[0])
    same(whole, torch.cat([values(each) for each in range(SIZE)]))
    dist.reduce_scatter_tensor(share := laid_out(values(9))[0], whole)
    same(share, SIZE * values(rank))
    dist.all_gather(outputs := several(9, (5, 3), torch.float32), torch.tensor(1.0).expand(5, 3))
    same(outputs, [torch.ones(5, 3)] * SIZE)
    weight = torch.nn.Parameter(values(rank))
    dist.broadcast(weight, 0)
    same(weight.detach(), values(0))
    large = torch.cat(several(rank, (3000, 1000), torch.float32))  # More than the windows hold.
    dist.all_to_all_single(large, large)
    same(large, torch.cat([values(each, (3000, 1000), salt=rank + 1) for each in range(SIZE)]))


def test_tensors_that_are_strided_or_overlap(ranks):
    ranks.run(strided)


def sparse(rank):
    def call(group, rows):
        indices = torch.tensor([rows[rank]], dtype=torch.int64)
        entries = values(rank, (indices.numel(), 3))
        tensor = torch.sparse_coo_tensor(indices, entries, (9, 3), check_invariants=True)
        dist.all_reduce(tensor, group=group)
        return tensor.coalesce()

    like_gloo(call, [[[1, 4, 1], [4], [8, 0]]], [[[], [2], []]], [[[], [], []]])


def test_sparse_tensors_add_up(ranks):
    ranks.run(sparse)


def objects(rank):
    def call(group):
        own, gathered, everybodys = {"rank": [rank] * rank}, [None] * SIZE, [None] * SIZE
        told, mine = [own, rank], [None]
        dist.all_gather_object(everybodys, own, group)
        dist.gather_object(own, gathered if rank == 1 else None, 1, group)
        dist.broadcast_object_list(told, 2, group)
        dist.scatter_object_list(mine, [[1], [2, 3], 4] if rank == 0 else None, 0, group)
        if rank == 0:
            dist.send_object_list([[7, 8]], 2, group)
        elif rank == 2:
            assert dist.recv_object_list(mine, 0, group) == 0
        return everybodys, gathered, told, mine

    like_gloo(call)


def test_the_object_forms(ranks):
    ranks.run(objects)


def functionals(rank):
    def call(group):
        group, tensor = group or dist.group.WORLD, values(rank, (6, 2))
        results = [
            functional.all_reduce(tensor, "max", group),
            functional.broadcast(tensor, 1, group),
            functional.all_gather_tensor(tensor, 0, group),
            functional.reduce_scatter_tensor(tensor, "sum", 0, group),
            functional.all_to_all_single(tensor, None, None, group),
            *functional.all_reduce_coalesced([tensor, tensor + 1], "sum", group),
        ]
        return [each + 0 for each in results]

    like_gloo(call)


def test_functional_collectives(ranks):
    ranks.run(functionals)


def subgroups(rank):
    def summed(group):
        dist.all_reduce(total := torch.tensor([10**rank]), group=group)
        return total.item()

    pairs = {pair: dist.new_group(pair) for pair in itertools.combinations(range(SIZE), 2)}
    for pair, group in pairs.items():
        if rank in pair:
            assert (dist.get_backend(group), group.name()) == ("aiops", "aiops")
            assert summed(group) == sum(10**each for each in pair)
            dist.broadcast(told := torch.tensor([rank]), pair[1], group)
            assert told == pair[1]
    if rank:
        dist.destroy_process_group(pairs[1, 2])
    alone, _ = dist.new_subgroups(1)
    dist.all_gather_object(gathered := [None], rank, alone)
    assert (summed(alone), gathered) == (10**rank, [rank])
    mesh = init_device_mesh("cpu", (1, SIZE), mesh_dim_names=("one", "all"))
    assert [summed(mesh.get_group(name)) for name in ("one", "all")] == [10**rank, 111]
    assert functional.all_reduce(torch.ones(1), "sum", mesh["all"]) + 0 == SIZE


def test_subgroups(ranks):
    ranks.run(subgroups)


def in_the_background(rank):
    gloo = dist.new_group(backend="gloo")
    shapes = [LARGE if number % 40 == 0 else (5, 3) for number in range(200)]
    tensors = [values(rank, shape, salt=salt).T for salt, shape in enumerate(shapes)]
    if rank == 2:
        dist.barrier(gloo)
    works = [dist.all_reduce(each, async_op=True) for each in tensors]
    if rank != 2:
        assert not any(work.is_completed() for work in works)
        with pytest.raises(aiops.Timeout, match="within"):
            works[0].wait(timedelta(milliseconds=10))
        dist.barrier(gloo)
    called, seen = threading.Event(), []
    works[0].get_future().add_done_callback(lambda done: (seen.extend(done.value()), called.set()))
    assert called.wait(30)  # Nobody has waited for any work.
    assert seen[0] is tensors[0]
    dist.barrier()
    for salt, (tensor, shape) in enumerate(zip(tensors, shapes, strict=True)):
        same(tensor.T, sum(values(each, shape, salt=salt) for each in range(SIZE)))
    assert all(work.is_completed() and work.is_success() and work.wait() for work in works)

    def again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()

    same(
        dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again).wait()[0].item(), 9.0
    )
    dist.group.WORLD.monitored_barrier(timedelta(seconds=30))


def test_async_collectives_end_without_a_wait(ranks):
    ranks.run(in_the_background)


def traffic(rank, call):
    """Returns the bytes that the server has received and sent, in tensors."""

    def counts():
        dist.barrier()
        server = next(iter(reader.stats()["servers"].values()))["server"]
        dist.barrier()
        return torch.tensor([server["bytes_received"], server["bytes_sent"]])

    with aiops.connect_blocking(readonly=True, transport="tcp") as reader:
        before = counts()
        call(rank, None, (250_000,), torch.float32)
        return [round(each / 1e6) for each in (counts() - before).tolist()]


def all_traffic(rank, store, calls):
    options = {"transport": "tcp"}
    dist.init_process_group("aiops", f"file://{store}", None, SIZE, rank, pg_options=options)
    return {call: traffic(rank, call) for call in calls}


def test_the_bytes_follow_the_operation(ranks, own_server):
    expected = {all_reduce: [3, 3], reduce: [3, 1], reduce_scatter: [9, 3], broadcast: [1, 2]}
    expected |= {all_gather: [3, 6], gather: [2, 2], scatter: [2, 2], all_to_all: [6, 6]}
    ranks.servers = own_server.address
    assert ranks.run(all_traffic, os.fspath(ranks.store), [*expected], init=False)[0] == expected


def many_barriers(rank):
    apart = dist.new_group()
    if rank:
        dist.barrier(apart)
    works = [dist.barrier(async_op=True) for _ in range(40)]
    if not rank:
        dist.barrier(apart)
    works[-1].wait()
    assert all(work.is_completed() for work in works)


def test_many_barriers_may_be_under_way(ranks):
    ranks.run(many_barriers)


def resizing(rank):
    share, whole, empty = values(rank, (4,)).clone(), torch.empty(4 * SIZE), torch.empty(0)
    dist.all_gather_into_tensor(whole, share)
    dist.all_reduce(share)
    dist.all_reduce(empty)
    if rank < 2:
        (dist.recv if rank else dist.send)(share, 1 - rank)
    for tensor in (share, whole, empty):
        tensor.resize_(100)
        tensor.untyped_storage().resize_(0)  # As FSDP frees what it has gathered.


def test_tensors_can_be_resized_afterwards(ranks):
    ranks.run(resizing)
