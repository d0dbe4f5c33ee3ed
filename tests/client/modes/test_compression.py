import asyncio

import ml_dtypes
import numpy as np
import pytest

import aiops
from tests.client.modes.test_every_mode import every_mode
from tests.support import step_all

CODECS = {"fp16": 2**-11, "bf16": 2**-8, "int8": 1 / 254}  # Their errors, over a group's peak.
every_codec = pytest.mark.parametrize("codec", CODECS)
SHAPE = (9001, 61)  # Its blocks end inside a group.


async def moved_by(connect, grads, shards=2, **options):
    client = await connect(shards, **options)
    await client.register("w", w := np.zeros(SHAPE, np.float32), aiops.SGD(lr=1))
    before = await client.stats()
    for grad in grads:
        await client.send_grad("w", grad)
        await client.step()
        await client.flush()
    after = await client.stats()
    return -w, after["bytes_sent"] - before["bytes_sent"], after


@every_mode
@every_codec
@pytest.mark.parametrize("sparse", [False, True])
async def test_it_shrinks_the_way_up_and_keeps_the_values(connect, mode, codec, sparse):
    grad = np.random.default_rng(0).uniform(-1, 1, SHAPE).astype(np.float32)
    sent = aiops.SelectedRows(np.arange(len(grad)), grad) if sparse else grad
    moved, nbytes, stats = await moved_by(connect, [sent], mode=mode, compression=codec)
    np.testing.assert_allclose(moved, grad, atol=CODECS[codec] * 1.001)
    assert (moved != grad).any()
    assert nbytes < grad.nbytes * ((0.27 if codec == "int8" else 0.52) + 0.07 * sparse)
    assert 0.98 * nbytes < stats["bytes_after_compression"] or isinstance(mode, aiops.Geo)
    assert stats["bytes_before_compression"] > 1.7 * stats["bytes_after_compression"]


@pytest.mark.parametrize(("codec", "dtype"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
async def test_16_bits_round_as_numpy_does(connect, codec, dtype):
    grad = np.random.default_rng(0).uniform(0.01, 9, SHAPE).astype(np.float32)
    moved, *_ = await moved_by(connect, [grad], compression=codec)
    np.testing.assert_array_equal(moved, grad.astype(dtype).astype(np.float32))


@every_codec
@pytest.mark.parametrize("size", [1e-30, 1e5, -1e30, np.finfo(np.float32).max])
async def test_no_finite_gradient_overflows_or_vanishes(connect, codec, size):
    moved, *_ = await moved_by(connect, [np.full(SHAPE, size, np.float32)], compression=codec)
    np.testing.assert_allclose(moved, size, rtol=0.005)


@every_codec
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
async def test_what_is_not_finite_is_still_refused_and_leaves_no_debt(connect, codec, bad):
    client = await connect(compression=codec)
    await client.register("w", w := np.zeros(1000, np.float32), aiops.SGD(lr=1))
    await client.send_grad("w", np.where(np.arange(1000) == 5, bad, 1))
    with pytest.raises(aiops.NonFinite):
        await client.step()
    await client.send_grad("w", np.ones(1000))
    await client.step()
    np.testing.assert_allclose(w, -1, rtol=1e-6)


@every_mode
@pytest.mark.parametrize("sparse", [False, True])
async def test_int8_makes_up_for_what_it_rounds_away(connect, mode, sparse):
    grad = np.full(SHAPE, 0.001, np.float32)  # Alone, each would round to zero.
    grad[:, 0] = 1
    rows = np.arange(len(grad)).repeat(4)
    sent = aiops.SelectedRows(rows, grad[rows] / 4) if sparse else grad
    moved, *_ = await moved_by(connect, [sent] * 20, mode=mode, compression="int8")
    np.testing.assert_allclose(moved, 20 * grad, atol=1 / 250)


async def test_int8_books_only_what_was_applied_at_its_scale(team):
    clients = await team(2, {"w": np.zeros(256)}, compression="int8")
    first, grad = clients[0], np.random.default_rng(0).uniform(-1, 1, 256)
    await first.send_grad("w", grad * 1e6)
    await first.discard_grads()
    await first.send_grad("w", grad * 1e6)
    await asyncio.gather(first.step(), clients[1].step(skip=True))
    for scale, times in [(1024, 1), (512, 2), (512, 0), (512, 0), (512, 0)]:
        for part in [grad * scale] * times or [grad * 0]:
            await first.send_grad("w", part)
        await step_all(clients, grad_scale=scale)
    np.testing.assert_allclose(first.w["w"], -1.5 * grad, atol=1e-5)


async def test_the_bits_do_not_depend_on_the_number_of_servers(connect):
    rng = np.random.default_rng(0)
    rows = aiops.SelectedRows(rng.integers(SHAPE[0], size=99), rng.normal(size=(99, SHAPE[1])))
    grads = [rng.normal(size=SHAPE), rows, rng.normal(size=SHAPE)]
    one, three = [
        (await moved_by(connect, grads, n, compression="int8", job=f"int8 on {n}"))[0]
        for n in (1, 3)
    ]
    np.testing.assert_array_equal(one, three)
