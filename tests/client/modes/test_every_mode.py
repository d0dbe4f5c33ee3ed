"""What holds in all four modes."""

import asyncio

import ml_dtypes
import numpy as np
import pytest

import aiops
from tests.kernels.reference import Reference
from tests.support import free_port, step_all

MODES = [
    aiops.Sync(),
    aiops.Async(max_merge=1),
    aiops.Geo(every=2),
    aiops.DiLoCo(every=2, outer=aiops.SGD(lr=1)),
]
SHAPE = (70_000, 8)  # In float32, 16 blocks of 4,375 rows.
every_mode = pytest.mark.parametrize("mode", MODES, ids=lambda mode: type(mode).__name__)
unlocked = pytest.mark.parametrize("mode", MODES[1:], ids=lambda mode: type(mode).__name__)


async def alone(connect, mode, array, optimizer=None, **options):
    client = await connect(mode=mode, **options)
    await client.register("w", array, optimizer or aiops.SGD(lr=1))
    return client


@every_mode
@pytest.mark.parametrize("optimizer", [aiops.SGD(lr=0.1), aiops.Adam(lr=0.1)], ids=["SGD", "Adam"])
@pytest.mark.parametrize("order", "CF")
async def test_one_trainer_that_flushes_each_step_equals_local_training(
    connect, mode, optimizer, order
):
    rng = np.random.default_rng(0)
    w = np.asarray(rng.normal(size=SHAPE), order=order)
    client, reference = await alone(connect, mode, w, optimizer), Reference(optimizer, w)
    for sparse in (True, True, False, True):
        rows, dense = rng.integers(SHAPE[0], size=50), np.zeros(SHAPE)
        if sparse:
            np.add.at(dense, rows, values := rng.normal(size=(50, 8)))
        else:
            dense = rng.normal(size=SHAPE)
        await client.send_grad("w", aiops.SelectedRows(rows, values) if sparse else dense)
        await client.step()
        await client.flush()
        reference.step(dense, np.unique(rows) if sparse else None)
        np.testing.assert_allclose(w, reference.weights, atol=1e-12)
    np.testing.assert_array_equal(await client.pull("w"), w)
    assert client.step_count == 4


@every_mode
async def test_adding_discarding_skipping_scaling_and_tuning(connect, mode):
    client = await alone(connect, mode, w := np.zeros(SHAPE, np.float32))
    ones = np.ones(SHAPE, np.float32)
    ones.flags.writeable = False
    await client.send_grad("w", ones * np.inf)
    await client.discard_grads()
    for _ in range(20):
        await client.send_grad("w", ones)
    await client.send_grad("w", aiops.SelectedRows([3, 3], ones[:2] * 2))
    assert (await client.step(grad_scale=4)).applied
    await client.send_grad("w", ones)
    assert await client.step(skip=True) == aiops.StepResult(2, False, 1)
    await client.flush()
    await client.set_hyperparameters(lr=2)
    await client.send_grad("w", grad := ones.copy())
    await client.step()
    grad[:] = 1000  # It was borrowed only until step() returned.
    await client.send_grad("w", ones)  # An unfinished step is not flushed.
    await client.flush()
    expected = np.full(SHAPE, -7, np.float32)
    expected[3] = -8
    np.testing.assert_array_equal(w, expected)


@every_mode
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
async def test_small_steps_add_up_in_16_bit_weights(connect, mode, dtype):
    if isinstance(mode, aiops.Geo | aiops.DiLoCo):
        mode = type(mode)(**{**vars(mode), "every": 7})
    client = await alone(connect, mode, w := np.ones((10, 4), dtype), aiops.SGD(lr=2**-13))
    for _ in range(256):
        await client.send_grad("w", np.ones((10, 4), dtype))
        await client.step()
    await client.flush()
    np.testing.assert_array_equal(w, np.full((10, 4), 1 - 2**-5, dtype))


