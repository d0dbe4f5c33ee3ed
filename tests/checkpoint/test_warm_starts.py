"""Loading into a job that differs from the one that was saved."""

import asyncio
import itertools

import numpy as np
import pytest

import aiops
from tests.support import step_all

ADAM, IDS = aiops.Adam(lr=0.1), np.arange(40)


async def train(client, *names, ids=IDS):
    for name in names:
        await client.send_grad(name, aiops.SelectedRows(ids, np.ones((len(ids), 2), "f4")))
    await client.step()


async def present(client, name):
    return (await client.pull_state([name]))[name]["ids"].tolist()


@pytest.fixture
async def anew(connect, job):
    numbers = itertools.count()
    return lambda **options: connect(job=f"{job} {next(numbers)}", **options)


@pytest.fixture
async def saved(anew, tmp_path):
    """The state of each name in a checkpoint of step 2."""
    client = await anew(shards=3)
    for name in ("enc.w", "enc.b", "head"):
        await client.register(name, np.zeros((40, 2), "f4"), ADAM)
    for name in ("users", "items"):
        await client.create_table(name, 2, ADAM)
    await train(client, "enc.w", "enc.b", "head", "users", "items")
    await train(client, "enc.w", "users", ids=IDS[:7])
    await client.save(tmp_path)
    return await client.pull_state(await client.names())


async def require_state(client, name, expected):
    np.testing.assert_equal((await client.pull_state([name]))[name], expected)


async def test_only_and_rename_bring_the_optimizers_state_along(saved, team, tmp_path):
    arrays = dict.fromkeys(["body.w", "body.b", "head"], np.full((40, 2), 5, "f4"))
    first, second = clients = await team(2, arrays, aiops.Adam(lr=0.5))
    for client in clients:
        await client.create_table("people", 2, ADAM)
    await step_all(clients)
    options = {"only": ["enc", "users"], "rename": {"enc": "body", "users": "people"}}
    results = await asyncio.gather(*(client.load(tmp_path, **options) for client in clients))
    skipped = dict.fromkeys(["head", "items"], "is not in only=")
    assert (
        results == [aiops.LoadResult(1, ["body.w", "body.b", "people"], [], skipped, ["head"])] * 2
    )
    for name, old in {"body.w": "enc.w", "body.b": "enc.b", "people": "users"}.items():
        await require_state(first, name, saved[old])
    assert (second.w["body.w"] == saved["enc.w"]["values"]).all()
    assert (second.w["head"] == 5).all()
    assert (first.step_count, await first.names()) == (1, [*arrays, "people"])


async def test_names_may_change_places(saved, anew, tmp_path):
    client = await anew()
    await client.load(tmp_path, rename={"users": "items", "items": "users", "enc.w": "head"})
    for name, old in {"users": "items", "items": "users", "head": "enc.w"}.items():
        await require_state(client, name, saved[old])


async def test_what_does_not_fit_is_named_or_left(saved, anew, tmp_path):
    client = await anew()
    await client.register("enc.w", wider := np.ones((40, 3), "f4"), ADAM)
    await client.register("enc.b", np.ones((40, 2), "f4"), ADAM)
    await client.create_table("users", 3, ADAM)
    words = r"'enc.w' has shape \(40, 2\) in the checkpoint, and \(40, 3\) in the job.*strict=False"
    with pytest.raises(aiops.Mismatch, match=words):
        await client.load(tmp_path)
    with pytest.raises(aiops.Mismatch, match="dim 2 in the checkpoint, and 3 in the job"):
        await client.load(tmp_path, only=["enc.b", "users"])
    assert (await client.pull("enc.b") == 1).all()
    result = await client.load(tmp_path, strict=False)
    assert (result.step, result.loaded, result.missing) == (2, ["enc.b"], ["enc.w", "users"])
    assert [*result.skipped] == ["enc.w", "head", "users", "items"]
    assert ((wider == 1).all(), await client.names()) == (True, ["enc.w", "enc.b", "users"])
    await require_state(client, "enc.b", saved["enc.b"])


@pytest.mark.parametrize(
    "optimizer",
    [aiops.Adagrad(lr=0.3, initial_accumulator_value=2), aiops.AdamW(), aiops.SGD(1, 0.9, 0.5)],
    ids=str,
)
async def test_another_optimizer_starts_fresh_on_the_saved_weights(
    saved, anew, tmp_path, optimizer
):
    clients = loading, reference = [await anew(), await anew()]
    for client in clients:
        await client.register("head", np.zeros((40, 2), "f4"), optimizer)
        await client.create_table("users", 2, optimizer, ttl_steps=3)
    with pytest.raises(aiops.Mismatch, match="optimizer Adam in the checkpoint"):
        await loading.load(tmp_path, only=["users"])
    assert (await loading.load(tmp_path, strict=False)).fresh == ["head", "users"]
    await reference.assign("head", saved["head"]["values"])
    await reference.assign_rows("users", IDS, saved["users"]["values"])
    for _ in range(4):
        for client in clients:
            await train(client, "head", "users", ids=IDS[5:20])
        assert (await loading.pull("head") == await reference.pull("head")).all()
        assert await loading.digest("users") == await reference.digest("users")
    assert await present(loading, "users") == [*range(5, 20)]


