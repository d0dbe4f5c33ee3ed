"""Where checkpoints may go, who may read them, and file systems that lack features."""

import errno
import fcntl
import os
import stat
import struct
from pathlib import Path

import pytest

import aiops
from aiops.checkpoint import Reader, Writer, export
from tests.checkpoint.sample import META, PARTS, W, load, save, summary, whole

NEW = [whole("a", W)]
ACL = "system.posix_acl_access"


@pytest.fixture
def folder(tmp_path):
    before = os.umask(0o022)
    yield save(tmp_path / "checkpoint", PARTS, META)
    os.umask(before)


def data_files(folder):
    return sorted(folder.glob("*.safetensors"))


def modes(*paths):
    return [stat.S_IMODE(path.stat().st_mode) for path in paths]


@pytest.mark.parametrize(
    "spell", [str, Path, os.path.abspath, lambda url: f"simplecache::{url}"], ids=range(4)
)
@pytest.mark.parametrize("url", ["s3://bucket/run", "hdfs://node:9000/run", "file:///run"])
def test_a_url_never_becomes_a_folder(folder, monkeypatch, spell, url):
    monkeypatch.chdir(folder.parent)
    for use in (Writer, Reader, lambda to: export(folder, to), lambda of: export(of, "out")):
        with pytest.raises(aiops.InvalidArgument, match="is a URL"):
            use(spell(url))
    assert os.listdir() == ["checkpoint"]


async def test_a_client_refuses_urls_and_goes_on(team, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (client,) = await team(1, {"w": W})
    for call in (client.save, client.load):
        with pytest.raises(aiops.InvalidArgument, match=r"'gs://bucket/run' is a URL"):
            await call("gs://bucket/run")
    assert (await client.step()).step == 1
    assert os.listdir() == []


@pytest.mark.parametrize("name", ["12:30:00/run", "step:5", "C:/run", "./s3:/bucket"])
def test_a_colon_alone_makes_no_url(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    os.mkdir("s3:")
    assert load(save(name, NEW)) == ({}, summary(NEW))


def test_new_files_follow_the_umask(folder):
    assert modes(folder, *folder.iterdir()) == [0o755, 0o644, 0o644, 0o644]
    os.umask(0o007)
    other = save(folder / "other", NEW)
    assert modes(other, *other.iterdir()) == [0o770, 0o660, 0o660, 0o660]


@pytest.mark.parametrize(("manifest", "data"), [(0o600, 0o600), (0o644, 0o400), (0o664, 0o660)])
def test_a_save_and_an_export_keep_the_modes_that_were_set(folder, manifest, data):
    export(folder, model := folder.parent / "model")
    (folder / "manifest.json").chmod(manifest)
    for path in (model, *data_files(folder)):
        path.chmod(data)
    with Writer(folder) as writer:
        writer.write(NEW[0])
        assert modes(*data_files(folder)) == [data, data]  # From its first byte on.
        writer.commit({})
    export(folder, model)
    assert modes(folder / "manifest.json", model, *data_files(folder)) == [manifest, data, data]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second group")
@pytest.mark.parametrize("member", [True, False])
def test_a_groups_rights_go_to_no_other_group(folder, monkeypatch, member):
    for path in folder.iterdir():
        os.chown(path, -1, 4321)
        path.chmod(0o640)
    if not member:
        monkeypatch.setattr(os, "fchown", failing(errno.EPERM))
    (file,) = data_files(save(folder, NEW))
    assert (file.stat().st_gid == 4321, *modes(file)) == (member, 0o640 if member else 0o600)


def test_an_access_control_list_is_kept(folder):
    # The owner writes, user 4321 reads, the group nothing, the mask, and others nothing.
    entries = [(1, 6, -1), (2, 4, 4321), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(*data_files(folder), ACL, acl)
    except OSError:
        pytest.skip("this file system has no access control lists")
    assert os.getxattr(*data_files(save(folder, NEW)), ACL) == acl


def failing(number):
    def call(*_):
        raise OSError(number, os.strerror(number))

    return call


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_with_few_features_takes_checkpoints(folder, monkeypatch, number):
    def fsync(descriptor, real=os.fsync):
        (failing(errno.EINVAL) if stat.S_ISDIR(os.fstat(descriptor).st_mode) else real)(descriptor)

    monkeypatch.setattr(fcntl, "flock", failing(number))
    monkeypatch.setattr(os, "fsync", fsync)
    for name in ("fchmod", "getxattr", "listxattr", "posix_fadvise"):
        monkeypatch.setattr(os, name, failing(number))
    assert load(save(folder, NEW)) == ({}, summary(NEW))
    assert len(data_files(folder)) == 1


def test_without_locks_the_last_of_two_writers_wins_whole(folder, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    with Writer(folder) as slow:
        slow.write(NEW[0])
        assert load(save(folder, PARTS, {"step": 9})) == ({"step": 9}, summary(PARTS))
        slow.commit({"step": 8})
    assert load(folder) == ({"step": 8}, summary(NEW))
    assert len(data_files(folder)) == 1


def test_without_locks_what_a_crash_left_goes_once_it_is_old(folder, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    (left := folder / f"aiops-{16 * '0'}-00000.safetensors").touch()
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    Writer(folder).close()
    assert not left.exists()
    assert load(folder) == (META, summary(PARTS))


def test_locks_that_other_machines_do_not_see_lose_no_checkpoint(folder, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with Writer(folder) as slow:
        slow.write(NEW[0])
        save(folder, PARTS, {"step": 9})
        with pytest.raises(aiops.StorageError, match="was removed"):
            slow.commit({"step": 8})
    assert load(folder) == ({"step": 9}, summary(PARTS))
