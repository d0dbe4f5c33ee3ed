"""A resized job against the same job on one server that is never resized."""

import asyncio

import ml_dtypes
import numpy as np
import pytest

import aiops
from aiops.kernels.table_rows import STAMP_BITS
from tests.support import eventually

STEPS = 6
SHAPES = {"wide": (1024, 160), "small": (5, 3), "half": (600, 256), "rows": (4096, 32)}


async def train(client, between, *, pending=False, copy=False, repeats=1):
    """Uses every kind of state, and returns all that this trainer has seen."""
    random, seen = np.random.default_rng(client.rank), []
    eager = getattr(client.mode, "eager", False)
    has_tables = isinstance(client.mode, aiops.Sync | aiops.Async)
    arrays = {name: np.ones(shape, np.float32) for name, shape in SHAPES.items()}
    arrays["half"] = arrays["half"].astype(ml_dtypes.bfloat16)
    for name, array in arrays.items():
        await client.register(name, array, aiops.Adam(lr=0.1))
    await client.register("frozen", cold := np.ones(70000, np.float32), aiops.Adam(), frozen=True)
    await client.register("plain", plain := np.zeros(3, np.int64))
    if has_tables:
        await client.create_table("table", 4, aiops.Adagrad(lr=0.5), min_count=3, ttl_steps=3)
    ids = random.integers(0, 300, (STEPS + 1, 200))
    for step in range(STEPS):
        if isinstance(client.mode, aiops.Async):
            await client.flush()
        batch = await client.pull_batch({"table": ids[step]}) if has_tables else None
        if step % 2:
            await client.set_hyperparameters(lr=0.1 / (1 + step + client.rank))
        if client.rank == 1 and has_tables:
            await client.assign("plain", np.full(3, step))
        await between(client, step)
        for _ in range(repeats):
            for name in ("wide", "small", "half"):
                gradient = random.standard_normal(SHAPES[name]).astype(arrays[name].dtype)
                await client.send_grad(name, gradient, copy=copy)
        rows = aiops.SelectedRows(random.integers(0, 4096, 50), random.random((50, 32), np.float32))
        await client.send_grad("rows", rows)
        if not eager and step == 2:
            await client.discard_grads("small")
        if has_tables:
            seen.append(batch.rows(0))
            await client.send_grad("table", batch)
            await client.prefetch_batch({"table": ids[step + 1]})
        if pending:
            await (ending := await client.commit()).wait("wide")
            seen.append(arrays["wide"].copy())
        result = await (ending.wait() if pending else client.step())
        assert result == aiops.StepResult(step + 1, True, client.world_size)
        seen += [array.copy() for array in (*arrays.values(), cold, plain)]
    return seen


async def run(join, at, name, between, size=2, training=None, **options):
    clients = [await join(at, name, rank=rank, world_size=size, **options) for rank in range(size)]
    seen = await asyncio.gather(*[train(each, between, **(training or {})) for each in clients])
    await asyncio.gather(*[each.flush() for each in clients])
    state = await clients[0].pull_state(names := await clients[0].names())
    for each in state.values():  # The order of candidates, and of rows within a step, is by shard.
        if "stamps" in each:
            each["stamps"] >>= STAMP_BITS
        if "candidate_ids" in each:
            order = np.argsort(each["candidate_ids"])
            each |= {key: each[key][order] for key in ("candidate_ids", "candidate_counts")}
    return clients, (seen, names, state)


async def never(client, step):
    return


def assert_same(a, b, where=()):
    if isinstance(a, dict):
        assert a.keys() == b.keys()
        for key in a:
            assert_same(a[key], b[key], (*where, key))
    elif isinstance(a, list | tuple):
        for at, pair in enumerate(zip(a, b, strict=True)):
            assert_same(*pair, (*where, at))
    else:
        is_same = np.asarray(a).tobytes() == np.asarray(b).tobytes()
        assert is_same, where