@unlocked
@pytest.mark.parametrize("sparse", [False, True])
async def test_nan_stays_out_and_the_step_or_in_async_a_later_call_says_so(connect, mode, sparse):
    client = await alone(connect, mode, w := np.zeros(SHAPE, np.float32))
    grad = np.ones(SHAPE, np.float32)
    grad[0, 0] = np.nan
    await client.send_grad("w", aiops.SelectedRows(np.arange(len(w)), grad) if sparse else grad)
    if later := isinstance(mode, aiops.Async):
        await client.step()
    with pytest.raises(aiops.NonFinite, match="gradient of 'w'"):
        await (client.send_grad("w", grad) if later else client.step())
    assert client.step_count == 1
    await client.flush()
    assert (w[:4375] == 0).all()
    assert (w[4375:] == -1).all()


@every_mode
async def test_close_sends_finished_steps_and_another_mode_continues(connect, mode):
    client = await alone(connect, mode, np.zeros(4))
    for _ in range(3):
        await client.send_grad("w", np.ones(4))
        await client.step()
    await client.close()
    for steps, later in enumerate(MODES, 3):
        client = await alone(connect, later, w := np.zeros(4), exists=True)
        assert (client.step_count, *w) == (steps, *[-steps] * 4)
        await client.send_grad("w", np.ones(4))
        await client.step()
        await client.close()


@every_mode
async def test_an_assigned_value_reaches_all_replicas(team, mode):
    clients = await team(2, {"w": np.zeros(4)}, mode=mode)
    counts = [np.zeros(2, np.int64) for _ in clients]
    for client, count in zip(clients, counts, strict=True):
        await client.register("count", count)
    await clients[1].send_grad("w", np.ones(4))
    await step_all(clients)
    await clients[1].assign("w", np.full(4, 7))
    await clients[1].assign("count", [1, 2])
    await asyncio.gather(*(client.flush() for client in clients))
    assert [list(client.w["w"]) for client in clients] == [[7] * 4] * 2
    assert [list(count) for count in counts] == [[1, 2]] * 2


@every_mode
async def test_a_dry_run_sends_no_step(mode):
    place = {"rank": 2, "world_size": 4, "transport": "null", "compression": "int8"}
    async with aiops.connect(f"127.0.0.1:{free_port()}", mode=mode, **place) as client:
        await client.register("w", np.zeros(SHAPE, np.float32), aiops.SGD(lr=1))
        before = await client.stats()
        for _ in range(4):
            await client.send_grad("w", np.ones(SHAPE, np.float32))
            await client.all_reduce("loss", np.ones(10_000))
            await client.step()
        await client.flush()
        after = await client.stats()
        assert (client.rank, client.world_size, client.step_count) == (2, 4, 4)
        assert after["bytes_after_compression"] > 1e6
        assert after["bytes_sent"] - before["bytes_sent"] < 1000
        assert not (await client.pull("w")).any()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: aiops.Geo(every=0), "every of Geo.*got 0"),
        (lambda: aiops.DiLoCo(every=1.5), "every of DiLoCo"),
        (lambda: aiops.DiLoCo(outer="sgd"), "outer of DiLoCo"),
        (lambda: aiops.Async(merge="max"), "merge of Async.*'max'"),
        (lambda: aiops.Async(queue_size=0), "queue_size"),
        (lambda: aiops.Async(staleness=-1), "staleness"),
        (lambda: aiops.Async(merge_wait=float("nan")), "merge_wait"),
        (lambda: aiops.Async(every=3), "no setting 'every'"),
        (lambda: aiops.connect(mode=aiops.Async), "mode must be an instance"),
        (lambda: aiops.connect(compression="int4"), "compression.*'int4'"),
    ],
)
def test_nonsense_is_refused_by_name(make, words):
    with pytest.raises(aiops.Error, match=words) as raised:
        make()
    assert isinstance(raised.value, ValueError | TypeError)


async def test_trainers_in_different_modes_are_refused(connect):
    await connect(rank=0, world_size=2, mode=aiops.Geo(every=5))
    for mode in (aiops.Async(), aiops.Geo(every=6)):
        with pytest.raises(aiops.Mismatch, match=rf"Geo\(every=5\), got {type(mode).__name__}"):
            await connect(rank=1, world_size=2, mode=mode)