@pytest.mark.parametrize(
    ("error", "words", "options"),
    [
        (aiops.UnknownName, "only= names 'user'.*'users'", {"only": ["user"]}),
        (aiops.UnknownName, "rename= names 'x'", {"rename": {"x": "users"}}),
        (
            aiops.InvalidArgument,
            "both 'users' and 'items'",
            {"rename": dict.fromkeys(["users", "items"], "t")},
        ),
        (aiops.Mismatch, "'users', as 'typo',", {"only": ["users"], "rename": {"users": "typo"}}),
        (
            aiops.Mismatch,
            "a parameter in the checkpoint",
            {"only": ["head"], "rename": {"head": "users"}},
        ),
        (aiops.Mismatch, "nothing.*'items' is in the", {"only": ["items"], "strict": False}),
        (aiops.InvalidType, "list of names", {"only": "users"}),
        (aiops.InvalidArgument, "names nothing", {"only": []}),
        (aiops.InvalidType, "dict", {"rename": ["users"]}),
    ],
)
async def test_mistakes_change_nothing(saved, anew, tmp_path, error, words, options):
    await (client := await anew()).create_table("users", 2, ADAM)
    with pytest.raises(error, match=words):
        await client.load(tmp_path, **options)
    assert (await client.names(), await client.count_rows("users")) == (["users"], 0)


@pytest.fixture(params=["from a checkpoint", "on the running job"])
def resume(request, connect, anew, tmp_path):
    """Ends a run, and begins one whose table "t" has these settings."""

    async def resume(client, *args, **settings):
        await client.save(tmp_path)
        await client.close()
        is_loaded = request.param == "from a checkpoint"
        client = await (anew() if is_loaded else connect())
        await client.create_table("t", 2, *args, **settings)
        if is_loaded:
            await client.load(tmp_path)
        return client

    return resume


async def test_a_new_ttl_counts_from_the_resume(connect, resume):
    await (client := await connect()).create_table("t", 2, ADAM)
    for _ in range(5):
        await train(client, "t")
    client = await resume(client, ADAM, ttl_steps=2)
    for expected in (IDS, IDS[:3]):
        await train(client, "t", ids=IDS[:3])
        assert await present(client, "t") == expected.tolist()


async def test_a_longer_ttl_keeps_the_ages_and_revives_nothing(connect, resume):
    await (client := await connect()).create_table("t", 2, ADAM, ttl_steps=2)
    await client.assign_rows("t", np.arange(100, 50_000), np.ones((49_900, 2), "f4"))
    for id in range(2):
        await train(client, "t", ids=[id])
    client = await resume(client, ADAM, ttl_steps=3)
    for expected in ([0, 1], [0, 1], [1]):
        assert await present(client, "t") == expected
        await train(client, "t", ids=IDS[:0])


async def test_max_rows_may_fall_and_rise(connect, resume):
    await (client := await connect()).create_table("t", 2, ADAM, max_rows=100_000)
    for ids in (np.arange(50_000), IDS):
        await train(client, "t", ids=ids)
    client = await resume(client, ADAM, max_rows=200)
    assert await client.count_rows("t") == 200
    assert (await present(client, "t"))[:40] == IDS.tolist()
    assert sum(each["table_bytes"] for each in (await client.stats())["servers"].values()) < 200_000


async def test_a_lower_min_count_keeps_the_counts(connect, resume):
    await (client := await connect()).create_table("t", 2, ADAM, min_count=10)
    await train(client, "t", ids=np.repeat([1, 2, 3], [1, 2, 7]))
    client = await resume(client, ADAM, min_count=3, max_candidates=1 << 16)
    await train(client, "t", ids=[0, 1, 2, 3])
    assert await present(client, "t") == [2, 3]


@pytest.mark.parametrize(
    "optimizer", [ADAM, aiops.RowwiseAdagrad(initial_accumulator_value=3), aiops.FTRL()], ids=str
)
async def test_a_frozen_table_may_begin_to_train(connect, anew, resume, optimizer):
    client, reference = await connect(), await anew()
    await client.create_table("t", 2)
    await reference.create_table("t", 2, optimizer)
    for each in (client, reference):
        await each.assign_rows("t", IDS[:30], np.arange(60, dtype="f4").reshape(30, 2))
    client = await resume(client, optimizer)
    for each in (client, reference) * 2:
        await train(each, "t", ids=IDS[10:])
    await require_state(client, "t", (await reference.pull_state(["t"]))["t"])


async def test_a_run_that_only_reads_a_table_leaves_its_settings(connect):
    await (client := await connect()).create_table("t", 2, ADAM, max_rows=10)
    await client.close()
    await (client := await connect()).create_table("t", 2)
    await client.assign_rows("t", IDS, np.ones((40, 2), "f4"))
    assert await client.count_rows("t") == 10


async def test_the_trainers_of_one_run_must_agree_on_the_limits(team):
    first, second = await team(2)
    await first.create_table("t", 2, ADAM, max_rows=10)
    with pytest.raises(aiops.Mismatch, match="max_rows 10, got 20"):
        await second.create_table("t", 2, ADAM, max_rows=20)


async def test_local_progress_stays_where_nothing_is_loaded(saved, anew, tmp_path):
    client = await anew(mode=aiops.Geo(every=100))
    await client.register("own", own := np.zeros(2, "f4"), aiops.SGD(lr=1))
    await client.send_grad("own", np.ones(2, "f4"))
    await client.step()
    await client.load(tmp_path, only=["head"])
    assert own.tolist() == [-1, -1]


async def test_a_seed_that_came_with_a_load_gives_way_to_the_next(saved, anew, tmp_path):
    await (client := await anew()).create_table("people", 2, ADAM)
    first = await client.pull_rows("people", [404])
    await client.save(tmp_path / "own")
    await client.load(tmp_path, only=["users"], rename={"users": "people"})
    assert (await client.pull_rows("people", [404]) != first).all()
    await client.load(tmp_path / "own")
    assert (await client.pull_rows("people", [404]) == first).all()
