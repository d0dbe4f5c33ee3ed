import asyncio
import contextlib
import inspect
import os
import select
import signal
import socket
import subprocess
import threading

import numpy as np
import pytest

import aiops
from aiops.spawn import ServerProcess
from tests.support import frame, free_port, python


async def test_the_embedded_server_starts_and_stops(monkeypatch):
    threads = threading.active_count()
    monkeypatch.setenv("AIOPS_TOKEN", "one")
    async with aiops.connect(token="another") as client:
        await client.register("w", weights := np.zeros(2), aiops.SGD(lr=1))
        await client.send_grad("w", [1, 2])
        await client.step()
        (address,) = (await client.stats())["servers"]
    assert weights.tolist() == [-1, -2]
    assert threading.active_count() <= threads
    with pytest.raises(aiops.ServerUnavailable):
        await aiops.connect(address, timeout=0.1)


def test_the_embedded_server_dies_with_a_killed_trainer():
    script = "import aiops; c = aiops.connect_blocking(); print(flush=True); input()"
    with python(script, stderr=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        trainer.kill()
        # The server shares this pipe, so it ends only when both have gone.
        assert select.select([trainer.stderr], [], [], 30)[0]
        assert "Traceback" not in trainer.stderr.read()


async def test_the_blocking_client_works_inside_a_running_loop(servers, job):
    with aiops.connect_blocking(servers[:2], job=job) as client:
        client.register("w", weights := np.zeros(2), aiops.SGD(lr=1))
        for _ in range(500):  # Fast enough for both sides to start polling.
            client.send_grad("w", [1, 2])
            client.step()
        assert (client.step_count, weights.tolist()) == (500, [-500, -1000])
        client.delete_job()


def test_both_clients_have_the_same_interface():
    def public(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    assert public(aiops.Client) == public(aiops.BlockingClient)
    assert (
        inspect.signature(aiops.connect).parameters
        == inspect.signature(aiops.connect_blocking).parameters
    )


def test_ctrl_c_interrupts_a_blocking_step(servers, job):
    script = """
        import sys, aiops
        client = aiops.connect_blocking(sys.argv[1], job=sys.argv[2], rank=0, world_size=2)
        try:
            print(flush=True)
            client.step()
        except KeyboardInterrupt:
            print("interrupted")
    """
    with python(script, servers[0], job) as trainer:
        trainer.stdout.readline()
        os.kill(trainer.pid, signal.SIGINT)
        assert trainer.stdout.read() == "interrupted\n"


async def test_defaults_come_from_the_environment_and_servers_in_any_order(
    connect, servers, job, monkeypatch
):
    first = await connect(rank=0, world_size=2)
    alias = servers[0].replace("127.0.0.1", "localhost")
    monkeypatch.setenv("AIOPS_SERVERS", f"{servers[1]}, {servers[0]},{alias},")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    async with aiops.connect(job=job) as second:
        await asyncio.gather(first.step(), second.step())
        assert (second.rank, len((await second.stats())["servers"])) == (1, 2)


async def test_a_trainer_waits_for_its_server():
    port = free_port()
    connecting = asyncio.ensure_future(aiops.connect(f"localhost:{port}", timeout=60))
    await asyncio.sleep(0)
    with ServerProcess(["--port", str(port)]):
        async with await connecting as client:
            assert await client.names() == []


async def test_a_server_that_is_not_there(servers):
    absent = f"127.0.0.1:{free_port()}"
    with pytest.raises(aiops.ServerUnavailable, match=f"no server at {absent}.*refused") as raised:
        await aiops.connect([servers[0], absent], timeout=0.3)
    assert isinstance(raised.value, TimeoutError)


@pytest.mark.parametrize(
    ("answer", "kind", "words"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", aiops.ProtocolError, "HTTP/1.1"),
        (b"-ERR\r\n", aiops.ProtocolError, "-ERR"),
        (b"", aiops.ProtocolError, "closed the connection"),
        (frame([["ok", 1, {}, []]]), aiops.ProtocolError, "handshake"),
        (None, aiops.Timeout, "is it an aiops server"),
    ],
)
async def test_a_server_that_speaks_something_else(answer, kind, words):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        connecting = asyncio.ensure_future(aiops.connect(address, timeout=1))
        with (await asyncio.to_thread(listener.accept))[0] as sock:
            await asyncio.to_thread(sock.recv, 4096)
            if answer is not None:
                sock.sendall(answer)
                with contextlib.suppress(OSError):  # The client may have hung up already.
                    sock.shutdown(socket.SHUT_WR)
            with pytest.raises(kind, match=words):
                await connecting


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"servers": "localhost:port"}, ValueError, "HOST:PORT"),
        ({"servers": "http://localhost:1"}, ValueError, "HOST:PORT"),
        ({"servers": "localhost:70000"}, ValueError, "65535"),
        ({"servers": []}, ValueError, "no server"),
        ({"servers": 7164}, TypeError, "7164"),
        ({"rank": 0, "world_size": 2}, ValueError, "2 trainers needs servers"),
        ({"rank": 2, "world_size": 2}, ValueError, "from 0 to 1, got 2"),
        ({"rank": 1}, ValueError, "no world_size"),
        ({"world_size": 2}, ValueError, "no rank"),
        ({"readonly": True}, ValueError, "needs servers"),
        ({"readonly": True, "rank": 0}, ValueError, "has no rank"),
        ({"mode": aiops.Sync}, TypeError, "instance"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"transport": "udp"}, ValueError, "'udp'"),
        ({"compression": "zip"}, ValueError, "'zip'"),
        ({"dispatcher": "best"}, ValueError, "balanced, round_robin, hash"),
    ],
)
def test_nonsense_settings_are_refused(options, kind, words):
    with pytest.raises(kind, match=words) as raised:
        aiops.connect_blocking(**options)
    assert isinstance(raised.value, aiops.Error)
