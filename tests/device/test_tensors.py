"""torch tensors in the client's calls: on the CPU, on a simulated GPU, and on a real one."""

import sys
import types

import pytest
import torch

import aiops
import aiops.torch
from aiops.device import cuda, libraries
from tests.torch import models


@pytest.fixture
def pretend_cuda(monkeypatch):
    """Makes the client take CPU tensors for CUDA ones, so they go through staging."""
    monkeypatch.setattr(libraries, "_is_on_gpu", lambda tensor: True)
    stream = types.SimpleNamespace(cuda_stream=0)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)


@pytest.fixture(params=["cpu", "simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "simulated":
        request.getfixturevalue("simulated_cupy")
        request.getfixturevalue("pretend_cuda")
    if request.param != "cuda":
        return "cpu"
    request.getfixturevalue("real_cupy")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    return "cuda"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
async def test_tensors_in_every_call(connect, device, dtype, layout):
    def tensor(values):
        return values.to(device, dtype, copy=True, memory_format=layout)

    start = torch.randint(8, (600, 100, 3, 3), generator=torch.Generator().manual_seed(0))
    client, param = await connect(), torch.nn.Parameter(tensor(start))
    await client.register("w", param, aiops.SGD(lr=1))
    await client.send_grad("w", tensor(start * 2).requires_grad_())
    await client.step()
    ids = torch.tensor([599, 0], device=device)
    await client.send_grad("w", aiops.SelectedRows(ids, tensor(start[:2])))
    await client.send_grad("w", tensor(start).to_sparse(1))
    await client.step()
    expected = -2 * start
    expected[[599, 0]] -= start[:2]
    assert param.is_contiguous(memory_format=layout)
    assert param.equal(tensor(expected))
    assert (await client.pull("w", tensor(start))).equal(param)
    assert (await client.pull_rows("w", ids, tensor(start[:2]))).equal(param[ids])
    await client.assign("w", tensor(start))
    await client.flush()
    await client.all_reduce("x", param)
    assert param.equal(tensor(start))


@pytest.mark.parametrize("kind", ["cnn", "transformer", "sparse", "batchnorm"])
@pytest.mark.parametrize("how", ["DataParallel", "ServerOptimizer", "eager"])
def test_the_wrappers_match_local_training(servers, job, device, kind, how):
    mode, model = aiops.Sync(eager=how == "eager"), models.build(kind).to(device)
    optimizer = models.local_optimizer(model, kind)
    with aiops.connect_blocking(servers[:2], job=job, mode=mode) as client:
        if how == "DataParallel":
            model = aiops.torch.DataParallel(model, client=client, bucket_cap_mb=1e-3)
        else:
            optimizer = aiops.torch.ServerOptimizer(model, optimizer, client=client)
        models.assert_same(models.train(model, optimizer, kind), models.reference(kind), 1e-7)


async def test_a_cuda_tensor_without_cupy_names_the_extra(connect, pretend_cuda, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    cuda.cupy.cache_clear()
    client = await connect()
    with pytest.raises(aiops.InvalidType, match=r"CuPy.*\[cuda12\] or \[cuda13\]"):
        await client.register("w", torch.zeros(1))
    assert await client.names() == []


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (torch.zeros(1, device="meta"), "meta"),
        (torch.zeros(1).to_sparse(), "dense"),
        (torch.zeros(1, dtype=torch.float8_e5m2), "float8_e5m2"),
        (torch.zeros(1).expand(3), "repeats"),
    ],
    ids=["meta", "sparse", "float8", "expanded"],
)
async def test_tensors_that_cannot_be_replicas(connect, tensor, words):
    with pytest.raises(aiops.Error, match=words):
        await (await connect()).register("w", tensor)
