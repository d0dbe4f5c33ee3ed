"""What may be passed in, and what is said about the rest."""

import asyncio

import numpy as np
import pytest

import aiops
from aiops import SelectedRows
from wire.dtypes import DTYPES

pytestmark = pytest.mark.both_transports

MATRIX = np.arange(600_000, dtype="f4").reshape(1000, 600)
LAYOUTS = {
    "plain": np.copy,
    "fortran": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "big-endian": lambda a: a.astype(">f4"),
    "unaligned": lambda a: np.frombuffer(bytearray(b"." + a.tobytes()), "f4", offset=1).reshape(
        a.shape
    ),
}
READABLE = {
    **LAYOUTS,
    "read-only": lambda a: np.frombuffer(a.tobytes(), "f4").reshape(a.shape),
    "float64": lambda a: a.astype("f8"),
    "integer": lambda a: a.astype("i4"),
    "list": lambda a: a.tolist(),
}


@pytest.mark.parametrize("layout", READABLE)
async def test_gradients_and_values_in_any_layout(team, layout):
    (client,), array = await team(1, {"w": np.zeros_like(MATRIX)}), READABLE[layout](MATRIX)
    await client.assign("w", array)
    await client.send_grad("w", array)
    await client.send_grad("w", SelectedRows(np.arange(1000, dtype=">u2"), array))
    await client.step()
    assert np.array_equal(client.w["w"], -MATRIX)


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_replicas_and_outputs_in_any_layout(connect, layout):
    client, replica, out = await connect(), LAYOUTS[layout](MATRIX), LAYOUTS[layout](0 * MATRIX)
    await client.register("w", replica, aiops.SGD(lr=1))
    for grad, factor in ((2 * MATRIX, -1), (SelectedRows(range(1000), MATRIX), -2)):
        await client.send_grad("w", grad)
        await client.step()
        assert np.array_equal(replica, factor * MATRIX)
    assert await client.pull("w", out=out) is out
    assert np.array_equal(out, replica)
    assert await client.pull_rows("w", range(999, -1, -1), out=out) is out
    assert np.array_equal(out, replica[::-1])


@pytest.mark.parametrize("shape", [(), (1,), (0,), (0, 3), (3, 0), (2, 3, 4), (2, 1_200_000)])
async def test_odd_shapes(team, shape):
    a, b = await team(2, {"w": np.zeros(shape, "f4")})
    await a.send_grad("w", np.full(shape, 2, "f4"))
    await b.send_grad("w", np.broadcast_to(np.float32(0), shape) if shape else 0.0)
    await asyncio.gather(a.step(), b.step())
    for result in (b.w["w"], await a.pull("w")):
        assert np.array_equal(result, np.full(shape, -1))


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
async def test_plain_state_of_any_numeric_dtype(connect, dtype):
    a, b = [await connect(rank=rank, world_size=2) for rank in range(2)]
    first, second = np.array([1, 0, 1], dtype), np.zeros(3, dtype)
    await asyncio.gather(b.register("state", second), a.register("state", first))
    assert second.tolist() == [1, 0, 1]
    await b.assign("state", np.array([0, 1, 1], dtype))
    await asyncio.gather(a.step(), b.step())
    assert first.tolist() == second.tolist() == [0, 1, 1]
    assert (await a.pull_rows("state", [2, 0])).tolist() == [1, 0]


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("ids", [[999, 0, 999, 500], [], 7, [[1, 900], [1, 2]], [3, 998] * 600])
async def test_rows_come_in_the_order_asked_for(team, connect, ids, shards):
    await team(1, {"w": MATRIX}, shards=shards)
    reader = await connect(shards, readonly=True)
    assert np.array_equal(await reader.pull_rows("w", ids), MATRIX[np.array(ids, int)])


