"""The modes and compression, on arrays that are on a GPU."""

import numpy as np
import pytest
import torch

import aiops
from aiops.device import encoding, libraries
from aiops.kernels import codecs
from aiops.protocol.compression import CODE_BYTES, Layout
from aiops.protocol.spec import sum_dtype
from tests.client.modes.test_every_mode import SHAPE, every_mode
from tests.device.test_tensors import device, pretend_cuda  # noqa: F401


@every_mode
@pytest.mark.parametrize("transposed", [False, True])
async def test_cupy_arrays(connect, cp, mode, transposed):
    client, expected = await connect(mode=mode), np.zeros(SHAPE, np.float32)
    w = cp.asarray(expected.T.copy()).T if transposed else cp.asarray(expected)
    await client.register("w", w, aiops.SGD(lr=1))
    for step in range(5):
        if step == 3:
            await client.send_grad("w", cp.asarray(np.ones(SHAPE, np.float32)))
            expected -= 1
        else:
            rows, values = np.array([0, 69_999 - step]), np.ones((2, 8), np.float32)
            await client.send_grad("w", aiops.SelectedRows(cp.asarray(rows), cp.asarray(values)))
            expected[rows] -= 1
        await client.step()
    await client.flush()
    np.testing.assert_array_equal(w.get(), expected)


@every_mode
async def test_compressed_tensors(connect, device, mode):  # noqa: F811
    client, grad = await connect(mode=mode, compression="int8"), torch.full(SHAPE, 0.001)
    grad[:, 0] = 1
    await client.register("w", w := torch.zeros(SHAPE, device=device), aiops.SGD(lr=1))
    for _ in range(10):
        await client.send_grad("w", (grad * 8).to(device))
        await client.step(grad_scale=8)
        await client.flush()
    torch.testing.assert_close(w.cpu(), -10 * grad, atol=1 / 120, rtol=0)


@pytest.fixture(
    params=["torch", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cupy"))]
)
def to_gpu(request):
    """Gives a device array for a host one, and the way back."""
    cupy = request.getfixturevalue("simulated_cupy" if request.param == "torch" else "real_cupy")
    if request.param == "cupy":
        return lambda array: libraries.CupyArray(cupy.asarray(array)), cupy.asnumpy
    where = "cuda" if request.param == "cuda" else "cpu"
    return (
        lambda array: libraries.TorchArray(torch.from_numpy(array).to(where)),
        lambda tensor: tensor.cpu().numpy(),
    )


@pytest.mark.parametrize("codec", CODE_BYTES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_gpu_encodes_to_the_same_bits_as_the_host(to_gpu, codec, dtype):
    rng, (up, down) = np.random.default_rng(0), to_gpu
    values = (rng.normal(size=(40, 128)) * 10.0 ** rng.integers(-20, 37, (40, 1))).astype(dtype)
    values[1], values[2, 0], values[3, 0], values[4, 0] = 0, np.inf, np.nan, np.finfo(dtype).max
    values = values.ravel()[:-5]
    layout = Layout(codec, values.size)
    words = encoding.encode(layout, up(values), sum_dtype(values.dtype), None, 1.0)
    restored = [
        codecs.decode(layout, each, np.empty_like(values))
        for each in (down(words.native).ravel(), codecs.encode(layout, values, values[:0]))
    ]
    np.testing.assert_array_equal(*restored)
    assert np.isnan(restored[0]).sum() == 2 * 128


@pytest.mark.parametrize("mode", [aiops.Geo(), aiops.DiLoCo(outer=aiops.SGD(lr=1))], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
async def test_an_edit_beside_sparse_gradients_stays_and_reaches_the_servers(
    connect, cp, mode, transposed
):
    client, start = await connect(mode=mode), np.zeros((8, 4), np.float32)
    w = cp.asarray(start.T.copy()).T if transposed else cp.asarray(start)
    await client.register("w", w, aiops.SGD(lr=1))
    w[cp.asarray([5])] = cp.asarray(np.full((1, 4), 7, np.float32))
    await client.send_grad("w", aiops.SelectedRows([0], np.ones((1, 4))))
    await client.step()
    expected = [-1, 0, 0, 0, 0, 7, 0, 0]
    assert w.get()[:, 0].tolist() == expected
    await client.flush()
    assert (await client.pull("w"))[:, 0].tolist() == expected
