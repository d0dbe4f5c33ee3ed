"""State folders that commit eb8a769 wrote on SIGTERM. Every later release must open them."""

import asyncio
import contextlib
import shutil
from collections import defaultdict

import msgpack
import numpy as np
import pytest

from aiops.checkpoint import Reader
from tests.server.persistence import reference
from tests.server.persistence.durable import Durable
from tests.server.persistence.samples import (
    FOLDER,
    PROPOSED_LR,
    RANKS,
    SAMPLES,
    STEPS,
    Session,
    Trainer,
    register,
    train,
)


@pytest.fixture
async def restored(starter, tmp_path, sample):
    """Servers on a copy of the sample, the arbiter first."""
    with contextlib.ExitStack() as stack:
        servers = []
        for shard in map(str, range(sample.shards)):
            copy = shutil.copytree(FOLDER / sample.name / shard, tmp_path / shard)
            servers.append(stack.enter_context(contextlib.closing(Durable(starter, copy))))
        for server in servers:
            await server.until_ready()
        yield servers


@pytest.fixture
def enter(restored, connect, sample):
    """Without `allow_lost_steps`, so a stop that counts as a crash raises."""
    addresses = [server.address for server in restored]
    return lambda **options: connect(at=addresses, job=sample.name, **options)


@pytest.fixture
def saved(enter, tmp_path):
    async def saved():
        """The job's step and content, by way of a checkpoint."""
        await (await enter(readonly=True)).save(tmp_path / "saved")
        return read_content(tmp_path / "saved")

    return saved


@pytest.fixture
def resume(restored, sample):
    with contextlib.ExitStack() as stack:

        def resume(name, shard=0):
            """As a client that has missed every message that it had not confirmed."""
            stored = read_sessions(FOLDER / sample.name / str(shard))["lines"][name]
            session = stack.enter_context(Session(restored[shard].address))
            return session.resume(sample.name, name, stored["_attempt"] + 1, stored["confirmed"])

        yield resume


@pytest.fixture
def trainers(resume, sample):
    shards = range(sample.shards)
    return [Trainer(sample, r, [resume(f"rank {r}", shard) for shard in shards]) for r in RANKS]


def on(*names):
    return pytest.mark.parametrize("sample", [SAMPLES[name] for name in names], ids=names)


def read_content(folder):
    content = defaultdict(dict)
    with Reader(folder) as reader:
        for part in reader.parts():
            found, rows, meta = content[part.entry.name], dict(part.rows), dict(part.meta)
            if "ids" in rows:
                rows.pop("stamps", None)  # They show in which rows go next.
                for at, id in enumerate(rows.pop("ids").tolist()):
                    found |= {(id, key): array[at] for key, array in rows.items()}
                continue
            if optimizer := meta.pop("optimizer", None):
                found["lr"] = optimizer["settings"]["lr"]
            found |= rows | {key: meta[key] for key in meta.keys() & {"step", "outer.step"}}
        content.pop("defaults", None)
        return reader.meta["step"], dict(content)


def is_close(found, expected):
    return found.keys() == expected.keys() and all(
        np.shape(found[key]) == np.shape(each) and np.allclose(found[key], each, 1e-5, 1e-6)
        for key, each in expected.items()
    )


def assert_one_of(content, *outcomes):
    """Each parameter and table may have another outcome."""
    assert content.keys() == outcomes[0].keys()
    for name, found in content.items():
        expected = [outcome[name] for outcome in outcomes]
        assert any(is_close(found, each) for each in expected), (name, found, expected)


def by_all(*names):
    return dict.fromkeys(names, RANKS)


def tuned(sample):
    job = reference.Job(sample)
    if sample.tunes:
        job.tune("b", PROPOSED_LR)
    return job


# Rank 1 sent NaN for one and too much for the other.
DECIDED = by_all("w", "overflowing") | {"sparse": [0], "refused": [0]}


def asynchronous(sample):
    job = reference.Job(sample).apply(STEPS, {name: [0] for name in ("w", "b", "sparse", "t")})
    return job.apply(STEPS, {"overflowing": [1], "refused": []})


def outcomes_without_trainers(sample):
    """What was applied stays. Of a decided round, any whole gradient may count or not."""
    match sample.name:
        case "diloco":
            return [reference.diloco(STEPS)]
        case "decided":
            unfinished = [{}, {"b": [], "t": []}, {"b": [0], "t": [0]}]
            jobs = [tuned(sample).apply(STEPS, DECIDED | each) for each in unfinished]
        case "clipped":
            jobs = [reference.Job(sample), tuned(sample).apply(STEPS, by_all(*sample.names))]
        case "eager":
            jobs = [reference.Job(sample).apply(STEPS, by_all("w", "sparse"))]
        case "async":
            jobs = [asynchronous(sample)]
        case _:
            jobs = [reference.Job(sample)]
    return [job.content() for job in jobs]