ROW, GRAD = np.ones((1, 2)), np.ones((3, 2))
MISTAKES = [
    (lambda c: c.send_grad("w", np.ones((2, 3))), ValueError, r"'w'.*\(3, 2\), got \(2, 3\)"),
    (lambda c: c.send_grad("x", GRAD), ValueError, "'x' is not registered"),
    (lambda c: c.send_grad(["w"], GRAD), TypeError, "must be a string"),
    (lambda c: c.send_grad("w", None), TypeError, "torch tensor, got NoneType"),
    (lambda c: c.send_grad("w", GRAD * 1j), TypeError, "complex128"),
    (lambda c: c.send_grad("w", GRAD.astype(str)), TypeError, "dtype <U"),
    (lambda c: c.send_grad("w", [[1], [1, 2]]), TypeError, "NumPy array"),
    (lambda c: c.send_grad("count", np.ones(1)), ValueError, "'count' has no optimizer"),
    (lambda c: c.send_grad("w", SelectedRows([-1], ROW)), ValueError, "-1 is negative"),
    (lambda c: c.send_grad("w", SelectedRows([3], ROW)), ValueError, "3 is too large.*3 rows"),
    (lambda c: c.send_grad("w", SelectedRows([2**64 - 1], ROW)), ValueError, "too large"),
    (lambda c: c.send_grad("w", SelectedRows([2**70], ROW)), ValueError, "too large"),
    (lambda c: c.send_grad("w", SelectedRows([1.0], ROW)), TypeError, "integers, got dtype float"),
    (lambda c: c.send_grad("w", SelectedRows([True], ROW)), TypeError, "integers, got dtype bool"),
    (lambda c: c.send_grad("w", SelectedRows([0, 1], ROW)), ValueError, r"\(2, 2\), got \(1, 2\)"),
    (lambda c: c.pull("x"), ValueError, "no parameter or table 'x'"),
    (lambda c: c.pull("w", np.ones((3, 2), "f4")), ValueError, "float64, got float32"),
    (lambda c: c.pull("w", np.broadcast_to(1.0, (3, 2))), ValueError, "read-only"),
    (lambda c: c.pull_rows("w", [0, -2]), ValueError, "-2 is negative"),
    (lambda c: c.pull_rows("w", "0"), TypeError, "integers"),
    (lambda c: c.pull_rows("w", [0], GRAD), ValueError, r"\(1, 2\), got \(3, 2\)"),
    (lambda c: c.pull_rows("count", [0]), ValueError, r"shape \(\)"),
    (lambda c: c.assign("w", ROW), ValueError, r"\(3, 2\), got \(1, 2\)"),
    (lambda c: c.assign("w", GRAD * np.inf), ValueError, "NaN or infinity"),
    (lambda c: c.assign("count", 1.5), TypeError, "int8 cannot hold"),
    (lambda c: c.assign("count", 300), ValueError, "int8 cannot hold"),
    (lambda c: c.register("x", c.w["w"][1:].T), ValueError, "shares memory with that of 'w'"),
    (lambda c: c.send_grad("w", GRAD, copy=GRAD), TypeError, "copy must be True or False"),
    (lambda c: c.register("x", [1.0]), TypeError, "got list"),
    (lambda c: c.register("", GRAD), ValueError, "empty"),
    (lambda c: c.register("x" * 2000, GRAD), ValueError, "limit is 1024"),
    (lambda c: c.register("\ud800", GRAD), ValueError, "Unicode"),
    (lambda c: c.register("x", np.ones(1, int), aiops.SGD()), TypeError, "int64"),
    (lambda c: c.register("x", GRAD, aiops.SGD), TypeError, "optimizer of 'x'"),
    (lambda c: c.register("x", GRAD * np.nan, aiops.SGD()), ValueError, "NaN or infinity"),
    (lambda c: c.register("x", np.ones(1, object)), TypeError, "object"),
    (lambda c: c.register("w", ROW, aiops.SGD(lr=1)), ValueError, r"'w'.*\(3, 2\), got \(1, 2\)"),
    (lambda c: c.set_hyperparameters(rate=1), ValueError, "'rate'; there are: lr"),
    (lambda c: c.set_hyperparameters(lr=0, momentum=-1), ValueError, "momentum"),
    (lambda c: c.set_hyperparameters("count", lr=0), ValueError, "'count'"),
    (lambda c: c.set_hyperparameters(maximize=True), ValueError, "fixed at registration"),
    (lambda c: c.discard_grads("x"), ValueError, "'x'"),
    (lambda c: c.step(grad_scale=0), ValueError, "grad_scale must be above 0"),
    (lambda c: c.step(skip="no"), TypeError, "skip"),
    (lambda c: c.all_reduce("x", GRAD, op="median"), ValueError, "median"),
    (lambda c: c.all_reduce("x", np.ones(1, int)), TypeError, "mean of int64"),
    (lambda c: c.broadcast("x", GRAD, root=4), ValueError, "rank 4"),
]


@pytest.mark.parametrize(("mistake", "kind", "words"), MISTAKES, ids=[m[2] for m in MISTAKES])
async def test_a_mistake_is_named_and_changes_nothing(team, mistake, kind, words):
    (client,) = await team(1, {"w": np.zeros((3, 2))})
    await client.register("count", np.zeros((), "i1"))
    await client.send_grad("w", GRAD)
    with pytest.raises(kind, match=words) as raised:
        await mistake(client)
    assert isinstance(raised.value, aiops.Error)
    assert (await client.step()).step == 1
    assert np.array_equal(client.w["w"], -GRAD)
    assert await client.names() == ["w", "count"]
    assert await client.pull("count") == 0


@pytest.mark.parametrize("rank_0_first", [True, False])
@pytest.mark.parametrize(
    ("array", "optimizer", "words"),
    [
        (np.zeros(4), aiops.SGD(), r"'w'.*shape \(3,\), got \(4,\)"),
        (np.zeros(3, "f4"), aiops.SGD(), "'w'.*float64, got float32"),
        (np.zeros(3), aiops.SGD(lr=0.5), r"'w'.*SGD\(lr=0.001.*SGD\(lr=0.5"),
        (np.zeros(3), None, r"'w'.*SGD.*got None"),
    ],
)
async def test_trainers_that_register_differently(team, array, optimizer, words, rank_0_first):
    a, b = await team(2)
    calls = [a.register("w", np.ones(3), aiops.SGD()), b.register("w", array, optimizer)]
    with pytest.raises(aiops.Mismatch, match=words):
        await asyncio.gather(*(calls if rank_0_first else calls[::-1]))
    assert not array.any()
    await b.register("w", mine := np.zeros(3), aiops.SGD())
    assert mine.all()


async def test_names_are_only_text_and_there_may_be_many(connect):
    client = await connect()
    names = ["../../etc", "a\nb", "%s {}", "層", *(f"p{number}" for number in range(1100))]
    await asyncio.gather(*(client.register(name, np.zeros(1)) for name in names))
    assert await client.names() == names


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_a_tensor_beyond_2_gib(connect):
    client, weights = await connect(timeout=300), np.zeros(2**29 + 1, "f4")
    await client.register("w", weights, aiops.SGD(lr=1))
    grad = np.ones_like(weights)
    grad[-1] = 5
    await client.send_grad("w", grad)
    await client.step()
    assert weights[-1] == -5
    assert weights[:-1].max() == weights[:-1].min() == -1
    assert np.array_equal(await client.pull("w", out=grad), weights)
