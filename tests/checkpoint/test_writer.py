import errno
import itertools
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aiops
from aiops.checkpoint import TABLE, Entry, Part, Reader, Writer, datafile, export
from aiops.errors import StorageError
from tests.checkpoint.sample import META, PARTS, W, load, parameter, save, summary, whole

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

NEW = [whole("a", W), whole("b", -W)]
BEFORE, AFTER = (META, summary(PARTS)), ({"step": 8}, summary(NEW))


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "a" / "checkpoint", PARTS, META)


def in_child(function):
    if not (pid := os.fork()):
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def break_call(patch, number, fault):
    """Makes that call to the disk, counted from 0, run `fault` first."""
    calls = itertools.count()
    for name in ("pwrite", "fsync", "ftruncate", "replace", "unlink"):
        real = getattr(os, name)

        def call(*args, real=real):
            if next(calls) == number:
                fault()
            return real(*args)

        patch.setattr(os, name, call)


def test_a_crash_at_any_point_leaves_one_whole_checkpoint(folder, monkeypatch):
    monkeypatch.setattr(datafile, "FILE_BYTES", W.nbytes)
    outcomes = []
    for number in itertools.count():

        def crash(number=number):
            break_call(monkeypatch, number, lambda: os.kill(os.getpid(), signal.SIGKILL))
            save(folder, NEW, {"step": 8})

        status = in_child(crash)
        outcomes.append([BEFORE, AFTER].index(load(folder)))
        if status != -signal.SIGKILL:
            break
        save(folder, PARTS[:2])
        assert len(os.listdir(folder)) == 4  # The manifest, the lock and two files of data.
        with monkeypatch.context() as patch:
            patch.setattr(datafile, "FILE_BYTES", 1 << 20)
            save(folder, PARTS, META)
    assert status == 0
    assert outcomes == sorted(outcomes)
    assert outcomes.count(0) > 8
    assert outcomes.count(1) > 2


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
def test_a_failure_at_any_point_leaves_one_whole_checkpoint_and_no_litter(folder, error):
    def fault():
        raise error

    failures = 0
    while True:
        names = set(os.listdir(folder))
        with pytest.MonkeyPatch.context() as patch:
            break_call(patch, failures, fault)
            try:
                save(folder, NEW, {"step": 8})
            except (StorageError, KeyboardInterrupt):
                failures += 1
        if load(folder) == AFTER:
            break
        assert (load(folder), set(os.listdir(folder))) == (BEFORE, names)
    assert failures > 5


def test_the_kernel_refuses_to_grow_a_file(folder):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, 1 << 19))
        with pytest.raises(StorageError, match=r"checkpoint.*too large"):
            save(folder, [whole("w", np.ones(1 << 17))])

    assert in_child(fill) == 0
    assert load(folder) == BEFORE


def test_a_forked_child_writes_large_parts(folder):
    parts = [whole("w", np.arange(1 << 18))]
    assert in_child(lambda: save(folder, parts)) == 0
    assert load(folder) == ({}, summary(parts))


def test_everything_is_on_the_disk_before_the_manifest_names_it(folder, monkeypatch):
    synced, replace = [], os.replace
    monkeypatch.setattr(datafile, "FILE_BYTES", 1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "replace", lambda *paths: (synced.append("replace"), replace(*paths)))
    save(folder, PARTS)
    needed = [folder, folder / "manifest.json", *folder.glob("*.safetensors")]
    assert {path.stat().st_ino for path in needed} == set(synced[: synced.index("replace")])
    assert synced[synced.index("replace") + 1] == folder.stat().st_ino


def test_other_files_are_left_alone(folder, tmp_path):
    names = ["model.safetensors", "aiops-mine.safetensors", "notes.tmp"]
    for name in names:
        (folder / name).write_text("mine")
    save(folder, NEW)
    assert [(folder / name).read_text() for name in names] == ["mine"] * 3
    (tmp_path / "manifest.json").write_text('{"name": "my app"}')
    with pytest.raises(StorageError, match="would be overwritten"):
        Writer(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["a", "manifest.json"]


def test_a_damaged_checkpoint_goes_only_when_it_is_replaced(folder):
    os.truncate(folder / "manifest.json", 100)
    (old,) = folder.glob("*.safetensors")
    Writer(folder).close()
    assert old.exists()
    assert load(save(folder, NEW, {"step": 8})) == AFTER
    assert not old.exists()


def test_a_second_writer_is_refused_and_harms_nothing(folder):
    def second():
        with pytest.raises(StorageError, match="another checkpoint is being written"):
            Writer(folder)

    def inherit():
        with writer, pytest.raises(aiops.InvalidArgument, match="make it in the child"):
            writer.commit({})

    with Writer(folder) as writer, ThreadPoolExecutor(1) as thread:
        writer.write(NEW[0])
        assert in_child(inherit) == 0
        assert in_child(second) == 0
        thread.submit(second).result()
        thread.submit(writer.write, NEW[1]).result()
        thread.submit(writer.commit, {"step": 8}).result()
    assert load(folder) == AFTER


def test_an_open_reader_keeps_its_checkpoint(folder):
    with Reader(folder) as reader:
        save(folder, NEW)
        save(folder, NEW, {"step": 8})
        assert summary(reader.parts()) == summary(PARTS)
    assert load(folder) == AFTER
    assert len(os.listdir(save(folder, NEW))) == 3


def test_only_a_shard_may_have_gaps(tmp_path):
    with Writer(tmp_path, shard=(1, 2)) as writer:
        writer.add(parameter("elsewhere", W))
        writer.write(PARTS[0])
        writer.commit({})
    with Reader(tmp_path) as reader:
        assert (reader.shard, [e.name for e in reader.entries]) == ((1, 2), ["elsewhere", "w"])
        assert summary(reader.parts()) == summary(PARTS[:1])


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (PARTS[:1], "lacks elements 0 to 2"),
        (PARTS[:2] * 2, "element 0 twice"),
        ([whole("w", W), whole("w", W[0])], "two different specs"),
        ([Part(parameter("w", W), {"values": W})], "flat rows"),
        ([Part(parameter("w", W), {"values": np.ones(6)})], "dtype f32"),
        ([Part(Entry(TABLE, "t"), {"values": W})], "'ids'"),
        ([PARTS[2], Part(PARTS[2].entry, {"ids": np.arange(2), "values": W})], "rows of both"),
        ([Part(Entry("x", "y"), {"a": W, "b": W.T})], "one length"),
        ([Part(Entry("x", "y"), {"a": W.astype(">f4")})], "cannot hold dtype"),
        ([Part(Entry("x", "y"), meta={"loss": np.nan})], "must be JSON"),
        ([Part(Entry("x", "y"), extras={"a": np.broadcast_to(0, 1 << 26)})], "limit is"),
    ],
)
def test_what_could_not_be_read_back_is_not_committed(folder, parts, message):
    with pytest.raises(aiops.Error, match=message):
        save(folder, parts)
    assert load(folder) == BEFORE


@pytest.mark.slow
def test_the_most_parameters_and_a_tensor_over_2_gib(tmp_path):
    import safetensors

    large = np.zeros((1 << 31) + 5, np.uint8)
    large[-3:] = 1, 2, 3
    small = (whole(f"p{number}", np.array([number])) for number in range(32767))
    export(save(tmp_path, [whole("large", large), *small]), tmp_path / "all")
    with safetensors.safe_open(tmp_path / "all", "numpy") as file:
        assert file.get_slice("large")[large.size - 4 :].tolist() == [0, 1, 2, 3]
        assert [file.get_tensor(f"p{n}").item() for n in range(32767)] == list(range(32767))