STEP_COUNTS = {"decided": (STEPS, STEPS + 1), "clipped": (STEPS, STEPS + 1), "async": (STEPS + 1,)}
PLACES = {
    "one-committed": [{"rank": rank, "world_size": 3} for rank in RANKS],
    "skipped": [{"rank": rank, "world_size": 2, "min_trainers": 2} for rank in RANKS],
    "async": [{"rank": 0, "world_size": 1}],
}


async def replace_trainers(enter, sample):
    """All at once, since a join waits for a decided round, and that for the old trainers."""
    places = PLACES.get(sample.name, [{"rank": rank, "world_size": 2} for rank in RANKS])
    return await asyncio.gather(*(enter(mode=sample.mode, exists=True, **each) for each in places))


@on(*SAMPLES)
async def test_new_trainers_find_the_whole_job(sample, enter, saved):
    clients = await replace_trainers(enter, sample)
    replicas = [await register(client, sample) for client in clients]
    for client in clients:
        await client.close()
    step, content = await saved()
    assert_one_of(content, *outcomes_without_trainers(sample))
    assert step in STEP_COUNTS.get(sample.name, [STEPS])
    assert {client.step_count for client in clients} == {step}
    for arrays in replicas:
        for name, array in arrays.items():
            assert array.tobytes() == content[name]["values"].tobytes()


@on("between-steps", "diloco")
async def test_training_goes_on_after_a_stop_between_steps(sample, enter, saved):
    clients = await replace_trainers(enter, sample)
    for client in clients:
        await register(client, sample)
    job = reference.Job(sample)
    for step in STEPS, STEPS + 1:
        await asyncio.gather(*(train(client, sample, step) for client in clients))
        job.apply(step, by_all(*sample.names))
    step, content = await saved()
    assert_one_of(content, reference.diloco(step) if sample.name == "diloco" else job.content())
    assert step == STEPS + 2


@on("between-steps")
async def test_a_stored_table_keeps_the_default_seed_and_init_of_its_day(enter):
    rows = await (await enter(readonly=True)).pull_rows("defaults", [0, -7])
    bits = [[0xBB002C0C, 0x3BF4EDAE, 0x3C4B0A19], [0x3BD6F5E0, 0xBBBE78E7, 0x3AC62289]]
    assert rows.view(np.uint32).tolist() == bits


def plain(array):
    return array.dtype.name, array.shape, array.tobytes()


def read_sessions(folder):
    with Reader(folder / "sessions") as reader:
        arrays = {part.meta["array"]: part.rows["data"] for part in reader.parts()}
        assert reader.meta["format"] == 1

    def array(_, data):
        number, dtype = msgpack.unpackb(data)
        return dtype, arrays[number].tobytes() if number in arrays else b""

    record = msgpack.unpackb(arrays[0], ext_hook=array, strict_map_key=False)
    for line in record["lines"]:  # Signs of life come with time.
        line["queued"] = [message for message in line["queued"] if message[0] != "waiting"]
    return record | {"lines": {line["id"]: line for line in record["lines"]}}


