import errno
import fcntl
import os
import runpy

import pytest

from aiops.kernels import compiler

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
    monkeypatch.setattr(compiler, "_LOCK_SECONDS", 0)
    start()
    with (tmp_path / "__pycache__/aiops.lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert not start()
    assert start()
