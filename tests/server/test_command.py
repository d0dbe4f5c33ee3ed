import re
import signal
import socket
import subprocess
import sys

import pytest

import aiops
from aiops.spawn import ServerProcess


def run(*args):
    command = [sys.executable, "-m", "aiops", "server", *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_it_says_where_it_listens_and_stops_cleanly(stop):
    command = [sys.executable, "-m", "aiops.server", "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as server:
        try:
            line = server.stdout.readline()
            address = re.fullmatch(r"aiops server listening on (127\.0\.0\.1:\d+)\n", line)[1]
            with aiops.connect_blocking(address) as client:
                server.send_signal(stop)
                output, log = server.communicate(timeout=30)
                with pytest.raises(aiops.ConnectionLost, match=address):
                    client.step()
        finally:
            server.kill()
    assert (server.returncode, output) == (0, "")
    assert "rank 0 joined" in log
    assert "Traceback" not in log


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run("--port", str(port))
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert re.search(f"port {port} .* already in use.*--port", done.stderr)


def test_listening_beyond_loopback_must_be_asked_for():
    done = run("--host", "0.0.0.0", "--port", "0")
    assert done.returncode == 1
    assert "--insecure" in done.stderr


def test_nothing_is_compiled_after_it_is_ready():
    from aiops.optim import kernels

    compiled = [each for each in vars(kernels).values() if getattr(each, "signatures", None)]
    assert kernels.update in compiled
    assert not any(kernel._can_compile for kernel in compiled)


def test_a_server_that_fails_to_start_is_reported():
    with (
        ServerProcess(["--port", "x"], stderr=subprocess.DEVNULL) as server,
        pytest.raises(aiops.ServerUnavailable, match="status 2"),
    ):
        server.wait_until_ready()
