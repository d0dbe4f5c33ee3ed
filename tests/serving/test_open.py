"""Serving from a checkpoint."""

import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import aiops


async def test_it_answers_as_the_servers_did(connect, tmp_path):
    client, ids = await connect(shards=3), np.arange(-100, 5000) * 7919
    await client.create_table("t", 8, aiops.Adam(), init=aiops.Uniform(-1, 2), min_count=2)
    await client.create_table("empty", 3, seed=5)
    await client.register("w", np.ones((70_000, 2), ml_dtypes.bfloat16), aiops.Adam())
    await client.register("none", np.ones((0, 2), "f4"))
    for some in (ids[::2], ids[::3]):
        await client.send_grad("t", aiops.SelectedRows(some, np.ones((len(some), 8), "f4")))
        await client.send_grad("w", np.ones((70_000, 2), "f4"))
        await client.step()
    await client.save(tmp_path / "saved")
    weights = aiops.checkpoint.open(tmp_path / "saved")
    shutil.rmtree(tmp_path / "saved")
    assert (weights.step, weights.names()) == (2, await client.names())
    for name in ("t", "empty"):
        assert (weights.pull_rows(name, ids) == await client.pull_rows(name, ids)).all()
        assert weights.digest(name) == await client.digest(name)
    for name in ("w", "none"):
        np.testing.assert_array_equal(weights.pull(name), await client.pull(name), strict=True)
    features, bags = (
        [("t", ids[:6]), ("empty", ids[:6]), ("t", ids[3:9])],
        [aiops.Bags([0, 2, 6])] * 3,
    )
    expected = (await client.pull_batch(features)).pool(bags)
    assert (weights.pull_batch(features).pool(bags) == expected).all()
    weights.pull("w")[:] = 0
    assert weights.pull("w").all()


async def test_it_opens_what_the_first_release_saved(connect):
    folder, client = Path(__file__).parent.parent / "checkpoint/job-format-1", await connect()
    await client.load(folder)
    weights = aiops.checkpoint.open(folder)
    for name, state in (await client.pull_state(await client.names())).items():
        own = weights.pull_rows(name, state["ids"]) if "ids" in state else weights.pull(name)
        np.testing.assert_array_equal(own, state["values"])


async def test_it_takes_only_the_names_that_are_asked_for(connect, tmp_path):
    await (client := await connect()).create_table("t", 2)
    await client.register("w", np.ones(2))
    await client.save(tmp_path)
    assert aiops.checkpoint.open(tmp_path, ["w"]).names() == ["w"]
    with pytest.raises(aiops.UnknownName, match=r"'x'.*'w', 't'"):
        aiops.checkpoint.open(tmp_path, ["x"])
    with pytest.raises(aiops.BadCheckpoint):
        aiops.checkpoint.open(tmp_path / "absent")