def as_written_now(sessions):
    """A table's sum is kept only until it is applied, and a lookup names a list of tables."""
    for job in sessions["jobs"].values():
        for id, update in job["round"]["updates"].items():
            if "_total" in update and [id, -1] not in job["round"]["unclipped"]:
                update["_total"] = [(dtype, b"") for dtype, _ in update["_total"]]
    for line in sessions["lines"].values():
        for op, _, fields, tensors in line["unanswered"]:
            if op == "pull_ids":
                fields |= {"tables": [fields.pop("table")], "sizes": [len(tensors[0][1]) // 8]}
    return sessions


def read_snapshot(folder):
    with Reader(next(folder.glob("job-*"))) as reader:
        return {
            "meta": reader.meta | {"changes": None},  # A stop in mid-round counts as one.
            "shard": reader.shard,
            "entries": [(each.kind, each.name, each.spec, each.meta) for each in reader.entries],
            "parts": [
                (
                    part.entry.name,
                    part.start,
                    part.meta,
                    {k: plain(a) for k, a in part.rows.items()},
                )
                for part in reader.parts()
            ],
        }


@on(*SAMPLES)
async def test_a_start_and_a_stop_write_back_every_key(sample, restored):
    for shard, server in enumerate(restored):
        await server.stop()
        stored = FOLDER / sample.name / str(shard)
        assert read_sessions(server.folder) == as_written_now(read_sessions(stored))
        assert read_snapshot(server.folder) == read_snapshot(stored)


def answers(trainers):
    return [session.until("applied") for trainer in trainers for session in trainer.sessions]


async def assert_finished(saved, job):
    step, content = await saved()
    assert_one_of(content, job.content())
    assert step == STEPS + 1


@on("one-committed")
async def test_the_second_trainer_resumes_and_commits(sample, trainers, saved):
    first, second = trainers
    draft = len(sample.names) - 1
    first.arbiter.send("assign", [np.ones(2, np.float32)], param=draft, block=0, draft=True)
    first.arbiter.send("publish", param=draft)
    assert second.arbiter.until("draft")["name"] == "draft"
    second.push("b")
    second.push("sparse", "t", part=slice(1, None))
    second.commit()
    assert [(each["applied"], each["trainers"]) for each in answers(trainers)] == [(True, 2)] * 2
    while not (prefetched := second.arbiter.receive()[2]):
        pass
    assert prefetched[0].tolist() == [0.5, 0.5]
    step, content = await saved()
    assert content.pop("draft")["values"].tolist() == [1, 1]
    assert_one_of(content, tuned(sample).apply(STEPS, by_all(*sample.names)).content())
    assert step == STEPS + 1


@on("skipped")
async def test_a_pause_a_vote_to_skip_and_a_dismissal_still_hold(sample, trainers, resume, saved):
    assert "another trainer joined" in resume("replaced").last_words()
    trainers[1].push(*sample.names)
    trainers[1].commit()
    (reader := resume("reader")).send("lift")
    assert reader.until("held") == {"held": True}
    assert [each["applied"] for each in answers(trainers)] == [False, False]
    await assert_finished(saved, reference.Job(sample))


@on("decided")
async def test_the_outstanding_pushes_end_a_decided_round(sample, trainers, resume, saved):
    trainers[1].push("b")
    trainers[1].push("t", part=slice(1, None))
    first, second = answers(trainers)
    assert first["overflowed"] == second["overflowed"] == [sample.id_of("overflowing")]
    assert (first["rejected"], second["rejected"]) == ([], [sample.id_of("sparse")])
    assert first["refusal"] is None
    assert "--max-memory" in second["refusal"]
    assert resume("rank 2").until("ticket")["ticket"]["step"] == STEPS + 1
    await assert_finished(saved, tuned(sample).apply(STEPS, DECIDED | by_all("b", "t")))


@on("clipped")
async def test_the_norm_ends_a_clipped_round(sample, trainers, saved):
    shares = [session.until("squared")["squared"] for session in trainers[0].sessions]
    for session in trainers[0].sessions:
        session.send("clip", step=STEPS, squared=sum(shares))
    assert all(each["applied"] for each in answers(trainers))
    await assert_finished(saved, reference.Job(sample).apply(STEPS, by_all(*sample.names)))


@on("eager")
async def test_an_eager_round_applies_the_rest_and_sends_all(sample, trainers, saved):
    trainers[1].push("b", "t")
    for trainer in trainers:
        trainer.commit()
    assert all(each["applied"] for each in answers(trainers))
    job = reference.Job(sample).apply(STEPS, by_all(*sample.names))
    for trainer in trainers:
        sent = {fields["param"]: each for op, fields, each in trainer.arbiter.skipped if each}
        assert sorted(sent[sample.id_of("sparse")][0]) == [0, 1, 4]
        for name in "w", "b":
            assert np.allclose(sent[sample.id_of(name)], job.content()[name]["values"], 1e-5, 1e-6)
    await assert_finished(saved, job)


@on("tables")
async def test_stored_counts_and_ages_admit_and_evict(sample, trainers, saved):
    trainers[1].push("aging", "capped")
    trainers[1].commit()
    assert all(each["applied"] for each in answers(trainers))
    job = reference.Job(sample).apply(STEPS, by_all(*sample.names))
    assert [sorted(job.targets[name].rows) for name in sample.names] == [
        [1, 2],
        [20, 21, 30, 31, 40, 41],
        [30, 31, 40, 41],
    ]
    await assert_finished(saved, job)


@on("async")
async def test_async_trainers_hear_of_their_faults_and_of_changes(sample, trainers, saved):
    first, guest = (trainer.arbiter for trainer in trainers)
    trainers[1].push("t", part=slice(1, None))
    guest.send("advance", clock=STEPS + 1)
    faults = guest.until("rejected")
    assert faults["rejected"] == [sample.id_of("sparse")]
    assert faults["overflowed"] == [sample.id_of("overflowing")]
    assert "--max-memory" in faults["refusal"]
    assert [first.until("slowest")["slowest"] for _ in range(2)] == [STEPS, STEPS + 1]
    guest.send("refresh", params=[sample.id_of(name) for name in ("w", "sparse")])
    (_, _, [w]), (_, _, [rows, values]) = guest.receive(), guest.receive()
    job = asynchronous(sample).apply(STEPS, {"t": [1]})
    expected = job.content()
    assert np.allclose(w, expected["w"]["values"], 1e-5, 1e-6)
    assert sorted(rows) == [0, 4]
    assert np.allclose(
        values, expected["sparse"]["values"].reshape(-1, 2)[rows].ravel(), 1e-5, 1e-6
    )
    await assert_finished(saved, job)
