"""`aiops compile`, and what a server says when nobody has run it."""

import os
import signal
import subprocess
import sys

import pytest

from aiops import cli
from aiops.kernels import compiler
from aiops.spawn import ServerProcess, child_environment


def compile_ahead():
    command = [sys.executable, "-m", "aiops", "compile"]
    return subprocess.run(command, env=child_environment(), capture_output=True, text=True)


def test_a_server_with_an_empty_cache_says_that_it_compiles(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    with ServerProcess(stderr=subprocess.PIPE) as server, server.process.stderr as log:
        assert b"compiling the kernels for this CPU" in log.readline()


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_after_compiling_ahead_a_server_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(folder := tmp_path / "cache"))
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    done = compile_ahead()
    assert (done.returncode, done.stderr) == (0, "")
    assert f"'generic' are in {folder}" in done.stdout
    written = {file: os.stat(file).st_mtime_ns for file in folder.rglob("*.nb[ic]")}
    with (tmp_path / "log").open("wb") as log, ServerProcess(stderr=log) as server:
        server.wait_until_ready()
    assert (tmp_path / "log").read_text() == ""
    assert {file: os.stat(file).st_mtime_ns for file in folder.rglob("*.nb[ic]")} == written != {}


def test_kernels_that_cannot_be_stored_are_an_error(monkeypatch, capsys):
    monkeypatch.setattr(compiler, "folders", {None})
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert cli.main(["compile"]) == 1
    assert "set NUMBA_CACHE_DIR" in capsys.readouterr().err