CASES = {
    "sync": ({}, {}),
    "tcp, pending": ({"transport": "tcp"}, {"pending": True}),
    "eager, pending": ({"mode": aiops.Sync(eager=True)}, {"pending": True}),
    "int8, micro-batches": ({"compression": "int8"}, {"copy": True, "repeats": 6}),
    "micro-batches": ({}, {"copy": True, "repeats": 6}),
    "diloco": ({"mode": aiops.DiLoCo(every=2)}, {}),
}


SLOW = "micro-batches", "tcp, pending"


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (case in SLOW)) for case in CASES]
)
async def test_rank_0_resizes_while_the_other_is_inside_its_step(join, servers, job, case):
    options, training = CASES[case]
    sets = {1: servers, 2: servers[2:3], 3: servers[:2], 5: servers[1:]}

    async def between(client, step):
        if client.rank == 0 and step in sets:
            if case != "diloco" or step % 2:
                await eventually(lambda: _is_waited_for(client))
            await client.resize(sets[step])
            assert {*(await client.stats())["servers"]} == {*sets[step]}

    _, expected = await run(join, servers[:1], f"{job}-alone", never, 2, training, **options)
    clients, got = await run(join, servers[:2], job, between, 2, training, **options)
    assert_same(expected, got)
    shares = [each["weight_bytes"] for each in (await clients[1].stats())["servers"].values()]
    assert max(shares) < 1.5 * min(shares)


async def _is_waited_for(client):
    cluster = client._state.cluster
    report = await cluster.ask(cluster.arbiter, "status", {"from": cluster.route.job}, "asking")
    return report.fields["listed"][0]["waiting_to"] == "step"


async def test_all_ranks_call_it(join, servers, job):
    async def between(client, step):
        if step in (0, 3):
            await client.resize(servers[1:] if step else ",".join(servers))

    _, expected = await run(join, servers[:1], f"{job}-alone", never, 3)
    _, got = await run(join, servers[:2], job, between, 3)
    assert_same(expected, got)


@pytest.mark.parametrize("mode", [aiops.Async(max_merge=1), aiops.Geo(every=2)], ids=type)
async def test_a_lone_trainer_without_rounds_keeps_its_bits(join, servers, job, mode):
    async def flushing(client, step):
        await client.flush()

    async def between(client, step):
        await client.resize(servers[step % 3 :])
        await client.flush()

    _, expected = await run(join, servers[:1], f"{job}-alone", flushing, 1, mode=mode)
    _, got = await run(join, servers[:2], job, between, 1, mode=mode)
    assert_same(expected[1:], got[1:])


@pytest.mark.parametrize("mode", [aiops.Async(), aiops.Async(staleness=0), aiops.Sync()], ids=str)
async def test_an_admin_resizes_at_any_moment_and_each_gradient_counts_once(join, servers, mode):
    clients = [await join(servers[:2], rank=r, world_size=3, mode=mode) for r in range(3)]
    admin, last = await join(servers[:2], admin=True), [10**9]

    async def count(client):
        await client.register("w", weights := np.zeros(200_000, np.float32), aiops.SGD(lr=1))
        await client.create_table("t", 2, aiops.SGD(lr=1), init=aiops.Zeros())
        while client.step_count < last[0]:
            await client.send_grad("w", np.ones_like(weights))
            await client.send_grad("t", aiops.SelectedRows(range(40), np.ones((40, 2), np.float32)))
            if isinstance(mode, aiops.Sync):
                await client.all_reduce("loss", total := np.ones(300_000, np.float32), "sum")
                assert (total == 3).all()
            await client.step()
            await asyncio.sleep(0)
        await client.flush()

    async def resize():
        await eventually(lambda: all(client.step_count for client in clients))
        for addresses in servers, servers[3:], servers[:3]:
            await admin.resize(addresses)
        last[0] = max(client.step_count for client in clients) + 3

    await asyncio.gather(resize(), *map(count, clients))
    expected = -last[0] * (1 if isinstance(mode, aiops.Sync) else 3)
    assert (await admin.pull("w") == expected).all()
    assert (await admin.pull_rows("t", range(40)) == expected).all()
