import errno
import fcntl
import logging
import os
import runpy
import tempfile

import pytest

from aiops.kernels import cache, compiler

SOURCE = """
from aiops.kernels.compiler import kernel

@kernel("{real}({real})")
def triple(x):
    return 3 * x
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Defines a kernel anew, as a starting process does. Says whether it came from the cache."""
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "sample_kernel.py").write_text(SOURCE)

    def start():
        triple = runpy.run_module("sample_kernel", alter_sys=True)["triple"]
        assert triple(2.5) == 7.5
        return bool(triple.stats.cache_hits)

    return start


@pytest.fixture
def make_read_only(tmp_path, monkeypatch):
    """Refuses writes beside the source, as permissions would not for root."""
    folder, access, temporary = str(tmp_path / "__pycache__"), os.access, tempfile.TemporaryFile

    def temporary_file(dir):
        if dir == folder:
            raise OSError(errno.EROFS, "Read-only file system")
        return temporary(dir=dir)

    def make_read_only():
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
        monkeypatch.setattr(
            os, "access", lambda path, mode: str(path) != folder and access(path, mode)
        )
        monkeypatch.setattr(tempfile, "TemporaryFile", temporary_file)

    return make_read_only


def zero_the_machine_code(data):
    at = data.index(b"\x7fELF") + 64
    return data[:at] + bytes(256) + data[at + 256 :]


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("nbi", lambda data: b""),
        ("nbi", lambda data: bytes(len(data))),
        ("nbc", lambda data: data[: len(data) // 2]),
        ("nbc", zero_the_machine_code),
        ("crc32", lambda data: b"\xff"),
    ],
    ids=range(5),
)
def test_a_damaged_cache_is_rebuilt(start, tmp_path, suffix, damage):
    assert [start(), start()] == [False, True]
    file = min((tmp_path / "__pycache__").glob(f"*.{suffix}"))
    file.write_bytes(damage(file.read_bytes()))
    assert [start(), start()] == [False, True]


def test_a_cache_that_cannot_be_repaired_is_left_aside(start, tmp_path):
    start()
    (index,) = (tmp_path / "__pycache__").glob("*.nbi")
    index.unlink()
    index.mkdir()
    assert not start()


def test_a_lock_that_another_process_has_keeps_this_one_out_on_nfs(start, tmp_path, monkeypatch):
    def flock_as_on_nfs(file, operation, real=fcntl.flock):
        if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        real(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock_as_on_nfs)
    monkeypatch.setattr(cache, "_LOCK_SECONDS", 0)
    start()
    with next(tmp_path.glob("__pycache__/*.lock")).open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert not start()
    assert start()


def test_a_change_in_a_file_that_kernels_call_into_compiles_anew(start, tmp_path, monkeypatch):
    (helpers := tmp_path / "helpers.py").write_text("SIZE = 1")
    assert {file.name for file in cache.sources()} > {"arithmetic.py", "compression.py"}
    monkeypatch.setattr(cache, "sources", lambda: [helpers])
    monkeypatch.setattr(cache, "_checksum_of_sources", cache._checksum_of_sources.__wrapped__)
    assert [start(), start()] == [False, True]
    helpers.write_text("SIZE = 2")
    assert [start(), start()] == [False, True]


def test_the_text_of_a_kernel_counts_and_its_time_does_not(start, tmp_path):
    start()
    os.utime(source := tmp_path / "sample_kernel.py", (1, 1))
    assert start()
    source.write_text(SOURCE + "UNUSED = 1")
    assert not start()


def test_a_read_only_cache_is_used(start, tmp_path, make_read_only):
    start()
    make_read_only()
    assert start()
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize("fault", ["damaged", "outdated"])
def test_a_read_only_cache_that_will_not_do_is_passed_over(start, tmp_path, make_read_only, fault):
    start()
    if fault == "damaged":
        file = min((tmp_path / "__pycache__").glob("*.nbc"))
        file.write_bytes(zero_the_machine_code(file.read_bytes()))
    else:
        (tmp_path / "sample_kernel.py").write_text(SOURCE + "UNUSED = 1")
    make_read_only()
    assert [start(), start()] == [False, True]
    assert list((tmp_path / "home").rglob("*.nbi"))


def test_only_a_start_that_compiles_says_so(start, caplog):
    caplog.set_level(logging.INFO, "aiops.kernels")
    for _ in range(2):
        compiler._announce.cache_clear()
        start()
        assert caplog.text.count("compiling the kernels") == 1
